import base64
import json
import struct
import zlib

import pytest
from hypothesis import given, strategies as st
from PIL import Image
from serve_support import QUESTIONS, TEXT_REQUEST, encode_image

from clef_fp8.serve import limits
from clef_fp8.serve.limits import BadRequest, decode_images, parse_request

NOUL = {"type": "noul"}
PIXEL = encode_image(Image.new("RGB", (1, 1)))


def body(**changes):
    return json.dumps(TEXT_REQUEST | changes).encode()


def png_claiming(width, height):
    content = bytearray(base64.b64decode(PIXEL))
    content[16:24] = struct.pack(">II", width, height)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    return base64.b64encode(content).decode()


BAD_BODIES = [
    ("not valid JSON", b""),
    ("not valid JSON", b'{"state": "\xff"}'),
    ("must be a JSON object", b"[]"),
    ("'state' appears twice", b'{"state": 1, "state": 2}'),
    ("nested too deeply", b"[" * 100_000),
    ("nested too deeply", body(state=json.loads("[" * 64 + "]" * 64))),
    ("state is required", json.dumps({"questions": QUESTIONS}).encode()),
    ("unknown field 'instances'", json.dumps({"instances": [TEXT_REQUEST]}).encode()),
    ("unknown field 'videos'", body(videos=[])),
    ("model must be a string", body(model=7)),
    ("NaN or infinite", body(state=float("nan"))),
    ("surrogate", body(state="\ud800")),
    ("too large", body(state="x" * 2**20)),
    ("<|image_pad|>", body(state={"note": "<|image_pad|>"})),
    ("<|vision_start|>", body(questions={"<|vision_start|>": NOUL})),
    ("at least one question", body(questions={})),
    ("too many questions: 65, limit 64", body(questions={str(number): NOUL for number in range(65)})),
    ("empty id", body(questions={"": NOUL})),
    ("'q': must be an object", body(questions={"q": "Is it?"})),
    ("'q': unknown field 'instruction'", body(questions={"q": NOUL | {"instruction": "Is it?"}})),
    ("'q': type must be", body(questions={"q": {"type": ["noul"]}})),
    ("'q': criteria may only", body(questions={"q": NOUL | {"criteria": {"yes": "It is"}}})),
    ("'q': criteria must be an object", body(questions={"q": {"type": "choice", "criteria": ["a"]}})),
    ("'q': criteria must be a list", body(questions={"q": {"type": "score", "criteria": "ab"}})),
    ("too many options: 257", body(questions={"q": {"type": "score", "criteria": ["a"] * 257}})),
    ("images must be a list", body(images=PIXEL)),
    ("too many images: 5, limit 4", body(images=[PIXEL] * 5)),
    ("image 2 is not base64", body(images=[PIXEL, "http://127.0.0.1/cat.png"])),
    ("image 1 is not one of", body(images=[encode_image(Image.new("RGB", (1, 1)), "TIFF")])),
    ("image 1 is too large", body(images=[base64.b64encode(bytes(8 * 2**20 + 1)).decode()])),
    ("too many pixels: 2049x2048", body(images=[png_claiming(2049, 2048)])),
    ("too many pixels", body(images=[png_claiming(100_000, 100_000)])),
    ("too narrow: 201x1", body(images=[png_claiming(201, 1)])),
]


@pytest.mark.parametrize(("cause", "bad_body"), BAD_BODIES, ids=[cause for cause, _ in BAD_BODIES])
def test_a_bad_request_is_refused_by_its_cause(cause, bad_body):
    with pytest.raises(BadRequest) as refusal:
        parse_request(bad_body, "clef-flash")
    assert cause in str(refusal.value)


def test_a_request_at_the_limits_is_accepted_in_its_own_order():
    questions = {str(number): NOUL for number in range(64, 0, -1)}
    request = parse_request(body(questions=questions, images=[png_claiming(2048, 2048)] * 4), "clef-flash")
    assert list(request["questions"]) == list(questions)
    assert [image.size for image in request["images"]] == [(2048, 2048)] * 4


@pytest.mark.parametrize("unit", [b"0,", b'"abcdefg",', b'{"images": [""]},'])
def test_a_huge_state_is_refused_unparsed(unit):
    never_closed = b'{"images": ["%s"], "state": [' % PIXEL.encode() + unit * (5 * 2**20 // len(unit))
    with pytest.raises(BadRequest, match="state and questions too large"):
        parse_request(never_closed, "clef-flash")


@pytest.mark.parametrize("layout", [{"indent": 2}, {"separators": (",", ":")}])
def test_large_images_and_escapes_do_not_count_as_text(layout):
    padded = base64.b64encode(base64.b64decode(PIXEL) + bytes(2 * 2**20)).decode()
    state = {"images": ["cat.png"], "text": "ж" * 500_000}
    sent = json.dumps(TEXT_REQUEST | {"state": state, "images": [padded, f"data:image/png;base64,{padded}"]}, **layout)
    request = parse_request(sent.encode(), "clef-flash")
    assert request["state"] == state
    assert len(request["images"]) == 2


def test_the_body_limit_has_room_for_the_other_limits():
    images = limits.MAX_IMAGES * limits.MAX_IMAGE_BYTES * 4 / 3
    assert images + limits.MAX_SENT_TEXT_BYTES < limits.MAX_BODY_BYTES


def test_the_model_defaults_to_the_servers_name():
    assert parse_request(json.dumps({"state": None, "questions": QUESTIONS}).encode(), "mine")["model"] == "mine"


@pytest.mark.parametrize("text", [PIXEL, f"data:image/png;base64,{PIXEL}", f"{PIXEL[:8]}\r\n{PIXEL[8:]}\n"])
def test_images_are_base64_in_its_usual_forms(text):
    [image] = decode_images(parse_request(body(images=[text]), "clef-flash")["images"])
    assert (image.size, image.mode) == ((1, 1), "RGB")


@pytest.mark.parametrize("kind", limits.IMAGE_FORMATS)
@given(data=st.data())
def test_a_damaged_image_is_decoded_or_refused(kind, data):
    content = bytearray(base64.b64decode(encode_image(Image.linear_gradient("L").resize((24, 24)), kind)))
    content[data.draw(st.integers(0, len(content) - 1))] = data.draw(st.integers(0, 255))
    del content[len(content) - data.draw(st.sampled_from([0, 0, 20, len(content) // 2])) :]
    try:
        [image] = decode_images(parse_request(body(images=[base64.b64encode(content).decode()]), "m")["images"])
    except BadRequest as refusal:
        assert str(refusal).startswith("image 1 ")
    else:
        assert image.mode == "RGB"
