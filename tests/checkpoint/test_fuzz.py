"""Damaged headers, indexes, configs and manifests: an exit status and a sentence, never a traceback."""

import copy
import json
import os
import random

import formulas
import pytest
import safetensors
from checkpoints import INDEX, bell, convert, llama_tensors, read, save

from clef_fp8.base.errors import DamagedError
from clef_fp8.checkpoint.store import Folder

ODD_VALUES = [
    None, True, 0, -1, 1, 3, 1.5, 2**31, 2**64, 10**400, float("nan"), "", "x", "../x", "\ud800", "re:(", "F32", "U8",
    [], [[]], [0], [1, 2], [2**62, 2**62], ["x"], {}, {"a": None}, {"quant_method": "fp8"},
]  # fmt: skip


def places(node):
    keys = list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    for key in keys:
        yield node, key
        yield from places(node[key])


def mutate(document, chance):
    """The document as bytes, with one value replaced or removed, or a few bytes changed."""
    document = copy.deepcopy(document)
    if chance.random() < 0.75:
        node, key = chance.choice(list(places(document)))
        if chance.random() < 0.2:
            del node[key]
        else:
            node[key] = chance.choice(ODD_VALUES)
        return json.dumps(document).encode()
    data = bytearray(json.dumps(document).encode())
    start = chance.randrange(len(data))
    data[start : start + chance.randrange(3)] = chance.choice([b"", b" ", b"\0", b"\xff", b"0", b'"', b"{", b"]", b","])
    return bytes(data)


def test_the_header_reader_agrees_with_the_library_that_loads_the_bytes(tmp_path):
    header = {
        "__metadata__": {"format": "pt"},
        "b": {"dtype": "BF16", "shape": [2, 3], "data_offsets": [4, 16]},
        "a": {"dtype": "F32", "shape": [], "data_offsets": [0, 4]},
        "empty": {"dtype": "U8", "shape": [0, 5], "data_offsets": [16, 16]},
        "nibbles": {"dtype": "F4", "shape": [4], "data_offsets": [16, 18]},
    }
    chance, path, accepted = random.Random(0), tmp_path / "x.safetensors", 0
    for _ in range(3000):
        text = mutate(header, chance)
        length = chance.choice([0, len(text) + 1, 2**40, 2**64 - 1]) if chance.random() < 0.05 else len(text)
        data = length.to_bytes(8, "little") + text + chance.randbytes(chance.choice([18] * 18 + [17, 19]))
        path.write_bytes(data)
        try:
            expected = {name: (t["dtype"], tuple(t["shape"]), t["data"]) for name, t in safetensors.deserialize(data)}
        except safetensors.SafetensorError:
            with pytest.raises(DamagedError):
                Folder(tmp_path).header(path.name)
        else:
            tensors = Folder(tmp_path).header(path.name).tensors
            assert {t.name: (t.dtype, t.shape, data[t.offset : t.offset + t.size]) for t in tensors} == expected
            accepted += 1
    assert 100 < accepted < 2000


@pytest.fixture
def source(tmp_path):
    folder = save(tmp_path / "plain", llama_tensors(width=16), shards=2)
    options = ("--scheme", "fp8-block", "--block-size", 8, 8, "--max-shard-size", "1KB")
    return convert(folder, tmp_path / "source", *options, "--format", "compressed-tensors")


def assert_answers(result):
    assert result.status in (0, 1, 2)
    assert result.status == 0 or "error: " in result.err or "FAILED" in result.out


@pytest.mark.parametrize("name", ["config.json", INDEX])
def test_a_mutated_source_file_gets_an_answer(converter, source, name):
    chance, document, statuses = random.Random(1), read(source / name), set()
    for _ in range(300):
        (source / name).write_bytes(mutate(document, chance))
        assert_answers(result := converter("--src", source, "--dry-run"))
        statuses.add(result.status)
    assert statuses == {0, 2}


def test_a_mutated_manifest_gets_an_answer(converter, source, tmp_path):
    made = convert(source, tmp_path / "copy")
    chance, document, path, statuses = random.Random(2), read(made / "MANIFEST.json"), tmp_path / "fuzzed.json", set()
    document["scripts"] = {"api.py": "0" * 64}  # or most mutations would fall among the modules' hashes
    for _ in range(120):
        path.write_bytes(mutate(document, chance))
        for command in (
            ("--diff", path, made),
            ("--verify", made, "--manifest", path, "--src", source),
            ("--reproduce", path, "--src", source),
            ("--expect", path, "--src", source, "--dry-run"),
        ):
            assert_answers(result := converter(*command))
            statuses.add(result.status)
    assert statuses == {0, 1, 2}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"a":' * 65 + "1" + "}" * 65, "nested deeper than the limit, 64"),
        ("[" * 1_000_000, "nested deeper than the limit, 64"),
        ('{"files": {"a": "1", "a": "2"}}', "the key 'a' has two values"),
        ('{"a": ' + "9" * 100_000 + "}", "not valid JSON"),
        ("[]", "must hold a JSON object"),
        ("", "not valid JSON"),
    ],
    ids=["deep", "very deep", "conflict", "long number", "array", "empty"],
)
def test_limits_are_named(cli, tmp_path, text, words):
    (tmp_path / "x.json").write_text(text)
    assert words in cli("--diff", tmp_path / "x.json", tmp_path / "x.json").err


def test_an_oversized_file_is_refused_unread(cli, tmp_path):
    (tmp_path / "x.json").touch()
    os.truncate(tmp_path / "x.json", 2**40)
    assert "larger than the limit for a JSON file, 100MB" in cli("--diff", tmp_path / "x.json", tmp_path / "x.json").err


def test_a_pipe_in_the_source_does_not_hang(cli, tmp_path):
    folder = save(tmp_path / "source", {"x": bell(1, dtype=formulas.FP8)})
    os.mkfifo(folder / "pipe")
    assert "pipe: not a regular file" in cli("--src", folder, "--unverified", "--dry-run").err
