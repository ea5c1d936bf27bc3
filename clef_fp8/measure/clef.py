"""Comparing Clef releases: their answers to parity.py's requests, through the server's own encoder and head."""

import json
import time
from base64 import b64encode
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL.Image import Image

import parity
from clef_fp8.base.errors import ConversionError
from clef_fp8.base.jsonfile import Json
from clef_fp8.measure.eval_set import COPY, NOISE, ORIGINAL, fill_batches, not_finite, pad, sampled_nll
from clef_fp8.measure.metrics import CaseMetrics
from clef_fp8.measure.running.model import Model
from clef_fp8.measure.running.streamed import StreamedModel, showing_progress
from clef_fp8.serve.backends import describe_serving
from clef_fp8.serve.limits import MAX_TOKENS, BadRequest, decode_images, parse_request
from clef_fp8.serve.model import Clef
from clef_fp8.serve.release import LM_HEAD, NEEDED_FILES, Release, hash_weights, name_schemes, read_head_code

MODEL_NAME = "clef-flash"
Batch = dict[str, Any]  # from the release's `collate_records`


class PrecomputedBackend:
    """A backend whose hidden states were computed ahead, so that many requests share one reading of the layers."""

    name, version = "compare-models", str(transformers.__version__)
    rows: torch.Tensor

    def __init__(self, release: Release) -> None:
        self.simulated = release.scheme != "bf16"

    def hidden_states(self, batch: Batch, images: list[Image]) -> torch.Tensor:
        return self.rows


class ClefHead:
    """All of a release but its backbone."""

    def __init__(self, model: Model, device: torch.device) -> None:
        files, source = model.files, model.files.source
        if missing := [name for name in NEEDED_FILES if not (files.folder / name).is_file()]:
            raise ConversionError(f"{files.name} is not a whole Clef release: it lacks {', '.join(missing)}.")
        if LM_HEAD not in source.tensors or model.weights[LM_HEAD].quantized:
            raise ConversionError(f"{files.name} has no unquantized {LM_HEAD}, whose rows Clef's head reads.")
        scheme = name_schemes(source.config) or "quantized"
        self.release = Release(files.folder, source.config, scheme, dict(source.tensors), {})
        self.backend = PrecomputedBackend(self.release)
        code = read_head_code(self.release, trust_remote_code=model.trust_remote_code, doing="comparing")
        self.clef = Clef(self.release, code, self.backend, device)
        self.clef.head.requires_grad_(False)

    def encode(self, body: Json) -> tuple[Any, Batch]:
        """The record, and it as a batch of one."""
        code, processor = self.clef.code, self.clef.processor
        with_images = body | {"images": decode_images(body["images"])}
        record = code.encode_record(processor.tokenizer, with_images, max_length=MAX_TOKENS + 1, processor=processor)
        if len(record.input_ids) > MAX_TOKENS:
            raise BadRequest(f"it has more than {MAX_TOKENS:,} tokens")
        return record, code.collate_records([record], processor.tokenizer.pad_token_id, self.clef.device)


def as_served(request: parity.Request) -> Json:
    images = [b64encode(picture.data).decode() for picture in request.pictures]
    return parse_request(json.dumps(request.body | {"images": images}).encode(), MODEL_NAME)


class ClefEvalSet:
    cases, predictions, fewest = "requests", "answers", 100

    def __init__(
        self, requests: Sequence[parity.Request], original: Model, copy: Model, device: torch.device, batch_tokens: int
    ) -> None:
        self.requests, self.batch_tokens = requests, batch_tokens
        self.heads = {model.files.folder: ClefHead(model, device) for model in (original, copy)}
        self.lengths: Sequence[int] = [self.count_tokens(original, request) for request in requests]
        self.runs: dict[str, Json] = {}
        self.folders: dict[str, Path] = {}  # of each role that has run

    def count_tokens(self, model: Model, request: parity.Request) -> int:
        try:
            record, _ = self.heads[model.files.folder].encode(as_served(request))
        except BadRequest as error:
            raise ConversionError(f"A server would refuse the request {request.id!r}: {error}.") from None
        return len(record.input_ids)

    def list_batches(self, cases: Sequence[int]) -> list[list[int]]:
        """A request with images goes alone."""
        texts = [case for case in cases if not self.requests[case].pictures]
        alone = [[case] for case in cases if self.requests[case].pictures]
        return fill_batches(self.lengths, texts, self.batch_tokens) + alone

    def run_backbone(self, model: StreamedModel, cases: Sequence[int]) -> Iterator[tuple[Any, Batch, torch.Tensor]]:
        """Each request's record, its batch of one, and its hidden states."""
        encoded = [self.heads[model.model.files.folder].encode(as_served(self.requests[case])) for case in cases]
        tokens = pad([record.input_ids for record, _ in encoded], model.device)
        hidden, _ = model.run_backbone(input_ids=tokens, **encoded[0][1]["media"])
        for (record, batch), rows in zip(encoded, hidden, strict=True):
            yield record, batch, rows[: len(record.input_ids)]

    @torch.no_grad()
    def ask(self, role: str, model: StreamedModel, batches: Sequence[Sequence[int]]) -> Json:
        """A run, as `parity.py run` would have saved it."""
        head = self.heads[model.model.files.folder]
        self.folders[role] = head.release.folder
        records = [request.identity() for request in self.requests]
        header = {"format": parity.RUN_FORMAT, "version": parity.RUN_VERSION, "label": role}
        header |= {"url": model.model.files.name, "started": datetime.now(UTC).isoformat(timespec="milliseconds")}
        for cases in batches:
            started = time.monotonic()
            for case, (_, _, rows) in zip(cases, self.run_backbone(model, cases), strict=True):
                head.backend.rows = rows
                try:
                    response = head.clef.answer(as_served(self.requests[case]))
                except FloatingPointError:
                    raise not_finite(role, f"the request {self.requests[case].id!r}") from None
                records[case] |= {"model": response["model"], "response": response}
            for case in cases:
                records[case]["latency_s"] = round((time.monotonic() - started) / len(cases), 6)
        return header | {"concurrency": 1, "serving": None, "requests": records}

    def measure(self, models: dict[str, StreamedModel]) -> dict[str, list[CaseMetrics]]:
        batches = self.list_batches(range(len(self.requests)))
        with showing_progress("Comparing", list(models.values()), len(batches)):
            self.runs = {role: self.ask(role, model, batches) for role, model in models.items()}
        return {role: list(self.compare_run(run)) for role, run in self.runs.items() if role != ORIGINAL}

    def compare_run(self, run: Json) -> Iterator[CaseMetrics]:
        """By parity.py's own arithmetic, so that the two reports agree."""
        reference = self.runs[ORIGINAL]
        found = parity.measure_difference(run, *(parity.answers_of(each, like=reference) for each in (reference, run)))
        end = 0
        for request in self.requests:
            questions = list(request.body["questions"])
            span = slice(end, end + len(questions))
            end, kl = span.stop, found.divergence[span]
            worst = f"at {questions[kl.argmax()]!r}"
            changed, near_tie = found.changed[span], found.near_tie[span]
            yield CaseMetrics(request.id, request.language, kl, changed, near_tie, np.empty(0), worst)

    def losses(self, model: StreamedModel, chosen: Sequence[int], generator: torch.Generator) -> Iterator[torch.Tensor]:
        clef, batches = self.heads[model.model.files.folder].clef, self.list_batches(chosen)
        with showing_progress("Scoring layers", [model], 2 * len(batches)):
            for cases in batches:
                drawn = []
                for record, batch, rows in self.run_backbone(model, cases):
                    hidden, mask = rows[None].to(torch.bfloat16), batch["attention_mask"]
                    [questions] = clef.head(hidden, batch["input_ids"], mask, [record], clef.lm_head_rows)
                    drawn += [sampled_nll(logits[None], generator) for logits in questions]
                yield torch.stack(drawn).sum()

    def save_runs(self, folder: Path) -> None:
        """Each names its weights as a server would."""
        hashes = {path: hash_weights(head.release) for path, head in self.heads.items()}
        for role in self.runs.keys() & {ORIGINAL, COPY, NOISE}:
            run, head = self.runs[role], self.heads[self.folders[role]]
            run["serving"] = describe_serving(head.release, hashes[head.release.folder], head.backend)
            for record in run["requests"]:
                record["response"]["serving"] = run["serving"]
            parity.save_run(folder / f"{role}.json", run)
