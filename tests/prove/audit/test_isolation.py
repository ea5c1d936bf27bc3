"""What the judge loads depends on the files alone."""

import json
import os
import subprocess
import sys

import pytest
import transformers
from checkpoints import ROOT
from compare_support import make_model
from prove.audit.copies import assert_different, edit_file, ours

from clef_fp8 import ConversionError, verify
from clef_fp8.prove.audit.files import isolation
from clef_fp8.prove.audit.files.loading import PREPROCESSOR


@pytest.mark.parametrize("key", ["max_pixels", "min_pixels"])
def test_a_copy_does_not_inherit_what_an_earlier_load_left_in_a_class(tmp_path, monkeypatch, key):
    """In transformers 5.12, Qwen2-VL's image processor writes these two into the default size of its class."""
    for each in (transformers.Qwen2VLImageProcessor, transformers.Qwen2VLVideoProcessor):
        monkeypatch.setattr(each, "size", dict(each.size))
    source = make_model("Qwen2.5-VL", tmp_path / "source")
    settings = {"min_pixels": 784, "max_pixels": 12_845_056, "image_processor_type": "Qwen2VLImageProcessor"}
    settings |= {"processor_class": "Qwen2_5_VLProcessor", "image_mean": [0.5] * 3, "image_std": [0.25] * 3}
    (source / PREPROCESSOR).write_text(json.dumps(settings))
    copy = ours(source, tmp_path / "copy", "int8")
    edit_file(copy / PREPROCESSOR, lambda settings: settings.pop(key))
    sizes = [transformers.AutoProcessor.from_pretrained(each).image_processor.size for each in (source, copy)]
    assert sizes[0] == sizes[1], "transformers no longer keeps them"
    assert_different(verify(copy, src=source), PREPROCESSOR, f"in the original {settings[key]}")

    transformers.AutoProcessor.from_pretrained(source).save_pretrained(copy)
    (copy / PREPROCESSOR).write_text(json.dumps(settings))
    assert verify(copy, src=source).differences == {}


def test_a_crash_gives_no_verdict_and_the_next_check_works(made, original):
    copy = made("oneshot", "W4A16")
    server = isolation.start_server(os.getpid())
    server.kill()
    server.wait()
    with pytest.raises(ConversionError, match="transformers crashed"):
        verify(copy, src=original)
    assert verify(copy, src=original).ok


def test_no_code_is_imported_from_the_working_folder(own, original, tmp_path):
    copy = own("W4A16", "oneshot")
    (tmp_path / "transformers.py").write_text("open('ran', 'w')")
    command = [sys.executable, ROOT / "convert_weights.py", "--verify", copy, "--src", original]
    assert "EXACT" in subprocess.check_output(command, cwd=tmp_path, text=True)
    assert not (tmp_path / "ran").exists()
