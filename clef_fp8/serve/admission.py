"""Decide which requests reach KServe, and drop those whose clients have left."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from kserve.logging import logger
from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from clef_fp8.serve.limits import MAX_BODY_BYTES, MAX_TEXT_BYTES

# What the server holds at once: uploading, waiting or being answered.
MAX_HELD_REQUESTS = 256
MAX_HELD_BYTES = 128 * 2**20
RETRY_AFTER_SECONDS = 5
UPLOAD_SECONDS = 120.0
STOP_CHECK_SECONDS = 0.25


class Refusal(Exception):
    def __init__(self, status: int, cause: str) -> None:
        super().__init__(cause)
        self.status = status


def refusal_response(status: int, cause: object) -> JSONResponse:
    """KServe's form of an error, without the traceback that it logs for each."""
    logger.warning("Refused a request: %s", cause)
    headers = {503: {"Retry-After": str(RETRY_AFTER_SECONDS)}, 408: {"Connection": "close"}}
    return JSONResponse({"error": str(cause)}, status, headers.get(status))


@dataclass(eq=False)
class Slot:
    """One request's share of what the server holds."""

    max_bytes: int
    held_bytes: int = 0


class Admission:
    """ASGI middleware that reads each body itself, within limits of size and time.

    Left alone, KServe reads any number of bodies of any size, parses them for some JSON content types and not for
    others, and turns integers past 64 bits into floats, which changes the prompt.
    """

    def __init__(self, app: ASGIApp, is_stopping: Callable[[], bool]) -> None:
        self.app = app
        self.is_stopping = is_stopping
        self.slots: set[Slot] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] != "POST":  # so a full server still answers its probes
            return await self.app(scope, receive, send)
        headers = MutableHeaders(scope=scope)
        if scope["path"].endswith(":predict"):
            headers["content-type"] = "text/plain"  # a type that KServe passes on unparsed
            slot = Slot(MAX_BODY_BYTES)
        else:
            slot = Slot(MAX_TEXT_BYTES)  # KServe's other routes parse on the event loop
        self.slots.add(slot)
        try:
            self.reserve(slot, int(headers.get("content-length", 0)))
            body = await self.read_body(slot, receive)
            await self.answer_unless_abandoned(scope, body, receive, send)
        except Refusal as refusal:
            await refusal_response(refusal.status, refusal)(scope, receive, send)
        except ClientDisconnect:
            logger.info("Dropped a request: its client left")
        finally:
            self.slots.remove(slot)

    def reserve(self, slot: Slot, size: int) -> None:
        if size > slot.max_bytes:
            raise Refusal(400, f"the body is too large: limit {slot.max_bytes} bytes")
        slot.held_bytes = max(slot.held_bytes, size)
        if len(self.slots) > MAX_HELD_REQUESTS or sum(each.held_bytes for each in self.slots) > MAX_HELD_BYTES:
            raise Refusal(503, f"the queue is full: limit {MAX_HELD_REQUESTS} requests or {MAX_HELD_BYTES} bytes")

    async def read_body(self, slot: Slot, receive: Receive) -> bytes:
        deadline = time.monotonic() + UPLOAD_SECONDS
        body = bytearray()
        while time.monotonic() < deadline:
            if self.is_stopping():
                raise Refusal(503, "the server is stopping")
            try:
                async with asyncio.timeout(STOP_CHECK_SECONDS):
                    message = await receive()
            except TimeoutError:
                continue
            if message["type"] == "http.disconnect":
                raise ClientDisconnect
            body += message.get("body", b"")
            self.reserve(slot, len(body))  # a chunked body declares no length
            if not message.get("more_body"):
                return bytes(body)
        raise Refusal(408, f"the body did not arrive in {UPLOAD_SECONDS:g} seconds")

    async def answer_unless_abandoned(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        async def replay_body() -> Message:
            return {"type": "http.request", "body": body}

        answering = asyncio.ensure_future(self.app(scope, replay_body, send))
        leaving = asyncio.ensure_future(receive())  # after the body, the only message is the disconnect
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            leaving.cancel()
            answering.cancel()
        with suppress(asyncio.CancelledError):
            return await answering
        raise ClientDisconnect
