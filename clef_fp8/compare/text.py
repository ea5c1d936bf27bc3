"""The text on which two language models are compared, as passages of tokens."""

import json
import tomllib
from collections.abc import Iterator, Sequence
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

from clef_fp8.base.errors import ConversionError
from clef_fp8.compare.errors import first_line

LONGEST_TOKEN = 64  # characters, on average; text beyond what that allows is not tokenized
FORMS = 'Each line must be {"messages": [{"role": ..., "content": ...}, ...]} or {"text": ...}.'


class Document(NamedTuple):
    name: str
    kind: str
    content: str | list[Any]  # a text, or messages
    tools: Any = None


class Passage(NamedTuple):
    name: str
    kind: str
    tokens: tuple[int, ...]


def built_in_documents(*, has_template: bool) -> Iterator[Document]:
    table = tomllib.loads(resources.files(__package__).joinpath("passages.toml").read_text(encoding="utf-8"))
    for name, entry in table.items():
        turns = [(("user", "assistant")[number % 2], turn) for number, turn in enumerate(entry.get("turns", ()))]
        if turns and has_template:
            yield Document(name, entry["kind"], [{"role": role, "content": turn} for role, turn in turns])
        else:
            text = entry.get("text") or "\n\n".join(f"{role.title()}: {turn}" for role, turn in turns)
            yield Document(name, entry["kind"], text)


def parse_line(line: str, name: str, kind: str) -> Document:
    try:
        record = json.loads(line.lstrip("\ufeff"))  # files that were joined with cat keep their byte-order marks
    except (ValueError, RecursionError) as error:
        raise ConversionError(f"{name} is not JSON ({getattr(error, 'msg', error)}). {FORMS}") from None
    match {"messages": record} if isinstance(record, list) else record:
        case {"messages": [_, *_] as messages} if all(map(is_message, messages)):
            return Document(name, kind, list(messages), record.get("tools") if isinstance(record, dict) else None)
        case {"text": str(text), **others} if "messages" not in others:
            return Document(name, kind, text)
    raise ConversionError(f"{name} holds neither messages nor a text. {FORMS}")


def is_message(message: Any) -> bool:
    has_role = isinstance(message, dict) and isinstance(message.get("role"), str)
    return has_role and (isinstance(message.get("content"), str | list) or "tool_calls" in message)


def read_documents(path: Path) -> list[Document]:
    """JSON Lines, by its name or by its first line. Anything else is plain text."""
    data = path.read_bytes()
    try:
        text = data.decode(json.detect_encoding(data)).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        raise ConversionError(f"{path} is not UTF-8 (byte {error.start:,}). Save it as UTF-8.") from None
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not lines:
        raise ConversionError(f"{path} holds no text.")
    first = lines[0][1].lstrip()
    looks_like_records = first.startswith(("{", "[")) and any(key in first for key in ('"role"', '"text"'))
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json") or looks_like_records:
        return [parse_line(line, f"{path.name}, line {number}", path.name) for number, line in lines]
    return [Document(path.name, path.name, text)]


def tokenize(document: Document, tokenizer: Any, limit: int) -> list[int]:
    if isinstance(document.content, str):
        text = document.content[: limit * LONGEST_TOKEN]
    elif not tokenizer.chat_template:
        fault = f"{document.name} holds messages, but the original has no chat template"
        raise ConversionError(f"{fault}. Give plain text.")
    else:
        try:
            text = tokenizer.apply_chat_template(document.content, tools=document.tools, tokenize=False)
        except Exception as error:  # a template raises what it likes
            raise ConversionError(f"The chat template refuses {document.name}: {first_line(error)}") from error
    return list(tokenizer(text, add_special_tokens=False, verbose=False).input_ids)


def cut_passages(documents: Sequence[Document], tokenizer: Any, budget: int, context: int) -> list[Passage]:
    """From the start, until the budget is spent. A passage that comes again would add no evidence, and is left out."""
    opening = tokenizer("a").input_ids[:1]
    opening = opening if opening == [tokenizer.bos_token_id] else []
    passages: dict[tuple[int, ...], Passage] = {}
    for document in documents:
        tokens = tokenize(document, tokenizer, budget)
        lead = opening if isinstance(document.content, str) else []  # for messages, the template decides
        if tokens[:1] == [tokenizer.bos_token_id]:
            lead, tokens = tokens[:1], tokens[1:]
        starts = range(0, len(tokens), context - len(lead))
        for part, start in enumerate(starts, 1):
            piece = (*lead, *tokens[start : start + starts.step])[:budget]
            if len(piece) > 1 and piece not in passages:
                name = f"{document.name}, part {part}" if len(starts) > 1 else document.name
                passages[piece] = Passage(name, document.kind, piece)
                budget -= len(piece)
            if budget < 2:
                return list(passages.values())
    return list(passages.values())
