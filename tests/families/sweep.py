"""Every family in every scheme. Run alone, this rewrites the table in docs/models.md from what the converters say.

test_sweep.py and test_vllm.py show that what they say is true, and that the table is up to date.
"""

import contextlib
import io
import re
import tempfile
from pathlib import Path
from typing import NamedTuple

from checkpoints import ROOT, manifest_of
from families.miniatures import FAMILIES, save_miniature

import convert_weights
from clef_fp8.cli import quantize_fp8 as quantizer

PAGE = ROOT / "docs" / "models.md"
TABLE = re.compile(r"^\| Family \|.*\n(\|.*\n)*", re.MULTILINE)
BLOCKS = ("--scheme", "fp8-block")
INT8 = ("--scheme", "int8")
ALL_BUT_OUTPUTS = ("--ignore", r"re:(?!.*\.(o_proj|wo_b|o|output\.dense|self_attn\.out_proj)$)")
FIRST_LAYER = ("--ignore", r"re:(?!.*decoder).*\b(layers?|block)\.0\.(?!.*\.(o_proj|o|output\.dense|out_proj)$)")
# The table's columns, and their flags.
COLUMNS = {
    "default": (),
    "recipe": ("--unverified",),
    "fp8-block": BLOCKS,
    "ue8m0": (*BLOCKS, "--scale-fmt", "ue8m0"),
    "compressed": (*BLOCKS, "--format", "compressed-tensors"),
    "fp8-channel": ("--scheme", "fp8-channel"),
    "fp8-tensor": ("--scheme", "fp8-tensor"),
    "int8": INT8,
}
# Cells that the table leaves out. Keeping nearly every layer tries nearly every name in the ignore list.
SCHEMES = COLUMNS | {
    "smaller blocks": (*BLOCKS, "--block-size", "64", "64"),
    "int8, most kept": (*INT8, *ALL_BUT_OUTPUTS),
    "fp8-block, most kept": (*BLOCKS, "--block-size", "64", "64", *ALL_BUT_OUTPUTS),
    "smaller blocks, compressed": (*BLOCKS, "--block-size", "64", "64", "--format", "compressed-tensors"),
    "int8, one layer kept": (*INT8, *FIRST_LAYER),
    "int8 from the default": INT8,
    "bf16 from the default": ("--scheme", "bf16"),
}


class Outcome(NamedTuple):
    folder: Path | None  # None after a refusal
    said: str

    def warns_of(self, engine):
        """Whether the summary says that the engine cannot use the copy."""
        return f"Warning: {engine} " in self.said


TRANSFORMERS, VLLM = "transformers 5.12", "vLLM 0.22"


def run(main, source, folder, *flags):
    said = io.StringIO()
    with contextlib.redirect_stdout(said), contextlib.redirect_stderr(said):
        status = main(["--src", str(source), "--dst", str(folder), *flags])
    assert status in {0, 2}, said.getvalue()
    return Outcome(None if status else folder, said.getvalue())


class Sweep:
    """Makes each miniature and each copy once."""

    def __init__(self, folder):
        self.folder, self.outcomes = folder, {}

    def place(self, *names):
        return self.folder / re.sub(r"\W+", "-", " ".join(names))

    def source(self, family):
        folder = self.place(family)
        return folder if folder.exists() else save_miniature(FAMILIES[family], folder)

    def copy(self, family, scheme):
        if (family, scheme) not in self.outcomes:
            start = self.copy(family, "default") if "from the default" in scheme else Outcome(self.source(family), "")
            main = quantizer.main if scheme == "recipe" else convert_weights.main
            outcome = start.folder and run(main, start.folder, self.place(family, scheme), *SCHEMES[scheme])
            self.outcomes[family, scheme] = outcome or start
        return self.outcomes[family, scheme]

    def cell(self, family, scheme):
        outcome = self.copy(family, scheme)
        if not outcome.folder:
            return "refused"
        text = "" if outcome.warns_of(TRANSFORMERS) else "T"
        if not outcome.warns_of(VLLM):
            text += "V" if FAMILIES[family].vllm else "?"
        text = text or "neither"
        if "stay unquantized" in outcome.said:
            text += " ½"
        if scheme == "default":
            options = manifest_of(outcome.folder)["options"]
            is_compressed = (options["scheme"], options["format"]) == ("fp8-block", "compressed-tensors")
            text += f", as {options['scale_fmt'] or ('compressed' if is_compressed else options['scheme'])}"
        return text


def as_row(cells):
    return "| " + " | ".join(cells) + " |\n"


def documented(family, scheme):
    row = next(line for line in TABLE.search(PAGE.read_text())[0].splitlines() if line.startswith(f"| {family} | "))
    return dict(zip(COLUMNS, row.strip("| ").split(" | ")[1:], strict=True))[scheme]


def write_table():
    table = as_row(["Family", *COLUMNS]) + "|---" * (1 + len(COLUMNS)) + "|\n"
    with tempfile.TemporaryDirectory() as folder:
        sweep = Sweep(Path(folder))
        for family in FAMILIES:
            table += as_row([family, *(sweep.cell(family, scheme) for scheme in COLUMNS)])
    PAGE.write_text(TABLE.sub(table, PAGE.read_text()))


if __name__ == "__main__":
    write_table()
