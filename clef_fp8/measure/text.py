"""The text on which two language models are compared, as passages of tokens."""

import io
import itertools
import json
import re
import tomllib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from clef_fp8.base.errors import ConversionError
from clef_fp8.measure.errors import first_line

LONGEST_TOKEN = 64  # characters, on average; text beyond what that allows is not read
FORMS = 'Each line, or item of an array, must be {"messages": [{"role": ..., "content": ...}, ...]} or {"text": ...}.'
LIKE_RECORDS = re.compile(r'[\s\[]*\{\s*(?=").*"(role|text)"', re.DOTALL)
AFTER_GAP = re.compile(r"[^\s,\ufeff]")  # files that were joined with cat keep their byte-order marks
CHUNK = 1 << 16  # characters


class Document(NamedTuple):
    name: str
    kind: str
    content: str | list[Any]  # a text, or messages
    tools: Any = None


class Passage(NamedTuple):
    name: str
    kind: str
    tokens: tuple[int, ...]


def built_in_documents(package: str = __package__, *, has_template: bool) -> Iterator[Document]:
    table = tomllib.loads(resources.files(package).joinpath("passages.toml").read_text(encoding="utf-8"))
    for name, entry in table.items():
        turns = [(("user", "assistant")[number % 2], turn) for number, turn in enumerate(entry.get("turns", ()))]
        if turns and has_template:
            yield Document(name, entry["kind"], [{"role": role, "content": turn} for role, turn in turns])
        else:
            text = entry.get("text") or "\n\n".join(f"{role.title()}: {turn}" for role, turn in turns)
            yield Document(name, entry["kind"], text)


def as_document(record: Any, name: str, kind: str) -> Document:
    match {"messages": record} if isinstance(record, list) else record:
        case {"messages": [_, *_] as messages} if all(map(is_message, messages)):
            return Document(name, kind, list(messages), record.get("tools") if isinstance(record, dict) else None)
        case {"text": str(text), **others} if "messages" not in others:
            return Document(name, kind, text)
    raise ConversionError(f"{name} holds neither messages nor a text. {FORMS}")


def is_message(message: Any) -> bool:
    has_role = isinstance(message, dict) and isinstance(message.get("role"), str)
    return has_role and (isinstance(message.get("content"), str | list) or "tool_calls" in message)


@dataclass
class JsonReader:
    """JSON values, one at a time, from a file that may be too large to hold."""

    file: TextIO
    text: str  # read from the file, and not yet taken
    line: int = 1  # on which `text` starts

    def read_more(self) -> bool:
        more = self.file.read(max(CHUNK, len(self.text)))
        self.text += more
        return bool(more)

    def drop(self, count: int) -> None:
        self.line += self.text.count("\n", 0, count)
        self.text = self.text[count:]

    def skip_gap(self, start: int) -> int:
        while not (found := AFTER_GAP.search(self.text, start)):
            if not self.read_more():
                return len(self.text)
        return found.start()

    def peek(self) -> str:
        """The next character after a gap. Empty at the end of the file."""
        self.drop(self.skip_gap(0))
        return self.text[:1]

    def decode(self, start: int) -> tuple[Any, int]:
        """The next value from `start` on, and its end."""
        start = self.skip_gap(start)
        while True:
            try:
                return json.JSONDecoder().raw_decode(self.text, start)
            except json.JSONDecodeError as error:
                # No token spans lines, so more text cannot mend a fault before the last line.
                if "\n" in self.text[error.pos :] or not self.read_more():
                    raise

    def take(self) -> Any:
        value, end = self.decode(0)
        self.drop(end)
        return value


def read_records(reader: JsonReader, kind: str) -> Iterator[Document]:
    """They follow each other, or lie in an array. An array of messages is itself one record."""
    try:
        while opening := reader.peek():
            name = f"{kind}, line {reader.line}"
            if opening != "[" or is_message(reader.decode(1)[0]):
                yield as_document(reader.take(), name, kind)
                continue
            reader.drop(1)
            for number in itertools.count(1):
                if reader.peek() == "]":
                    break
                name = f"{kind}, item {number}"
                yield as_document(reader.take(), name, kind)
            reader.drop(1)
    except (json.JSONDecodeError, RecursionError) as error:
        raise ConversionError(f"{name} is not JSON ({getattr(error, 'msg', error)}). {FORMS}") from None


def read_documents(path: Path, tokens: int) -> Iterator[Document]:
    """JSON, by its name or by its opening, as far as it is asked for. Of anything else, enough text for `tokens`."""
    with path.open("rb") as data, io.TextIOWrapper(data, json.detect_encoding(data.peek(4))) as file:
        try:
            opening = file.read(CHUNK)
            if not opening.strip("[] \t\n"):
                raise ConversionError(f"{path} holds no text.")
            if path.suffix.lower() in (".jsonl", ".ndjson", ".json") or LIKE_RECORDS.match(opening):
                yield from read_records(JsonReader(file, opening), path.name)
            else:
                yield Document(path.name, path.name, opening + file.read(tokens * LONGEST_TOKEN))
        except UnicodeDecodeError:
            raise ConversionError(f"{path} is not UTF-8. Save it as UTF-8.") from None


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


def cut_passages(documents: Iterable[Document], tokenizer: Any, budget: int, context: int) -> list[Passage]:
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
