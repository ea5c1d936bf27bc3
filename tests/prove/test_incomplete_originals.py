"""With --expect, a verdict carries the name of a published model. A folder that lacks its files must not better it."""

import shutil

import pytest
from checkpoints import bell, load, read, save
from prove.audit.copies import ours, tiny_llama
from safetensors.torch import save_file

from clef_fp8 import MismatchError, convert, reproduce, verify
from clef_fp8.checkpoint.clef import CLEF_FLASH

NAME = "org/model"


def add_file(folder, name):
    (folder / name).parent.mkdir(exist_ok=True)
    if name.endswith(".safetensors"):
        save_file({"w": bell(2048, 1024)}, folder / name)
    else:
        (folder / name).write_text("{}")


@pytest.mark.parametrize(
    ("name", "is_ok", "is_warned_of"),
    [
        ("consolidated.safetensors", True, True),
        ("speech_decoder/model.safetensors", False, False),
        ("onnx/model.onnx", True, False),
        ("README.md", True, False),
    ],
)
def test_a_folder_without_a_file_that_is_left_behind_gets_the_hubs_verdict(tmp_path, hub, name, is_ok, is_warned_of):
    llama = tiny_llama(tmp_path / "llama")
    whole = save(tmp_path / "whole", load(llama), read(llama / "config.json"))
    (whole / "LICENSE").write_text("MIT")
    folder = shutil.copytree(whole, tmp_path / "folder")
    add_file(whole, name)
    hub.publish(NAME, whole)
    copy = tmp_path / "copy"
    convert(folder, copy, scheme="int8", expect=NAME)

    def check(**source):
        audit = verify(copy, allow_faithful=True, **source)
        verdicts = audit, verify(copy, **source), reproduce(copy / "MANIFEST.json", **source)
        return [(each.ok, each.summary, each.differences, each.warnings) for each in verdicts]

    verdicts = check(src=folder, expect=NAME)
    assert verdicts == check(src=NAME)
    assert verdicts[0][0] == is_ok
    assert all(("Mistral" in str(each[3])) == is_warned_of for each in verdicts)


def test_a_file_that_only_the_folder_lacks_is_not_compared(tmp_path, hub):
    whole = tiny_llama(tmp_path / "whole")
    folder = shutil.copytree(whole, tmp_path / "folder")
    copy = ours(folder, tmp_path / "copy", "int8")
    for each in (whole, copy):
        add_file(each, "onnx/model.onnx")
    add_file(folder, "notes.json")
    hub.publish(NAME, whole)
    verdict = verify(copy, src=folder, expect=NAME)
    assert "the original's cannot be read: missing" in verdict.differences["onnx/model.onnx"]
    assert any("no hash vouches" in note and "notes.json" in note for note in verdict.notes)


@pytest.mark.parametrize("name", ["chat_template.jinja", "generation_config.json"])
@pytest.mark.parametrize("text", [None, "{}"], ids=["missing", "changed"])
def test_clef_flash_is_not_itself_without_its_template_or_generation_settings(tmp_path, release, name, text):
    (release / name).write_text(text) if text else (release / name).unlink()
    copy = tmp_path / "copy"
    assert any(name in each for each in convert(release, copy, scheme="int8", expect=CLEF_FLASH).warnings)
    for verdict in (verify(copy, src=release), reproduce(copy / "MANIFEST.json", src=release)):
        assert verdict.summary.endswith("but see the warnings")
        assert any(name in each for each in verdict.warnings)
    for expect in (CLEF_FLASH, copy / "MANIFEST.json"):
        with pytest.raises(MismatchError, match=name):
            verify(copy, src=release, expect=expect, allow_faithful=True)
