"""Straight from a Hub that cuts, stalls, corrupts, throttles and ignores Range; its cache; and published copies."""

import gc
import itertools
import logging
import os
import shutil
import threading
from collections import Counter

import huggingface_hub.constants
import pytest
from checkpoints import convert, flip_byte, llama_tensors, manifest_of, mend_manifest, quantize, read, save
from hub_server import COMMIT

from clef_fp8.base import disk
from clef_fp8.checkpoint.clef import CLEF_FLASH, CLEF_FLASH_REVISION
from clef_fp8.checkpoint.tensors import Tensor
from tools.make_standin import write_checkpoint

SHARD = "part-1.safetensors"


@pytest.fixture
def published(hub, tmp_path):
    """Its shards are larger than one read of a header, and than one block of a download."""
    folder = save(tmp_path / "published", llama_tensors(width=512), shards=4)
    for name in ("tokenizer.json", "merges.txt"):
        (folder / name).write_text(f"this is {name}")
    hub.publish("org/model", folder)
    return folder


@pytest.fixture
def right(published, tmp_path):
    return manifest_of(quantize(published, tmp_path / "right"))["files"]


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "hub-cache"


@pytest.fixture
def run(cli, published, tmp_path):
    return lambda *options: cli("--src", "org/model", "--dst", tmp_path / "copy", *options)


@pytest.fixture
def snapshot(cli, published, hub, tmp_path):
    folder = tmp_path / cli("--src", "org/model", "--download-only").expect(0).out.strip()
    hub.downloads.clear()
    return folder


def fail_first(hub, name, fault, times=1, header=False):
    """Spoil the first requests for a file's header, or else for its stream. Returns the start of each request."""
    starts = []

    def choose(asked, start):
        if asked == name and (start == 0) == header:
            starts.append(start or 0)
            return fault if len(starts) <= times else None

    hub.fault = choose
    return starts


def test_no_cache_stores_nothing_in_any_command(cli, run, right, cache, tmp_path):
    copy = tmp_path / "copy"
    run("--no-cache").expect(0)
    assert manifest_of(copy)["files"] == right
    assert manifest_of(copy)["source"] == f"org/model@{COMMIT}"
    run("--no-cache", "--resume").expect(0, out="is what the source gives")
    cli("--reproduce", copy, "--no-cache").expect(0)
    cli("--verify", copy, "--src", "org/model", "--no-cache").expect(0)
    assert not cache.exists()


@pytest.mark.parametrize("scheme", ["int8", "bf16"])
def test_scales_in_other_shards_are_fetched_by_range(converter, hub, published, tmp_path, scheme):
    fp8 = convert(published, tmp_path / "fp8", "--scheme", "fp8-block", "--max-shard-size", 512 * 512)
    hub.publish("org/fp8", fp8)
    right = manifest_of(convert(fp8, tmp_path / "right", "--scheme", scheme))["files"]
    copy = convert("org/fp8", tmp_path / "copy", "--scheme", scheme, "--no-cache", "--expect", fp8 / "MANIFEST.json")
    assert manifest_of(copy)["files"] == right


def test_several_files_arrive_at_once(run, hub):
    together = threading.Barrier(4, timeout=20)

    def wait_for_the_others(name, start):
        if name.startswith("part-") and start is None:
            together.wait()

    hub.fault = wait_for_the_others
    huggingface_hub.constants.HF_HUB_DOWNLOAD_TIMEOUT = 20  # the fixture puts it back
    run("--no-cache", "--threads", 1).expect(0)
    assert not together.broken


@pytest.mark.parametrize("fault", ["cut", "stall"])
def test_a_broken_connection_carries_on_from_its_offset(run, hub, right, tmp_path, fault):
    starts = fail_first(hub, SHARD, fault, times=2)
    run("--no-cache").expect(0)
    assert manifest_of(tmp_path / "copy")["files"] == right
    assert starts[0] == 0 < starts[1] < starts[2]


@pytest.mark.parametrize("name", ["revision", "tree", "config.json", SHARD])
@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_hub_is_asked_again(run, hub, right, tmp_path, name, status):
    left = Counter({name: 3})

    def busy(asked, start):
        left[asked] -= 1
        return status if left[asked] >= 0 else None

    hub.fault = busy
    run("--no-cache").expect(0)
    assert len(hub.pauses) == 3 and (min(hub.pauses) >= 200) == (status == 429)
    assert manifest_of(tmp_path / "copy")["files"] == right


def test_the_limit_is_waited_out_with_a_line_that_says_why(run, hub, right, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("huggingface_hub"), "propagate", True)
    hub.allowed = 7
    run("--no-cache").expect(0)
    assert min(hub.pauses) >= 290 and "Rate limited. Waiting 291" in caplog.text
    assert manifest_of(tmp_path / "copy")["files"] == right
    hub.fault = lambda name, start: 429
    run("--dry-run", "--resume").expect(2, err="its limit on requests is reached")


@pytest.mark.parametrize("flags", [(), ("--allow-faithful",)])
def test_a_reply_with_another_range_is_no_verdict(converter, hub, published, tmp_path, flags):
    hub.publish("org/copy", convert(published, tmp_path / "copy", "--scheme", "W8A8"))
    hub.fault = lambda name, start: "shift"
    converter("--verify", "org/copy", "--src", "org/model", "--no-cache", *flags).expect(2, err="Content-Range")


@pytest.fixture
def replies(monkeypatch):
    """Every reply that the client gets, while the garbage collector closes none."""
    hooks, seen = huggingface_hub.get_session().event_hooks, []
    monkeypatch.setitem(hooks, "response", [*hooks["response"], seen.append])
    gc.disable()
    yield seen
    gc.enable()


@pytest.mark.parametrize("flags", [(), ("--allow-faithful",), ("--sample", 3)])
def test_a_failure_leaves_no_connection_open(converter, hub, published, tmp_path, replies, flags):
    """The collector would close it later, perhaps inside the lock of the client's pool, which is a deadlock."""
    hub.publish("org/copy", convert(published, tmp_path / "copy", "--scheme", "W8A8"))
    arguments = "--verify", "org/copy", "--src", "org/model", "--no-cache", *flags
    converter(*arguments).expect(0)
    for last in range(0, hub.requests, 2):  # the first request that fails
        count = itertools.count(-last)
        hub.fault = lambda name, start, count=count: 403 if next(count) >= 0 else None
        converter(*arguments)
        assert [reply.url for reply in replies if not reply.is_closed] == []
    assert sum(reply.status_code == 403 for reply in replies) >= 10


def test_the_clients_session_is_used_and_netrc_does_not_replace_the_token(run, hub, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("default login someone password else")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    session, seen = huggingface_hub.get_session(), []
    monkeypatch.setitem(session.event_hooks, "request", [*session.event_hooks["request"], seen.append])
    run("--no-cache").expect(0)
    assert hub.tokens == {"Bearer hf_secret"}
    assert sum("/resolve/" in str(request.url) for request in seen) == hub.requests > 4


@pytest.mark.parametrize("scheme", ["NVFP4A16", "fp8-tensor", "int8"])
def test_requests_grow_with_the_files_and_not_with_the_weights(converter, hub, tmp_path, scheme):
    experts = 834 if os.environ.get("CLEF_PRESETS") == "all" else 20  # the first gives 20,000 weights
    names = (f"model.layers.{n // experts}.mlp.experts.{n % experts}" for n in range(8 * experts))
    tensors = [Tensor(f"{name}.{x}_proj.weight", "BF16", (32, 128)) for name in names for x in ("gate", "up", "down")]
    size = sum(tensor.size for tensor in tensors)
    write_checkpoint(tmp_path / "source", {"model_type": "qwen3_moe"}, tensors, size // 4)
    hub.publish("org/model", tmp_path / "source")
    copy = convert("org/model", tmp_path / "copy", "--scheme", scheme, "--no-cache", "--max-shard-size", size // 8)
    hub.publish("org/copy", copy)
    for flags in ((), ("--allow-faithful",)):
        converter("--verify", "org/copy", "--src", "org/model", "--no-cache", *flags).expect(0)
    hub.publish("org/copy", convert("org/copy", tmp_path / "back", "--scheme", "bf16", "--no-cache"))
    print(f"{len(tensors):,} weights: {hub.requests} requests")
    assert hub.requests < (1000 if experts > 20 else 250)


def test_a_hub_that_ignores_range_gives_the_right_bytes(run, hub, right, tmp_path):
    hub.ignores_range = True
    fail_first(hub, SHARD, "cut")
    run("--no-cache").expect(0)
    assert manifest_of(tmp_path / "copy")["files"] == right


@pytest.mark.parametrize("name", [SHARD, "config.json", "merges.txt"])
def test_a_file_that_arrives_corrupt_is_fetched_again(run, hub, right, tmp_path, name):
    fail_first(hub, name, "corrupt")
    run("--no-cache").expect(0)
    assert manifest_of(tmp_path / "copy")["files"] == right


@pytest.mark.parametrize(("fault", "status", "words"), [("corrupt", 1, "changed"), (500, 2, "did not supply it")])
def test_a_file_that_never_arrives_costs_that_file_only(run, hub, right, tmp_path, fault, status, words):
    name = "tokenizer.json"  # the smallest, and so the last
    fail_first(hub, name, fault, times=99)
    result = run("--no-cache", "--threads", 1).expect(status, err=words)
    assert name in result.err
    hub.fault = lambda *_: None
    hub.downloads.clear()
    run("--no-cache", "--resume").expect(0)
    assert manifest_of(tmp_path / "copy")["files"] == right
    if fault == "corrupt":  # the other failure ends the run at once, with files still under way
        assert not any(each.startswith("part-") for each in hub.downloads)


def test_advice_names_the_real_repository_and_file(cli, published, tmp_path):
    folder = shutil.copytree(published, tmp_path / "my folder")
    flip_byte(folder / SHARD)
    advice = f"hf download org/model {SHARD} --revision {COMMIT} --force-download --local-dir '{folder}'"
    cli("--src", folder, "--dst", tmp_path / "copy", "--expect", "org/model").expect(1, err=advice)


def test_the_token_is_the_one_that_huggingface_hub_would_send(run, hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    result = run("--no-cache").expect(0)
    assert hub.tokens == {"Bearer hf_secret"}
    assert "hf_secret" not in result.out + result.err


def test_a_gated_model_says_to_log_in_at_once(run, hub):
    hub.fault = lambda name, start: "mask"
    run().expect(2, err="hf auth login")
    assert not hub.downloads


def test_no_cache_is_chosen_with_a_word_when_the_cache_has_no_room(run, right, cache, tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "free_disk", lambda path: 3_000_000)  # for the copy alone
    run().expect(0, err="as with --no-cache")
    assert manifest_of(tmp_path / "copy")["files"] == right
    assert not cache.exists()


def test_a_source_that_would_be_refused_is_not_downloaded(run, hub, cache):
    run("--block-size", 100, 100).expect(2, err="No weight fits")
    assert not cache.exists()
    assert not any(name.startswith("part-") for name in hub.downloads)


def test_the_dry_run_counts_what_the_cache_lacks(run, snapshot, published, tmp_path):
    (snapshot / SHARD).unlink()
    run("--dry-run", "--json", tmp_path / "plan.json").expect(0, out="Download: ")
    assert read(tmp_path / "plan.json")["download_bytes"] == (published / SHARD).stat().st_size


def test_files_that_are_cached_are_used(run, hub, snapshot):
    (snapshot / SHARD).unlink()
    run("--no-cache").expect(0)
    assert hub.downloads == {SHARD}


@pytest.mark.parametrize(("name", "offset"), [(SHARD, -1), (SHARD, 10), ("config.json", 5), ("tokenizer.json", 0)])
def test_a_corrupt_cached_file_is_fetched_again(cli, run, hub, snapshot, published, right, tmp_path, name, offset):
    for command in (run, lambda: cli("--src", "org/model", "--download-only")):
        flip_byte(snapshot / name, offset)
        command().expect(0, err="Fetching it again")
        assert (snapshot / name).read_bytes() == (published / name).read_bytes()
    assert hub.downloads == {name}
    assert manifest_of(tmp_path / "copy")["files"] == right


def test_a_corrupt_cached_file_does_not_fail_an_honest_copy(cli, run, snapshot, tmp_path):
    run().expect(0)
    flip_byte(snapshot / SHARD, -1, 0x04)
    cli("--verify", tmp_path / "copy", "--src", "org/model").expect(0, err="Fetching it again")


def test_download_only_does_not_pass_a_file_that_stays_corrupt(cli, hub, published):
    fail_first(hub, SHARD, "corrupt", times=99)
    cli("--src", "org/model", "--download-only").expect(1, err=f"{SHARD}: changed")


@pytest.mark.parametrize("how", ["offline", "down"])
def test_a_full_cache_needs_no_hub(cli, run, hub, release, snapshot, tmp_path, monkeypatch, how):
    hub.publish("Cloudflare/clef-flash", release, commit=CLEF_FLASH_REVISION)
    run().expect(0)
    cli("--src", "Cloudflare/clef-flash", "--dst", tmp_path / "online").expect(0)
    if how == "offline":
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    hub.fault = lambda *_: 503

    cli("--src", "Cloudflare/clef-flash", "--dst", tmp_path / "clef").expect(0, out=f"{CLEF_FLASH} (pinned)")
    assert manifest_of(tmp_path / "clef")["files"] == manifest_of(tmp_path / "online")["files"]
    cli("--reproduce", tmp_path / "clef").expect(0)
    result = cli("--reproduce", tmp_path / "copy").expect(0, out="is the manifest's claim", err="may lack some of them")
    assert result.out.endswith("but see the warnings\n")
    flip_byte(snapshot / SHARD)
    cli("--reproduce", tmp_path / "copy").expect(1, err=f"{SHARD}: changed")
    (snapshot / SHARD).unlink()
    cli("--reproduce", tmp_path / "copy").expect(2, err="org/model")


def test_a_published_copy_is_verified_without_its_weights(cli, run, hub, cache, tmp_path):
    copy = tmp_path / "copy"
    run("--no-cache").expect(0)
    (copy / ".gitattributes").touch()
    hub.publish("org/copy", copy)
    hub.downloads.clear()
    cli("--verify", "org/copy").expect(0, out=f"OK: org/copy@{COMMIT} matches")
    assert "model.safetensors" not in hub.downloads
    for name in ("model.safetensors", "config.json"):
        flip_byte(copy / name)
        cli("--verify", "org/copy").expect(1, out=f"DIFFERS  {name}")
        flip_byte(copy / name)
    (copy / "additional_chat_templates").mkdir()
    (copy / "additional_chat_templates/default.jinja").touch()
    cli("--verify", "org/copy").expect(1, out="EXTRA    additional_chat_templates/default.jinja")
    cli("--verify", "org/model").expect(2, err="MANIFEST.json, so the copy is unfinished or not ours")


@pytest.mark.parametrize("options", [(), ("--no-cache",)])
def test_a_published_copy_is_proven_from_its_source(cli, run, hub, cache, tmp_path, options):
    copy = tmp_path / "copy"
    run().expect(0)
    hub.publish("org/copy", copy)
    cli("--verify", "org/copy", "--src", "org/model", *options).expect(0)
    honest = (copy / "model.safetensors").read_bytes()
    flip_byte(copy / "model.safetensors")
    mend_manifest(copy)
    hub.publish("org/forged", copy)
    cli("--verify", "org/forged", "--src", "org/model", *options).expect(1, out="other values")
    for cached in cache.glob("*forged/snapshots/*/model.safetensors"):  # it must not answer for what is published
        cached.write_bytes(honest)
    cli("--verify", "org/forged", "--src", "org/model", *options).expect(1, out="other values")
