"""A processor's files, which transformers and vLLM each read in a way of their own."""

import json
import random
import subprocess
from pathlib import Path

import pytest
import transformers
from checkpoints import edit_json
from compare_support import make_model
from families.sweep import VLLM_PYTHON, needs_vllm
from prove.audit.copies import assert_different, edit_file, ours, tiny_llama, with_tokenizer

from clef_fp8 import verify
from clef_fp8.prove.audit.files.loading import PREPROCESSOR, PROCESSOR, SETTINGS, load_pixel_scaling


def test_a_setting_that_a_processor_does_not_save_may_not_go(tmp_path):
    source = make_model("Llama 4", tmp_path / "source")
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    transformers.Llama4Processor(transformers.Llama4ImageProcessor(), tokenizer).save_pretrained(source)
    edit_json(source / "processor_config.json", pixel_shuffle_ratio=0.25)
    copy = ours(source, tmp_path / "copy", "FP8_DYNAMIC")
    edit_json(copy / "processor_config.json")
    assert verify(copy, src=source).ok
    edit_file(copy / "processor_config.json", lambda settings: settings.pop("pixel_shuffle_ratio"))
    assert_different(verify(copy, src=source), "processor_config.json", "downsample_ratio is 4")


@pytest.mark.parametrize(
    "setting", [{"do_rescale": None}, {"padding_side": "right"}, {"use_image_special_tokens": None}]
)
def test_a_processor_reads_even_the_tokenizers_nulls_and_defaults(tmp_path, setting):
    source = make_model("Mistral Small 3", tmp_path / "source")
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    transformers.LlavaProcessor(transformers.CLIPImageProcessor(), tokenizer, patch_size=14).save_pretrained(source)
    copy = ours(source, tmp_path / "copy", "FP8_DYNAMIC")
    transformers.AutoProcessor.from_pretrained(source).save_pretrained(copy)
    assert verify(copy, src=source).ok
    edit_json(copy / SETTINGS, **setting)
    assert_different(verify(copy, src=source), SETTINGS, "for the processor")


@pytest.mark.parametrize(
    ("name", "edit", "words"),
    [
        ("preprocessor_config.json", lambda settings: settings.pop("image_mean"), "image_mean is left to its default"),
        ("processor_config.json", lambda settings: settings.update(do_rescale=None), "do_rescale is null"),
    ],
)
def test_a_processors_defaults_are_not_vllms(tmp_path, name, edit, words):
    """After either edit, vLLM 0.36 gives the tower pixels from 0 to 255."""
    source = make_model("Qwen2.5-VL", tmp_path / "source")
    transformers.Qwen2VLImageProcessor().save_pretrained(source)
    (source / "processor_config.json").write_text('{"processor_class": "Qwen2_5_VLProcessor"}')
    copy = ours(source, tmp_path / "copy", "FP8_DYNAMIC")
    edit_file(copy / name, edit)
    before, after = (transformers.AutoProcessor.from_pretrained(each).to_dict() for each in (source, copy))
    assert before == after
    assert_different(verify(copy, src=source), name, words)


@pytest.mark.parametrize(("key", "is_ok"), [("image_mean", False), ("rescale_factor", True)])
def test_a_default_may_be_written_out_only_if_it_is_vllms_too(tmp_path, key, is_ok):
    """With no image_mean, vLLM 0.36 normalizes no pixel."""
    source, name = make_model("Qwen2.5-VL", tmp_path / "source"), "preprocessor_config.json"
    transformers.Qwen2VLImageProcessor().save_pretrained(source)
    copy = ours(source, tmp_path / "copy", "FP8_DYNAMIC")
    edit_file(source / name, lambda settings: settings.pop(key))
    differences = verify(copy, src=source).differences
    assert [f"in vLLM, {key} is" in fault for fault in differences.values()] == ([] if is_ok else [True])


def test_a_processor_may_not_be_cut_to_the_keys_of_a_file_that_it_hides(tmp_path):
    """vLLM 0.36 then gives the tower pixels from 0 to 255."""
    source = make_model("Qwen2.5-VL", tmp_path / "source")
    parts = transformers.Qwen2VLImageProcessor(), transformers.AutoTokenizer.from_pretrained(source)
    transformers.Qwen2_5_VLProcessor(*parts, transformers.Qwen2VLVideoProcessor()).save_pretrained(source)
    short = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 14}
    (source / "preprocessor_config.json").write_text(json.dumps(short))
    copy = ours(source, tmp_path / "copy", "FP8_DYNAMIC")
    assert verify(copy, src=source).ok
    edit_json(copy / "processor_config.json", image_processor=short)
    assert_different(verify(copy, src=source), "processor_config.json", "is left to its default")


def test_the_name_of_the_class_chooses_the_file_that_vllm_scales_pixels_by(tmp_path):
    source = make_model("Qwen2.5-VL", tmp_path / "source")
    transformers.Qwen2VLImageProcessor().save_pretrained(source)
    edit_json(source / PREPROCESSOR, processor_class="Qwen2_5_VLProcessor")
    edit_json(source / SETTINGS, processor_class="Qwen2_5_VLProcessor", do_rescale=True)
    copy = ours(source, tmp_path / "copy", "FP8_DYNAMIC")
    edit_file(copy / PREPROCESSOR, lambda settings: settings.pop("processor_class"))
    assert_different(verify(copy, src=source), PREPROCESSOR, "in vLLM, image_mean is absent")


def draw_settings(chance, parts=("image_processor", "media_proc_cfg")):
    settings = {key: chance.random() < 0.7 for key in ("do_normalize", "do_rescale")}
    settings |= {key: [chance.random()] * 3 for key in ("image_mean", "image_std")}
    settings |= {"rescale_factor": chance.random(), "processor_class": "Any"}
    settings |= {key: draw_settings(chance, parts[1:]) for key in parts if chance.random() < 0.4}
    share = chance.choice([0.2, 0.6, 0.9])
    return {key: value for key, value in settings.items() if chance.random() < share}


@needs_vllm
def test_the_scaling_of_pixels_is_read_as_vllm_reads_it(tmp_path):
    chance, folders = random.Random(0), [tmp_path / str(number) for number in range(400)]
    for folder in folders:
        folder.mkdir()
        for name in chance.sample([PROCESSOR, PREPROCESSOR, SETTINGS], chance.randint(1, 3)):
            (folder / name).write_text(json.dumps(draw_settings(chance)))
    command = [VLLM_PYTHON, Path(__file__).with_name("pixels_in_vllm.py"), *folders]
    answers = json.loads(subprocess.run(command, capture_output=True, check=True, text=True).stdout.splitlines()[-1])
    assert sum(map(bool, answers)) > 200
    unscaled = {"in vLLM, rescale_factor": 1, "in vLLM, image_mean": [0] * 3, "in vLLM, image_std": [1] * 3}
    for folder, answer in zip(folders, answers, strict=True):
        found = list((unscaled | load_pixel_scaling(folder).state[PREPROCESSOR]).values())
        assert answer == (None if None in found else found), folder


def test_a_template_file_may_not_displace_the_one_that_a_processors_class_brings(tmp_path):
    source = tiny_llama(tmp_path / "source")
    edit_json(source / SETTINGS, processor_class="Qwen2AudioProcessor")
    transformers.WhisperFeatureExtractor().save_pretrained(source)
    copy = with_tokenizer(source, ours(source, tmp_path / "copy", "W8A8"))
    before, after = (transformers.AutoProcessor.from_pretrained(each).chat_template for each in (source, copy))
    assert "<|AUDIO|>" in before and "<|AUDIO|>" not in after
    assert_different(verify(copy, src=source), "chat_template.jinja", "the processor's chat template")


@needs_vllm
@pytest.mark.parametrize(("family", "is_same"), [("Qwen2.5-VL", True), ("Qwen3-VL", False)])
def test_a_video_processor_may_be_written_out_only_if_it_is_the_one_that_vllm_infers(tmp_path, family, is_same):
    source = make_model(family, tmp_path / "source")
    transformers.Qwen2VLImageProcessor().save_pretrained(source)
    copy = ours(source, tmp_path / "copy", "FP8_DYNAMIC")
    transformers.AutoProcessor.from_pretrained(source).video_processor.save_pretrained(copy)
    code = "import sys; from vllm.transformers_utils.processor import get_video_processor_cls_name_from_config as name"
    command = [VLLM_PYTHON, "-c", f"{code}; print(name(sys.argv[1]) == name(sys.argv[2]))", source, copy]
    assert subprocess.run(command, capture_output=True, check=True, text=True).stdout.split()[-1] == str(is_same)
    differences = verify(copy, src=source).differences
    assert ["in vLLM, video" in fault for fault in differences.values()] == ([] if is_same else [True])


def test_a_setting_that_only_shapes_mel_filters_may_not_go(tmp_path):
    source = tiny_llama(tmp_path / "source")
    tokens = {"image_token": "<image>", "audio_token": "<audio>"}
    tokenizer = transformers.AutoTokenizer.from_pretrained(source, extra_special_tokens=tokens)
    parts = transformers.Phi4MultimodalImageProcessor(), transformers.Phi4MultimodalFeatureExtractor()
    transformers.Phi4MultimodalProcessor(*parts, tokenizer).save_pretrained(source)
    copy = ours(source, tmp_path / "copy", "FP8_DYNAMIC")
    edit_file(source / PROCESSOR, lambda settings: settings["audio_processor"].update(mel_max_frequency=4000))
    assert_different(verify(copy, src=source), PROCESSOR, "mel_filters")


def test_a_processors_table_may_not_be_reordered(tmp_path):
    source = tiny_llama(tmp_path / "source")
    tokens = {"boi_token": "<a>", "eoi_token": "<b>", "image_token": "<c>"}
    tokenizer = transformers.AutoTokenizer.from_pretrained(source, extra_special_tokens=tokens)
    transformers.ShieldGemma2Processor(transformers.Gemma3ImageProcessor(), tokenizer).save_pretrained(source)
    edit_json(source / PROCESSOR, policy_definitions={"a": "One", "b": "Two"})
    copy = ours(source, tmp_path / "copy", "FP8_DYNAMIC")
    edit_json(copy / PROCESSOR, policy_definitions={"b": "Two", "a": "One"})
    assert_different(verify(copy, src=source), PROCESSOR, "the order of policy_definitions")


def test_a_processors_templates_have_no_order(tmp_path):
    source = make_model("Mistral Small 3", tmp_path / "source")
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    transformers.LlavaProcessor(transformers.CLIPImageProcessor(), tokenizer, patch_size=14).save_pretrained(source)
    (source / "chat_template.jinja").unlink()
    templates = {"default": "{{ messages }}", "brief": "{{ messages[-1] }}"}
    edit_json(source / PROCESSOR, chat_template=templates)
    copy = ours(source, tmp_path / "copy", "FP8_DYNAMIC")
    edit_json(copy / PROCESSOR, chat_template=dict(reversed(templates.items())))
    assert transformers.AutoProcessor.from_pretrained(copy).chat_template == templates
    assert verify(copy, src=source).differences == {}


def test_settings_that_only_transformers_is_known_to_take_for_the_same_are_warned_of(tmp_path):
    """vLLM 0.36's Kanana reads min_pixels and max_pixels from the file, and not size."""
    source, settings = make_model("Qwen3-VL", tmp_path / "source"), {"image_processor_type": "Qwen2VLImageProcessor"}
    (source / PREPROCESSOR).write_text(json.dumps(settings | {"min_pixels": 65536, "max_pixels": 2**24}))
    copy = ours(source, tmp_path / "copy", "int8")
    (copy / PREPROCESSOR).write_text((copy / PREPROCESSOR).read_text() + "\n")
    assert PREPROCESSOR not in str(verify(copy, src=source).warnings)
    size = {"shortest_edge": 65536, "longest_edge": 2**24}
    (copy / PREPROCESSOR).write_text(json.dumps(settings | {"size": size}))
    verdict = verify(copy, src=source)
    assert verdict.ok and f"from the original in {PREPROCESSOR}" in str(verdict.warnings)
