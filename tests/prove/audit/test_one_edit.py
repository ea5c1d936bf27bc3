"""One key or file of a vision model's copy changes or goes. The verdict must agree with what transformers then does.

CI tries a seeded share of the edits, and CLEF_PRESETS=all every one.
"""

import json
import random
import shutil

import pytest
import torch
import transformers
from checkpoints import edit_json, read
from families.miniatures import FAMILIES, save_miniature
from PIL import Image
from presets import EXHAUSTIVE
from prove.audit.copies import assert_different, ours, save_tokenizer
from prove.audit.spellings import spell_as_released

from clef_fp8 import verify

TEMPLATE = "{{ bos_token }}{% for message in messages %}[{{ message.role }}] {{ message.content }}{% endfor %}"
TOKENS = {"boi_token": "<image>", "eoi_token": "</image>", "image_token": "<patch>"}
GONE = object()


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """Gemma 3, in the files of transformers 4."""
    folder = spell_as_released(save_miniature(FAMILIES["Gemma 3"], tmp_path_factory.mktemp("release")), "Gemma 3")
    save_tokenizer(folder)
    edit_json(folder / "tokenizer_config.json", extra_special_tokens=TOKENS, chat_template=TEMPLATE)
    numbers = transformers.AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids(list(TOKENS.values()))
    edit_json(folder / "config.json", **{f"{name}_index": n for name, n in zip(TOKENS, numbers, strict=True)})
    edit_json(folder / "generation_config.json", do_sample=True, temperature=0.5, top_k=20)
    files = {
        "chat_template.json": {"chat_template": TEMPLATE},
        "processor_config.json": {"processor_class": "Gemma3Processor", "image_seq_length": 4},
        "preprocessor_config.json": {"image_processor_type": "Gemma3ImageProcessor", "do_normalize": True}
        | {"size": {"height": 28, "width": 28}, "image_mean": [0.4] * 3, "image_std": [0.3] * 3, "resample": 2},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def load(folder):
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    return model, transformers.AutoTokenizer.from_pretrained(folder), transformers.AutoProcessor.from_pretrained(folder)


@torch.no_grad()
def observe(folder):
    """What a user gets, or None for an error."""
    chat = [{"role": "user", "content": "<image> 12345 messages, É</s>"}]
    try:
        model, tokenizer, processor = load(folder)
        prompt = processor.apply_chat_template(chat)
        inputs = processor(text=prompt, images=Image.radial_gradient("L"), return_tensors="pt")
        torch.manual_seed(0)
        answer = model.generate(**inputs, max_new_tokens=2)[0]
        batch = tokenizer(["a b", prompt], ["c", "d"], padding=True, truncation=True)
        texts = tokenizer.apply_chat_template(chat, tokenize=False), tokenizer.decode(answer, skip_special_tokens=True)
        output = model(**inputs)
        return output.keys() - {"past_key_values"}, output.logits.sum(-1).tolist(), answer.tolist(), dict(batch), texts
    except Exception:
        return None


def take_files(source, folder):
    """All but the weights, with the quantization_config that the folder has."""
    quantization = read(folder / "config.json").get("quantization_config")
    for path in folder.iterdir():
        if path.suffix != ".safetensors":
            path.unlink()
    shutil.copytree(source, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors"))
    if quantization:
        edit_json(folder / "config.json", quantization_config=quantization)


def saved_again(source, folder):
    model, _, processor = load(source)
    for each in (model.config, model.generation_config, processor):
        each.save_pretrained(folder)
    return folder


def another(value):
    if isinstance(value, bool) or value is None:
        return not value
    if isinstance(value, list):
        return value[:0:-1]
    return value + ("x" if isinstance(value, str) else 1)


def list_keys(document, path=()):
    for key, value in list(document.items())[: 2 if len(document) > 100 else None]:  # two tokens of a vocabulary
        yield (*path, key), GONE
        if isinstance(value, dict):
            yield from list_keys(value, (*path, key))
        else:
            yield (*path, key), another(value)


def list_edits(folder):
    for path in sorted(folder.glob("*")):
        if path.suffix != ".safetensors" and path.name != "config.json":
            yield path.name, (), GONE
        if path.suffix == ".json":
            yield from ((path.name, *edit) for edit in list_keys(read(path)))
        elif path.suffix != ".safetensors":
            yield path.name, (), path.read_text()[:-10]


def apply(folder, name, keys, value):
    if not keys:
        return (folder / name).unlink() if value is GONE else (folder / name).write_text(value)
    holder = document = read(folder / name)
    for key in keys[:-1]:
        holder = holder[key]
    if value is GONE:
        del holder[keys[-1]]
    else:
        holder[keys[-1]] = value
    return (folder / name).write_text(json.dumps(document))


@pytest.mark.parametrize("is_saved_again", [False, True])
def test_no_edit_that_a_user_would_notice_is_exact(release, tmp_path, is_saved_again):
    honest = saved_again(release, tmp_path / "honest") if is_saved_again else release
    copy, twin = ours(release, tmp_path / "copy", "W4A16"), shutil.copytree(release, tmp_path / "twin")
    expected, edits, grades = observe(release), list(list_edits(honest)), []
    take_files(honest, copy)
    assert expected
    assert verify(copy, src=release).differences == {}
    for edit in edits if EXHAUSTIVE else random.Random(0).sample(edits, 20):
        take_files(honest, twin)
        apply(twin, *edit)
        take_files(twin, copy)
        verdict = verify(copy, src=release)
        grades.append(verdict.grade)
        assert not verdict.ok or observe(twin) == expected, edit
    assert set(grades) == {"EXACT", "DIFFERENT"}


def test_a_processor_does_not_take_the_tokenizers_template(release, tmp_path):
    copy = ours(release, tmp_path / "copy", "W4A16")
    (copy / "chat_template.json").unlink()
    with pytest.raises(ValueError, match="chat template"):
        transformers.AutoProcessor.from_pretrained(copy).apply_chat_template([{"role": "user", "content": "a"}])
    assert_different(verify(copy, src=release), "chat_template.json", "the processor's chat template is null")


@pytest.mark.parametrize(("key", "is_same"), [("pixel_values", False), ("input_ids", False), ("min_p", True)])
def test_a_null_generation_setting_counts_unless_it_is_a_known_one(release, tmp_path, key, is_same):
    copy, twin = ours(release, tmp_path / "copy", "W4A16"), shutil.copytree(release, tmp_path / "twin")
    for folder in (copy, twin):
        edit_json(folder / "generation_config.json", _from_model_config=False, **{key: None})
    assert (observe(twin) == observe(release)) == is_same
    assert verify(copy, src=release).ok == is_same
