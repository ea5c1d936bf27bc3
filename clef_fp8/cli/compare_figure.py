"""The report's figure: each passage's mean KL, and how common each size of KL is."""

import io
from collections.abc import Mapping, Sequence

import numpy as np

from clef_fp8.base.jsonfile import Json
from clef_fp8.measure.eval_set import ADVISED, COPY, NOISE
from clef_fp8.measure.metrics import CaseMetrics, pooled
from parity import BLUE, FIGURE_STYLE, GREY, ORANGE

SERIES = {COPY: ("The copy", BLUE), ADVISED: ("With the advice", ORANGE), NOISE: ("Noise: the original in BF16", GREY)}
FLOOR = 1e-7  # about what F32 can tell from zero
POINTS = 400


def draw_figure(result: Json, metrics: Mapping[str, Sequence[CaseMetrics]]) -> bytes:
    from matplotlib import style  # slow to import, and only a report needs it
    from matplotlib.figure import Figure

    cases, predictions = result["trial"].values()
    order = np.argsort([-each.kl.mean() for each in metrics[COPY]])
    with style.context(["default", FIGURE_STYLE]):
        figure = Figure(figsize=(10, 4.2), dpi=130, layout="constrained")
        each, tail = figure.subplots(1, 2, width_ratios=[5, 4])
        for role, (label, color) in SERIES.items():
            if role in metrics:
                means = np.array([each.kl.mean() for each in metrics[role]])[order]
                each.plot(1 + np.arange(len(means)), means.clip(FLOOR), "o", ms=5, mew=0, color=color, label=label)
                kl = pooled(metrics[role], "kl")
                shares = np.geomspace(1 / len(kl), 0.9, POINTS)
                tail.plot(shares, np.quantile(kl, 1 - shares).clip(FLOOR), color=color, linewidth=2)
        if limit := result["limits"]["max_kl"]:
            each.axhline(limit, color="#333333", ls="--", lw=1, label=f"Limit on the mean of all ({limit:g})")
        each.set(yscale="log", xlabel=f"{cases.title()}, from the worst", ylabel="Mean KL divergence in nats")
        each.xaxis.get_major_locator().set_params(integer=True)
        tail.set(xscale="log", yscale="log", xlabel=f"Share of {predictions} that moved this far", ylabel="KL in nats")
        tail.xaxis.set_major_formatter(lambda value, _: f"{value * 100:g}%")
        for axes in (each, tail):
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter("")
            axes.grid(color="#ececec")
        tail.xaxis.set_minor_formatter("")
        figure.suptitle("How far the predictions moved from the original's in F32", x=0.01, ha="left", weight="bold")
        figure.legend(loc="outside lower center", ncols=4, frameon=False)
        image = io.BytesIO()
        figure.savefig(image, format="png")
    return image.getvalue()
