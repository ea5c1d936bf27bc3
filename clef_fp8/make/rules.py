"""All that decides a copy besides its source and options. An old run keeps its own."""

from collections.abc import Iterable
from pathlib import Path

from clef_fp8.base.jsonfile import Json
from clef_fp8.checkpoint.calibration import Calibration, parse_calibration
from clef_fp8.checkpoint.inventory import FILE_RULES
from clef_fp8.checkpoint.source import Source
from clef_fp8.checkpoint.store import Store
from clef_fp8.families.modules import ModuleRules
from clef_fp8.make.decide.conversion import Conversion, Decisions
from clef_fp8.make.decide.converter import Converter
from clef_fp8.make.editions.tables import modules_in_edition_2
from clef_fp8.make.readme import write_quantization_md


class Rules:
    """Today's. The manifest records what they decide, so they can change with no new edition."""

    edition, files, has_card = 3, FILE_RULES, True

    def recipe_modules(self, config: Json) -> ModuleRules:
        return modules_in_edition_2(config)

    def read_calibration(self, path: str) -> Calibration:
        return parse_calibration(Path(path).read_bytes(), path)

    def decide(self, converter: Converter) -> Decisions:
        return converter.todays_decisions

    def describe_recipe(self, source: Source, conversion: Conversion) -> str:
        """Its QUANTIZATION.md."""
        return write_quantization_md(source, conversion)

    def describe_copy(self, converter: Converter, conversion: Conversion) -> str:
        return write_quantization_md(converter.source, conversion)

    def list_faults(self, copy: Store) -> Iterable[str]:
        """What is now known to be wrong with a copy that these rules made, from the copy alone."""
        return ()
