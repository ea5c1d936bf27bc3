"""Put a loaded Clef behind KServe's REST server."""

import asyncio
import io
import json
from base64 import b64encode
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

import kserve
from PIL import Image
from starlette.requests import Request
from starlette.responses import JSONResponse

from clef_fp8.base.jsonfile import Json
from clef_fp8.serve.admission import Admission, refusal_response
from clef_fp8.serve.limits import BadRequest, parse_request
from clef_fp8.serve.release import ServeError

SHUTDOWN_SECONDS = 600  # KServe's 30 would cut off a long request on a CPU

Result = TypeVar("Result")


class Worker:
    """One thread that takes bodies in turn, off the event loop. A caller that is cancelled gives up its turn."""

    def __init__(self, name: str) -> None:
        self.thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix=name)
        self.turn = asyncio.Lock()  # the executor's own queue would keep a cancelled job's body until its turn

    async def run(self, work: Callable[[bytes], Result], body: bytes) -> Result:
        async with self.turn:
            job = asyncio.wrap_future(self.thread.submit(work, body))
            try:
                return await asyncio.shield(job)
            except asyncio.CancelledError:
                with suppress(Exception):  # a thread cannot be stopped, and nobody is left to tell
                    await job
                raise


class ClefPredictor(kserve.Model):
    def __init__(self, name: str, answer: Callable[[Json], Json], serving: Json) -> None:
        super().__init__(name, return_response_headers=True)
        self.answer = answer
        self.serving = serving
        self.checker = Worker("check")  # so that a bad request does not wait for the model
        self.model_worker = Worker("clef")  # one at a time, so that no answer depends on other clients

    def load(self) -> bool:
        self.model_worker.thread.submit(self.warm_up).result()
        self.ready = True
        return self.ready

    def warm_up(self) -> None:
        """Answer a text request and an image request."""
        png = io.BytesIO()
        Image.linear_gradient("L").save(png, "PNG")
        for images in ([], [b64encode(png.getvalue()).decode()]):
            body = json.dumps({"state": "Warming up.", "questions": {"ready": {"type": "noul"}}, "images": images})
            self.answer(parse_request(body.encode(), self.name))

    def check(self, body: bytes) -> None:
        parse_request(body, self.name)

    def respond(self, body: bytes) -> bytes:
        try:
            response = self.answer(parse_request(body, self.name))
        except BadRequest:
            raise
        except Exception:
            self.recheck_readiness()
            raise
        return json.dumps(response | {"serving": self.serving}, ensure_ascii=False).encode()

    def recheck_readiness(self) -> None:
        """After a failure, tell one unlucky request from a backend that no longer works."""
        try:
            self.warm_up()
        except Exception:
            self.ready = False

    async def preprocess(self, payload: Any, headers: dict[str, str]) -> bytes:
        if not isinstance(payload, bytes):
            raise BadRequest(f"send a systemone request to /v1/models/{self.name}:predict")
        await self.checker.run(self.check, payload)
        return payload  # it waits as bytes, which the queue's bound counts; parsed, it can be twenty times as large

    async def predict(self, body: bytes, headers: dict[str, str], reply_headers: dict[str, str]) -> bytes:
        reply_headers["content-type"] = "application/json"
        return await self.model_worker.run(self.respond, body)


async def refuse(request: Request, error: Exception) -> JSONResponse:
    return refusal_response(400 if isinstance(error, BadRequest) else 503, error)


class ClefServer(kserve.ModelServer):
    def __init__(self, host: str, port: int) -> None:
        super().__init__(http_port=port, enable_grpc=False, grace_period=SHUTDOWN_SECONDS)
        self.host = host
        kserve.model_server.app.add_middleware(Admission, is_stopping=self.is_stopping)
        kserve.model_server.app.add_exception_handler(BadRequest, refuse)
        kserve.model_server.app.add_exception_handler(ServeError, refuse)

    def is_stopping(self) -> bool:
        # uvicorn takes the signal, and tells the application only when every request has ended.
        return bool(self._rest_server._server.should_exit)

    def setup_event_loop(self) -> None:
        # KServe fixes its address at 0.0.0.0. `start` calls this after it makes the REST server and before it listens.
        self._rest_server.config.host = self.host
        super().setup_event_loop()
