"""Draw docs/kl-by-size.png from the table in docs/compare.md.

python -m tools.quality_plot
"""

import re
from pathlib import Path

from matplotlib import style
from matplotlib.figure import Figure

from parity import BLUE, FIGURE_STYLE, GREY

DOCS = Path(__file__).parent.parent / "docs"
ROW = re.compile(r"^\| `([^`]+)` \| (\d+) \| ([\d.]+) \(", re.MULTILINE)
PLAIN = ("W4A16", "NVFP4A16", "W8A8", "FP8_BLOCK", "W8A16")
MIX = re.compile(r"W4A16 --calibration( --max-size \w+)?|W8A16 --calibration")


def main() -> None:
    rows = {name: (int(size), float(kl)) for name, size, kl in ROW.findall((DOCS / "compare.md").read_text("utf-8"))}
    with style.context(["default", FIGURE_STYLE]):
        figure = Figure(figsize=(7.5, 3.6), dpi=110, layout="constrained")
        axes = figure.subplots()
        axes.plot(*zip(*(rows[name] for name in PLAIN), strict=True), "o", color=GREY, label="No calibration")
        mixes = sorted(point for name, point in rows.items() if MIX.fullmatch(name))
        axes.plot(*zip(*mixes, strict=True), "o-", color=BLUE, label="--calibration: W4A16, --max-size mixes, W8A16")
        axes.plot(*rows["NVFP4A16 --calibration"], "s", color=BLUE, label="--calibration: NVFP4A16")
        for name in PLAIN:
            axes.annotate(name, rows[name], xytext=(6, -3), textcoords="offset points", color="#555555")
        axes.set(yscale="log", xlabel="Size of the weights in MB", ylabel="KL from the original, in nats")
        axes.set(xlim=(108, 176), title="SmolLM2-135M-Instruct (269 MB in BF16); lower is better")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.grid(color="#ececec")
        axes.legend(frameon=False, loc="lower left")
        figure.savefig(DOCS / "kl-by-size.png")


if __name__ == "__main__":
    main()
