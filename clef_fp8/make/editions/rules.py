"""Editions 1 and 2: today's code, with their tables and QUANTIZATION.md."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from clef_fp8.base.errors import ConversionError
from clef_fp8.base.jsonfile import Json
from clef_fp8.base.warnings import UNLISTED
from clef_fp8.checkpoint.calibration import Calibration
from clef_fp8.checkpoint.headers import Checkpoint, read_checkpoint
from clef_fp8.checkpoint.inventory import FileRules
from clef_fp8.checkpoint.quantization import quantization_of
from clef_fp8.checkpoint.source import Source
from clef_fp8.checkpoint.store import Store
from clef_fp8.families.family import Family
from clef_fp8.families.modules import ModuleRules
from clef_fp8.make.decide.conversion import Conversion, Decisions
from clef_fp8.make.decide.converter import Converter
from clef_fp8.make.editions.quantization_md import describe_old_copy, describe_old_recipe
from clef_fp8.make.editions.tables import (
    FILES_2,
    LEFT_BEHIND_1,
    MODULES_1,
    ROWS_1,
    ROWS_2,
    modules_in_edition_2,
    old_family,
)
from clef_fp8.make.rules import Rules

OLDER = "This copy was made under older rules."


class Edition2(Rules):
    edition, files = 2, FILES_2

    def family(self, config: Json) -> Family:
        return old_family(modules_in_edition_2(config), ROWS_2, config)

    def read_calibration(self, path: str) -> Calibration:
        raise ConversionError(f"The manifest names a calibration file, and the rules {self.edition} had none.")

    def decide(self, converter: Converter) -> Decisions:
        return converter.decide(self.family(converter.source.config))

    def describe_recipe(self, source: Source, conversion: Conversion) -> str:
        return describe_old_recipe(source, conversion, self.recipe_modules(source.config))

    def describe_copy(self, converter: Converter, conversion: Conversion) -> str:
        return describe_old_copy(converter, conversion, self.family(converter.source.config))


class FileRules1(FileRules):
    """By name alone, and no file outside the index was looked into."""

    def leave_behind(self, sizes: Mapping[str, int]) -> dict[str, str]:
        return self.leave_by_name(sizes)

    def classify(self, name: str, tensors: Sequence[str], checkpoint: Checkpoint) -> None:
        return None


class Edition1(Edition2):
    edition, files, has_card = 1, FileRules1(LEFT_BEHIND_1, "", ""), False

    def recipe_modules(self, config: Json) -> ModuleRules:
        return MODULES_1

    def family(self, config: Json) -> Family:
        return old_family(MODULES_1, ROWS_1, config)

    def decide(self, converter: Converter) -> Decisions:
        return replace(super().decide(converter), split_skipped=())

    def list_faults(self, copy: Store) -> Iterator[str]:
        for name in copy.names():
            if name.startswith("consolidated") and name.endswith(".safetensors"):
                yield f"{OLDER} vLLM loads {name}, which is not quantized, in place of its weights."
            elif name.endswith(".safetensors") and "mtp" in name:
                yield f"{OLDER} {name} was copied as it is, and the config does not describe it."
            elif name == "modules.json":
                yield f"{OLDER} It lacks the subfolders that modules.json names, so it fails or pools otherwise."
        with contextlib.suppress(ConversionError):  # the verdict says what is damaged
            checkpoint = read_checkpoint(copy, [name for name in copy.names() if not copy.fault(name)])
            if quantization := quantization_of(checkpoint.config):
                listed, tensors = set(quantization.ignore), list(checkpoint.tensors.values())
                if unlisted := modules_in_edition_2(checkpoint.config).with_engine_names(listed, tensors) - listed:
                    yield f"{OLDER} {UNLISTED.about(unlisted)}"


EDITIONS = {1: Edition1(), 2: Edition2()}
