"""What the server can tell from a config alone: whether it can serve the release, and in how much memory."""

import subprocess
import sys

import pytest
from serve_support import ROOT

from clef_fp8.serve.memory import RUNTIME_BYTES, cache_bytes, memory_args, needed_bytes
from clef_fp8.serve.release import ServeError, check_config
from tools.make_standin import clef_config

GIB = 2**30
FLASH = clef_config("full")
FLASH_BYTES = 19_063_259_136  # the four shards and the head


def test_clef_flash_needs_24_gib():
    assert needed_bytes(FLASH, FLASH_BYTES) / GIB == pytest.approx(24.1, abs=0.05)
    assert needed_bytes(FLASH, FLASH_BYTES) - needed_bytes(FLASH, FLASH_BYTES - 7 * GIB) == 7 * GIB


def test_the_cache_holds_the_pages_that_vllm_counts_for_one_sequence():
    # vLLM 0.22.1 makes 8 pools of 528-token pages: 32 for attention, 3 for the linear layers' states, 1 spare.
    pages = 8 * (32 + 3 + 1) * 528 * 4096
    assert pages < cache_bytes(FLASH) < 2 * pages


def test_vllm_is_asked_for_what_the_model_needs_and_never_for_more_than_its_default():
    on_an_mi210 = memory_args(FLASH, FLASH_BYTES, 64 * GIB, {})
    asked = on_an_mi210["gpu_memory_utilization"] * 64 * GIB
    assert asked + RUNTIME_BYTES == pytest.approx(needed_bytes(FLASH, FLASH_BYTES))
    assert on_an_mi210["kv_cache_memory_bytes"] == cache_bytes(FLASH)
    assert memory_args(FLASH, FLASH_BYTES, 16 * GIB, {})["gpu_memory_utilization"] == 0.92
    assert memory_args(FLASH, FLASH_BYTES, None, {}) == {"kv_cache_memory_bytes": cache_bytes(FLASH)}


def test_the_users_share_and_length_are_not_overruled_by_our_cache():
    assert memory_args(FLASH, FLASH_BYTES, 64 * GIB, {"gpu_memory_utilization": 0.6}) == {}
    longer = memory_args(FLASH, FLASH_BYTES, 64 * GIB, {"max_model_len": 65_536})
    assert longer["kv_cache_memory_bytes"] > 3 * cache_bytes(FLASH)


@pytest.mark.parametrize(
    ("cause", "changes"),
    [
        ("model_type 'qwen3_omni_moe'", {"model_type": "qwen3_omni_moe"}),
        ("no valid vision_config", {"vision_config": None}),
        ("no valid text_config.head_dim", {"text_config": FLASH["text_config"] | {"head_dim": "256"}}),
        ("sets transformers_weights", {"transformers_weights": "other.safetensors"}),
        ("not one of the schemes", {"quantization_config": {"quant_method": "awq"}}),
    ],
)
def test_a_release_is_refused_from_its_config(cause, changes):
    check_config(FLASH, "Cloudflare/clef-flash")
    with pytest.raises(ServeError, match=cause) as refusal:
        check_config(FLASH | changes, "some/release")
    assert "some/release" in str(refusal.value)


def test_what_preflight_calls_imports_nothing_heavy():
    modules = ", ".join(f"clef_fp8.serve.{name}" for name in ("cli", "limits", "memory", "release"))
    program = f"import sys, {modules}; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True).split()
    assert not {"torch", "kserve", "numba", "xxhash", "filelock"} & set(imported)
