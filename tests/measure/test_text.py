"""Reading --text, and cutting passages."""

import codecs
import json
import tracemalloc

import pytest
import transformers
from compare_support import save_tokenizer
from markdown_it import MarkdownIt

from clef_fp8.base.errors import ConversionError
from clef_fp8.measure import text
from clef_fp8.measure.text import built_in_documents, cut_passages, read_documents

CHAT = [{"role": "user", "content": "Où?\u2028"}, {"role": "assistant", "content": "Ici."}]
RENDERED = "<s>[user] Où?\u2028</s>[assistant] Ici.</s>"
LINE = json.dumps({"messages": CHAT}, ensure_ascii=False)
RECORDS = [{"id": 1.5, "messages": CHAT}, {"text": "b", "rated": True}]


@pytest.fixture
def tokenizer(tmp_path):
    save_tokenizer(tmp_path / "tokenizer")
    return transformers.AutoTokenizer.from_pretrained(tmp_path / "tokenizer")


@pytest.fixture
def read(tmp_path, tokenizer):
    def run(name, data, budget=1000, context=100):
        (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
        passages = cut_passages(read_documents(tmp_path / name, budget), tokenizer, budget, context)
        return [tokenizer.decode(list(passage.tokens)) for passage in passages]

    return run


@pytest.mark.parametrize(
    ("name", "data", "expected"),
    [
        ("a.txt", "né\nici", ["<s>né\nici"]),
        ("a.txt", codecs.BOM_UTF8 + "né\r\nici".encode(), ["<s>né\nici"]),
        ("a.txt", "né\r\nici".encode("utf-16"), ["<s>né\nici"]),
        ("a.txt", "[1] A footnote", ["<s>[1] A footnote"]),
        ("a.jsonl", f'{LINE}\r\n\r\n\ufeff{{"text": "b", "id": 1}}', [RENDERED, "<s>b"]),
        ("a.txt", LINE, [RENDERED]),
        ("a.jsonl", f"{json.dumps(CHAT)}\n{json.dumps(CHAT[:1])}", [RENDERED, "<s>[user] Où?\u2028</s>"]),
        ("a.json", json.dumps(CHAT, indent=2), [RENDERED]),
        ("a.json", json.dumps({"messages": CHAT}, indent=2), [RENDERED]),
        ("a.json", json.dumps(RECORDS), [RENDERED, "<s>b"]),
        ("a.json", json.dumps([CHAT]) + json.dumps(RECORDS[1:]), [RENDERED, "<s>b"]),
        ("a.txt", json.dumps(RECORDS, indent=2).encode("utf-16"), [RENDERED, "<s>b"]),
        ("a.txt", json.dumps([CHAT], indent=2), [RENDERED]),
    ],
)
def test_a_file_reads_alike_however_it_was_saved(read, name, data, expected):
    assert read(name, data) == expected


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("a.txt", " \n", "holds no text"),
        ("a.txt", "né ici".encode("cp1252"), "not UTF-8"),
        ("a.jsonl", f"{LINE}\n{LINE[:-1]}", "line 2 is not JSON"),
        ("a.json", "[ ]", "holds no text"),
        ("a.json", json.dumps(RECORDS)[:-1], "item 3 is not JSON"),
        ("a.txt", json.dumps([*RECORDS, "c"], indent=2), "item 3 holds neither"),
        ("a.json", "[" * 5000 + "1", "line 1 is not JSON"),
        ("a.jsonl", '{"prompt": "a"}', "line 1 holds neither"),
        ("a.jsonl", '{"messages": [{"role": "user"}], "text": "a"}', "line 1 holds neither"),
    ],
)
def test_a_bad_file_is_explained(read, name, data, words):
    with pytest.raises(ConversionError, match=words):
        read(name, data)


@pytest.mark.parametrize("indent", [None, 2])
def test_an_array_reads_alike_wherever_the_reads_end(read, monkeypatch, indent):
    for size in range(8, 40):
        monkeypatch.setattr(text, "CHUNK", size)
        assert read("a.json", json.dumps(RECORDS, indent=indent)) == [RENDERED, "<s>b"]


@pytest.mark.parametrize("write", [str, json.dumps, lambda records: "\n".join(map(json.dumps, records))])
def test_a_large_file_is_read_only_as_far_as_it_is_used(tmp_path, tokenizer, write):
    path = tmp_path / "large"
    path.write_text(write([{"text": f"{number} {'word ' * 20}"} for number in range(100_000)]))
    tracemalloc.start()
    passages = cut_passages(read_documents(path, 1000), tokenizer, 1000, 100)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sum(len(passage.tokens) for passage in passages) >= 999
    assert peak < path.stat().st_size / 4


def test_a_missing_file_is_named_though_the_first_is_enough(compare, miniature, prose, tmp_path):
    texts = "--text", prose, "--text", tmp_path / "mistyped"
    status, _, said = compare(miniature("Llama 3"), miniature("Llama 3"), *texts, "--tokens", 20)
    assert (status, "mistyped" in said) == (2, True)


def test_each_passage_opens_as_a_text_does_and_the_budget_holds(read):
    assert read("a.txt", "abcdefghijk", budget=11, context=4) == ["<s>abc", "<s>def", "<s>gh"]


def test_messages_need_a_template_that_takes_them(read, tokenizer):
    tokenizer.chat_template = "{{ raise_exception('Roles must alternate') }}"
    with pytest.raises(ConversionError, match=r"refuses a\.jsonl, line 1: Roles must alternate"):
        read("a.jsonl", LINE)
    tokenizer.chat_template = None
    with pytest.raises(ConversionError, match="no chat template"):
        read("a.jsonl", LINE)


@pytest.mark.parametrize(("template", "opening"), [(True, "<s>[user] My bread"), (False, "<s>User: My bread")])
def test_the_built_in_text_is_a_mixture_from_its_start(tokenizer, template, opening):
    passages = cut_passages(list(built_in_documents(has_template=template)), tokenizer, 2000, 1000)
    assert [passage.kind for passage in passages[:4]] == ["prose", "code", "chat", "languages"]
    assert tokenizer.decode(list(passages[2].tokens)).startswith(opening)


def test_a_users_text_stays_text_in_the_report(compare, miniature, tmp_path):
    (tmp_path / "*a*|<b>.txt").write_text("<i>|\x1b[2J`x`\n# [a](b)")
    models = miniature("Llama 3"), miniature("Llama 3", "int8")
    _, _, said = compare(*models, "--text", tmp_path / "*a*|<b>.txt", "--report", tmp_path / "report.md")
    page = MarkdownIt().enable("table").render((tmp_path / "report.md").read_text())
    assert "<td>*a*|&lt;b&gt;.txt</td>" in page
    assert not any(active in page + said for active in ("<em>", "<code>", "<a ", "\x1b"))
