"""--suggest finds what is at fault, and its flags do what it measured."""

import shlex

import pytest
from compare_support import with_tensors

QUICK = ("--tokens", 400, "--context", 64, "--no-noise")


@pytest.mark.parametrize(
    ("family", "scheme", "tensor", "group"),
    [
        ("Llama 3", "int8", "1.self_attn.v_proj.weight_scale", "1.self_attn.q_proj/k_proj/v_proj"),
        ("Llama 3", "W4A16", "0.mlp.down_proj.weight_scale", "0.mlp.down_proj"),
        ("Llama 3", None, "1.mlp.up_proj.weight", "1.mlp.gate_proj/up_proj"),
        ("Mixtral", "int8", "1.block_sparse_moe.experts.1.w2.weight_scale", "1.block_sparse_moe.experts"),
    ],
)
def test_a_damaged_layer_is_ranked_first(compare, miniature, tmp_path, family, scheme, tensor, group):
    damaged = with_tensors(
        miniature(family, scheme), tmp_path / "c", lambda each: each[f"model.layers.{tensor}"].mul_(3)
    )
    _, result, _ = compare(miniature(family), damaged, *QUICK, "--suggest", "40%")
    assert result["suggestion"]["ranking"][0]["group"] == f"model.layers.{group}"
    assert result["suggestion"]["kl_after"] < result["suggestion"]["kl_before"] / 2


def test_the_estimate_is_near_the_measured_kl_of_a_last_layer(compare, miniature, tmp_path):
    """There a token's change reaches no other token, which is all that the estimate leaves out."""
    original = miniature("Llama 3")
    copy = with_tensors(original, tmp_path / "c", lambda each: each["model.layers.1.mlp.down_proj.weight"].mul_(1.1))
    _, result, _ = compare(original, copy, "--tokens", 2000, "--no-noise", "--suggest", "100%")
    [group] = result["suggestion"]["ranking"]
    assert group["kl_estimate"] == pytest.approx(result["kl_mean"], rel=0.2)
    assert result["suggestion"]["kl_after"] == 0


@pytest.mark.parametrize(("family", "share"), [("Llama 3", 25), ("Qwen3.5-MoE", 70)])
def test_the_flags_make_the_copy_that_was_measured(compare, converter, miniature, tmp_path, family, share):
    lines = [f'{{"text": "{word * 20}"}}\n' for word in ("seen ", "unseen, ", "also new. ")]
    (tmp_path / "all.jsonl").write_text("".join(lines))
    (tmp_path / "unseen.jsonl").write_text("".join(lines[1:]))
    original, copy = miniature(family), miniature(family, "MXFP8A16")
    _, result, said = compare(original, copy, "--text", tmp_path / "all.jsonl", "--suggest", share, "--no-noise")
    advice = result["suggestion"]
    [flags] = (shlex.split(line) for line in said.splitlines() if line.startswith("--ignore"))
    assert flags[1:] == result["suggested_ignore"]
    assert any(".experts" in flag.replace("\\", "") for flag in flags) == (family != "Llama 3")
    assert share / 200 < advice["kept_share"] <= share / 100

    converter("--src", original, "--dst", tmp_path / "new", "--scheme", "MXFP8A16", *flags).expect(0)
    _, followed, _ = compare(original, tmp_path / "new", "--text", tmp_path / "unseen.jsonl", "--no-noise")
    assert (followed["tokens"], followed["unmeasured"]) == (advice["measured_on"], [])
    assert followed["kl_mean"] == pytest.approx(advice["kl_after"], rel=0.005)
    assert advice["kl_after"] < advice["kl_before"]


def test_nothing_is_suggested_where_nothing_fits_or_differs(compare, miniature):
    original = miniature("Llama 3")
    for copy, words in (
        (miniature("Llama 3", "int8"), "The smallest group takes"),
        (original, "none to leave unquantized"),
    ):
        status, result, said = compare(original, copy, *QUICK, "--suggest", "1%")
        assert (status, result["suggested_ignore"]) == (0, [])
        assert words in said
