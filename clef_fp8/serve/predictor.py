"""Put a loaded Clef behind KServe's REST server."""

import asyncio
import io
import json
from base64 import b64encode
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import kserve
from kserve.logging import logger
from PIL import Image
from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from clef_fp8.serve.limits import MAX_BODY_BYTES, BadRequest, parse_request

SHUTDOWN_SECONDS = 600  # KServe's 30 would cut off a long request on a CPU


class ClefPredictor(kserve.Model):
    def __init__(self, name: str, answer: Callable[[dict[str, Any]], dict[str, Any]], serving: dict[str, Any]) -> None:
        super().__init__(name, return_response_headers=True)
        self.answer = answer
        self.serving = serving
        # One thread, so that answers do not depend on other clients, and the event loop stays free for probes.
        self.worker = ThreadPoolExecutor(max_workers=1, thread_name_prefix="clef")

    def load(self) -> bool:
        """Become ready by answering a text request and an image request."""
        png = io.BytesIO()
        Image.linear_gradient("L").save(png, "PNG")
        for images in ([], [b64encode(png.getvalue()).decode()]):
            body = json.dumps({"state": "Warming up.", "questions": {"ready": {"type": "noul"}}, "images": images})
            self.worker.submit(self.answer, parse_request(body.encode(), self.name)).result()
        self.ready = True
        return self.ready

    def recheck_readiness(self) -> None:
        """After a failure, tell one unlucky request from a back end that no longer works."""
        try:
            self.load()
        except Exception:
            self.ready = False

    async def preprocess(self, payload: Any, headers: dict[str, str]) -> dict[str, Any]:
        if not isinstance(payload, bytes):
            raise BadRequest(f"send a systemone request to /v1/models/{self.name}:predict")
        return await asyncio.to_thread(parse_request, payload, self.name)

    async def predict(self, request: dict[str, Any], headers: dict[str, str], reply_headers: dict[str, str]) -> bytes:
        try:
            response = await asyncio.wrap_future(self.worker.submit(self.answer, request))
        except BadRequest:
            raise
        except Exception:
            await asyncio.to_thread(self.recheck_readiness)
            raise
        reply_headers["content-type"] = "application/json"
        return json.dumps(response | {"serving": self.serving}, ensure_ascii=False).encode()


class RawBoundedBodies:
    """ASGI middleware: a prediction's body reaches the predictor as bytes, and no body is read past the limit.

    Left alone, KServe reads a body of any size, parses it for some JSON content types and not for others, and turns
    integers past 64 bits into floats, which changes the prompt.
    """

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        headers = MutableHeaders(scope=scope)
        if scope["path"].endswith(":predict"):
            headers["content-type"] = "text/plain"  # a type that KServe passes on unparsed
        declared, received = int(headers.get("content-length", 0)), 0

        async def receive_within_limit() -> Message:
            nonlocal received
            if declared <= MAX_BODY_BYTES:
                message = await receive()
                received += len(message.get("body", b""))
                if received <= MAX_BODY_BYTES:
                    return message
            raise BadRequest(f"the body is too large: limit {MAX_BODY_BYTES} bytes")

        await self.app(scope, receive_within_limit, send)


async def refuse(request: Request, error: Exception) -> JSONResponse:
    """KServe's reply to InvalidInput, without the traceback that it logs for each."""
    logger.warning("Refused a request: %s", error)
    return JSONResponse({"error": str(error)}, status_code=400)


class ClefServer(kserve.ModelServer):
    def __init__(self, host: str, port: int) -> None:
        super().__init__(http_port=port, enable_grpc=False, grace_period=SHUTDOWN_SECONDS)
        self.host = host
        kserve.model_server.app.add_middleware(RawBoundedBodies)
        kserve.model_server.app.add_exception_handler(BadRequest, refuse)

    def setup_event_loop(self) -> None:
        # KServe fixes its address at 0.0.0.0. `start` calls this after it makes the REST server and before it listens.
        self._rest_server.config.host = self.host
        super().setup_event_loop()
