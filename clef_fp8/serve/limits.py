"""Check a systemone request against the server's limits, before it waits for the model."""

import base64
import io
import json
import re
from collections import Counter
from typing import Any

from PIL import Image, UnidentifiedImageError

from clef_fp8.base.jsonfile import MAX_JSON_DEPTH, is_too_deep

MAX_BODY_BYTES = 48 * 2**20  # room for MAX_IMAGES images of MAX_IMAGE_BYTES, as base64
MAX_TEXT_BYTES = 2**20  # far above MAX_TOKENS of any text; it bounds the time spent tokenizing
MAX_SENT_TEXT_BYTES = 4 * MAX_TEXT_BYTES  # the same text as it is sent: \\u escapes can triple it
MAX_TOKENS = 16_384  # the release would cut the state here without saying so
MAX_QUESTIONS = 64
MAX_OPTIONS = 256
MAX_IMAGES = 4
MAX_IMAGE_BYTES = 8 * 2**20
MAX_IMAGE_SIDE = 2048  # of a square; the limit is on the area
MAX_ASPECT_RATIO = 200  # the image processor's own limit

FIELDS = ("model", "state", "questions", "images")
QUESTION_FIELDS = ("type", "instructions", "criteria")
IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF")
DATA_URL_PREFIX = re.compile(r"\Adata:[^,]*;base64,")
IMAGES_MEMBER = re.compile(rb'"images"\s*+:\s*+\[(?:\s*+"[^"]*+"\s*+,?){0,64}+')
# In text these become the tokens that mark where an image goes.
MEDIA_TOKEN = re.compile(r"<\|(?:image_pad|video_pad|vision_start|vision_end)\|>")
TOO_DEEP = f"JSON nested too deeply: limit {MAX_JSON_DEPTH} levels"


class BadRequest(Exception):
    """The client's fault. The message names the cause."""


def parse_request(body: bytes, default_model: str) -> dict[str, Any]:
    """Return the request as the release's code takes it. Its images are opened but not yet decoded."""
    check_sent_text(body)
    request = parse_json(body)
    if not isinstance(request, dict):
        raise BadRequest("the body must be a JSON object with state and questions")
    if unknown := [field for field in request if field not in FIELDS]:
        raise BadRequest(f"unknown field {unknown[0]!r:.80}; a request has {', '.join(FIELDS)}")
    request.setdefault("model", default_model)
    if not isinstance(request["model"], str):
        raise BadRequest("model must be a string")
    if "state" not in request:
        raise BadRequest("state is required")
    images = request.pop("images", None)
    check_text(request)
    check_questions(request.get("questions"))
    return request | {"images": open_images([] if images is None else images)}


def check_sent_text(body: bytes) -> None:
    """Measure all but the images before parsing: a parse of megabytes of numbers holds up every other thread."""
    image_bytes = max((member.end() - member.start() for member in IMAGES_MEMBER.finditer(body)), default=0)
    size = len(body) - image_bytes
    if size > MAX_SENT_TEXT_BYTES:
        raise BadRequest(f"state and questions too large: {size} bytes as sent, limit {MAX_TEXT_BYTES}")


def parse_json(body: bytes) -> Any:
    def refuse_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        members = dict(pairs)
        if len(members) < len(pairs):
            [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
            raise BadRequest(f"the key {key!r:.80} appears twice in one object")
        return members

    try:
        return json.loads(body, object_pairs_hook=refuse_repeated_keys)
    except RecursionError:
        raise BadRequest(TOO_DEEP) from None
    except ValueError as error:
        raise BadRequest(f"the body is not valid JSON: {error}") from None


def check_text(request: dict[str, Any]) -> None:
    if is_too_deep(request):
        raise BadRequest(TOO_DEEP)
    try:
        text = json.dumps(request, ensure_ascii=False, allow_nan=False)
        size = len(text.encode())
    except UnicodeEncodeError:
        raise BadRequest("a string holds half of a surrogate pair, which is not text") from None
    except ValueError:
        raise BadRequest("a number is NaN or infinite") from None
    if size > MAX_TEXT_BYTES:
        raise BadRequest(f"state and questions too large: {size} bytes, limit {MAX_TEXT_BYTES}")
    if token := MEDIA_TOKEN.search(text):
        raise BadRequest(f"text must not contain {token[0]}, which the model reserves for images")


def check_questions(questions: Any) -> None:
    if not isinstance(questions, dict) or not questions:
        raise BadRequest("questions must be an object with at least one question")
    if len(questions) > MAX_QUESTIONS:
        raise BadRequest(f"too many questions: {len(questions)}, limit {MAX_QUESTIONS}")
    for name, question in questions.items():
        if not name:
            raise BadRequest("a question has an empty id")
        if fault := find_question_fault(question):
            raise BadRequest(f"question {name!r:.80}: {fault}")


def find_question_fault(question: Any) -> str | None:
    if not isinstance(question, dict):
        return "must be an object with type, instructions and criteria"
    if unknown := [field for field in question if field not in QUESTION_FIELDS]:
        return f"unknown field {unknown[0]!r:.80}; a question has {', '.join(QUESTION_FIELDS)}"
    criteria = question.get("criteria")
    match question.get("type"):
        case "noul":
            if criteria and not (isinstance(criteria, dict) and criteria.keys() <= {"true", "false"}):
                return 'criteria may only describe "true" and "false"'
        case "choice":
            if not (criteria and isinstance(criteria, dict)):
                return "criteria must be an object with at least one option"
        case "score":
            if not (criteria and isinstance(criteria, list)):
                return "criteria must be a list of levels, lowest first"
        case _:
            return "type must be noul, choice or score"
    if criteria and len(criteria) > MAX_OPTIONS:
        return f"too many options: {len(criteria)}, limit {MAX_OPTIONS}"
    return None


def open_images(images: Any) -> list[Image.Image]:
    if not isinstance(images, list) or not all(isinstance(image, str) for image in images):
        raise BadRequest("images must be a list of base64 strings or data URLs")
    if len(images) > MAX_IMAGES:
        raise BadRequest(f"too many images: {len(images)}, limit {MAX_IMAGES}")
    return [open_image(text, f"image {number}") for number, text in enumerate(images, 1)]


def open_image(text: str, label: str) -> Image.Image:
    try:
        encoded = DATA_URL_PREFIX.sub("", text).encode("ascii")
        content = base64.b64decode(encoded.translate(None, delete=b" \t\r\n"), validate=True)
    except ValueError:
        raise BadRequest(f"{label} is not base64 or a base64 data URL; the server fetches nothing") from None
    if len(content) > MAX_IMAGE_BYTES:
        raise BadRequest(f"{label} is too large: {len(content)} bytes, limit {MAX_IMAGE_BYTES}")
    try:
        image = Image.open(io.BytesIO(content), formats=IMAGE_FORMATS)
    except Image.DecompressionBombError:
        raise BadRequest(f"{label} has too many pixels: limit {MAX_IMAGE_SIDE**2}") from None
    except UnidentifiedImageError:
        raise BadRequest(f"{label} is not one of {', '.join(IMAGE_FORMATS)}") from None
    except (OSError, ValueError) as error:
        raise BadRequest(f"{label} is damaged: {error}") from None
    if image.width * image.height > MAX_IMAGE_SIDE**2:
        raise BadRequest(f"{label} has too many pixels: {image.width}x{image.height}, limit {MAX_IMAGE_SIDE**2}")
    if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
        raise BadRequest(f"{label} is too narrow: {image.width}x{image.height}, limit {MAX_ASPECT_RATIO} to 1")
    return image


def decode_images(images: list[Image.Image]) -> list[Image.Image]:
    """Drop transparency, as the release's transformers did. vLLM and later versions would put the image on white."""
    decoded = []
    for number, image in enumerate(images, 1):
        try:
            decoded.append(image.convert("RGB"))
        except (OSError, SyntaxError, ValueError) as error:  # Pillow reports a broken PNG as a SyntaxError
            raise BadRequest(f"image {number} is damaged: {error}") from None
    return decoded
