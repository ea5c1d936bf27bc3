"""Answer a systemone request: a backend's hidden states, through the release's own encoder and head."""

import sys
from functools import lru_cache

import torch
from safetensors import safe_open
from safetensors.torch import load_file

from clef_fp8.base.jsonfile import Json, read_json
from clef_fp8.serve.backends import Backend
from clef_fp8.serve.limits import MAX_TOKENS, BadRequest, decode_images
from clef_fp8.serve.processor import load_processor
from clef_fp8.serve.release import HEAD_CODE, HEAD_CONFIG, HEAD_WEIGHTS, LM_HEAD, Release, ServeError, import_head_code

CACHED_ROWS = 8192  # 64 MiB at Clef-Flash's width


class LmHeadRows:
    """Stands in for `lm_head.weight`, of which the head reads only the rows of the options' tokens."""

    def __init__(self, release: Release, cached_rows: int = CACHED_ROWS) -> None:
        self.table = safe_open(release.folder / release.backbone[LM_HEAD].file, framework="pt").get_slice(LM_HEAD)
        self.cached_row = lru_cache(cached_rows)(self.read_row)

    def read_row(self, token: int) -> torch.Tensor:
        return self.table[token : token + 1].clone()  # a view would keep the file's mapping

    def __getitem__(self, token_ids: torch.Tensor) -> torch.Tensor:
        rows = [self.cached_row(token) for token in token_ids.tolist()]
        return torch.cat(rows).to(token_ids.device, torch.bfloat16)


class Clef:
    """Not thread-safe: call `answer` from one thread at a time."""

    def __init__(self, release: Release, head_code: bytes, backend: Backend, device: torch.device) -> None:
        self.backend, self.device = backend, device
        self.code = import_head_code(head_code, release.folder / HEAD_CODE)
        self.processor = load_processor(release.folder)
        self.lm_head_rows = LmHeadRows(release)
        self.head = self.code.JointSchemaHead(**read_json(release.folder / HEAD_CONFIG))
        self.head.load_state_dict(load_file(release.folder / HEAD_WEIGHTS))
        self.head.to(device, torch.bfloat16).eval()

    @torch.inference_mode()
    def answer(self, request: Json) -> Json:
        """What the release's `systemone` returns, except that a prompt that is too long is refused, not cut."""
        images, tokenizer = decode_images(request["images"]), self.processor.tokenizer
        request = request | {"images": images}
        record = self.code.encode_record(tokenizer, request, max_length=sys.maxsize, processor=self.processor)
        length = len(record.input_ids)
        if length > MAX_TOKENS:
            raise BadRequest(f"state, questions and images take too many tokens: {length}, limit {MAX_TOKENS}")

        batch = self.code.collate_records([record], tokenizer.pad_token_id, self.device)
        hidden = self.backend.hidden_states(batch, images).to(self.device, torch.bfloat16)
        [logits] = self.head(hidden[None], batch["input_ids"], batch["attention_mask"], [record], self.lm_head_rows)

        answers = {}
        for question, option_logits in zip(record.questions, logits, strict=True):
            if not option_logits.isfinite().all():
                raise FloatingPointError(f"the model gave NaN or infinity for question {question.question_id!r}")
            probabilities = dict(zip(question.option_ids, option_logits.float().softmax(-1).tolist(), strict=True))
            asked = request["questions"][question.question_id]
            answers[question.question_id] = self.code.systemone_answer(asked, probabilities)
        return {"model": request["model"], "answers": answers, "usage": {"input_tokens": length, "output_tokens": 0}}


def choose_device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.zeros(1, device=device)
    except (AssertionError, RuntimeError) as error:  # a torch built without CUDA asserts
        raise ServeError(f"The device {name!r} cannot be used: {str(error).splitlines()[0]}") from error
    return device
