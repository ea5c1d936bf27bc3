"""What earlier releases wrote and offered. Nothing in released/ is ever edited."""

import dataclasses
import inspect
import json
import re
import subprocess
import sys

import pytest
from checkpoints import ROOT, manifest_of, read
from released_sources import RELEASED, read_manifests, write_source

import clef_fp8

SAME = ("files", "options", "recipe", "relative_error_mean", "relative_error_max", "worst_weight")
# What a warning must say of a copy of the first release: from the copy alone if that can tell, and with the source.
FAULTS = {
    "deepseek-v4-bf16-attention ue8m0": ("ignore list lacks", True),
    "gemma4-moe-round-trip block": ("reads these experts only in stacks", False),
    "gemma4-moe-round-trip block > bf16": ("otherwise on the manifest's restack", False),
    "granite-in-proj-vllm int8": ("mixer.in_proj", True),
    "ignored-stack-not-listed block": ("mlp.experts", True),
    "ignored-stack-not-listed recipe": ("mlp.experts", True),
    "mistral-consolidated int8": ("vLLM loads consolidated.safetensors", True),
    "mistral-consolidated recipe": ("vLLM loads consolidated.safetensors", True),
    "nemotron-mostly-unquantized block": ("bytes stay unquantized", False),
    "nemotron-mostly-unquantized recipe": ("bytes stay unquantized", False),
    "old-compressed-tensors recipe": ("compressed-tensors 0.12", False),
    "qwen35-text-only-load int8": ("in_proj_a", True),
    "qwen35-text-only-load recipe": ("in_proj_a", True),
    "sentence-transformer-subfolders channel": ("lacks the subfolders", True),
    "unindexed-mtp-fp8 bf16": ("mtp.safetensors was copied as it is", True),
    "unindexed-mtp block": ("mtp.safetensors was copied as it is", True),
    "vlm-ignore-names int8": ("ignore list lacks model.", True),
    "vlm-ignore-names recipe": ("ignore list lacks model.", True),
}


@pytest.mark.parametrize("path", sorted(RELEASED.glob("*/*.jsonl")), ids=lambda path: f"{path.parent.name} {path.stem}")
def test_a_manifest_reproduces_and_verifies_with_a_warning_where_its_copy_is_faulty(converter, tmp_path, path):
    original = write_source(path.stem, tmp_path / "source")
    for label, document in read_manifests(path).items():
        made_from = label.rpartition(" > ")[0]
        source, copy = tmp_path / made_from if made_from else original, tmp_path / label
        manifest = tmp_path / f"{label}.json"
        manifest.write_text(json.dumps(document))

        reproduced = converter("--reproduce", manifest, "--src", source, "--dst", copy).expect(0)
        repeated = manifest_of(copy)
        assert repeated.keys() >= document.keys()
        assert [repeated[key] for key in SAME] == [document[key] for key in SAME], label
        alone = converter("--verify", copy, "--manifest", manifest).expect(0)
        proven = converter("--verify", copy, "--manifest", manifest, "--src", source).expect(0)

        if path.parent.name == "532b939":
            words, shows_in_the_copy = FAULTS.get(f"{path.stem} {label}", ("", False))
            for result in (reproduced, proven, alone) if shows_in_the_copy else (reproduced, proven):
                assert words in result.out + result.err, label
                assert words or "made under older rules" not in result.err, label
            assert "older rules" in alone.out


INTERFACE = read(RELEASED / "96aeea5" / "interface.json")


@pytest.mark.parametrize("command", INTERFACE["flags"])
def test_every_released_flag_is_still_there(command):
    usage = subprocess.check_output([sys.executable, *command.split(), "--help"], cwd=ROOT, text=True)
    assert set(re.findall(r"--[\w-]+", usage)) >= set(INTERFACE["flags"][command])


def test_the_api_takes_and_returns_what_it_did():
    for name, released in INTERFACE["arguments"].items():
        today = inspect.signature(getattr(clef_fp8, name)).parameters.values()
        assert [[each.name, each.kind.name, repr(each.default)] for each in today][: len(released)] == released
    for name, released in INTERFACE["fields"].items():
        assert {field.name for field in dataclasses.fields(getattr(clef_fp8, name))} >= set(released)
