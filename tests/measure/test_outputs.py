"""Where compare-models may write."""

import shutil

import pytest
from checkpoints import hashes_of

import clef_fp8


@pytest.fixture
def models(miniature, tmp_path):
    return miniature("Llama 3"), shutil.copytree(miniature("Llama 3", "int8"), tmp_path / "copy")


def test_a_report_in_the_copys_folder_spoils_no_check(compare, converter, models):
    original, copy = models
    for _ in range(2):
        status, _, said = compare(
            *models, "--tokens", 300, "--no-noise", "--max-kl", 1, "--report", copy / "quality.md"
        )
        assert status == 0, said
    assert (copy / "quality.png").is_file()
    converter("--verify", copy).expect(0)
    converter("--verify", copy, "--src", original).expect(0)
    converter("--verify", copy, "--src", original, "--allow-faithful").expect(0)


@pytest.mark.parametrize("name", ["README.md", "QUANTIZATION.md", "chat_template.jinja", "params.json", "a/report.md"])
def test_a_report_that_would_spoil_the_copy_is_refused(compare, models, name):
    copy = models[1]
    before = hashes_of(copy)
    status, _, said = compare(*models, "--report", copy / name)
    assert (status, hashes_of(copy)) == (2, before)
    assert name in said
    assert clef_fp8.verify(copy)
