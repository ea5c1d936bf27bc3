"""The miniatures of this folder in every scheme, laid out as tools/engines lays out its own."""

import contextlib
import io
import os
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest
from checkpoints import ROOT, read
from families.miniatures import save_for_engines

import convert_weights
from clef_fp8.base.warnings import VERSIONS
from clef_fp8.cli import quantize_fp8 as quantizer

BLOCKS = ("--scheme", "fp8-block")
INT8 = ("--scheme", "int8")
ALL_BUT_OUTPUTS = ("--ignore", r"re:(?!.*\.(o_proj|wo_b|o|output\.dense|self_attn\.out_proj)$)")
FIRST_LAYER = (
    "--ignore",
    r"re:(?!.+decoder|decoder\.b).*\b(layers?|block|h)\.0\.(?!.*\.(o_proj|o|output\.dense|out_proj)$)",
)
# Skipping nearly every layer tries nearly every name in the ignore list.
SCHEMES = {
    "default": (),
    "recipe": ("--unverified",),
    "fp8-block": BLOCKS,
    "ue8m0": (*BLOCKS, "--scale-fmt", "ue8m0"),
    "compressed": (*BLOCKS, "--format", "compressed-tensors"),
    "fp8-channel": ("--scheme", "fp8-channel"),
    "fp8-tensor": ("--scheme", "fp8-tensor"),
    "int8": INT8,
    "smaller blocks": (*BLOCKS, "--block-size", "64", "64"),
    "int8, most skipped": (*INT8, *ALL_BUT_OUTPUTS),
    "fp8-block, most skipped": (*BLOCKS, "--block-size", "64", "64", *ALL_BUT_OUTPUTS),
    "smaller blocks, compressed": (*BLOCKS, "--block-size", "64", "64", "--format", "compressed-tensors"),
    "int8, one layer skipped": (*INT8, *FIRST_LAYER),
    "int8 from the default": INT8,
    "bf16 from the default": ("--scheme", "bf16"),
}
# Plain, fused, renamed and reordered Linears, and experts that are single, stacked and transposed.
SOME_FAMILIES = (
    "Llama 3",
    "Qwen3.5, Clef",
    "Gemma 3",
    "Llama 4",
    "DeepSeek-V3",
    "Mixtral",
    "Qwen3.5-MoE",
    "Qwen3-VL-MoE",
)
IS_EXHAUSTIVE = os.environ.get("CLEF_SWEEP") == "all"
TRANSFORMERS, NEWEST_TRANSFORMERS, VLLM = "transformers 5.12", "transformers (5.12 to )?5.27", "vLLM (0.22 to )?0.36"
NEWEST = {engine.lower(): versions[-1] for engine, versions in VERSIONS.items()}
VLLM_PYTHON = ROOT / ".venv-vllm" / "bin" / "python"
needs_vllm = pytest.mark.skipif(not VLLM_PYTHON.exists(), reason="`make vllm` installs it")


class Outcome(NamedTuple):
    folder: Path | None  # None after a refusal
    said: str

    def warns_of(self, engine):
        """Whether the summary says that the engine cannot use the copy."""
        return bool(re.search(f"Warning: {engine} ", self.said))

    def is_sure_to_fail_in(self, engine):
        """A failed trial is warned of for like schemes too, and in those the copy may run."""
        return bool(re.search(f"Warning: {engine} (?!(to \\S+ )?could not run)", self.said))


def run(main, source, folder, *flags):
    said = io.StringIO()
    with contextlib.redirect_stdout(said), contextlib.redirect_stderr(said):
        status = main(["--src", str(source), "--dst", str(folder), *flags])
    assert status in {0, 2}, said.getvalue()
    return Outcome(None if status else folder, said.getvalue())


def run_newest(engine, command, folders):
    report = f"{command}-{engine}-{NEWEST[engine]}"
    arguments = [VLLM_PYTHON, "-m", f"tools.engines.in_{engine}", command, report, *folders]
    result = subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]


class Sweep:
    """Makes each miniature and each copy once."""

    def __init__(self, folder):
        self.folder, self.outcomes = folder, {}

    def source(self, family):
        return save_for_engines(family, self.folder) / "original"

    def place(self, family, name):
        return self.source(family).with_name("copies") / re.sub(r"\W+", "-", name)

    def copy(self, family, scheme):
        """`scheme` is a key of SCHEMES, or a preset."""
        if (family, scheme) not in self.outcomes:
            start = self.copy(family, "default") if "from the default" in scheme else Outcome(self.source(family), "")
            main = quantizer.main if scheme == "recipe" else convert_weights.main
            flags = SCHEMES.get(scheme, ("--scheme", scheme))
            outcome = start.folder and run(main, start.folder, self.place(family, scheme), *flags)
            self.outcomes[family, scheme] = outcome or start
        return self.outcomes[family, scheme]

    def try_in(self, engine):
        """What its newest version made of each folder so far. It takes long to start, so it gets them all at once."""
        folders = sorted(self.folder.iterdir())
        run_newest(engine, "try", folders)
        found = {}
        for folder in folders:
            report = read(folder / f"try-{engine}-{NEWEST[engine]}.json")
            assert "error" not in report, folder
            gpus = report.get("gpus", {})
            found[folder / "original"] = {"gpus": gpus.get("original")}
            for name, cell in report["cells"].items():
                found[folder / "copies" / name] = cell | {"gpus": gpus.get(name)}
        return found
