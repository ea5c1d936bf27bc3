"""Comparing language models: the distribution of the next token, at every token of some passages."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from clef_fp8.base.threads import Array
from clef_fp8.measure.eval_set import ORIGINAL, fill_batches, not_finite, pad, sampled_nll
from clef_fp8.measure.metrics import CaseMetrics
from clef_fp8.measure.running.streamed import StreamedModel, showing_progress
from clef_fp8.measure.text import Passage
from parity import NEAR_TIE

HEAD_ROWS = 512  # tokens whose logits are held at once
COMPARED_ROWS = 16  # of those, as many as stay in the CPU's cache
SCORED_TOKENS = 768  # a backward pass holds the logits of its whole batch, and their gradient
QUOTED_TOKENS = 8


def compare_rows(original: torch.Tensor, other: torch.Tensor, following: torch.Tensor) -> torch.Tensor:
    """From logits to a row for each token, with the numbers that CaseMetrics holds."""
    log_p, log_q = original.float().log_softmax(-1), other.float().log_softmax(-1)
    gaps = (log_p - log_q).masked_fill(log_p.isneginf() & ~log_q.isnan(), 0)  # a token that is ruled out adds nothing
    kl = (log_p.exp() * gaps).sum(-1).clamp(min=0)
    tops = torch.stack([log_p.argmax(-1), log_q.argmax(-1)], dim=1)
    changed = tops[:, 0] != tops[:, 1]
    leads = torch.cat([each.gather(1, tops).exp().diff().abs() for each in (log_p, log_q)], dim=1)
    near_tie = changed & (leads.amax(1) <= NEAR_TIE)
    return torch.stack([kl, changed, near_tie, gaps.gather(1, following[:, None])[:, 0]], dim=1)


class LanguageEvalSet:
    cases, predictions, fewest = "passages", "tokens", 250

    def __init__(self, passages: Sequence[Passage], tokenizer: Any, batch_tokens: int) -> None:
        self.passages, self.tokenizer, self.batch_tokens = passages, tokenizer, batch_tokens
        self.lengths: Sequence[int] = [len(passage.tokens) for passage in passages]

    def run_backbone(self, model: StreamedModel, batch: Sequence[int]) -> tuple[torch.Tensor, Any]:
        """The last hidden states of the batch's passages, end to end, and what makes logits of them."""
        hidden, predict = model.run_backbone(input_ids=pad([self.passages[n].tokens for n in batch], model.device))
        return torch.cat([rows[: self.lengths[n]] for n, rows in zip(batch, hidden, strict=True)]), predict

    @torch.no_grad()
    def measure(self, models: dict[str, StreamedModel]) -> dict[str, list[CaseMetrics]]:
        batches = fill_batches(self.lengths, range(len(self.passages)), self.batch_tokens)
        metrics: dict[str, dict[int, CaseMetrics]] = {role: {} for role in models if role != ORIGINAL}
        with showing_progress("Comparing", list(models.values()), len(batches)):
            for batch in batches:
                ends = np.cumsum([self.lengths[number] for number in batch])
                for role, rows in self.measure_batch(models, batch).items():
                    for number, part in zip(batch, np.split(rows, ends[:-1]), strict=True):
                        metrics[role][number] = self.describe(role, self.passages[number], part)
        return {role: [found[number] for number in sorted(found)] for role, found in metrics.items()}

    def measure_batch(self, models: dict[str, StreamedModel], batch: Sequence[int]) -> dict[str, Array]:
        others = {role: self.run_backbone(model, batch) for role, model in models.items()}
        hidden, predict = others.pop(ORIGINAL)
        tokens = torch.tensor([token for number in batch for token in self.passages[number].tokens])
        following = tokens.roll(-1).to(hidden.device)
        rows: dict[str, list[torch.Tensor]] = {role: [] for role in others}
        for start in range(0, len(tokens), HEAD_ROWS):
            span = slice(start, start + HEAD_ROWS)
            original = predict(hidden[span])
            if not original.amax(-1).isfinite().all():
                raise not_finite(ORIGINAL, "this text")
            for role, (other_hidden, other_predict) in others.items():
                pieces = (each.split(COMPARED_ROWS) for each in (original, other_predict(other_hidden[span])))
                rows[role] += map(compare_rows, *pieces, following[span].split(COMPARED_ROWS))
        return {role: torch.cat(found).cpu().double().numpy() for role, found in rows.items()}

    def describe(self, role: str, passage: Passage, rows: Array) -> CaseMetrics:
        kl, changed, near_tie, extra_nll = rows.T
        if not np.isfinite(kl).all():
            raise not_finite(role, f"the passage {passage.name!r}")
        before = self.tokenizer.decode(list(passage.tokens[: kl.argmax() + 1][-QUOTED_TOKENS:]))
        worst = f"after {before!r}"
        return CaseMetrics(passage.name, passage.kind, kl, changed > 0, near_tie > 0, extra_nll[:-1], worst)

    def losses(self, model: StreamedModel, chosen: Sequence[int], generator: torch.Generator) -> Iterator[torch.Tensor]:
        batches = fill_batches(self.lengths, chosen, min(self.batch_tokens, SCORED_TOKENS))
        with showing_progress("Scoring layers", [model], 2 * len(batches)):
            for batch in batches:
                hidden, predict = self.run_backbone(model, batch)
                yield sampled_nll(predict(hidden), generator)
