"""Make the copy, or find it made. No failure costs a finished copy."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path

from clef_fp8.base.errors import ConversionError
from clef_fp8.chain import ChainError
from clef_fp8.chain.jobs import Command, Runner, say
from clef_fp8.checkpoint.files import MANIFEST
from clef_fp8.checkpoint.manifest import MANIFEST_VERSION, read_manifest
from clef_fp8.make.workdir import PARTIAL, WorkDir, list_destination


def make_copy(runner: Runner, converter: Sequence[str], recipe: Sequence[str], destination: Path) -> None:
    """`converter` names the script and the source, and `recipe` the options that shape the copy."""
    # With --resume, a finished copy is only checked: against its source, its options and its manifest.
    convert = Command([*converter, *recipe, "--dst", str(destination), "--resume"])

    # Only a copy that we made, in the default place, is ours to replace.
    made_by_us = runner.state / "made-weights"
    is_default = destination == runner.out.with_name(f"{runner.out.name}-weights")
    if is_default:
        tidy_replacement(destination.resolve())
        if not destination.exists():
            made_by_us.touch()

    check = convert
    if is_earlier_edition(destination, runner.state / "plan.json"):
        say("An earlier version made it: checking it against the source")
        check = Command([*converter, "--verify", str(destination)])

    found = list_destination(destination)
    if not found:
        runner.step("quantize", convert)
    elif runner.attempt("quantize", check) == 0:
        return
    elif found == {PARTIAL}:
        say("The unfinished copy from an earlier run cannot be carried on: starting it again")
        with WorkDir(destination).locked():  # it may be unfinished because another run is writing it
            shutil.rmtree(destination / PARTIAL)
        runner.step("quantize", convert)
    elif is_default and made_by_us.exists():
        say("The copy from an earlier run does not pass for this one: making another beside it")
        replace_copy(runner, [*converter, *recipe], destination.resolve())
    else:
        raise ChainError(
            f"the copy in {destination} does not pass for this run's, and is left as it is. "
            f"See {runner.log_of('quantize')}. Name another --dst, or remove that folder."
        )


def is_earlier_edition(copy: Path, plan_file: Path) -> bool:
    """Whether it was made with this run's options under an edition of the rules, which only --verify follows."""
    try:
        manifest = read_manifest(copy / MANIFEST)
    except (ConversionError, OSError):
        return False
    if manifest.rules >= MANIFEST_VERSION:
        return False
    return bool(manifest.document.get("options") == json.loads(plan_file.read_bytes())["options"])


def replacement_folder(copy: Path) -> Path:
    return copy.with_name(f"{copy.name}.replacing")


def replace_copy(runner: Runner, converter: Sequence[str], copy: Path) -> None:
    folder = replacement_folder(copy)
    try:
        runner.step("quantize", Command([*converter, "--dst", str(folder / "new")]))
        copy.rename(folder / "old")
        (folder / "new").rename(copy)
    finally:
        tidy_replacement(copy)


def tidy_replacement(copy: Path) -> None:
    """However a replacement ended, a power cut included, leave the old copy or the new one in place."""
    folder = replacement_folder(copy)
    if (folder / "old").exists() and not copy.exists():
        (folder / "old").rename(copy)
    if folder.exists():
        shutil.rmtree(folder)
