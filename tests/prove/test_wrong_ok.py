"""Ways in which a check could say OK of a copy that is not what the source gives."""

import json
import os
import random
import shutil
from unittest.mock import Mock

import formulas
import pytest
from checkpoints import (
    INDEX,
    ROOT,
    bell,
    convert,
    edit_json,
    flip_byte,
    hashes_of,
    llama_tensors,
    load,
    manifest_of,
    mend_manifest,
    quantize,
    read,
    run_script,
    save,
    sha256,
)
from safetensors.torch import save_file

from clef_fp8.base.jsonfile import encode_json
from clef_fp8.checkpoint import headers as checkpoint, store
from clef_fp8.checkpoint.clef import CLEF_FLASH
from clef_fp8.kernels import blocks
from clef_fp8.make import lookahead, stream, workdir
from clef_fp8.prove import check

DOWN = "model.layers.0.mlp.down_proj.weight"


@pytest.fixture
def source(tmp_path):
    folder = save(tmp_path / "source", llama_tensors(), shards=2)
    for name in ("tokenizer.json", "chat_template.jinja", "notes.txt"):
        (folder / name).write_text(f"this is {name}")
    return folder


@pytest.fixture
def copy(source, tmp_path):
    return quantize(source, tmp_path / "copy", "--max-shard-size", "80KB")


def add_file(folder, name, text="{}"):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(text)


def notes_of(result):
    return "\n".join(line for line in result.out.splitlines() if line.startswith("note"))


@pytest.mark.parametrize(
    ("hidden", "claimed"),
    [
        ("additional_chat_templates/tool_use.jinja", "additional_chat_templates/nowhere.bin"),
        ("head.pt", "head.pt"),
    ],
)
@pytest.mark.parametrize("command", ["--verify", "--reproduce"])
def test_a_false_size_cannot_pass_a_file_off_as_too_large(converter, tmp_path, hidden, claimed, command):
    source = save(tmp_path / "source", llama_tensors())
    copy = convert(source, tmp_path / "copy", "--scheme", "int8")
    add_file(source, hidden)
    inputs = manifest_of(copy)["inputs"] | {claimed: {"size": 10**12, "sha256": "0" * 64}}
    edit_json(copy / "MANIFEST.json", inputs=inputs)
    converter(command, copy, "--src", source).expect(1, out=f"does not read: {claimed}")


# ---- Output that depends on bytes read out of turn ----


@pytest.fixture
def split_fp8(tmp_path):
    """A weight in the larger shard, which is converted first, and its scale in the other."""
    codes, scales = formulas.fp8_block(bell(256, 256), (128, 128))
    tensors = {DOWN: codes, f"{DOWN}_scale_inv": scales, "a.bias": bell(8), "b.bias": bell(8, seed=1)}
    config = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    return save(tmp_path / "fp8", tensors, config, shards=2)


def scale_offset(folder):
    shard = store.Folder(folder).header("part-1.safetensors")
    return next(tensor.offset for tensor in shard.tensors if "scale" in tensor.name) + 2


@pytest.mark.parametrize("stop_after", [1, 2])
@pytest.mark.parametrize("damage", ["scale", "header"])
def test_output_that_depended_on_damaged_bytes_is_made_again(
    converter, split_fp8, tmp_path, monkeypatch, damage, stop_after
):
    right = convert(split_fp8, tmp_path / "right", "--scheme", "bf16")
    command = ("--src", split_fp8, "--dst", tmp_path / "copy", "--scheme", "bf16", "--expect", right, "--threads", 1)
    shard = split_fp8 / "part-1.safetensors"
    sound = shard.read_bytes()
    if damage == "scale":
        flip_byte(shard, scale_offset(split_fp8), 0x10)
    else:  # a header that is valid, and gives the output another layout
        shard.write_bytes(sound.replace(b'"BF16"', b' "F16"'))
    appended, append = [], workdir.WorkDir.append_to_journal

    def append_then_stop(work, entry):
        append(work, entry)
        appended.append(entry)
        if len(appended) > stop_after:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(workdir.WorkDir, "append_to_journal", append_then_stop)
        converter(*command).expect(130)
    assert appended[1].name == "part-0.safetensors"
    shard.write_bytes(sound)
    converter(*command, "--resume").expect(0)
    assert manifest_of(tmp_path / "copy")["files"] == manifest_of(right)["files"]


def lie_in_range_reads(monkeypatch, module, times):
    """As a network file system might: a read out of turn gives other bytes, and no time stamp moves."""
    left = [times]

    def read_range(*arguments):
        data = store.read_range(*arguments)
        left[0] -= 1
        if left[0] >= 0:
            data[2] ^= 0x10
        return data

    monkeypatch.setattr(module, "read_range", read_range)


def test_a_scale_that_was_misread_is_never_published(converter, split_fp8, tmp_path, monkeypatch):
    right = manifest_of(convert(split_fp8, tmp_path / "right"))["files"]
    lie_in_range_reads(monkeypatch, lookahead, times=1)
    assert manifest_of(convert(split_fp8, tmp_path / "once"))["files"] == right
    lie_in_range_reads(monkeypatch, lookahead, times=9)
    converter("--src", split_fp8, "--dst", tmp_path / "always").expect(1, err="changed during the run")


def test_a_first_pass_that_was_misread_is_never_published(converter, source, tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "MAX_STRIP_VALUES", 1000)
    lie_in_range_reads(monkeypatch, blocks, times=1)
    converter("--src", source, "--dst", tmp_path / "x", "--scheme", "fp8-tensor").expect(1, err="changed during")


def test_a_config_that_was_misread_is_never_published(converter, source, tmp_path, monkeypatch):
    lie_in_range_reads(monkeypatch, checkpoint, times=1)
    converter("--src", source, "--dst", tmp_path / "x").expect(1, err="config.json changed during the run")


# ---- Files that were added or changed ----


@pytest.mark.parametrize(
    "name",
    [
        "additional_chat_templates/default.jinja",
        "additional_chat_templates/.hidden.jinja",
        "parity-x.safetensors",
        ".hidden.safetensors",
        "__pycache__/joint_schema_model.cpython-311.pyc",
        "NOTICE/chat_template.jinja",
        "LICENSE.py",
        "tokenizer.model.v3.md",
        "results.json",
        "1_Pooling/report.md",
    ],
)
def test_an_added_file_is_extra(cli, copy, name):
    add_file(copy, name)
    cli("--verify", copy).expect(1, out=f"EXTRA    {name}\n")


@pytest.mark.parametrize(
    "make", [os.mkdir, os.mkfifo, lambda path: path.symlink_to("nowhere"), lambda path: path.symlink_to(".")]
)
def test_what_is_no_regular_file_is_extra_too(cli, source, copy, make):
    make(copy / "adapter_config.json")
    cli("--verify", copy).expect(1, out="EXTRA    adapter_config.json")
    cli("--verify", copy, "--src", source).expect(1, out="EXTRA    adapter_config.json")


def test_a_name_cannot_forge_a_line(cli, copy):
    add_file(copy, "x\nOK it matches")
    assert "\nOK" not in cli("--verify", copy).expect(1, out=r"x\nOK it matches").out


@pytest.mark.parametrize(
    "name", ["model.safetensors", "adapter_config.json", "modeling_llama.py", "quantize_fp8.py", INDEX, "recipe.yaml"]
)
def test_with_the_source_the_manifests_files_are_not_trusted(cli, source, copy, name):
    if (copy / name).exists():
        (copy / name).write_bytes((copy / name).read_bytes().replace(b"lm_head", b"lm_hexd"))
    else:
        save_file(load(copy), copy / name)
    mend_manifest(copy)
    cli("--verify", copy, "--src", source).expect(1, out=f" {name}: not ")


def test_a_change_in_a_shards_metadata_is_seen(cli, source, copy):
    shard = min(copy.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes().replace(b'"pt"', b'"tf"', 1))
    mend_manifest(copy)
    cli("--verify", copy, "--src", source).expect(1, out=f"DIFFERS  {shard.name}")


def test_a_copy_that_changes_while_it_is_checked_gets_no_verdict(cli, source, copy, monkeypatch):
    def stream_then_add(*arguments):
        add_file(copy, "adapter_config.json")
        return stream.stream_source(*arguments)

    monkeypatch.setattr(check, "stream_source", stream_then_add)
    cli("--verify", copy, "--src", source).expect(2, err="changed while it was being checked")


def test_a_file_that_appears_in_the_destination_stops_the_publication(cli, source, tmp_path, monkeypatch):
    publish = workdir.WorkDir.publish
    monkeypatch.setattr(
        workdir.WorkDir, "publish", lambda *given: add_file(tmp_path / "x", "adapter_config.json") or publish(*given)
    )
    cli("--src", source, "--dst", tmp_path / "x", "--unverified").expect(2, err="which the run did not write")


def test_a_report_may_have_any_name_unless_the_models_own_code_could_read_it(cli, source, copy, tmp_path):
    add_file(source, "modeling_x.py")
    with_code = quantize(source, tmp_path / "with-code")
    for folder in (copy, with_code):
        for name in ("report.md", "report-4k.json", "prompt.md", "prompt.png"):
            add_file(folder, name)
    cli("--verify", copy).expect(0)
    for options in ((), ("--src", source)):
        said = cli("--verify", with_code, *options).expect(1, out="EXTRA    prompt.md").out
        assert "report" not in said.replace(str(tmp_path), "")


def test_a_listed_file_is_checked_though_it_is_named_like_a_report(cli, source, tmp_path):
    add_file(source, "report.md")
    copy = quantize(source, tmp_path / "listed")
    (copy / "report.md").write_text("changed")
    cli("--verify", copy).expect(1, out="DIFFERS  report.md")
    mend_manifest(copy)
    cli("--verify", copy, "--src", source).expect(1, out="DIFFERS  report.md")


def test_what_people_must_add_to_publish_is_allowed(cli, source, copy):
    for name in ("LICENSE", "NOTICE", "LICENSE.txt", "Licence.md", "parity-report.md", ".git/config", ".cache/a/b"):
        add_file(copy, name)
    for script in ("quantize_fp8.py", "convert_weights.py", "parity.py"):
        shutil.copy(ROOT / script, copy)
    cli("--verify", copy).expect(0, out="same     quantize_fp8.py")
    cli("--verify", copy, "--src", source).expect(0)


@pytest.mark.parametrize("script", ["quantize_fp8.py", "convert_weights.py", "parity.py"])
def test_a_script_is_held_against_its_hash(cli, source, copy, script):
    (copy / script).write_bytes((ROOT / script).read_bytes() + b"print('OK')\n")
    cli("--verify", copy).expect(1, out=f"DIFFERS  {script}")
    cli("--verify", copy, "--src", source).expect(1, out=f"DIFFERS  {script}")
    edit_json(copy / "MANIFEST.json", scripts={script: sha256(copy / script)})
    assert f"{script} is the script that the manifest names, and not this release's" in cli("--verify", copy).out


@pytest.mark.parametrize(
    ("name", "text"),
    [("own.py", "from .parity import FACTOR"), ("tokenizer_config.json", '{"auto_map": ["parity.A"]}')],
)
def test_a_script_that_the_model_imports_is_not_excused(cli, source, tmp_path, name, text):
    (source / name).write_text(text)
    copy = tmp_path / "importing"
    cli("--src", source, "--dst", copy, "--unverified").expect(0)
    (copy / "parity.py").write_text("FACTOR = -1")
    edit_json(copy / "MANIFEST.json", scripts={"parity.py": sha256(copy / "parity.py")})
    for more in ((), ("--src", source)):
        cli("--verify", copy, *more).expect(1, out="a loader may run it")


def test_the_script_holds_its_own_name_against_its_hash(source, tmp_path):
    copy = tmp_path / "copy"
    run_script("quantize_fp8.py", "--src", source, "--dst", copy, "--unverified").expect(0)
    assert manifest_of(copy)["script_sha256"] == sha256(ROOT / "quantize_fp8.py")
    add_file(copy, "quantize_fp8.py", "print('OK')")
    run_script("quantize_fp8.py", "--verify", copy).expect(1, out="DIFFERS  quantize_fp8.py")


def test_the_notice_sends_nobody_to_code_in_the_folder(copy):
    notice = (copy / "QUANTIZATION.md").read_text()
    assert "python quantize_fp8.py" not in notice
    assert "code in the folder cannot vouch for it" in notice


# ---- Resuming a finished copy ----


def test_a_finished_copy_is_proven_from_the_source(cli, source, copy, tmp_path):
    flip_byte(min(copy.glob("*.safetensors")))
    mend_manifest(copy)
    forged = shutil.copy(copy / "MANIFEST.json", tmp_path / "forged.json")
    before = hashes_of(copy)
    for command in (("--unverified", "--max-shard-size", "80KB"), ("--reproduce", forged)):
        cli(*command, "--src", source, "--dst", copy, "--resume").expect(1, err="is not what the source gives")
    assert hashes_of(copy) == before


def test_a_reproduction_does_not_take_a_journals_word(cli, source, copy, tmp_path, monkeypatch):
    command = ("--reproduce", copy, "--src", source, "--dst", tmp_path / "again")
    with monkeypatch.context() as patch:
        patch.setattr(workdir.WorkDir, "publish", Mock(side_effect=KeyboardInterrupt))
        cli(*command).expect(130)
    streamed, file_stream = [], stream.FileStream
    monkeypatch.setattr(stream, "FileStream", lambda *given: streamed.append(given[1]) or file_stream(*given))
    cli(*command, "--resume").expect(0)
    assert sorted(streamed) == sorted(hashes_of(source))


# ---- What a manifest claims ----


@pytest.mark.parametrize("name", [CLEF_FLASH, "cloudflare/CLEF-FLASH", CLEF_FLASH[:30]])
@pytest.mark.parametrize("key", ["source", "source_claim"])
def test_a_false_claim_to_be_clef_flash_is_refused(cli, source, copy, tmp_path, key, name):
    edit_json(copy / "MANIFEST.json", **{key: name})
    for command in (
        ("--verify", copy),
        ("--verify", copy, "--src", source),
        ("--reproduce", copy, "--src", source),
        ("--diff", copy, copy),
        ("--src", source, "--dst", tmp_path / "again", "--expect", copy),
        ("--src", source, "--dst", copy, "--unverified", "--max-shard-size", "80KB", "--resume"),
    ):
        cli(*command).expect(1, err=f"is not {CLEF_FLASH}, as it claims")


def test_clefs_small_files_are_held_to_our_hashes_and_not_the_manifests(cli, release, tmp_path):
    flip_byte(release / "joint_schema_model.py")
    copy = quantize(release, tmp_path / "copy")
    manifest = manifest_of(copy)
    for listing in ("inputs", "files"):
        del manifest[listing]["banner.png"]
    (copy / "banner.png").unlink()
    edit_json(copy / "MANIFEST.json", **manifest | {"source": CLEF_FLASH})
    cli("--verify", copy, "--src", release).expect(1, err="joint_schema_model.py: changed")


def test_any_other_name_is_printed_and_recorded_as_a_claim(cli, source, copy, tmp_path):
    edit_json(copy / "MANIFEST.json", source="org/famous@abc", source_check="hub")
    cli("--verify", copy).expect(0, out="The source, the recipe and the figures are the manifest's claims")
    cli("--verify", copy, "--src", source).expect(0, out="org/famous@abc is the manifest's claim")
    for number, flag in enumerate(("--reproduce", "--expect")):
        again = tmp_path / str(number)
        cli(flag, copy, "--src", source, "--dst", again).expect(0, out="(manifest, claimed to be org/famous@abc)")
        recorded = {key: manifest_of(again)[key] for key in ("source", "source_claim", "source_check")}
        assert recorded == {"source": None, "source_claim": "org/famous@abc", "source_check": "manifest"}


def test_a_name_on_the_hub_is_checked_against_the_hubs_hashes(cli, published, tmp_path):
    """Even if the cache agrees with the manifest."""
    cli("--src", "org/model", "--dst", tmp_path / "copy").expect(0)
    snapshot = tmp_path / cli("--src", "org/model", "--download-only").out.strip()
    flip_byte(snapshot / "part-0.safetensors")
    forged = quantize(snapshot, tmp_path / "forged")
    edit_json(forged / "MANIFEST.json", source=manifest_of(tmp_path / "copy")["source"])
    cli("--reproduce", forged).expect(1, err="part-0.safetensors: changed")


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("recipe", {"scheme": "FP8_DYNAMIC"}),
        ("converted_weights", 8),
        ("fp8_weights", 8),
        ("relative_error_mean", 0.0001),
        ("relative_error_max", 0.0001),
        ("relative_error_mean", "left out"),
        ("worst_weight", "none"),
    ],
)
def test_an_edited_figure_gets_a_note(cli, source, copy, tmp_path, key, value):
    honest = shutil.copy(copy / "MANIFEST.json", tmp_path / "honest.json")
    manifest = manifest_of(copy) | {key: value}
    (copy / "MANIFEST.json").write_text(json.dumps({k: v for k, v in manifest.items() if v != "left out"}))
    for command in (
        ("--verify", copy, "--src", source),
        ("--reproduce", copy, "--src", source),
        ("--diff", honest, copy),
    ):
        assert f"{key}: " in notes_of(cli(*command).expect(0))
    resumed = cli("--src", source, "--dst", copy, "--unverified", "--max-shard-size", "80KB", "--resume")
    resumed.expect(0, err=f"{key}: ", out="Relative error: mean 2.6")


def drop_everywhere(copy, name):
    manifest = manifest_of(copy)
    del manifest["inputs"][name], manifest["files"][name]
    manifest["decisions"]["copied"].remove(name)
    edit_json(copy / "MANIFEST.json", **manifest)
    (copy / name).unlink()


@pytest.mark.parametrize("on_the_hub", [False, True])
def test_a_file_that_is_dropped_from_inputs_and_files_is_named(cli, hub, source, copy, on_the_hub):
    hub.publish("org/model", source)
    src = "org/model" if on_the_hub else source
    drop_everywhere(copy, "notes.txt")
    assert "notes.txt" in notes_of(cli("--verify", copy, "--src", src).expect(0))
    drop_everywhere(copy, "chat_template.jinja")
    assert "chat_template.jinja" in notes_of(cli("--reproduce", copy, "--src", src).expect(1 if on_the_hub else 0))
    cli("--verify", copy, "--src", src).expect(1, out="MISSING  chat_template.jinja")


# ---- Every way to alter a folder ----

LOADED_NAMES = [
    "adapter_config.json", "adapter_model.safetensors", "model.safetensors", "pytorch_model.bin", "modeling_x.py",
    "consolidated.safetensors", "additional_chat_templates/tool.jinja", "generation_config.json", "tokenizer.model",
    "hf_quant_config.json", "1_Pooling/config.json", "parity-x.safetensors", "parity.json/x.jinja", "params.json",
]  # fmt: skip
UNLOADED_NAMES = ["README.md", "LICENSE", "NOTICE", ".gitattributes", "parity-report.json", ".git/HEAD"]
UNREAD = {*UNLOADED_NAMES, ".git", "MANIFEST.json"}


def alter(copy, chance):
    files = sorted(path for path in copy.iterdir() if path.is_file() and path.name not in UNREAD)
    path, other = chance.sample(files, 2)
    data = path.read_bytes()
    place, new_name = chance.randrange(len(data)), copy / chance.choice(LOADED_NAMES)

    def replace_with(make):
        path.unlink()
        make()

    def swap():
        path.write_bytes(other.read_bytes())
        other.write_bytes(data)

    def move_behind_a_link():
        path.symlink_to(shutil.move(path, copy.with_name(f"elsewhere-{chance.random()}")))

    def edit_text():
        name = chance.choice(["config.json", INDEX])
        edit_json(copy / name, **{chance.choice([*read(copy / name), "auto_map"]): chance.choice([None, {}, 1])})

    chance.choice(
        [
            lambda: flip_byte(path, place, 1 << chance.randrange(8)),
            lambda: flip_byte(path, place % 200),
            lambda: path.write_bytes(data[:place]),
            lambda: path.write_bytes(data + chance.choice([b" ", b"\0", data])),
            lambda: path.write_bytes(data),
            path.unlink,
            lambda: path.rename(copy / new_name.name),
            lambda: add_file(copy, new_name.relative_to(copy)),
            lambda: add_file(copy, chance.choice(UNLOADED_NAMES)),
            lambda: path.chmod(0o400),
            lambda: replace_with(path.mkdir),
            lambda: replace_with(lambda: os.mkfifo(path)),
            lambda: replace_with(lambda: path.symlink_to(other)),
            lambda: replace_with(lambda: path.symlink_to("nowhere")),
            swap,
            move_behind_a_link,
            edit_text,
        ]
    )()


def what_loaders_see(folder):
    paths = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*")}
    return {name: path.is_file() and path.read_bytes() for name, path in paths.items() if name not in UNREAD}


@pytest.mark.parametrize("options", [(), ("--scheme", "int8")], ids=["recipe", "int8"])
def test_verify_with_the_source_passes_only_if_nothing_that_a_loader_reads_changed(converter, tmp_path, options):
    source = save(tmp_path / "source", llama_tensors(width=16), shards=2)
    for name in ("tokenizer.json", "chat_template.jinja", "modeling_llama.py"):
        (source / name).write_text(f"this is {name}")
    if options:
        honest = convert(source, tmp_path / "honest", *options, "--max-shard-size", "1KB")
    else:
        honest = quantize(source, tmp_path / "honest", "--block-size", 8, 8, "--max-shard-size", "1KB")
    chance, copy, verdicts = random.Random(0), tmp_path / "copy", []
    for trial in range(170):
        shutil.copytree(honest, copy)
        alter(copy, chance)
        mending = chance.choice(["none", "files", "files and inputs"])
        if mending != "none":
            mend_manifest(copy)
        if mending == "files and inputs":
            manifest = manifest_of(copy)
            gone = manifest_of(honest)["files"].keys() - manifest["files"].keys() - {"config.json", INDEX}
            edit_json(copy / "MANIFEST.json", inputs={k: v for k, v in manifest["inputs"].items() if k not in gone})
        unchanged = what_loaders_see(copy) == what_loaders_see(honest)
        result = converter("--verify", copy, "--src", source)
        if "except for QUANTIZATION.md" in result.out and result.status == 0:  # advice, which no loader reads
            advice = {"QUANTIZATION.md": None}
            assert mending != "none" and what_loaders_see(copy) | advice == what_loaders_see(honest) | advice
        else:
            assert result.status == (0 if unchanged else 1), (trial, mending, result)
        verdicts.append(unchanged)
        shutil.rmtree(copy)
    assert 20 < sum(verdicts) < 85


@pytest.mark.parametrize(("scheme", "is_misread"), [("fp8-tensor", True), ("int8", False)])
def test_a_proof_repeats_what_an_engine_misreads(converter, tmp_path, scheme, is_misread):
    source = save(tmp_path / "source", llama_tensors(), {"model_type": "llama", "dtype": "bfloat16"})
    copy = convert(source, tmp_path / "copy", "--scheme", scheme)
    for command in ("--verify", "--reproduce"):
        result = converter(command, copy, "--src", source).expect(0)
        assert ("loads wrong weights" in result.out + result.err) == is_misread
        assert result.out.endswith("but see the warnings\n") == is_misread


def test_a_config_is_not_the_same_as_its_text(cli, source, copy):
    settings = read(copy / "config.json")["quantization_config"]
    text = encode_json(settings | {"ignore": sorted(settings["ignore"])}, sort_keys=True).decode()
    (copy / "config.json").write_bytes(encode_json(read(copy / "config.json") | {"quantization_config": text}))
    mend_manifest(copy)
    cli("--verify", copy, "--src", source).expect(1, out="config.json: not what the source gives")


def test_old_rules_read_no_calibration_file(converter, source, tmp_path):
    copy = convert(source, tmp_path / "copy", "--scheme", "W8A16")
    edit_json(copy / "MANIFEST.json", rules=2, options=manifest_of(copy)["options"] | {"calibration": str(source)})
    converter("--verify", copy, "--src", source).expect(2, err="the rules 2 had none")
