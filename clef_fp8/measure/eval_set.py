"""What models are evaluated on: text for a language model, requests for Clef."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import torch

from clef_fp8.base.errors import ConversionError
from clef_fp8.measure.errors import BrokenCopy
from clef_fp8.measure.metrics import CaseMetrics
from clef_fp8.measure.running.streamed import StreamedModel

ORIGINAL, COPY, NOISE, ADVISED, SERVED, DEEP_GEMM = "original", "copy", "noise", "advised", "served", "deep_gemm"


class EvalSet(Protocol):
    cases: str  # what they are called: "passages"
    predictions: str  # likewise: "tokens"
    fewest: int  # predictions, below which there is no verdict
    lengths: Sequence[int]  # of each case, in tokens

    def measure(self, models: dict[str, StreamedModel]) -> dict[str, list[CaseMetrics]]:
        """For each role but the original's, the metrics of each case, in their order."""

    def losses(self, model: StreamedModel, chosen: Sequence[int], generator: torch.Generator) -> Iterator[torch.Tensor]:
        """Batch by batch, minus the log-probability of answers that are drawn from the model's own distribution."""


def fill_batches(lengths: Sequence[int], cases: Sequence[int], limit: int) -> list[list[int]]:
    """Cases of like length go together, which wastes the least on padding."""
    batches: list[list[int]] = []
    for case in sorted(cases, key=lambda case: -lengths[case]):
        if not batches or (len(batches[-1]) + 1) * lengths[batches[-1][0]] > limit:
            batches.append([])
        batches[-1].append(case)
    return batches


def pad(rows: Sequence[Sequence[int]], device: torch.device) -> torch.Tensor:
    """On the right, where a causal model needs no mask. A padding token's activations could be unlike any text's."""
    width = max(map(len, rows))
    return torch.tensor([[*row, *[row[-1]] * (width - len(row))] for row in rows], device=device)


def sampled_nll(logits: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    probabilities = logits.detach().float().softmax(-1).nan_to_num_(1).cpu()  # measuring will say whose a NaN is
    drawn = torch.multinomial(probabilities, 1, generator=generator)[:, 0]
    return torch.nn.functional.cross_entropy(logits.float(), drawn.to(logits.device), reduction="sum")


def not_finite(role: str, where: str) -> ConversionError:
    if role not in (ORIGINAL, NOISE):
        run = {SERVED: ", in its second run", DEEP_GEMM: ", as DeepGEMM rounds it"}.get(role, "")
        return BrokenCopy(f"The copy gives NaN or infinity on {where}{run}.")
    remedy = "in BF16. --no-noise leaves that run out" if role == NOISE else "so nothing can be compared with it"
    return ConversionError(f"The original gives NaN or infinity on {where}, {remedy}.")
