"""With --expect, a verdict carries the name of a published model. A folder that lacks its files must not better it."""

import contextlib
import shutil

import pytest
from checkpoints import bell, load, read, save
from prove.audit.copies import ours, tiny_llama
from safetensors.torch import save_file

from clef_fp8 import ConversionError, MismatchError, convert, reproduce, verify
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


LATER = f"Cloudflare/clef-flash@{'b2' * 20}"


@pytest.fixture
def later(tmp_path, release, hub):
    """A later revision of Clef-Flash, so far with the release's files."""
    folder = shutil.copytree(release, tmp_path / "later")
    hub.publish("Cloudflare/clef-flash", folder, LATER.partition("@")[2])
    return folder


@pytest.fixture
def clef_copy(tmp_path, release):
    return convert(release, tmp_path / "copy", scheme="int8", expect=CLEF_FLASH).path


def list_passed(copy, **source):
    checks = {
        "manifest": lambda: verify(copy, **source),
        "audit": lambda: verify(copy, allow_faithful=True, **source),
        "reproduce": lambda: reproduce(copy / "MANIFEST.json", **source),
    }
    passed = []
    for name, check in checks.items():
        with contextlib.suppress(ConversionError):
            if check().ok:
                passed.append(name)
    return passed


def test_a_revision_with_the_releases_files_is_the_release(tmp_path, release, later, clef_copy):
    assert len(list_passed(clef_copy, src=LATER)) == len(list_passed(clef_copy, src=release, expect=LATER)) == 3
    assert not (convert(LATER, tmp_path / "again", scheme="int8").path / "banner.png").exists()


@pytest.mark.parametrize("name", ["config.json", "joint_schema_model.py", "chat_template.jinja"])
def test_clefs_weights_do_not_vouch_for_a_revisions_small_files(tmp_path, release, later, clef_copy, name):
    (later / name).write_text((later / name).read_text().replace("llama", "gemma").replace("this", "that"))
    assert list_passed(clef_copy, src=release, expect=LATER) == list_passed(clef_copy, src=LATER) == []
    own = convert(later, tmp_path / "own", scheme="int8", expect=LATER).path
    assert len(list_passed(own, src=later, expect=LATER)) == 3


@pytest.mark.parametrize("name", ["additional_chat_templates/tool_use.jinja", "model.safetensors"])
def test_clefs_weights_excuse_no_file_that_a_revision_adds(release, later, clef_copy, name):
    add_file(later, name)
    assert list_passed(clef_copy, src=release, expect=LATER) == list_passed(clef_copy, src=LATER) == []
    assert "audit" not in list_passed(clef_copy, src=LATER, expect=CLEF_FLASH)
