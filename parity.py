#!/usr/bin/env python3
# /// script
# requires-python = ">=3.11"
# dependencies = ["matplotlib>=3.8", "numpy>=1.26", "pillow>=10.1", "requests>=2.31", "tqdm>=4.66", "urllib3>=2.0"]
# ///
"""Ask two Clef servers the same questions, and say what changed and whether it is noise.

  parity.py run --label bf16 --out bf16.json --url http://localhost:8080/v1/models/clef-flash:predict
  parity.py run --label fp8 --out fp8.json --url http://localhost:8080/v1/models/clef-flash:predict
  parity.py compare bf16.json fp8.json --report parity-report.md

Exit status: 0 done or PASS, 1 FAIL, 2 the job could not be done, 130 interrupted.
"""

from __future__ import annotations

import argparse
import base64
import gc
import hashlib
import io
import ipaddress
import itertools
import json
import math
import os
import re
import signal
import sys
import threading
import time
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, quote, unquote, urlsplit

import numpy as np
import requests
from numpy.typing import NDArray
from PIL import Image
from tqdm import tqdm
from urllib3.exceptions import HTTPError, InvalidHeader
from urllib3.util import Retry

__all__ = ["main"]

RUN_FORMAT, RUN_VERSION = "clef-parity-run", 1
MAX_FILE_BYTES = 512 << 20
MAX_RESPONSE_BYTES = 16 << 20
MAX_IMAGE_PIXELS = 64_000_000
MAX_REQUESTS = 200_000
MAX_QUESTIONS = 1_000_000
MAX_NESTING = 64

Json = dict[str, Any]
Floats = NDArray[np.float64]


class ParityError(Exception):
    """The job cannot be done; the message says why."""


# ---- Text, JSON and files --------------------------------------------------------------------------------------------


def require(condition: object, problem: str) -> None:
    if not condition:
        raise ParityError(problem)


@contextmanager
def located(where: object) -> Iterator[None]:
    """Say where an error happened, ahead of its message."""
    try:
        yield
    except ParityError as error:
        raise ParityError(f"{where}: {error}") from None
    except OSError as error:
        raise ParityError(f"{where}: {error.strerror or error}") from None


def printable(text: object, limit: int = 2000) -> str:
    """Make one line of it, with control characters spelled out so that they cannot act on a terminal or a table."""
    whole = str(text)
    if len(whole) > limit:
        whole = whole[:limit] + "…"
    hidden = {"Cc", "Cs", "Zl", "Zp"}
    return "".join(ascii(char).strip("'") if unicodedata.category(char) in hidden else char for char in whole)


def note(message: str) -> None:
    tqdm.write(printable(message), file=sys.stderr)


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def read_text(path: Path) -> str:
    too_large = f"larger than the limit of {MAX_FILE_BYTES >> 20} MiB"
    require(path.stat().st_size <= MAX_FILE_BYTES, too_large)
    with path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)  # a pipe has no size to check first
    require(len(data) <= MAX_FILE_BYTES, too_large)
    try:
        return data.decode(json.detect_encoding(data))  # as json.loads reads bytes
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ParityError(f"line {line} is not valid {error.encoding.upper()}; save the file as UTF-8") from None


def write_file(path: Path, data: bytes) -> None:
    """Replace a file in one step, so that a crash leaves the old contents or the new."""
    with located(path):
        if path.exists() and not path.is_file():  # such as /dev/stdout, which must not be replaced
            path.write_bytes(data)
            return
        target = path.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        temporary = target.with_name(f".{target.name}.{os.getpid()}.tmp")
        try:
            with temporary.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)


def require_distinct(outputs: Sequence[Path | None], inputs: Sequence[Path | None]) -> None:
    taken = {os.path.realpath(path) for path in inputs if path}
    for path in filter(None, outputs):
        require(os.path.realpath(path) not in taken, f"{path} would be overwritten; give each output its own name")
        require(not path.is_dir(), f"{path} is a folder; name a file")
        taken.add(os.path.realpath(path))


def unique_keys(pairs: list[tuple[str, Any]]) -> Json:
    value = dict(pairs)
    if len(value) < len(pairs):
        [(repeated, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ParityError(f"the key {repeated!r} appears twice")
    return value


def finite_float(text: str) -> float:
    value = float(text)
    if not math.isfinite(value):
        raise ParityError(f"{text} is not a finite number")
    return value


STRICT_JSON = json.JSONDecoder(object_pairs_hook=unique_keys, parse_float=finite_float, parse_constant=finite_float)
RUN_JSON = json.JSONDecoder(parse_constant=finite_float)  # we wrote it, and the hooks would double the time to read it


def depth_of(value: Any) -> int:
    depth, level = 0, [value]
    while containers := [each for each in level if type(each) in (dict, list)]:
        depth += 1
        level = []
        for container in containers:
            level += container.values() if isinstance(container, dict) else container
    return depth


def decode_json(text: str, start: int, is_run: bool = False) -> tuple[Any, int]:
    """Decode the value at `start`, and say where it ends."""
    decoder = RUN_JSON if is_run else STRICT_JSON
    max_nesting = MAX_NESTING + 3 if is_run else MAX_NESTING  # a run file holds each response three levels down
    too_deep = f"JSON nested more than {max_nesting} levels deep"
    try:
        value, end = decoder.raw_decode(text, start)
    except json.JSONDecodeError as error:
        raise ParityError(f"not valid JSON ({error.msg}: line {error.lineno}, column {error.colno})") from None
    except RecursionError:
        raise ParityError(too_deep) from None
    except ValueError:
        raise ParityError("a number has too many digits") from None
    require(depth_of(value) <= max_nesting, too_deep)
    return value, end


def decode_document(text: str, is_run: bool = False) -> Any:
    value, end = decode_json(text, len(text) - len(text.lstrip()), is_run)
    require(not text[end:].strip(), "not one JSON document: more text follows the first value")
    return value


# ---- HTTP ------------------------------------------------------------------------------------------------------------

BUSY_STATUSES = {429, 502, 503, 504, 529}  # loading or overloaded, whatever the request
RETRIED_STATUSES = {408, 500} | BUSY_STATUSES
ADVICE = {401: "check the token (--token-env)", 403: "access is refused", 405: "check the URL"}


class Unavailable(ParityError):
    """A failure that any other request to this server would meet too."""


class NotFound(Unavailable):
    """A wrong URL or, on vLLM, a wrong model."""


class NotReady(Unavailable):
    """No connection, or a server that says it is not up: waiting may help."""


class RateLimited(Unavailable):
    """The server asks for a longer pause than we are allowed to wait."""


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        address = ipaddress.ip_address(host)
        return address.is_loopback or address.is_unspecified
    return host.rstrip(".").rpartition(".")[2] == "localhost"


def error_message(body: bytes) -> str:
    """Find the message in any dialect's error body, or fall back on the text itself."""
    message: Any = body.decode(errors="replace")
    with suppress(ParityError):
        message = decode_document(message)
    for key in ("errors", "error", "detail", "message"):
        if isinstance(message, dict) and message.get(key):
            message = message[key]
            if isinstance(message, list):
                message = message[0]
    return " ".join(str(message).split())


def root_cause(error: BaseException) -> BaseException:
    while deeper := error.__cause__ or error.__context__:
        error = deeper
    return error


def retry_after(response: requests.Response) -> float:
    with suppress(InvalidHeader, ValueError, OverflowError):
        return Retry().parse_retry_after(response.headers.get("Retry-After", "0"))
    return 0


@dataclass(frozen=True)
class Client:
    session: requests.Session
    timeout: float
    max_retry_after: float
    secrets: tuple[str, ...] = ()

    def redact(self, text: str) -> str:
        for secret in sorted(filter(None, self.secrets), key=len, reverse=True):
            text = text.replace(secret, "[hidden]")
        return printable(text, 300)

    def exchange(self, url: str, payload: bytes | None) -> tuple[requests.Response, bytes]:
        host = urlsplit(url).hostname or ""
        with self.session.request(
            "GET" if payload is None else "POST",
            url,
            data=payload,
            timeout=(min(10, self.timeout), self.timeout),
            proxies={"no_proxy": host} if is_loopback(host) else None,
            allow_redirects=payload is None,  # a redirect would turn a POST into a GET
            stream=True,
        ) as response:
            body = bytearray()
            for chunk in response.iter_content(1 << 16):
                body += chunk
                require(len(body) <= MAX_RESPONSE_BYTES, f"the response exceeds {MAX_RESPONSE_BYTES >> 20} MiB")
            return response, bytes(body)

    def exchange_in_time(self, url: str, payload: bytes | None) -> tuple[requests.Response, bytes]:
        """requests limits each silence, not the whole, so a server that trickles bytes is left behind in a thread."""
        outcome: Future[tuple[requests.Response, bytes]] = Future()

        def work() -> None:
            try:
                outcome.set_result(self.exchange(url, payload))
            except Exception as error:
                outcome.set_exception(error)

        threading.Thread(target=work, daemon=True).start()
        return outcome.result(self.timeout)

    def judge_refusal(self, response: requests.Response, body: bytes) -> ParityError:
        """Return the failure if it is worth another try, and raise it if not."""
        status = response.status_code
        problem = f"HTTP {status}: {self.redact(error_message(body) or response.reason)}"
        if 300 <= status < 400:
            raise Unavailable(f"{problem}; give the URL that it redirects to")
        if status == 404:
            raise NotFound(f"{problem}; check the URL")
        if status in ADVICE:
            raise Unavailable(f"{problem}; {ADVICE[status]}")
        require(status in RETRIED_STATUSES, problem)
        asked = retry_after(response)
        if asked > self.max_retry_after:
            raise RateLimited(f"{problem}; it asks for a pause of {asked:.0f} s, over --max-retry-after")
        return NotReady(problem) if status in BUSY_STATUSES else ParityError(problem)

    def fetch(self, url: str, payload: bytes | None, retries: int, wait: float = 0) -> tuple[bytes, float]:
        """Return the body and the seconds that it took. A server that is not ready gets `wait` seconds more.

        The loop is here, not in an adapter's Retry, so that failed attempts and pauses stay out of the latency.
        """
        deadline, reported = time.monotonic() + wait, ""
        for attempt in itertools.count():
            started = time.perf_counter()
            pause = 0.5 * 2 ** min(attempt, 3)
            try:
                response, body = self.exchange_in_time(url, payload)
            except (TimeoutError, requests.ReadTimeout):
                failure: ParityError = NotReady(f"no answer in {self.timeout:g} s (--timeout)")
            except (requests.RequestException, HTTPError, ValueError) as error:
                route = " through the proxy" if isinstance(error, requests.exceptions.ProxyError) else ""
                failure = NotReady(f"the connection{route} failed ({self.redact(str(root_cause(error)))})")
            else:
                if response.status_code == 200:
                    return body, time.perf_counter() - started
                failure = self.judge_refusal(response, body)
                pause = max(pause, retry_after(response))
            may_wait = isinstance(failure, NotReady) and time.monotonic() < deadline
            if attempt >= retries and not may_wait:
                break
            if str(failure) != reported or pause > 4:
                note(f"{failure}; trying again in {pause:g} s")
            reported = str(failure)
            time.sleep(pause)
        raise failure


# ---- Requests: validating, identifying, and fetching their images ----------------------------------------------------


class Picture(NamedTuple):
    data: bytes
    media_type: str


@dataclass(frozen=True)
class Request:
    id: str
    language: str
    body: Json
    pictures: tuple[Picture, ...] = ()

    def identity(self) -> Json:
        """What a run file keeps of a request. The hash follows key order, which is part of the prompt."""
        images = [hashlib.sha256(picture.data).hexdigest() for picture in self.pictures]
        prompt = {key: value for key, value in self.body.items() if key != "model"}  # each server has its own name
        questions = self.body["questions"]
        return {
            "id": self.id,
            "language": self.language,
            "sha256": hashlib.sha256(json.dumps([prompt, images]).encode()).hexdigest(),
            "images": images,
            "questions": {key: {"type": each["type"], "options": options_of(each)} for key, each in questions.items()},
        }


def options_of(question: Any) -> list[str]:
    """Validate a question, and name its options as a response does."""
    require(isinstance(question, dict), "must be an object")
    kind, criteria = question.get("type"), question.get("criteria")
    if kind == "noul":
        valid = criteria is None or (isinstance(criteria, dict) and criteria.keys() <= {"true", "false"})
        require(valid, 'a noul\'s "criteria" can only describe "true" and "false"')
        return ["true", "false"]
    if kind == "choice":
        require(isinstance(criteria, dict) and criteria, 'a choice needs "criteria": an object of options')
        return list(criteria)
    require(kind == "score", f'"type" must be "noul", "choice" or "score", not {printable(repr(kind), 40)}')
    require(isinstance(criteria, list) and criteria, 'a score needs "criteria": a list of levels')
    return [str(level) for level in range(len(criteria))]


def open_picture(data: bytes) -> Picture:
    try:
        with Image.open(io.BytesIO(data), formats=["JPEG", "PNG", "WEBP", "GIF", "BMP"]) as image:
            require(image.width * image.height <= MAX_IMAGE_PIXELS, f"more than {MAX_IMAGE_PIXELS:,} pixels")
            image.load()
            return Picture(data, f"image/{image.format}".lower().replace("mpo", "jpeg"))
    except Image.DecompressionBombError:
        raise ParityError(f"more than {MAX_IMAGE_PIXELS:,} pixels") from None
    except (OSError, SyntaxError, ValueError):
        raise ParityError("not a whole JPEG, PNG, WebP, GIF or BMP image") from None


def decode_picture(text: Any) -> Picture:
    try:
        data = base64.b64decode("".join(re.sub(r"^data:[^,]*,", "", text).split()), validate=True)
    except (TypeError, ValueError):
        raise ParityError("must be base64 or a data URL, not a path or an address") from None
    return open_picture(data)


def parse_request(body: Any, default_id: str) -> Request:
    require(isinstance(body, dict), "a request must be a JSON object")
    require("state" in body, '"state" is missing')
    require(isinstance(body.get("questions"), dict) and body["questions"], '"questions" must be a non-empty object')
    require(isinstance(body.get("model", ""), str), '"model" must be a string')
    for key, question in body["questions"].items():
        with located(f"question {key!r}"):
            options_of(question)
    name = body.pop("id", None)
    language = body.pop("language", None)
    images = body.pop("images", None)
    require(name is None or type(name) in (str, int), '"id" must be a string or a whole number')
    require(isinstance(language, str | None), '"language" must be a string')
    require(isinstance(images, list | None), '"images" must be a list')
    pictures = []
    for number, image in enumerate(images or [], 1):
        with located(f"image {number}"):
            pictures.append(decode_picture(image))
    language = (language or "").strip().lower() or "unspecified"
    return Request(default_id if name in (None, "") else str(name), language, body, tuple(pictures))


def read_requests(path: Path, earlier: Sequence[Request]) -> list[Request]:
    """Read JSON Lines, an array or indented objects: all are a row of values, each with the line that it starts on."""
    with located(path):
        text = read_text(path).rstrip()
        if text.lstrip().startswith("["):
            require(text.endswith("]"), "starts as a JSON array but does not end with ]")
            text = text.replace("[", " ", 1)[:-1]
    value_start = re.compile(r"[^\s,\ufeff]")  # files that were joined with cat keep their byte-order marks
    taken = {request.id for request in earlier}
    first_number = 1 + sum(request.id.startswith("request-") for request in earlier)
    found: list[Request] = []
    line = 1
    start = end = problems = 0
    while problems < 10 and (match := value_start.search(text, end)):
        line += text.count("\n", start, match.start())
        start = match.start()
        require(len(taken) + len(IMAGES) < MAX_REQUESTS, f"{path}: a run holds at most {MAX_REQUESTS:,} requests")
        try:
            body, end = decode_json(text, start)
            request = parse_request(body, f"request-{first_number + len(found)}")
            require(request.id not in taken, f"the id {request.id!r} is already in use")
            taken.add(request.id)
            found.append(request)
        except ParityError as error:
            problems += 1
            note(f"{path}, line {line}: {error}")
            if end <= start:  # it did not decode, so go on from the next line that opens an object
                end = text.find("\n{", start)
                if end == -1:
                    break
    require(not problems, f"{path} has invalid requests, so nothing was sent")
    require(found, f"{path} holds no requests")
    return found


def wikimedia_user_agent() -> str:
    """Wikimedia's policy asks for `client/version (an address or a relevant page) library/version`, and for "bot"."""
    contact = os.environ.get("CLEF_CONTACT") or f"checks copies of {CLEF_PAGE}"
    return f"clef-parity-bot/{RUN_VERSION} ({quote(contact, safe=' @:/;+')}) {requests.utils.default_user_agent()}"


def commons_picture(name: str, folder: Path, max_retry_after: float) -> Picture:
    path = folder / name
    with suppress(OSError, ParityError):
        return open_picture(path.read_bytes())
    note(f"Fetching {IMAGES[name]}")
    try:
        with requests.Session() as session:
            session.headers["User-Agent"] = wikimedia_user_agent()
            data, _ = Client(session, 30, max_retry_after).fetch(IMAGES[name], None, retries=2)
        picture = open_picture(data)
    except ParityError as error:
        raise ParityError(
            f"cannot fetch {IMAGES[name]}: {error}. Set HTTPS_PROXY if this host needs a proxy, "
            f"save the image as {path}, or leave out the image requests with --text-only"
        ) from None
    write_file(path, picture.data)
    return picture


def gather_requests(args: argparse.Namespace) -> list[Request]:
    require(args.requests or not args.no_built_in, "--no-built-in leaves nothing to ask without --requests FILE")
    gathered = [] if args.no_built_in else built_in_text_requests()
    for path in args.requests:  # before any download, so that a typo is reported at once
        gathered += read_requests(path, gathered)
    questions = sum(len(request.body["questions"]) for request in gathered)
    require(questions <= MAX_QUESTIONS, f"{questions:,} questions are more than the limit of {MAX_QUESTIONS:,}")
    if args.text_only:
        text_only = [request for request in gathered if not request.pictures]
        require(text_only, "--text-only leaves nothing to ask: every request has images")
        if dropped := len(gathered) - len(text_only):
            note(f"--text-only leaves out {dropped} of your requests.")
        return text_only
    if args.no_built_in:
        return gathered
    for name, file, caption in IMAGE_REQUESTS:
        picture = commons_picture(file, args.image_dir.expanduser(), args.max_retry_after)
        require(all(each.id != name for each in gathered), f"the id {name!r} belongs to a built-in request")
        gathered.append(Request(name, "en", {"state": {"caption": caption}, "questions": IMAGE_QUESTIONS}, (picture,)))
    return gathered


def prepare_command(args: argparse.Namespace) -> int:
    gathered = gather_requests(args)
    questions = sum(len(request.body["questions"]) for request in gathered)
    images = sum(len(request.pictures) for request in gathered)
    print(f"Ready: {counted(len(gathered), 'request')}, {counted(questions, 'question')}, {counted(images, 'image')}.")
    return 0


# ---- Responses and run files -----------------------------------------------------------------------------------------


def probabilities_of(answer: Any, question: Json) -> list[float]:
    """Validate an answer, and return its probabilities in the order of the question's options."""
    require(isinstance(answer, dict), "no answer")
    require(answer.get("type", question["type"]) == question["type"], "the answer is of another type")
    if question["type"] == "noul":
        values = [answer.get("noul")]
    else:
        given, options = answer.get("probabilities"), question["options"]
        require(isinstance(given, dict) and given.keys() == set(options), "the probabilities do not match the options")
        values = [given[option] for option in options]
    for value in values:
        if type(value) not in (int, float) or not 0 <= value <= 1:
            raise ParityError(f"the probability {printable(repr(value), 20)} is not a number from 0 to 1")
    if question["type"] == "noul":
        return [values[0], 1 - values[0]]
    if abs(sum(values) - 1) > 0.001 + 0.00005 * len(values):  # servers round each one to four decimals
        raise ParityError(f"the probabilities sum to {sum(values):.4f}, not 1")
    return values


def distributions_of(response: Any, questions: Json) -> list[list[float]]:
    require(isinstance(response, dict) and isinstance(response.get("answers"), dict), 'the response has no "answers"')
    distributions = []
    for key, question in questions.items():
        try:
            distributions.append(probabilities_of(response["answers"].get(key), question))
        except ParityError as error:
            raise ParityError(f"question {key!r}: {error}") from None
    return distributions


def tokens_of(record: Json, kind: str) -> int | None:
    usage = record["response"].get("usage")
    count = usage.get(kind) if isinstance(usage, dict) else None
    return count if type(count) is int else None


def headless_warnings(run: Json) -> list[str]:
    count = sum(bool(tokens_of(record, "output_tokens")) for record in run["requests"] if "response" in record)
    reason = "Clef's head generates none, so something else answered, as happens on vLLM 0.32."
    return [f"{run['label']} reports output tokens for {counted(count, 'request')}. {reason}"] if count else []


def describe_serving(serving: Json | None) -> str:
    if not serving:
        return "not stated"
    scheme, backend, version, fingerprint = (
        printable(serving.get(key, "?"), 40) for key in ("scheme", "backend", "backend_version", "fingerprint")
    )
    parts = [f"{scheme} on {backend} {version}"]
    if serving.get("simulated"):
        parts.append("simulated")
    if serving.get("random_weights"):
        parts.append("random weights")
    return ", ".join([*parts, f"fingerprint {fingerprint[:19]}"])


def require_fields(value: Any, **types: Any) -> None:
    require(isinstance(value, dict), "not a JSON object")
    for key, kind in types.items():
        if not isinstance(value.get(key), kind):
            raise ParityError(f'"{key}" is missing or of the wrong type')


def check_record(record: Any, serving: Json | None) -> None:
    require_fields(record, id=str, language=str, sha256=str, images=list, questions=dict)
    require(record["questions"], "no questions")
    for question in record["questions"].values():
        match question:
            case {"type": "noul", "options": ["true", "false"]}:
                pass
            case {"type": "choice" | "score", "options": list(options)} if set(map(type, options)) == {str}:
                require(len(set(options)) == len(options), "a question names an option twice")
            case _:
                raise ParityError('a question\'s "type" or "options" is damaged')
    if "response" in record:
        require_fields(record, response=dict)
        latency = record.get("latency_s")
        require(type(latency) in (int, float) and 0 <= latency < 1e9, '"latency_s" is not a number of seconds')
        require(record["response"].get("serving") == serving, "answered by another model than the rest of the run")


def load_run(path: Path) -> Json:
    with located(path):
        run: Json = decode_document(read_text(path), is_run=True)
        require(isinstance(run, dict) and run.get("format") == RUN_FORMAT, "not a run file; `parity.py run` writes one")
        version = printable(repr(run.get("version")), 20)
        require(run.get("version") == RUN_VERSION, f"run format {version} is not one that this parity.py reads")
        require_fields(run, label=str, url=str, started=str, concurrency=int, serving=dict | None, requests=list)
        require(0 < len(run["requests"]) <= MAX_REQUESTS, f"a run holds 1 to {MAX_REQUESTS:,} requests")
        run.setdefault("serving", None)
        for number, record in enumerate(run["requests"], 1):
            with located(f"request {number}"):
                check_record(record, run["serving"])
        require(len(records_by_id(run)) == len(run["requests"]), "two requests share an id")
        return run


def save_run(path: Path, run: Json) -> None:
    """Write one JSON document with a request on each line, which suits grep and diff."""
    header = json.dumps({key: value for key, value in run.items() if key != "requests"}, ensure_ascii=False)
    records = ",\n".join(json.dumps(record, ensure_ascii=False) for record in run["requests"])
    document = header.removesuffix("}") + ', "requests": [\n' + records + "\n]}\n"
    write_file(path, document.encode(errors="backslashreplace"))


def records_by_id(run: Json) -> dict[str, Json]:
    return {record["id"]: record for record in run["requests"]}


def require_same_requests(first: Json, second: Json) -> None:
    ours, theirs = records_by_id(first), records_by_id(second)
    if lone := sorted(ours.keys() ^ theirs.keys()):
        raise ParityError(
            f"only one run has the request {lone[0]!r} ({len(lone):,} such in all); "
            "give both the same --requests, --no-built-in and --text-only"
        )
    for name, record in ours.items():
        if record["images"] != theirs[name]["images"]:
            raise ParityError(f"request {name!r} has other images; give both runs the same images and --image-dir")
        if record["sha256"] != theirs[name]["sha256"] or record["questions"] != theirs[name]["questions"]:
            raise ParityError(f"request {name!r} differs between the runs, in its text or in the order of its keys")


# ---- Asking a server -------------------------------------------------------------------------------------------------


def read_route(path: str) -> tuple[str, str]:
    """The dialect that a URL's path stands for, and the model to ask for there."""
    path = unquote(path).rstrip("/")
    if re.search(r"/ai/run/|/workers-ai/(run/)?@", path):  # directly, or through AI Gateway
        return "workers-ai", path.rpartition("/")[2]
    if path.endswith("/systemone"):
        return "systemone", "clef-flash"
    named = re.search(r"/models/([^/]+):predict$", path)
    return "kserve", named[1] if named else "clef-flash"


class Server:
    """One endpoint in one dialect. Its credentials stay in here; `url` is safe to print and store."""

    def __init__(self, args: argparse.Namespace) -> None:
        try:
            parts = urlsplit(args.url)
            requests.Request("POST", args.url).prepare()
            if parts.scheme not in ("http", "https"):
                raise ValueError
        except ValueError:
            raise ParityError("--url must look like http://HOST:PORT/v1/models/NAME:predict") from None
        address = parts._replace(netloc=parts.netloc.rpartition("@")[2], fragment="")
        self.target, self.url = address.geturl(), address._replace(query="").geturl()
        self.dialect, self.default_model = read_route(parts.path)
        self.model: str | None = args.model
        self.retries: int = args.retries

        variable = args.token_env or ("CLOUDFLARE_API_TOKEN" if self.dialect == "workers-ai" else "CLEF_API_TOKEN")
        token = os.environ.get(variable, "").strip()
        require(token or not args.token_env, "the environment variable that --token-env names is not set")
        require(token.isascii() and token.isprintable(), f"the token in {variable} has characters that no token has")
        user, password = unquote(parts.username or ""), unquote(parts.password or "")
        basic = base64.b64encode(f"{user}:{password}".encode()).decode() if user or password else ""

        def authorize(request: requests.PreparedRequest) -> requests.PreparedRequest:
            request.headers["Authorization"] = f"Basic {basic}" if basic else f"Bearer {token}"
            return request

        session = requests.Session()
        session.auth = authorize if basic or token else None  # as a plain header, ~/.netrc would override it
        session.headers.update({"Content-Type": "application/json", "User-Agent": f"clef-parity/{RUN_VERSION}"})
        if self.dialect == "workers-ai":
            session.headers["cf-aig-skip-cache"] = "true"  # an answer from AI Gateway's cache would hide the noise
        session.mount(f"{parts.scheme}://", requests.adapters.HTTPAdapter(pool_maxsize=args.concurrency))
        query_keys = [value for _, value in parse_qsl(parts.query) if len(value) >= 8]
        secrets = (token, basic, password or user, parts.query, *query_keys)
        self.client = Client(session, args.timeout, args.max_retry_after, secrets)

    def model_for(self, request: Request) -> str:
        return self.model or request.body.get("model", self.default_model)

    def payload(self, request: Request) -> bytes:
        body: Json = dict(request.body) if "model" in request.body else {"model": None, **request.body}
        body["model"] = self.model_for(request)
        for picture in request.pictures:
            prefix = "" if self.dialect == "kserve" else f"data:{picture.media_type};base64,"
            body.setdefault("images", []).append(prefix + base64.b64encode(picture.data).decode())
        return json.dumps(body).encode()

    def ask(self, request: Request, wait: float = 0) -> Json:
        model = self.model_for(request)
        try:
            body, seconds = self.client.fetch(self.target, self.payload(request), self.retries, wait)
        except NotFound as error:
            if self.dialect != "systemone":
                raise
            raise NotFound(f"{error}, and give --model the name that it serves (it was asked for {model!r})") from None
        try:
            response = decode_document(body.decode("utf-8-sig", errors="replace"))
            if isinstance(response, dict) and "answers" not in response:
                response = response.get("result")  # Workers AI's envelope
            distributions_of(response, request.identity()["questions"])
            require_fields(response, serving=dict | None)
        except ParityError as error:
            raise ParityError(self.client.redact(f"{error}; it sent: {error_message(body)}")) from None
        # Other fields are left behind: a gateway may echo our headers in them.
        kept = {key: response[key] for key in ("model", "answers", "usage", "serving") if key in response}
        return {"model": model, "response": kept, "latency_s": round(seconds, 6)}


def warm_up(server: Server, pending: Sequence[Request], wait: float) -> None:
    """Wait for the server, and make it pay its first-request costs, for images too, before anything is timed."""
    questions = {"arrived": noul("Did the parcel arrive?")}
    body = {"model": server.model_for(pending[0]), "state": "The parcel arrived.", "questions": questions}
    warm_ups = [Request("warm-up", "en", body)]
    if pictures := next((request.pictures for request in pending if request.pictures), ()):
        warm_ups.append(Request("warm-up", "en", body, pictures))
    note(f"Warming up {server.url}")
    for request in warm_ups:
        try:
            server.ask(request, wait)
        except NotReady as error:
            advice = "If it is still loading, allow more time with --wait SECONDS"
            raise ParityError(f"{server.url}: {error}. {advice}") from None
        except Unavailable as error:
            raise ParityError(f"{server.url}: {error}") from None
        except ParityError as error:  # real requests may still work, and each records its own failure
            note(f"The warm-up failed: {error}")


def ask_all(server: Server, pending: Sequence[Request], run: Json, path: Path, concurrency: int) -> None:
    """Fill in the run's records, saving as it goes so that even a killed run keeps nearly all of its answers."""
    records = records_by_id(run)
    answered, outages = len(records) - len(pending), 0
    reported: set[str] = set()
    next_save, next_log = time.monotonic(), time.monotonic() + 30

    def attempt(request: Request) -> tuple[Json, Json | ParityError]:
        try:
            return records[request.id], server.ask(request)
        except ParityError as error:
            return records[request.id], error

    # Unlike an executor's, a ThreadPool's threads do not hold up Ctrl-C until the server answers.
    with (
        ThreadPool(concurrency) as pool,
        tqdm(total=len(records), initial=answered, unit="request", disable=None) as bar,
    ):
        for record, outcome in pool.imap_unordered(attempt, pending):
            bar.update()
            outages = outages + 1 if isinstance(outcome, Unavailable) else 0
            if isinstance(outcome, ParityError):
                record["error"] = str(outcome)
                if record["error"] not in reported:
                    note(f"{record['id']}: {outcome}")
                reported.add(record["error"])
                require(outages < 3 and not isinstance(outcome, RateLimited), f"the server gives no answers: {outcome}")
                continue
            serving = outcome["response"].get("serving")
            if answered and serving != run["serving"]:
                old, new = describe_serving(run["serving"]), describe_serving(serving)
                record["error"] = f"the server changed from ({old}) to ({new}); bring the first one back"
                raise ParityError(record["error"])
            run["serving"] = serving
            answered += 1
            record.pop("error", None)
            record.update(outcome)
            now = time.monotonic()
            if now >= next_save:
                save_run(path, run)
                next_save = now + max(1, 20 * (time.monotonic() - now))  # a long run saves less often
            if bar.disable and now >= next_log:
                note(f"{answered:,} of {len(records):,} requests answered")
                next_log = now + 30


def require_same_model(record: Json, model: str) -> None:
    earlier = record.get("model", record["response"].get("model"))  # older run files have only the server's echo
    if earlier is not None and earlier != model:
        raise ParityError(
            f"{record['id']!r} was answered by the model {earlier!r}, not {model!r}; "
            "give that as --model, or start another run"
        )


def resume_run(path: Path, fresh: Json, models: dict[str, str]) -> Json:
    """Load a run to go on with. `models` has the model that each request would now be sent to."""
    run = load_run(path)
    with located(f"cannot resume {path}"):
        require(run["label"] == fresh["label"], f"its label is {run['label']!r}")
        # A server that names its weights may move; any other is known only by its address.
        require(run["serving"] or run["url"] == fresh["url"], f"it was started on {run['url']}")
        require_same_requests(run, fresh)
        for record in run["requests"]:
            if "response" in record:
                distributions_of(record["response"], record["questions"])
                require_same_model(record, models[record["id"]])
    return run | {"concurrency": max(run["concurrency"], fresh["concurrency"])}


def run_command(args: argparse.Namespace) -> int:
    require_distinct([args.out], args.requests)
    server = Server(args)
    gathered = gather_requests(args)
    run: Json = {
        "format": RUN_FORMAT,
        "version": RUN_VERSION,
        "label": args.out.stem if args.label is None else args.label,
        "url": server.url,
        "dialect": server.dialect,
        "started": datetime.now(UTC).isoformat(timespec="milliseconds"),
        "concurrency": args.concurrency,
        "serving": None,
        "requests": [request.identity() for request in gathered],
    }
    require(args.out.is_file() or not args.out.exists(), f"{args.out} is not a regular file")
    if args.resume and args.out.exists():
        run = resume_run(args.out, run, {request.id: server.model_for(request) for request in gathered})
    done = {record["id"] for record in run["requests"] if "response" in record}
    pending = [request for request in gathered if request.id not in done]
    with server.client.session:
        if pending:
            warm_up(server, pending, args.wait)
        else:
            note(f"{args.out} is already complete, so the server was not asked.")
        if args.out.exists() and not args.resume:
            backups = (args.out.with_name(f"{args.out.name}.{number}.bak") for number in itertools.count(1))
            backup = args.out.rename(next(path for path in backups if not path.exists()))
            note(f"The earlier {args.out} is kept as {backup}.")
        save_run(args.out, run)
        try:
            ask_all(server, pending, run, args.out, args.concurrency)
        finally:
            save_run(args.out, run)
            answered = sum("response" in record for record in run["requests"])
            if answered < len(gathered):
                note(f"{args.out} keeps {answered:,} of {len(gathered):,} requests; add --resume to ask the rest.")
    for warning in headless_warnings(run):
        note(f"Warning: {warning}")
    require_complete(run)
    summary = f"{run['label']}: {counted(answered, 'request')} answered, in {args.out}."
    print(printable(f"{summary} Serving: {describe_serving(run['serving'])}."))
    return 0


def require_complete(run: Json) -> None:
    if missing := [record for record in run["requests"] if "response" not in record]:
        first = next((record for record in missing if "error" in record), missing[0])
        raise ParityError(
            f"no answer to {len(missing):,} of {counted(len(run['requests']), 'request')}, such as {first['id']!r} "
            f"({first.get('error', 'never asked')}); finish the run with --resume"
        )


# ---- Statistics ------------------------------------------------------------------------------------------------------

PROBABILITY_FLOOR = 0.00005  # a probability sent as 0.0000 was anything below this; a true zero makes KL infinite
NEAR_TIE = 0.1  # fixed, so that neither the limits nor the size of the change can make a change look innocent
RANDOM_WEIGHTS = "The weights are random, so these figures say nothing about Clef."


def binomial_tail(successes: int, trials: int) -> Callable[[float], float]:
    """Return the chance of at least this many successes, as a function of the rate."""
    counts = np.arange(successes, trials + 1)
    log_factorial = np.fromiter(map(math.lgamma, range(1, trials + 2)), float)
    log_ways = log_factorial[trials] - log_factorial[counts] - log_factorial[trials - counts]
    return lambda rate: float(np.exp(log_ways + counts * math.log(rate) + (trials - counts) * math.log1p(-rate)).sum())


def lower_bound(successes: int, trials: int, risk: float) -> float:
    """The exact (Clopper-Pearson) lower bound on a rate, which holds even when every trial succeeds."""
    if not successes:
        return 0.0
    tail = binomial_tail(successes, trials)
    low, high = 0.0, 1.0
    for _ in range(40):
        middle = (low + high) / 2
        if tail(middle) < risk:
            low = middle
        else:
            high = middle
    return low


class Answer(NamedTuple):
    record: Json
    question: str
    probabilities: list[float]

    @property
    def options(self) -> list[str]:
        return list(self.record["questions"][self.question]["options"])

    @property
    def top(self) -> str:
        highest = max(self.probabilities)
        return " = ".join(option for option, p in zip(self.options, self.probabilities, strict=True) if p == highest)

    @property
    def lead(self) -> float:
        *_, second, first = sorted([0, *self.probabilities])  # a lone option leads by all of its probability
        return first - second


def answers_of(run: Json, like: Json) -> list[Answer]:
    """List a complete run's answers, in the order of the run `like`."""
    require_complete(run)
    if run is not like:
        require_same_requests(like, run)
    records = records_by_id(run)
    answers: list[Answer] = []
    for pattern in like["requests"]:
        record, questions = records[pattern["id"]], pattern["questions"]
        with located(f"request {record['id']!r}"):
            distributions = distributions_of(record["response"], questions)
        answers += [Answer(record, *pair) for pair in zip(questions, distributions, strict=True)]
    return answers


@dataclass(frozen=True)
class Difference:
    """How a run differs from the reference. Each array has one entry for each answer."""

    run: Json
    before: list[Answer]
    after: list[Answer]
    change: Floats  # the largest move of any of its probabilities
    changed: NDArray[np.bool_]  # none of its top options is still on top
    near_tie: NDArray[np.bool_]  # it changed, between options that both runs put within NEAR_TIE of each other
    lead: Floats  # the reference's top probability less its second
    divergence: Floats  # KL(reference || run), in nats


def measure_difference(run: Json, before: list[Answer], after: list[Answer]) -> Difference:
    """Work on all the probabilities in one row, in which each answer has a stretch."""
    sizes = np.array([len(answer.probabilities) for answer in before])
    starts = np.cumsum(sizes) - sizes
    old = np.array([p for answer in before for p in answer.probabilities], float)
    new = np.array([p for answer in after for p in answer.probabilities], float)

    def largest(values: Floats) -> Floats:
        return np.maximum.reduceat(values, starts).round(12)  # in binary, 0.53 - 0.5 exceeds 0.03

    def for_each_option(values: Floats) -> Floats:
        return np.repeat(values, sizes)

    def gap_to_top(values: Floats) -> Floats:
        return for_each_option(np.maximum.reduceat(values, starts)) - values

    def floored(values: Floats) -> Floats:
        values = np.maximum(values, PROBABILITY_FLOOR)
        return values / for_each_option(np.add.reduceat(values, starts))

    old_gap, new_gap = gap_to_top(old), gap_to_top(new)
    old_top, new_top = old_gap == 0, new_gap == 0
    changed = ~np.logical_or.reduceat(old_top & new_top, starts)
    widest_gap = largest(np.where(old_top | new_top, np.maximum(old_gap, new_gap), 0))
    p, q = floored(old), floored(new)
    return Difference(
        run,
        before,
        after,
        change=largest(np.abs(new - old)),
        changed=changed,
        near_tie=changed & (widest_gap <= NEAR_TIE),
        lead=np.array([answer.lead for answer in before], float).round(12),
        divergence=np.add.reduceat(p * np.log(p / q), starts).clip(0),
    )


def summarize(difference: Difference, max_change: float, min_agreement: float) -> Json:
    change = difference.change
    answers = len(change)
    changed = int(difference.changed.sum())
    near_ties = int(difference.near_tie.sum())
    same = answers - changed
    return {
        "verdict": "PASS" if change.max() <= max_change and same / answers >= min_agreement else "FAIL",
        "answers": answers,
        "changed": changed,
        "near_ties": near_ties,
        "clear_changes": changed - near_ties,
        "agreement": same / answers,
        "agreement_interval": [lower_bound(same, answers, 0.025), 1 - lower_bound(changed, answers, 0.025)],
        "max_change": float(change.max()),
        "mean_change": float(change.mean()),
        "median_change": float(np.median(change)),
        "p99_change": float(np.percentile(change, 99)),
        "over_limit": int((change > max_change).sum()),
        "mean_kl": float(difference.divergence.mean()),
        "max_kl": float(difference.divergence.max()),
    }


def weigh_against_noise(candidate: Difference, noise: Difference) -> Json:
    """A one-sided sign test over requests, not answers: the answers of one request share a forward pass."""
    excess: dict[str, float] = defaultdict(float)
    for answer, more in zip(candidate.before, (candidate.change - noise.change).tolist(), strict=True):
        excess[answer.record["id"]] += more
    totals = np.round(list(excess.values()), 9)
    further, differing = int((totals > 0).sum()), int((totals != 0).sum())
    p_value = min(1.0, binomial_tail(further, differing)(0.5))
    return {
        "stands_out": p_value < 0.05,
        "p_value": p_value,
        "requests_moved_further": further,
        "requests_differing": differing,
        "answers_beyond_noise": int((candidate.change > noise.change.max()).sum()),
    }


def break_down(candidate: Difference, noise: Difference | None) -> list[Json]:
    answers = candidate.before
    common = dict(Counter(answer.record["language"] for answer in answers).most_common(8))
    groupings = {
        "language": [each.record["language"] if each.record["language"] in common else "others" for each in answers],
        "type": [each.record["questions"][each.question]["type"] for each in answers],
        "images": ["yes" if each.record["images"] else "no" for each in answers],
    }

    def figures(difference: Difference, members: list[int]) -> Json:
        change, changed = difference.change[members], int(difference.changed[members].sum())
        return {"changed": changed, "mean_change": float(change.mean()), "max_change": float(change.max())}

    rows = []
    for by, names in groupings.items():
        groups: dict[str, list[int]] = {}
        for index, name in enumerate(names):
            groups.setdefault(name, []).append(index)
        for name, members in sorted(groups.items()):
            row = {"by": by, "group": name, "answers": len(members)} | figures(candidate, members)
            rows.append(row | {"noise": figures(noise, members) if noise else None})
    return rows


def describe_answer(candidate: Difference, noise: Difference | None, index: int) -> Json:
    before, after = candidate.before[index], candidate.after[index]
    moves = zip(before.options, before.probabilities, after.probabilities, strict=True)
    option, old, new = max(moves, key=lambda move: round(abs(move[2] - move[1]), 12))
    return {
        "request": before.record["id"],
        "question": before.question,
        "was": before.top,
        "now": after.top,
        "near_tie": bool(candidate.near_tie[index]),
        "reference_top": round(max(before.probabilities), 12),
        "reference_lead": float(candidate.lead[index]),
        "option": option,
        "before": round(old, 12),
        "after": round(new, 12),
        "change": float(candidate.change[index]),
        "noise": {"changed": bool(noise.changed[index]), "change": float(noise.change[index])} if noise else None,
    }


def describe_run(run: Json) -> Json:
    median, p95 = np.percentile([record["latency_s"] for record in run["requests"]], [50, 95]).tolist()
    described = {key: run[key] for key in ("label", "url", "started", "concurrency", "serving")}
    return described | {"median_latency_s": median, "p95_latency_s": p95}


def stated(run: Json, key: str) -> Any:
    """What the server said of itself, if it did."""
    return (run["serving"] or {}).get(key)


def count_other_prompts(reference: Json, run: Json) -> int:
    records = records_by_id(reference)
    count = 0
    for record in run["requests"]:
        ours, theirs = tokens_of(records[record["id"]], "input_tokens"), tokens_of(record, "input_tokens")
        if ours is not None and theirs is not None and ours != theirs:
            count += 1
    return count


def find_warnings(reference: Json, candidate: Difference, noise: Difference | None) -> list[str]:
    runs = [reference, candidate.run, noise.run] if noise else [reference, candidate.run]
    weights = stated(reference, "fingerprint")
    warnings = []
    if any(stated(run, "random_weights") for run in runs):
        warnings.append(RANDOM_WEIGHTS)
    signs = []
    if not candidate.change.any():
        signs.append("are identical to the last digit")
    if weights and weights == stated(candidate.run, "fingerprint"):
        signs.append("name the same weights")
    if signs:
        warnings.append(f"The two runs {' and '.join(signs)}. The usual cause is a server that was never switched.")
    if noise and weights != stated(noise.run, "fingerprint"):
        warnings.append("The noise run does not name the reference's weights, so it may measure more than noise.")
    if noise and noise.run in (reference, candidate.run):
        warnings.append("The noise run is a copy of one of the other two, so it measures no noise.")
    for run in runs[1:]:
        if count := count_other_prompts(reference, run):
            warnings.append(
                f"{run['label']} and {reference['label']} count different input tokens for "
                f"{counted(count, 'request')}, so the two servers did not build the same prompts."
            )
    if len({run["concurrency"] for run in runs}) > 1:
        warnings.append("The runs used different concurrency, and batching alone moves probabilities.")
    return warnings + [warning for run in runs for warning in headless_warnings(run)]


def build_result(reference: Json, candidate: Difference, noise: Difference | None, limits: dict[str, float]) -> Json:
    """Everything that the report says, as the data that --json writes."""
    runs = {"reference": reference, "candidate": candidate.run}
    if noise:
        runs["noise"] = noise.run
    changed = np.flatnonzero(candidate.changed).tolist()
    changed.sort(key=lambda index: (candidate.near_tie[index], -candidate.lead[index]))
    largest = [index for index in np.argsort(-candidate.change, kind="stable")[:5].tolist() if candidate.change[index]]
    result = summarize(candidate, **limits) | {
        "requests": len(reference["requests"]),
        "limits": limits,
        "noise": summarize(noise, **limits) | weigh_against_noise(candidate, noise) if noise else None,
        "warnings": find_warnings(reference, candidate, noise),
        "runs": {role: describe_run(run) for role, run in runs.items()},
        "breakdown": break_down(candidate, noise),
        "largest_moves": [describe_answer(candidate, noise, index) for index in largest],
        "changed_answers": [describe_answer(candidate, noise, index) for index in changed],
    }
    return result | {"next_steps": next_steps(result)}


# ---- The report ------------------------------------------------------------------------------------------------------

LISTED_CHANGES = 20


def percent_down(share: float) -> str:
    """Round towards failing, as `change_up` does: a figure that misses a limit never looks as if it met it."""
    return f"{math.floor(round(share * 10_000, 8)) / 100:g}%"


def change_up(change: float) -> str:
    return f"{math.ceil(round(change * 10_000, 8)) / 10_000:.4f}"


MARKDOWN_ACTIVE = re.compile(
    r"""[\\`*\[\]<>|&~$\#@]
    | (?<![^\W_])_ | _(?![^\W_])  # an underscore, unless it is inside a word
    | :(?=\S) | (?<=www)\.        # an emoji's name, or a link""",
    re.VERBOSE,
)


def markdown(text: str) -> str:
    """Escape whatever Markdown, HTML or a forge's automatic links would act on."""
    return MARKDOWN_ACTIVE.sub(r"\\\g<0>", printable(text))


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(markdown(printable(cell, 120)) for cell in line)} |" for line in lines)


def verdict_reason(result: Json) -> str:
    max_change, min_agreement = result["limits"]["max_change"], result["limits"]["min_agreement"]
    over, enough = result["over_limit"], result["agreement"] >= min_agreement
    moves = (
        f"{counted(over, 'answer') if over else 'No answer'} moved by more than the limit of {max_change:g} "
        f"(the largest change is {change_up(result['max_change'])})."
    )
    agreement = (
        f"{result['changed']:,} of {counted(result['answers'], 'answer')} changed: {percent_down(result['agreement'])} "
        f"agreement, which {'meets' if enough else 'is below'} the {min_agreement * 100:g}% required."
    )
    return f"{moves} {agreement}" if over else f"{agreement} {moves}"


def ties_in_words(result: Json) -> str:
    if not result["changed"]:
        return "Every answer kept its top option."
    near, clear = counted(result["near_ties"], "near tie"), counted(result["clear_changes"], "clear change")
    return (
        f"What changed: {near} and {clear}. "
        f"In a near tie, both runs put the old and the new answer within {NEAR_TIE:g} of each other."
    )


def tightest_limits(summary: Json) -> str:
    return f"--max-change {change_up(summary['max_change'])} --min-agreement {percent_down(summary['agreement'])}"


def next_steps(result: Json) -> list[str]:
    """What to do about a FAIL, in Markdown. Flags are named, not commands: only the user has the whole command."""
    if result["verdict"] == "PASS":
        return []
    noise, wanted = result["noise"], result["limits"]["min_agreement"]
    steps = []
    if RANDOM_WEIGHTS in result["warnings"]:
        steps.append("Run this on the real release before you act on it. Random weights leave most answers near a tie.")
    if any(warning != RANDOM_WEIGHTS for warning in result["warnings"]):
        steps.append(
            "Settle the warnings about the runs first. The change may come from them and not from the weights."
        )
    if not noise:
        steps.append(
            "Measure the noise. Restart the reference's server, repeat its `run` command with "
            "`--label again --out again.json` at the end, and add `--noise again.json` to this comparison."
        )
    elif noise["verdict"] == "FAIL":
        steps.append(
            "Expect no copy to meet these limits, as the reference fails them against itself. "
            f"Noise alone needs `{tightest_limits(noise)}`."
        )
    if result["clear_changes"]:
        steps.append(
            f"Read the {counted(result['clear_changes'], 'clear change')}, which the report and `--json` list first. "
            "A tie does not explain such a change."
        )
    if result["agreement"] < wanted <= result["agreement_interval"][1]:
        steps.append(
            f"Ask more questions: this sample is too small to show that agreement is below {wanted * 100:g}%. "
            "`--requests FILE` adds your own, and every run needs the same file."
        )
    scheme = stated(result["runs"]["candidate"], "scheme")
    within_noise = noise and not noise["stands_out"] and not noise["answers_beyond_noise"]
    if scheme != "bf16" and not within_noise:  # otherwise no other copy would do better
        steps.append(
            "Quantize less, for a larger copy that should move less. Add `--ignore 're:.*linear_attn'` to `run_all.sh` "
            "or to the converter, which keeps the linear attention in BF16. With no server, "
            "`compare-models ORIGINAL COPY --suggest 5%` names the layers most worth keeping, and measures the gain."
        )
        other = "fp8" if scheme == "int8" else "int8"
        if str(scheme).startswith(("W4", "NVFP4", "MXFP4")):
            reason = "Eight bits round far more finely than four."
        else:
            reason = "INT8 rounds weights more finely than FP8 and activations more coarsely, so only a run can tell."
        steps.append(f"Try another scheme: add `--scheme {other}` to `run_all.sh`. {reason}")
    harmless = f"probabilities that move by up to {change_up(result['max_change'])}"
    if result["clear_changes"]:
        harmless = f"these changed answers, and {harmless},"
    elif result["changed"]:
        harmless = f"near ties that fall the other way, and {harmless},"
    steps.append(
        f"If {harmless} do no harm in your use, accept this copy: it passes with `{tightest_limits(result)}`, "
        "added to `run_all.sh` or to this comparison."
    )
    return steps


def numbered(steps: Sequence[str]) -> str:
    return "\n".join(f"{number}. {step}" for number, step in enumerate(steps, 1))


def noise_in_words(result: Json) -> str:
    noise = result["noise"]
    if not noise:
        return "Noise was not measured: ask the reference again, and pass that run as --noise."
    if not noise["max_change"]:
        outcome = "so the change stands out from the noise" if result["max_change"] else "and so did the candidate"
        return f"The reference repeated its answers to the last digit, {outcome}."
    if noise["requests_differing"] < 5:  # the sign test cannot reach p < 0.05
        return "The candidate and the noise differ in fewer than five requests, too few to tell them apart."
    p_value = "p < 0.001" if noise["p_value"] < 0.001 else f"p = {noise['p_value']:.3f}"
    words = (
        f"The change {'stands out' if noise['stands_out'] else 'does not stand out'} from the noise: on average it is "
        f"{result['mean_change'] / noise['mean_change']:.1f} times the reference's difference from itself, and it is "
        f"the larger in {noise['requests_moved_further']:,} of the {counted(noise['requests_differing'], 'request')} "
        f"where the two differ (sign test, {p_value}). {counted(noise['answers_beyond_noise'], 'answer')} moved "
        "further than noise moved any."
    )
    if noise["verdict"] == "FAIL":
        words += " The reference fails these limits against itself."
    return words


def evidence_in_words(result: Json) -> str:
    answers, wanted = result["answers"], result["limits"]["min_agreement"]
    shown = percent_down(lower_bound(answers - result["changed"], answers, 0.05))
    words = f"With 95% confidence (one-sided), this sample shows agreement of at least {shown}."
    if 0 < wanted < 1:
        needed = counted(math.ceil(math.log(0.05) / math.log(wanted)), "answer")
        words += f" Showing {wanted * 100:g}% takes {needed} with no change, and more with any."
    return f"{words} The bounds treat answers as independent, which flatters them: one request's answers are related."


def figures_column(summary: Json) -> dict[str, str]:
    low, high = summary["agreement_interval"]
    return {
        "Answers changed": f"{summary['changed']:,} of {summary['answers']:,}",
        "Near ties, clear changes": f"{summary['near_ties']:,}, {summary['clear_changes']:,}",
        "Agreement (95% interval)": f"{percent_down(summary['agreement'])} ({percent_down(low)} to {high:.2%})",
        "Change: mean, median": f"{summary['mean_change']:.4f}, {summary['median_change']:.4f}",
        "Change: 99th percentile, largest": f"{summary['p99_change']:.4f}, {change_up(summary['max_change'])}",
        "Answers over the limit": f"{summary['over_limit']:,}",
        "KL divergence in nats: mean, largest": f"{summary['mean_kl']:.2g}, {summary['max_kl']:.2g}",
        "Tightest limits that pass": tightest_limits(summary),
    }


def label_of(result: Json, role: str) -> str:
    return printable(result["runs"][role]["label"], 60)


def noise_heading(result: Json, heading: str) -> str:
    return f"{heading} (noise)" if result["noise"] else heading


def beside_noise(row: Json, key: str, show: Callable[[Any], str]) -> str:
    return f"{show(row[key])} ({show(row['noise'][key])})" if row["noise"] else show(row[key])


def figures_section(result: Json, figure: Path) -> list[str]:
    header = [f"Against {label_of(result, 'reference')}", label_of(result, "candidate")]
    columns = [figures_column(result)]
    if result["noise"]:
        header.append(f"Noise ({label_of(result, 'noise')})")
        columns.append(figures_column(result["noise"]))
    rows = [[name] + [column[name] for column in columns] for name in columns[0]]
    return [
        table(header, rows),
        f"An answer's change is the largest move of any of its probabilities. {evidence_in_words(result)}",
        f"![Each answer's change, by how sure the reference was, and how common each size is]({quote(figure.name)})",
    ]


def breakdown_section(result: Json) -> list[str]:
    header = ["Group", "Answers"] + [noise_heading(result, name) for name in ("Changed", "Mean change", "Largest")]
    rows = [
        [
            f"{row['by']}: {row['group']}",
            f"{row['answers']:,}",
            beside_noise(row, "changed", "{:,}".format),
            beside_noise(row, "mean_change", "{:.4f}".format),
            beside_noise(row, "max_change", change_up),
        ]
        for row in result["breakdown"]
    ]
    return ["## Breakdown", table(header, rows)]


def changes_section(result: Json) -> list[str]:
    changes = result["changed_answers"]
    if not changes:
        return []
    words = "The lead is the reference's top probability less its second. Clear changes come first, then by lead."
    if len(changes) > LISTED_CHANGES:
        words += f" These are the first {LISTED_CHANGES} of {len(changes):,}; --json lists them all."
    header = ["Request", "Question", "Was", "Now", "Reference: top, lead", noise_heading(result, "Change"), "Kind"]
    rows = []
    for row in changes[:LISTED_CHANGES]:
        kind = "near tie" if row["near_tie"] else "clear"
        if row["noise"] and row["noise"]["changed"]:
            kind += ", in noise too"
        reference = f"{row['reference_top']:.4f}, {row['reference_lead']:.4f}"
        change = beside_noise(row, "change", change_up)
        rows.append([row["request"], row["question"], row["was"], row["now"], reference, change, kind])
    return ["## Changed answers", words, table(header, rows)]


def moves_section(result: Json) -> list[str]:
    if not result["largest_moves"]:
        return []
    header = ["Request", "Question", "Option", "Probability", noise_heading(result, "Change")]
    rows = []
    for row in result["largest_moves"]:
        move = f"{row['before']:.4f} → {row['after']:.4f}"
        rows.append([row["request"], row["question"], row["option"], move, beside_noise(row, "change", change_up)])
    return ["## Largest moves", table(header, rows)]


def runs_section(result: Json) -> list[str]:
    rows = [
        [
            f"{label_of(result, role)} ({role})",
            describe_serving(run["serving"]),
            f"{run['median_latency_s'] * 1000:,.0f} ms, {run['p95_latency_s'] * 1000:,.0f} ms",
            str(run["concurrency"]),
        ]
        for role, run in result["runs"].items()
    ]
    blocks = ["## Runs", table(["Run", "Serving", "Latency: median, 95th percentile", "Concurrency"], rows)]
    if any(stated(run, "simulated") for run in result["runs"].values()):
        blocks.append("Where quantized arithmetic is simulated, the latency says nothing about real kernels.")
    return blocks


def render_report(result: Json, figure: Path) -> str:
    candidate, reference = markdown(label_of(result, "candidate")), markdown(label_of(result, "reference"))
    caveat = " (random weights)" if RANDOM_WEIGHTS in result["warnings"] else ""
    blocks = [
        f"# {result['verdict']}: {candidate} against {reference}{caveat}",
        *(f"> **Warning.** {markdown(warning)}" for warning in result["warnings"]),
        ties_in_words(result),
        verdict_reason(result),
        noise_in_words(result),
        *figures_section(result, figure),
        *breakdown_section(result),
        *changes_section(result),
        *moves_section(result),
        *runs_section(result),
    ]
    if result["next_steps"]:
        blocks += ["## Next steps", numbered(result["next_steps"])]
    return "\n\n".join(blocks) + "\n"


# ---- The figure ------------------------------------------------------------------------------------------------------

BLUE, GREY, ORANGE = "#0072b2", "#8c8c8c", "#d55e00"
FIGURE_STYLE: dict[Any, Any] = {
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 10,
    "figure.constrained_layout.h_pad": 0.08,
    "figure.constrained_layout.w_pad": 0.1,
}


def drawable_label(result: Json, role: str) -> str:
    from matplotlib import font_manager  # slow to import, and only a report needs it

    text = printable(result["runs"][role]["label"], 24)
    glyphs = font_manager.get_font(font_manager.findfont("DejaVu Sans")).get_charmap()
    return text if all(ord(char) in glyphs for char in text) else role


def fitted_range(largest: float) -> tuple[float, float]:
    """An axis from zero to the data, with room for the markers at both ends."""
    largest = max(largest, 0.0001)
    return -0.02 * largest, 1.06 * largest


def draw_figure(result: Json, candidate: Difference, noise: Difference | None) -> bytes:
    """Two panels on one axis of change: each answer by the reference's lead, and the share that moved that far."""
    from matplotlib import style
    from matplotlib.figure import Figure

    series = [(candidate, BLUE, f"Candidate: {drawable_label(result, 'candidate')}")]
    if noise:
        series.append((noise, GREY, f"Noise: {drawable_label(result, 'noise')}"))
    title = f"Where the probabilities moved: {drawable_label(result, 'candidate')} against "
    title += drawable_label(result, "reference")
    if RANDOM_WEIGHTS in result["warnings"]:
        title += " (random weights)"

    limit = result["limits"]["max_change"]
    limit_name = f"Limit ({limit:g})"
    highest = max(difference.change.max() for difference, _, _ in series)
    if limit <= 1.5 * highest:
        highest = max(highest, limit)
    else:  # to reach it would flatten the points
        limit_name = f"Limit ({limit:g}, above the plot)"
    answers = len(candidate.change)
    marker_size = float(np.clip(20 / answers**0.25, 1.4, 4.9))
    shares = np.arange(answers + 1).clip(0.5) / answers  # a log axis cannot start at 0

    with style.context(["default", FIGURE_STYLE]):
        figure = Figure(figsize=(10, 4.6), dpi=130, layout="constrained")
        each, share = figure.subplots(1, 2, sharey=True, width_ratios=[5, 3])
        for difference, color, name in series:
            each.plot(difference.lead, difference.change, "o", ms=marker_size, mew=0, alpha=0.6, color=color)
            ranked = np.sort(difference.change)[::-1]
            share.plot(shares, [ranked[0], *ranked], drawstyle="steps-pre", color=color, linewidth=2, label=name)
        for members, fill, name in [
            (candidate.near_tie, "white", f"Near tie changed ({result['near_ties']:,})"),
            (candidate.changed & ~candidate.near_tie, ORANGE, f"Clear change ({result['clear_changes']:,})"),
        ]:
            points = candidate.lead[members], candidate.change[members]
            each.plot(*points, "D", ms=1.2 * marker_size, mew=marker_size / 3, mec=ORANGE, mfc=fill, label=name)
        for axes in (each, share):
            line = axes.axhline(limit, color="#333333", ls="--", lw=1)
            axes.grid(color="#ececec")
        line.set_label(limit_name)
        each.set(xlim=fitted_range(candidate.lead.max()), ylim=fitted_range(highest))
        each.set_xlabel("Reference's lead over its second option (0: a tie, 1: certain)")
        each.set_ylabel("Largest move of a probability")
        share.set(xscale="log", xlim=(min(0.1, shares[0]), 1))
        share.set_xlabel("Share of answers that moved this far")
        share.xaxis.set_major_formatter(lambda value, _: f"{value * 100:g}%")
        share.xaxis.set_minor_formatter("")
        figure.suptitle(title, x=0.01, ha="left", fontweight="bold")
        figure.legend(loc="outside lower center", ncols=3, frameon=False)
        image = io.BytesIO()
        figure.savefig(image, format="png")
    return image.getvalue()


# ---- Comparing -------------------------------------------------------------------------------------------------------

VERDICT_OPENINGS = (b"# PASS: ", b"# FAIL: ", b'{\n  "verdict": ')


def figure_of(report: Path) -> Path:
    return report.parent / f"{report.stem}.png"


def holds_verdict(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(32).startswith(VERDICT_OPENINGS)


def remove_earlier_verdict(report: Path | None, result: Path | None) -> None:
    """A comparison that is refused must not leave the last one's PASS. Any other file under those names is kept."""
    if report and holds_verdict(report):
        report.resolve().unlink()
        if figure_of(report).is_file():
            figure_of(report).resolve().unlink()
    if result and holds_verdict(result):
        result.resolve().unlink()


@contextmanager
def collector_paused() -> Iterator[None]:
    """Large runs are millions of objects with no cycles; searching them for garbage would take half of the time."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@collector_paused()
def compare_command(args: argparse.Namespace) -> int:
    remove_earlier_verdict(args.report, args.json)
    figure = figure_of(args.report) if args.report else None
    require_distinct([args.report, figure, args.json], [args.reference, args.candidate, args.noise])
    reference = load_run(args.reference)
    with located(args.reference):
        before = answers_of(reference, like=reference)

    def difference_from(path: Path) -> Difference:
        run = load_run(path)
        with located(f"cannot compare {path} with {args.reference}"):
            return measure_difference(run, before, answers_of(run, like=reference))

    candidate = difference_from(args.candidate)
    noise = difference_from(args.noise) if args.noise else None
    limits = {"max_change": args.max_change, "min_agreement": args.min_agreement}
    result = build_result(reference, candidate, noise, limits)
    if figure:
        write_file(figure, draw_figure(result, candidate, noise))
        write_file(args.report, render_report(result, figure).encode())
    if args.json:
        write_file(args.json, json.dumps(result, indent=2).encode() + b"\n")
    print(f"{result['verdict']}: {verdict_reason(result)}")
    if result["changed"]:
        print(ties_in_words(result))
    if noise:
        print(noise_in_words(result))
    for warning in result["warnings"]:
        note(f"Warning: {warning}")
    if result["next_steps"]:
        print(f"Next steps:\n{numbered(result['next_steps'])}")
    return 0 if result["verdict"] == "PASS" else 1


# ---- The built-in requests -------------------------------------------------------------------------------------------
# Model-written, about invented places and firms. They have no right answers: only two servers' agreement matters.
# A change here makes new runs incomparable with saved ones.


def noul(instructions: str, **criteria: str) -> Json:
    return {"type": "noul", "instructions": instructions} | ({"criteria": criteria} if criteria else {})


def choice(instructions: str, *bare_options: str, **described: str) -> Json:
    return {"type": "choice", "instructions": instructions, "criteria": dict.fromkeys(bare_options) | described}


def score(instructions: str, *levels: str) -> Json:
    return {"type": "score", "instructions": instructions, "criteria": list(levels)}


def edit(before: str, after: str, summary: str = "") -> Json:
    return {"before": before, "after": after, "summary": summary}


def claim(statement: str, source: str) -> Json:
    return {"claim": statement, "source": source}


# One request or question to a line reads better than the formatter's one value to a line.
# fmt: off
QUESTIONS = {
    "edit": {
        "vandalism": noul("Is this edit vandalism?", true="Deliberate damage", false="Made in good faith"),
        "kind": choice("What does the edit mainly do?", "copyedit", "add_fact", "remove_content", "promote", "joke"),
        "needs_source": noul("Does the new text need a citation that it lacks?"),
        "action": choice("What should a patroller do?", keep="Leave it", discuss="Ask the editor", revert="Undo it"),
        "neutrality": score("How neutral is the new text?", "biased", "somewhat slanted", "neutral"),
        "value": score("What is the effect on the article?", "much worse", "worse", "none", "better", "much better"),
    },
    "comment": {
        "attack": noul("Does the comment attack a person?"),
        "action": choice("What should a moderator do?", allow="No action", warn="Leave it and warn", remove="Hide it"),
        "civility": score("How civil is it?", "abusive", "rude", "curt", "polite"),
        "spam": noul("Is it spam?", true="Unsolicited promotion", false="Part of the discussion"),
        "tone": choice("What is the tone?", "friendly", "neutral", "sarcastic", "frustrated", "threatening"),
        "escalation": score("How likely is the thread to turn into a fight?", "unlikely", "possible", "likely"),
    },
    "ticket": {
        "team": choice("Which team should take this?", "billing", "engineering", "security", "shipping", "sales"),
        "urgency": score("How urgent is it?", "can wait", "this week", "today", "right now"),
        "refund": noul("Is the customer asking for money back?"),
        "leaving": score("How likely is the customer to leave?", "unlikely", "possible", "likely"),
        "enough_detail": noul("Can we act without asking for more information?"),
        "reply": choice("How should we reply?", article="Link to a help page", email="Write back", call="Phone them"),
    },
    "document": {
        "kind": choice("What is this document?", "invoice", "receipt", "contract", "minutes", "letter", "policy"),
        "consistent": noul("Are its amounts and dates consistent with each other?"),
        "personal_data": noul("Does it hold personal data?"),
        "completeness": score("How complete is it?", "a fragment", "important gaps", "minor gaps", "complete"),
        "next_step": choice("What happens next?", file="Archive it", query="Ask the sender", legal="Legal review"),
        "risk": score("What is the risk of accepting it as it is?", "low", "moderate", "high"),
    },
    "claim": {
        "verdict": choice("How does the source bear on the claim?", "supports", "contradicts", "does_not_say"),
        "overstated": noul("Does the claim go further than the source?"),
        "reliability": score("How reliable does the source seem?", "unreliable", "doubtful", "fair", "strong"),
        "numbers_match": noul("Do the numbers in the claim match the source?"),
        "field": choice("What is the subject?", "health", "history", "economy", "nature", "sport", "technology"),
        "harm": score("How much harm would the claim do if false?", "none", "a little", "serious"),
    },
    "alert": {
        "page": noul("Should the engineer on call be woken?", true="It cannot wait", false="Morning is soon enough"),
        "cause": choice("What is the likeliest cause?", "release", "capacity", "network", "attack", "false_alarm"),
        "severity": score("How severe is it?", "none", "minor", "moderate", "major", "critical"),
        "users_affected": noul("Are users affected now?"),
        "action": choice("What comes first?", watch="Keep watching", roll_back="Undo a change", scale="Add capacity"),
        "trend": score("Which way is it going?", "improving", "steady", "worsening"),
    },
}

STATES: dict[str, list[tuple[str, Any]]] = {
    "edit": [
        ("en", edit("The bridge opened in 1932.", "The bridge is made of CHEESE lol", "fixed typo")),
        ("en", edit("The town has 4,210 residents.", "The town has 4,870 residents.")),
        ("en", edit("Critics called the dam a costly failure.", "Views on the dam differ.", "more balanced")),
        ("de", edit("Die Kirche wurde 1740 gebaut.", "Die Kirche wurde 1740 errichtet.", "Stil")),
        ("de", edit("Das Werk stellt Pumpen her.", "Das Werk baut die besten Pumpen Europas. Jetzt bestellen!")),
        ("es", edit("El río nace en la sierra.", "El río nace en la sierra, a 1840 m.<ref>Atlas, p. 12</ref>")),
        ("es", "Un usuario nuevo borró la sección «Polémicas» de un alcalde con el resumen «datos ya desmentidos»."),
        ("ru", edit("Крепость взяли после осады.", "Крепость героически освободили после осады.", "уточнение")),
        ("ja", edit("この駅は1961年に開業した。", "この駅は1961年に開業した。近く廃止されるらしい。", "加筆")),
    ],
    "comment": [
        ("en", "Thanks for tracking down that reference. The paragraph reads much better now."),
        ("en", "Oh, brilliant. Another rewrite from someone who has clearly read one whole book on the subject."),
        ("de", "Lösch das noch einmal, du Idiot, und ich finde heraus, wo du wohnst."),
        ("de", {"thread": ["Die Zahl ist veraltet.", "Dann ändere sie doch."], "comment": "Wie immer allein."}),
        ("es", "¡¡Gana 900 € al día desde casa!! Escríbeme por privado, quedan pocas plazas."),
        ("es", "Tu argumento es una tontería, aunque reconozco que la fuente es buena."),
        ("ru", "Третий раз объясняю одно и то же. Может, сначала прочитаете правила, а потом будете спорить?"),
        ("ru", {"account_age_days": 1, "comment": "У меня была та же проблема, помог курс по ссылке в профиле."}),
        ("ja", "ずいぶんお詳しいんですね。次からは出典を読んでから編集していただけると助かります。"),
    ],
    "ticket": [
        ("en", "I was charged twice for order 55120 on 3 March. Please return the second payment."),
        ("en", {"plan": "enterprise", "seats": 400, "renewal_in_days": 19, "messages": [
            "Since Monday the nightly export stops at about 80% and leaves a file that our warehouse cannot open.",
            "Support: Thank you. Could you try a smaller date range and tell us whether that one finishes?",
            "A single week works and a month does not. We need the month: our auditors arrive on the 14th, and two "
            "people are now joining weekly files by hand. We also see an overage line on the new invoice, which I "
            "assume comes from all the exports that failed and had to be started again.",
            "Support: We have passed this on, and will write as soon as we know more.",
            "That was four days ago. I like the product and would rather not move, but my director has asked me to "
            "get two other quotes before the renewal. I don't need an apology. I need a date for the fix, or at "
            "least somebody who can look at the logs with us, and I would like that invoice explained.",
        ]}),
        ("de", "Es geht nicht mehr."),
        ("de", "Das Paket gilt als zugestellt, ist aber nicht da. Nach Freitag brauche ich es nicht mehr."),
        ("es", "Alguien entró en mi cuenta anoche, cambió el correo y está haciendo compras con mi tarjeta."),
        ("ru", {"plan": "free", "message": "Сколько будет стоить тариф на 30 человек и есть ли скидка для школ?"}),
        ("ru", "После обновления приложение закрывается при оплате. Деньги вроде списались, а заказа нет."),
        ("ja", "請求書の宛名を変更したいのですが、どこから設定できますか。急ぎではありません。"),
        ("ja", {"plan": "pro", "message": "最近少し動作が遅い気がします。解約の手順も念のため教えてください。"}),
    ],
    "document": [
        ("en", {"invoice": "A-2291", "lines": [{"item": "Toner", "quantity": 4, "price": 62.5}], "total": 280}),
        ("en", "Services agreement. 1. The Supplier will maintain the Client's heating plant at the two sites in "
               "Schedule A, and will attend any reported fault within one working day. 2. The Client will pay 1,450 "
               "a month, within 30 days of each invoice. The Supplier may revise the fee once a year by written "
               "notice. 3. This agreement runs for 24 months from 1 April, and renews for the same period unless "
               "either party objects at least 180 days before it ends. 4. Parts are charged at list price. Work "
               "outside office hours is charged at the rates in Schedule C. 5. The Supplier is not liable for any "
               "loss, however caused, beyond one month's fee. The Client indemnifies the Supplier against all claims "
               "by third parties, without limit. 6. The Supplier may keep readings from the plant, including the "
               "times at which rooms are occupied, and share them with its partners. 7. Either party may end this "
               "agreement on 30 days' notice if the other is in material breach. 8. Invoices are due 14 days from "
               "their date. Attached: Schedule A, Schedule B. Signed for the Supplier. Client's signature: ______"),
        ("de", "Rechnung 118 vom 4. Mai: Beratung 800,00 €, zzgl. 19 % USt. 152,00 €, gesamt 952,00 €. Ziel: 14 Tage."),
        ("de", "Protokoll: Der Vorstand beschließt mit 4 zu 2 Stimmen den Verkauf des Vereinsheims. Anwesend: fünf."),
        ("es", {"tienda": "Ferretería del Puerto", "artículos": [["tornillos", 3.2], ["cola", 4.5]], "total": 7.7}),
        ("es", "La inquilina del 3.º B, de baja por depresión desde enero, solicita aplazar dos meses de alquiler."),
        ("ru", "Договор аренды склада с 1 июня по 31 мая того же года. Плата определяется сторонами дополнительно."),
        ("ja", "領収書　金額 11,000円（うち消費税 1,000円）　但し書籍代として　日付なし"),
        ("ja", "社内規程：入退室の記録と顔写真は90日間保存し、その後削除する。必要な場合は無期限に保存できる。"),
    ],
    "claim": [
        ("en", claim("Coffee prevents heart disease.", "A survey of 900 adults linked coffee to 8% fewer diagnoses.")),
        ("en", claim("The canal was finished in 1821.", "County archive: the last lock opened in October 1821.")),
        ("de", claim("Die Mieten haben sich verdoppelt.", "Statistikamt: von 6,10 € auf 11,80 € je Quadratmeter.")),
        ("es", claim("El lince ha vuelto al valle.", "Un vecino escribe en su blog que vio huellas muy grandes.")),
        ("es", claim("El club ganó la final por 3 a 1.", "Acta arbitral: 1 a 1; 3 a 1 en la tanda de penaltis.")),
        ("ru", claim("Батарея работает двое суток.", "По данным производителя, до 48 часов в режиме ожидания.")),
        ("ru", claim("Безработица в области выросла.", "Отчёт статистической службы: уровень снизился с 6% до 5%.")),
        ("ja", claim("この薬に副作用はない。", "治験では被験者240人のうち3人が軽い頭痛を訴えた。")),
        ("ja", claim("この城は1590年に築かれた。", "市史によれば、城の名は1602年の文書に初めて現れる。")),
    ],
    "alert": [
        ("en", {"service": "checkout", "released_at_minute": 28, "samples": [
            {"minute": minute, "errors": minute % 3 + max(0, minute - 29) ** 2, "p95_ms": 180 + minute * 37 % 50}
            for minute in range(40)
        ]}),
        ("en", "Disk on the reporting replica is 86% full and grows by about 1% an hour. It is 02:10."),
        ("de", "Seit 03:05 Uhr sind beide Leitungen zum Rechenzentrum tot. Keine Filiale kann kassieren."),
        ("de", {"dienst": "Suche", "fehlerquote": [0.2, 4.1, 1.9, 0.6], "hinweis": "Cache wurde neu gestartet"}),
        ("es", "Hay 12 000 inicios de sesión fallidos en diez minutos desde 300 direcciones; 14 han tenido éxito."),
        ("es", {"alerta": "servidor sin respuesta", "entorno": "pruebas", "mantenimiento_programado": True}),
        ("ru", "Очередь писем растёт после вечерней рассылки. Коды для входа приходят с задержкой около пяти минут."),
        ("ru", {"сервис": "платежи", "память_процентов": [61, 68, 74, 81], "релиз": "вчера", "ошибок": 0}),
        ("ja", "監視拠点3か所のうち1か所だけで、断続的にタイムアウトしています。利用者からの報告はありません。"),
    ],
}

IMAGE_QUESTIONS = {
    "medium": choice("What kind of image is this?", "photograph", "painting", "map", "chart", "printed_page"),
    "caption_fits": noul("Is the caption accurate?"),
    "has_text": noul("Does the image contain readable text?"),
    "category": choice("Where should it be filed?", "animals", "architecture", "art", "history", "science"),
    "quality": score("How well would it illustrate an article?", "poorly", "adequately", "well", "ideally"),
}
# fmt: on

CLEF_PAGE = "https://developers.cloudflare.com/workers-ai/models/clef-flash/"
COMMONS = "https://upload.wikimedia.org/wikipedia/commons/"
STARRY_NIGHT = "Van_Gogh_-_Starry_Night_-_Google_Art_Project.jpg"
ORIGIN_OF_SPECIES = "Origin_of_Species_title_page.jpg"
# Each file of the image cache, and where it comes from. All are thumbnails: originals are too large for servers.
# Credits, in order: Von.grzanka (CC BY-SA 3.0); Rich Niewiroski Jr. (CC BY 2.5); and in the public domain,
# Vincent van Gogh, Charles Joseph Minard and John Murray.
IMAGES: dict[str, str] = {
    "cat-on-snow.jpg": f"{COMMONS}thumb/b/b6/Felis_catus-cat_on_snow.jpg/500px-Felis_catus-cat_on_snow.jpg",
    "golden-gate.jpg": f"{COMMONS}thumb/0/0c/GoldenGateBridge-001.jpg/500px-GoldenGateBridge-001.jpg",
    "starry-night.jpg": f"{COMMONS}thumb/e/ea/{STARRY_NIGHT}/500px-{STARRY_NIGHT}",
    "minard.png": f"{COMMONS}thumb/2/29/Minard.png/500px-Minard.png",
    "origin-of-species-500px.jpg": f"{COMMONS}thumb/c/cd/{ORIGIN_OF_SPECIES}/500px-{ORIGIN_OF_SPECIES}",
}
IMAGE_REQUESTS = [  # the request's id, its file and its caption
    ("cat-on-snow.jpg", "cat-on-snow.jpg", "A cat outdoors in winter"),
    ("golden-gate.jpg", "golden-gate.jpg", "Tower Bridge in London"),
    ("starry-night.jpg", "starry-night.jpg", "A village during a storm"),
    ("minard.png", "minard.png", "A map of an army's losses on a march"),
    ("origin-of-species.jpg", "origin-of-species-500px.jpg", "The cover of a modern biology textbook"),
]


def built_in_text_requests() -> list[Request]:
    return [
        Request(f"{task}-{number}-{language}", language, {"state": state, "questions": QUESTIONS[task]})
        for task, states in STATES.items()
        for number, (language, state) in enumerate(states, 1)
    ]


# ---- The command line ------------------------------------------------------------------------------------------------


def between(kind: Callable[[str], float], low: float, high: float) -> Callable[[str], float]:
    noun = "whole number" if kind is int else "number"

    def parse(text: str) -> float:
        with suppress(ValueError):
            value = kind(text)
            if low <= value <= high:
                return value
        raise argparse.ArgumentTypeError(f"{text!r} is not a {noun} from {low} to {high}")

    return parse


def parse_share(text: str) -> float:
    """Read 0.99, 99 and 99% as the same share. A bare 1 is 100%."""
    value = between(float, 0, 100)(text.strip().removesuffix("%"))
    return round(value / 100, 14) if value > 1 or "%" in text else value


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True, metavar="{prepare,run,compare}")

    def command(name: str, handler: Callable[[argparse.Namespace], int], purpose: str) -> Callable[..., Any]:
        subparser = commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
        subparser.set_defaults(handler=handler)
        return subparser.add_argument

    prepare = command("prepare", prepare_command, "validate the requests and fetch their images, with no model server")
    run = command("run", run_command, "ask a server every request, and save its answers")
    compare = command("compare", compare_command, "compare two runs: exit 0 for PASS, 1 for FAIL")
    file: Json = {"type": Path, "metavar": "FILE"}
    seconds: Json = {"type": between(float, 0, 86_400), "metavar": "SECONDS"}
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "clef-fp8" / "images"

    run("--url", required=True, help="a KServe :predict, /v1/systemone, Workers AI or AI Gateway endpoint")
    run("--out", **file, required=True, help="the run file; an earlier one is kept as FILE.N.bak")
    run("--label", help="this run's name in reports (default: the file's name)")
    run("--resume", action="store_true", help="ask only what --out has no answer to")
    run("--wait", **seconds, default=0, help="how long to wait for a server that is still loading")
    run("--timeout", type=between(float, 0.01, 86_400), default=120, metavar="SECONDS", help="per try (default: 120)")
    run("--retries", type=between(int, 0, 100), default=3, metavar="N", help="further tries per request (default: 3)")
    run("--concurrency", type=between(int, 1, 256), default=1, metavar="N", help="requests at once (default: 1)")
    run("--model", metavar="NAME", help="the body's model (default: the request's, the URL's, or clef-flash)")
    run("--token-env", metavar="NAME", help="holds the token (CLEF_API_TOKEN; for Workers AI, CLOUDFLARE_API_TOKEN)")
    for add in (prepare, run):
        add("--requests", **file, action="append", default=[], help="your own request bodies, one a line")
        add("--no-built-in", action="store_true", help="leave out the 59 built-in requests")
        add("--text-only", action="store_true", help="leave out every request that has images")
        add("--image-dir", type=Path, default=cache, metavar="DIR", help="the image cache (default: %(default)s)")
        add("--max-retry-after", **seconds, default=300, help="stop if asked to pause for longer (default: 300)")
    compare("reference", type=Path, help="the original model's run")
    compare("candidate", type=Path, help="the copy's run")
    compare("--noise", **file, help="a second run of the reference; it never alters the verdict")
    compare("--report", **file, help="write a Markdown report, and its figure beside it")
    compare("--json", **file, help="write the result as JSON")
    compare("--max-change", type=between(float, 0, 1), default=0.03, metavar="P", help="largest move (default: 0.03)")
    compare("--min-agreement", type=parse_share, default=0.99, metavar="SHARE", help="0.99, 99 or 99%% (the default)")
    return parser


def clear_outputs_of_bad_command(argv: Sequence[str]) -> None:
    """Find a comparison's outputs in a command line that is wrong elsewhere."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for flag in ("--report", "--json"):
        parser.add_argument(flag, type=Path, nargs="?")
    outputs, _ = parser.parse_known_args(argv)
    with suppress(OSError):
        remove_earlier_verdict(outputs.report, outputs.json)


@contextmanager
def sigterm_as_interrupt() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # only it may handle signals
        yield
        return
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    argv = sys.argv[1:] if argv is None else argv
    try:
        args = build_parser().parse_args(argv)
    except SystemExit as stop:
        if stop.code and "compare" in argv[:1]:
            clear_outputs_of_bad_command(argv)
        return int(stop.code or 0)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a label may not fit the terminal's encoding
    with sigterm_as_interrupt():
        try:
            return int(args.handler(args))
        except (ParityError, OSError) as error:
            note(f"error: {error}")
            return 2
        except KeyboardInterrupt:
            note("Interrupted.")
            return 130


if __name__ == "__main__":
    sys.exit(main())
