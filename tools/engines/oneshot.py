"""llm-compressor's copies of each miniature, and the audit's verdicts against what the engines made of them."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import clef_fp8
from clef_fp8.base.warnings import FILES_REWRITTEN, VERSIONS
from clef_fp8.checkpoint.files import CONFIG
from tools.engines.jobs import Json, describe_error, is_error, read_report
from tools.engines.trials import Cell, is_warned_of, list_cells

HEADS = ["re:.*(lm_head|embed_out|proj_out)$"]
TOWERS_AND_ROUTERS = ["re:.*(visual|vision|audio|multi_modal|router).*", "re:.*gate$"]
# A scheme and an ignore list, as llm-compressor's examples have them and as a user in a hurry does.
RECIPES = {
    "fp8": ("FP8_DYNAMIC", HEADS + TOWERS_AND_ROUTERS),
    "fp8-all": ("FP8_DYNAMIC", HEADS),
    "int4": ("W4A16", HEADS + TOWERS_AND_ROUTERS),
}
OF_OTHER_FILES = FILES_REWRITTEN.text.partition("{")[0]  # how that warning begins


def make_with_oneshot(place: Path) -> Json:
    """`place`, in a family's folder, becomes one that the engines can try. Returns why a copy could not be made."""
    import llmcompressor
    import transformers
    from llmcompressor.modifiers.quantization import QuantizationModifier

    (place / "copies").mkdir(parents=True)
    for name in ("original", "built.json"):
        (place / name).symlink_to(place.parent / name)
    errors = {}
    for name, (scheme, ignore) in RECIPES.items():
        try:
            transformers.AutoConfig.from_pretrained(place / "original")  # a class would take a type that is unknown
            model = getattr(transformers, read_report(place, "built")["class"]).from_pretrained(place / "original")
            llmcompressor.oneshot(model=model, recipe=QuantizationModifier(scheme=scheme, ignore=ignore))
            model.save_pretrained(place / "unfinished", save_compressed=True)
        except Exception as error:
            errors[name] = describe_error(error)
        else:
            (place / "unfinished").rename(place / "copies" / name)
    return errors


def list_unwarned(cells: Iterable[Cell], warnings: Sequence[str]) -> list[Cell]:
    return [it for it in cells if it.fault and not is_warned_of(it.fault, it.engine, it.version, warnings)]


def is_read_rightly(original: Path, cells: Sequence[Cell]) -> bool:
    """By both engines, but for what our own copy in FP8 is warned of too."""
    try:
        limits = clef_fp8.plan(original, scheme="FP8_DYNAMIC").known_limits
    except clef_fp8.ConversionError:
        limits = []
    return {cell.engine for cell in cells} == VERSIONS.keys() and not list_unwarned(cells, limits)


def list_misjudged(place: Path) -> Iterator[str]:
    """An OK for a copy that an engine misreads unwarned, or a config that is blamed though no engine misreads it."""
    for copy in sorted(place.glob("copies/*")):
        verdict = clef_fp8.verify(copy, src=place / "original")
        cells = [cell for cell in list_cells([place]) if cell.column == copy.name]
        label, blame = f"{place.parent.name}, oneshot's {copy.name}", verdict.differences.get(CONFIG, "")
        of_weights = [warning for warning in verdict.warnings if not warning.startswith(OF_OTHER_FILES)]
        for cell in list_unwarned(cells, verdict.warnings) if verdict.ok else ():
            if not (is_error(str(cell.fault)) and of_weights):  # for a refusal, a general warning will do
                yield f"{label}, {cell.engine} {cell.version}: {cell.fault}"
        if " would " in blame and copy.name.startswith("fp8") and is_read_rightly(place / "original", cells):
            yield f"{label} runs, yet: {blame}"
