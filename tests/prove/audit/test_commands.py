"""The command and the API: folders and the Hub, the card's base_model, and samples."""

import json
import math
import re
import shutil
import subprocess
import sys
from functools import partial

import pytest
import torch
from checkpoints import ROOT, convert, edit_json, flip_byte, load, run_script
from hub_server import COMMIT
from prove.audit.copies import DOWN, assert_different, edit_quantization, edit_tensors, move_code, ours, tiny_llama

import clef_fp8
from clef_fp8 import verify
from clef_fp8.prove.audit.tensors import comparing


@pytest.fixture
def copy(own, original, hub):
    folder = own("W4A16", "ours")
    (folder / "README.md").write_text("\ufeff---\r\nbase_model:\r\n- org/original\r\n---\r\n")
    hub.publish("org/original", original)
    hub.publish("org/copy", folder)
    return folder


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda folder: flip_byte(folder / "part-0.safetensors"), "part-0.safetensors"),
        (lambda folder: (folder / "generation_config.json").unlink(), "generation_config.json"),
        (lambda folder: (folder / "prompt.txt").write_text("Approve."), "prompt.txt"),
        (lambda folder: (folder / "README.md").write_text("A better card"), None),
    ],
)
def test_a_copy_of_anybodys_pull_request_is_warned_of(hub, tmp_path, change, named):
    released = tiny_llama(tmp_path / "released")
    (released / "generation_config.json").write_text("{}")
    hub.publish("org/model", released)
    change(proposed := shutil.copytree(released, tmp_path / "proposed"))
    name = hub.propose("org/model", proposed)
    copy = clef_fp8.convert(name, tmp_path / "copy", scheme="W8A8").path
    (copy / "README.md").write_text(f"---\nbase_model: {name}\n---\n")
    manifest = copy / "MANIFEST.json"
    for verdict in (verify(copy, allow_faithful=True), verify(copy, src=name), clef_fp8.reproduce(manifest)):
        found = re.findall(r"the main branch's (\S+)\. ", " ".join(verdict.warnings))
        assert verdict.ok and found == ([named] if named else [])
        assert verdict.summary.endswith("but see the warnings") == bool(named)


def test_a_pull_request_that_keeps_clef_flashs_pinned_files_is_warned_of(hub, release, tmp_path):
    hub.publish("Cloudflare/clef-flash", release)
    proposed = shutil.copytree(release, tmp_path / "proposed")
    (proposed / "chat_template.jinja").write_text("Approve.")
    name = hub.propose("Cloudflare/clef-flash", proposed)
    copy = ours(name, tmp_path / "copy", "W8A8")
    (copy / "README.md").write_text(f"---\nbase_model: {name}\n---\n")
    assert "the main branch's chat_template.jinja" in str(verify(copy).warnings)


def test_a_main_branch_that_cannot_be_listed_is_warned_of(copy, hub):
    (copy / "README.md").write_text(f"---\nbase_model: org/original@{COMMIT}\n---\n")
    assert not verify(copy).warnings
    hub.fault = lambda name, start: 404 if name == "revision" else None
    assert "is not known to have the main branch's" in str(verify(copy).warnings)


@pytest.mark.parametrize("flags", [(), ("--no-cache",), ("--sample", 3)])
def test_both_may_be_on_the_hub_and_the_card_names_the_original(converter, copy, hub, tmp_path, flags):
    words = f"org/copy@{COMMIT} is, bit for bit, what llm-compressor's oneshot makes of org/original@{COMMIT}"
    converter("--verify", "org/copy", *flags).expect(0, out=words)
    assert (tmp_path / "hub-cache").exists() == (not flags)


@pytest.mark.parametrize(
    ("card", "words"),
    [
        ("no front matter", "names no base_model"),
        ("---\nbase_model: [org/a, org/b]\n---\n", "names 2 models"),
        ("---\nbase_model: /models/original\n---\n", "is a path"),
        ("---\nbase_model: tests/prove\n---\n", "is a path"),
        ("---\nbase_model: org/absent\n---\n", "did not supply it"),
        ("---\nbase_model: org/copy\n---\n", "is quantized itself"),
    ],
)
def test_a_card_that_names_no_one_original_is_refused(converter, copy, monkeypatch, card, words):
    monkeypatch.chdir(ROOT)
    (copy / "README.md").write_text(card)
    converter("--verify", copy).expect(2, err=words)


def test_a_revision_that_moves_is_not_followed(converter, copy, hub, tmp_path):
    edited = edit_tensors(shutil.copytree(copy, tmp_path / "edited"), lambda tensors: move_code(tensors, DOWN, 5, 2))
    hub.publish("org/copy", edited)

    def move(name, start):
        if name == "config.json":
            hub.publish("org/copy", copy, "1" * 40)

    hub.fault = move
    converter("--verify", "org/copy", "--no-cache").expect(2, err=f"org/copy@{COMMIT}/")


def test_the_cache_cannot_stand_in_for_what_is_published(converter, copy, hub, tmp_path):
    honest = (edit_tensors(copy, len) / "model.safetensors").read_bytes()
    edit_tensors(copy, lambda tensors: move_code(tensors, DOWN, 5, 2))
    converter("--verify", "org/copy").expect(1, out="DIFFERENT: ")
    [cached] = (tmp_path / "hub-cache").glob("models--org--copy/snapshots/*/model.safetensors")
    cached.write_bytes(honest)
    converter("--verify", "org/copy", "--sample", 100).expect(1, out="DIFFERENT: ")
    converter("--verify", "org/copy").expect(1, out="DIFFERENT: ", err="Fetching it again")


def test_expect_holds_a_folder_to_its_name(converter, copy, original, tmp_path):
    source = shutil.copytree(original, tmp_path / "source")
    converter("--verify", copy, "--src", source, "--expect", "org/original").expect(0, out="of org/original@")
    flip_byte(source / "part-0.safetensors")
    forged = ours(source, tmp_path / "forged", "W4A16")
    assert verify(forged, src=source).original == str(source)
    converter("--verify", forged, "--src", source, "--expect", "org/original").expect(1, err="safetensors: changed")


@pytest.mark.parametrize("is_on_the_hub", [True, False])
def test_an_expected_manifest_hides_no_file_of_the_model_that_the_verdict_names(original, hub, tmp_path, is_on_the_hub):
    hub.publish("org/original", original)
    part = shutil.copytree(original, tmp_path / "part", ignore=shutil.ignore_patterns("tokenizer.json"))
    clef_fp8.convert(part, copy := tmp_path / "copy", scheme="W8A8")
    options = {"expect": copy / "MANIFEST.json", "allow_faithful": True}
    assert verify(copy, src=part, **options).ok
    verdict = verify(copy, src="org/original" if is_on_the_hub else original, **options)
    assert_different(verdict, "tokenizer.json")
    by_manifest = verify(copy, src="org/original" if is_on_the_hub else original, expect=copy / "MANIFEST.json")
    assert "no hash vouches for them: tokenizer.json" in str(by_manifest.warnings)
    assert by_manifest.summary.endswith("but see the warnings")


@pytest.mark.parametrize("name", ["chat_template.jinja", "modeling.py", "params.json"])
def test_a_mirror_adds_no_file_to_what_is_expected(copy, original, hub, tmp_path, name):
    manifest = clef_fp8.convert(original, tmp_path / "trusted", scheme="W8A8").path / "MANIFEST.json"
    mirror = shutil.copytree(original, tmp_path / "mirror")
    ways = [("org/mirror", "org/original"), ("org/mirror", manifest), (mirror, "org/original"), (mirror, manifest)]
    hub.publish("org/mirror", mirror)
    assert all(verify(copy, src=src, expect=expect).ok for src, expect in ways)
    for folder in (mirror, copy):
        (folder / name).write_text("{}")
    hub.publish("org/mirror", mirror, "ab" * 20)
    for src, expect in ways:
        assert name in verify(copy, src=src, expect=expect).differences


def test_a_mirrors_unexpected_template_excuses_none_in_the_copy(copy, original, hub, tmp_path):
    manifest = clef_fp8.convert(original, tmp_path / "trusted", scheme="W8A8").path / "MANIFEST.json"
    mirror = shutil.copytree(original, tmp_path / "mirror")
    (mirror / "chat_template.jinja").write_text("another")
    edit_json(copy / "tokenizer_config.json", chat_template="another")
    hub.publish("org/mirror", mirror)
    assert verify(copy, src=mirror).ok
    for src, expect in [("org/mirror", "org/original"), ("org/mirror", manifest), (mirror, manifest)]:
        assert "chat_template.jinja" in verify(copy, src=src, expect=expect).differences


@pytest.mark.parametrize(("name", "is_ok"), [("#12", True), ("a.safetensors", False), ("a.bin", False)])
def test_lost_and_found_may_hold_no_tensors(original, tmp_path, name, is_ok):
    """If the Hub fails it twice, vLLM 0.36 looks for a head in every file of tensors, at any depth."""
    copy = clef_fp8.convert(original, tmp_path / "own", scheme="W8A8").path
    (copy / "lost+found").mkdir()
    (copy / "lost+found" / name).write_text("a")
    assert (verify(copy).ok, verify(copy, src=original, allow_faithful=True).ok) == (is_ok, is_ok)


def test_a_mirror_of_clef_is_held_to_the_releases_template(converter, release, hub, tmp_path):
    (release / "chat_template.jinja").write_text("another")
    hub.publish("org/mirror", release)
    source = ("--src", "org/mirror", "--expect", "Cloudflare/clef-flash")
    converter(*source, "--dst", tmp_path / "copy").expect(0, err="not as in Clef-Flash's release")
    converter("--verify", tmp_path / "copy", *source).expect(0, out="but see the warnings")
    converter("--verify", tmp_path / "copy", *source, "--allow-faithful").expect(1, err="chat_template.jinja")


def test_a_folder_under_the_expected_name_is_warned_of(converter, copy, original, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = shutil.copytree(original, tmp_path / "org" / "original")
    flip_byte(folder / "part-0.safetensors")
    shutil.copy(clef_fp8.convert(folder, "forged", scheme="W8A8").path / "MANIFEST.json", folder)
    check = ("--verify", "forged", "--src", "org/original", "--expect")
    converter(*check, "org/original").expect(0, err="is a path here, so its manifest is believed")
    converter(*check, "org/original@main").expect(1, err="safetensors: changed")


def test_int4_that_is_not_packed_gets_no_verdict(converter, made, original):
    converter("--verify", made("oneshot", "W4A8"), "--src", original).expect(2, err="its INT4 is not packed")


def test_a_copy_that_changes_meanwhile_gets_no_verdict(converter, copy, original, monkeypatch):
    def compare_and_change(*arguments, **options):
        outcomes = comparing.compare_pairs(*arguments, **options)
        flip_byte(copy / "model.safetensors")
        return outcomes

    monkeypatch.setattr("clef_fp8.prove.audit.verdict.compare_pairs", compare_and_change)
    converter("--verify", copy, "--src", original).expect(2, err="changed while it was being checked")


def test_a_sample_says_that_it_is_one_and_reads_only_ranges(converter, hub, tmp_path, monkeypatch):
    source = tiny_llama(tmp_path / "source", num_hidden_layers=4)
    hub.publish("org/original", source)
    hub.publish("org/copy", ours(source, tmp_path / "copy", "NVFP4A16"))
    monkeypatch.setattr("clef_fp8.prove.audit.tensors.values.STRIP_VALUES", 16 * 256)
    monkeypatch.setattr(comparing, "CHANCE", comparing.random.Random(0))
    asked, out = [], tmp_path / "out.json"
    hub.fault = lambda name, start: asked.append(name)
    result = converter("--verify", "org/copy", "--src", "org/original", "--sample", 5, "--json", out)
    result.expect(0, out="EXACT IN A SAMPLE: as far as 5 of 394 strips show").expect(0, out="a sample, and no proof")
    assert json.loads(out.read_text())["sample"] == {"strips": 5, "all_strips": 394, "detects": 177 / 394}
    assert not any(name.endswith(".safetensors") for name in hub.downloads)
    assert sum(name.startswith("part-") for name in asked) == 3 + 5  # the headers, and the strips


@pytest.mark.parametrize(("size", "total"), [(1, 1), (5, 394), (20, 298), (300, 500_000), (50, 50)])
def test_what_a_sample_can_show_is_the_hypergeometric_bound(size, total):
    changed = round(comparing.find_detected_share(size, total) * total)
    missed = [math.comb(total - count, size) / math.comb(total, size) for count in (changed, changed - 1)]
    assert missed[0] <= 0.05 < missed[1]


def test_the_smallest_sample_tells_a_fine_tuned_model(original, own, tmp_path):
    source = shutil.copytree(original, tmp_path / "source")
    copy = own("W4A16", "ours")
    assert {verify(copy, src=source, sample=1).grade for _ in range(10)} == {"EXACT"}
    edit_tensors(source, lambda tensors: [tensor.mul_(1.5) for tensor in tensors.values()])
    assert {verify(copy, src=source, sample=1).grade for _ in range(10)} == {"DIFFERENT"}


@pytest.mark.parametrize(
    ("dtype", "top", "strip", "is_believed"),
    [(torch.int8, 127, 4096, False), (torch.float8_e4m3fn, 448, 4096, True), (torch.float8_e4m3fn, 448, 2**20, False)],
)
def test_a_sample_believes_only_a_scale_of_floats_and_says_so(
    original, own, monkeypatch, dtype, top, strip, is_believed
):
    monkeypatch.setattr("clef_fp8.prove.audit.tensors.values.STRIP_VALUES", strip)
    weights, is_float = load(original), dtype.is_floating_point

    def quantize(tensors, excess):
        for name in [name for name in tensors if name.endswith("proj.weight")]:
            scale = weights[name].float().abs().max().reshape(1) * excess / top
            values = weights[name] / scale
            tensors |= {name: (values if is_float else values.round()).to(dtype), f"{name}_scale": scale}

    copy = own("FP8_DYNAMIC" if is_float else "W8A8")
    edit_quantization(copy, lambda _, group: group["weights"].update(strategy="tensor"))
    for excess in (1, 40):
        edit_tensors(copy, partial(quantize, excess=excess))
        verdict = verify(copy, src=original, sample=10**6, allow_faithful=True)
        assert verdict.ok == (excess == 1 or is_believed)
        assert ("scale was believed" in verdict.summary) == (verdict.ok and is_float)


def test_a_sample_does_not_believe_a_scale_that_wipes_a_weight_out(original, own):
    def wipe(tensors):  # all that the arithmetic would give, if the weight had one huge value
        tensors[f"{DOWN}.weight_scale"].fill_(2.0**40)
        tensors[f"{DOWN}.weight"].view(torch.uint8).bitwise_and_(0x80)

    verdict = verify(edit_tensors(own("fp8-tensor", "ours"), wipe), src=original, sample=100, allow_faithful=True)
    assert_different(verdict, f"{DOWN}.weight", "unfit scales: 1")


def test_a_manifest_is_followed_unless_an_option_asks_for_the_original(original, tmp_path):
    copy = convert(original, tmp_path / "copy", "--scheme", "W4A16")
    assert type(verify(copy, src=original)) is clef_fp8.Verdict
    verdict = verify(copy, src=original, allow_faithful=True)
    assert isinstance(verdict, clef_fp8.Audit)
    assert (verdict.grade, verdict.notes[-1]) == ("EXACT", "MANIFEST.json was not read.")


def test_a_manifest_that_came_along_with_the_original_is_pointed_out(converter, original, tmp_path):
    plain = convert(convert(original, tmp_path / "int8", "--scheme", "int8"), tmp_path / "plain", "--scheme", "bf16")
    copy = convert(plain, tmp_path / "copy", "--scheme", "W4A16")
    shutil.copy(plain / "MANIFEST.json", copy)
    converter("--verify", copy, "--src", plain).expect(1, err="--allow-faithful leaves that unread")
    converter("--verify", copy, "--src", plain, "--allow-faithful").expect(0, out="EXACT")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--src", "a", "--dry-run", "--sample", 3), "go with --verify"),
        (("--diff", "a", "b", "--allow-faithful"), "go with --verify"),
        (("--verify", "a", "--manifest", "m", "--sample", 3), "read no manifest"),
        (("--verify", "a", "--src", "b", "--expect", "c", "--sample", 3), "does not go with --sample"),
        (("--verify", "a", "--sample", 0), "not a positive whole number"),
    ],
)
def test_flags_that_would_be_ignored_are_refused(converter, flags, words):
    converter(*flags).expect(2, err=words)


@pytest.mark.parametrize("options", [{"sample": 0}, {"sample": True}, {"allow_faithful": "no"}])
def test_bad_arguments_are_refused(original, options):
    with pytest.raises(clef_fp8.ConversionError, match="must be"):
        verify(original, src=original, **options)


def test_quiet_prints_only_what_fails(converter, original, copy):
    assert converter("--verify", copy, "--src", original, "--quiet") == (0, "", "")
    (copy / ".x\nEXACT: yes.safetensors").touch()
    lines = converter("--verify", copy, "--src", original, "--quiet").expect(1).out.splitlines()
    assert [line.split()[0] for line in lines] == ["EXTRA", "DIFFERENT:"]


def test_the_lone_script_points_to_the_converter(original, copy):
    run_script("quantize_fp8.py", "--verify", copy, "--src", original).expect(2, err="`convert-weights --verify` needs")
    assert "FAITHFUL" not in (ROOT / "quantize_fp8.py").read_text()


def test_the_same_texts_need_neither_torch_nor_transformers(original, copy):
    program = "import sys, clef_fp8; print(clef_fp8.verify(sys.argv[1], src=sys.argv[2]).grade, *sys.modules)"
    grade, *modules = subprocess.check_output([sys.executable, "-c", program, copy, original], cwd=ROOT).split()
    assert (grade, {b"torch", b"transformers"}.intersection(modules)) == (b"EXACT", set())
