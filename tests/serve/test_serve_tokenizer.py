"""The server splits text as the release's tokenizer.json does, or does not start."""

import pytest
import transformers
from serve_support import edit_json, free_port, replace_file
from tokenizers import Tokenizer, pre_tokenizers

import serve_clef
from clef_fp8.serve.processor import load_processor

TEXT = "<|im_start|>Is this urgent? I was charged 12,345 rupees: दो बार"


def split(tokenizer):
    return tokenizer(TEXT, add_special_tokens=False).input_ids


def test_transformers_itself_reads_the_miniatures_tokenizer_as_it_was_written(miniature):
    written = Tokenizer.from_file(str(miniature / "tokenizer.json"))
    assert split(transformers.AutoProcessor.from_pretrained(miniature).tokenizer) == written.encode(TEXT).ids


def test_the_file_outranks_the_class_that_transformers_chooses(snapshot):
    written = Tokenizer.from_file(str(snapshot / "tokenizer.json"))
    written.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(" ", "isolated"), written.pre_tokenizer])
    replace_file(snapshot / "tokenizer.json", written.to_str().encode())
    assert split(transformers.AutoProcessor.from_pretrained(snapshot).tokenizer) != written.encode(TEXT).ids
    assert split(load_processor(snapshot).tokenizer) == written.encode(TEXT).ids


@pytest.mark.parametrize("setting", [{"split_special_tokens": True}, {"extra_special_tokens": ["urgent"]}])
def test_settings_that_split_text_otherwise_are_refused(snapshot, capsys, setting):
    edit_json(snapshot / "tokenizer_config.json", lambda config: config.update(setting))
    assert serve_clef.main([str(snapshot), "--port", str(free_port())]) == 2
    assert f"otherwise than {snapshot}/tokenizer.json" in capsys.readouterr().err
