"""What transformers holds and answers once it has loaded a copy by its own lines: that it loads proves nothing.

By default, a part of the table is run. CLEF_SWEEP=all, or `make models`, runs every cell.
"""

import contextlib
import functools
import re
import shlex
import shutil

import pytest
import torch
import transformers
from checkpoints import convert, load, manifest_of, quantization_config, relative_error, same_bits
from families.miniatures import FAMILIES
from families.sweep import (
    IS_EXHAUSTIVE,
    NEWEST_TRANSFORMERS,
    SCHEMES,
    SOME_FAMILIES,
    TRANSFORMERS,
    Sweep,
    needs_vllm,
    run,
)
from presets import EXHAUSTIVE, PRESETS
from safetensors.torch import save_file

import convert_weights
from tools.engines.trials import is_warned_of

BF16_ROUNDING = 2**-7  # transformers rounds a scale, and then value × scale, to BF16
NEAR_LOGITS = 0.15  # these random models are 0.005 to 0.12 from their FP8 copies
TOKENS = torch.randint(3, 250, (1, 16), generator=torch.Generator().manual_seed(0))
SOUND = torch.randn(1, 80, 32, generator=torch.Generator().manual_seed(0))
PICTURE = torch.randn(1, 3, 28, 28, generator=torch.Generator().manual_seed(0))
EVERY_CELL = [(family, scheme) for family in FAMILIES for scheme in SCHEMES]
# Each family's default; each other scheme once; and the cells that have been wrong.
SOME_CELLS = dict.fromkeys([
    *((family, "default") for family in FAMILIES),
    *zip(list(FAMILIES)[2::2], list(SCHEMES)[1:], strict=False),
    *((family, "int8") for family in ("Gemma 3", "Qwen2.5-VL", "Mistral Small 3", "Qwen3-Embedding", "T5", "Whisper")),
    ("Gemma 3", "recipe"), ("Llama 4", "int8, most skipped"), ("Llama 4", "bf16 from the default"),
])  # fmt: skip
CELLS = EVERY_CELL if IS_EXHAUSTIVE else list(SOME_CELLS)
CELLS += [(family, scheme) for family in SOME_FAMILIES for scheme in (PRESETS if EXHAUSTIVE else ["W4A16"])]
CELLS += [(family, "NVFP4A16") for family in ("T5", "Whisper", "MiniLM", "ViT")]


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    return Sweep(tmp_path_factory.mktemp("sweep"))


def auto_class(family):
    return getattr(transformers, FAMILIES[family].auto)


def answer(family, model):
    inputs = {"input_features": SOUND.to(model.dtype)} if family == "Whisper" else {"input_ids": TOKENS}
    inputs = {"pixel_values": PICTURE.to(model.dtype)} if family == "ViT" else inputs
    if FAMILIES[family].runs_in_f32:
        torch.nn.Module.float(model)
    with torch.no_grad():
        if model.can_generate():
            model.generate(**inputs, max_new_tokens=2, do_sample=False)
        return model(**inputs, **({"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}))[0]


@functools.cache
def original(family, source):
    model = auto_class(family).from_pretrained(source)
    return {name: weight.clone() for name, weight in model.state_dict().items()}, answer(family, model)


def load_by_its_lines(copy):
    [lines] = re.findall(r"```python\n(.*?)```", (copy / "QUANTIZATION.md").read_text(), re.DOTALL)
    names = {}
    with contextlib.chdir(copy):
        exec(lines, names)
    return names["model"]


def find_failure(family, source, copy):
    """How transformers refuses or misreads a copy that has no lines for it."""
    unpack = transformers.CompressedTensorsConfig(run_compressed=False)
    if quantization_config(copy)["quant_method"] == "fp8":
        unpack = transformers.FineGrainedFP8Config(dequantize=True)
    try:
        model = auto_class(family).from_pretrained(copy, quantization_config=unpack)
        return next(find_faults(family, source, model, 0.5), None)
    except (AttributeError, KeyError, RuntimeError) as error:
        return repr(error)


def find_faults(family, source, model, limit):
    """Every weight is held against the original, so a tower that no token passes is checked too."""
    weights, logits = original(family, source)
    found = model.state_dict()
    for name, weight in weights.items():
        loaded = found[name] if name in found else stack_llama4(found, name, len(weight))
        error = relative_error(loaded, weight) if weight.any() else loaded.abs().max()
        if not error <= limit + BF16_ROUNDING:
            yield f"{name} is off by {error:.3g}"
    if not (error := relative_error(answer(family, model), logits)) < NEAR_LOGITS * (1 if limit < 0.06 else 4):
        yield f"the logits are off by {error:.3g}"


def stack_llama4(weights, stack, count):
    """transformers holds Llama 4's experts one by one when they are quantized."""
    parent, name = stack.removesuffix("_proj").rsplit(".", 1)
    experts = ([weights[f"{parent}.{n}.{part}_proj.weight"] for part in name.split("_")] for n in range(count))
    return torch.stack([torch.cat(expert).T for expert in experts])


def require_true_refusal(source, said, folder):
    """Each flag that it offers must work. Where it offers none, the source must have what it blames."""
    offers = re.findall(r"--scheme [\w-]+|--block-size \d+ \d+|--ignore '[^']+'", said)
    for number, offer in enumerate(offers):
        assert run(convert_weights.main, source, folder / str(number), *shlex.split(offer)).folder, offer
    if "Nothing would be quantized" in said:
        assert not any(name.endswith("_proj.weight") for name in load(source)), said
    elif not offers:
        blamed = load(source)[re.search(r"error: (\S+)", said)[1]]
        assert blamed.ndim == 3 if "3-D" in said else blamed.dtype != torch.bfloat16, said


@pytest.mark.parametrize(("family", "scheme"), CELLS)
def test_a_copy_works_or_what_is_said_against_it_is_true(sweep, tmp_path, family, scheme):
    source, outcome = sweep.source(family), sweep.copy(family, scheme)
    if not (copy := outcome.folder):
        return require_true_refusal(source, outcome.said, tmp_path)
    limit = manifest_of(copy)["relative_error_max"]
    if "from the default" in scheme:
        limit += manifest_of(sweep.copy(family, "default").folder)["relative_error_max"]
    assert limit < (0.14 if "4" in scheme else 0.06)

    if outcome.warns_of(TRANSFORMERS):
        if outcome.is_sure_to_fail_in(TRANSFORMERS):
            assert find_failure(family, source, copy), "the warning is no longer true"
        advice = (copy / "QUANTIZATION.md").read_text()
        assert ("```python" not in advice) == outcome.warns_of(NEWEST_TRANSFORMERS)
        assert "--scheme bf16" in advice or "Not with transformers 5.12" in advice
        copy = convert(copy, tmp_path / "plain", "--scheme", "bf16")
    assert list(find_faults(family, source, load_by_its_lines(copy), limit)) == []


@needs_vllm
def test_a_copy_works_in_the_newest_transformers_or_is_truly_warned_of(sweep):
    outcomes = {cell: sweep.copy(*cell) for cell in CELLS if "from the default" not in cell[1]}
    report, wrong = sweep.try_in("transformers"), {}
    for cell, outcome in outcomes.items():
        faults = report[outcome.folder]["faults"] if outcome.folder else None
        warnings = re.findall("Warning: (.*)", outcome.said)
        if faults and not is_warned_of(faults[0], "transformers", "5.27", warnings):
            wrong[cell] = faults[0]
        if faults == [] and outcome.is_sure_to_fail_in(NEWEST_TRANSFORMERS):
            wrong[cell] = "the warning is no longer true"
    assert wrong == {}


@pytest.mark.parametrize("family", ["Gemma 3", "Qwen2.5-VL", "Mistral Small 3", "Qwen3-Embedding"])
def test_a_renamed_model_runs_without_dequantizing_too(sweep, family):
    model = auto_class(family).from_pretrained(sweep.copy(family, "int8").folder)
    assert relative_error(answer(family, model), original(family, sweep.source(family))[1]) < NEAR_LOGITS


@pytest.mark.parametrize(("scheme", "warned"), [("recipe", True), ("int8", False)])
def test_qwen3_5_as_a_text_model_works_or_is_warned_of(sweep, scheme, warned):
    family, unpack = "Qwen3.5, Clef", transformers.CompressedTensorsConfig(run_compressed=False)
    outcome = sweep.copy(family, scheme)
    model = transformers.AutoModelForCausalLM.from_pretrained(outcome.folder, quantization_config=unpack)
    weights, logits = original(family, sweep.source(family))
    expected = weights["model.language_model.layers.0.linear_attn.in_proj_a.weight"]
    assert ("Loaded as a text model" in outcome.said) == warned, outcome.said
    assert same_bits(model.model.layers[0].linear_attn.in_proj_a.weight.data, expected) != warned
    assert warned or relative_error(answer(family, model), logits) < NEAR_LOGITS


@pytest.mark.parametrize("family", ["Llama 4", "Qwen3-VL-MoE", "Gemma 4 MoE", "Granite 4 MoE"])
def test_experts_come_back_in_the_releases_layout(sweep, family):
    back, source = load(sweep.copy(family, "bf16 from the default").folder), load(sweep.source(family))
    assert {name: tensor.shape for name, tensor in back.items()} == {name: t.shape for name, t in source.items()}
    assert max(relative_error(back[name], tensor) for name, tensor in source.items() if tensor.any()) < 0.03


DAMAGES = {
    "random": lambda weight, scale: (weight.view(torch.uint8).flip(0).view(weight.dtype), scale),
    "unscaled": lambda weight, scale: (weight, torch.ones_like(scale)),
    "transposed": lambda weight, scale: (weight.T.contiguous(), scale),
    "with its scales out of order": lambda weight, scale: (weight, scale.flip(0)),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_one_wrong_layer_would_be_seen(sweep, tmp_path, damage):
    family, name = "Qwen2.5-VL", "model.layers.1.self_attn.o_proj.weight"
    copy = shutil.copytree(sweep.copy(family, "int8").folder, tmp_path / "copy")
    tensors = load(copy)
    tensors[name], tensors[f"{name}_scale"] = DAMAGES[damage](tensors[name], tensors[f"{name}_scale"])
    save_file(tensors, copy / "model.safetensors", {"format": "pt"})
    [weight, *_] = find_faults(family, sweep.source(family), load_by_its_lines(copy), 0.06)
    assert "layers.1.self_attn.o_proj" in weight
