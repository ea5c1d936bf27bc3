"""Quantizing by a calibration file: better rounding, static activations, and a mix of schemes to a size."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from clef_fp8.base.errors import ConversionError
from clef_fp8.base.jsonfile import Json
from clef_fp8.base.log import format_size, printable
from clef_fp8.base.options import Options
from clef_fp8.base.warnings import MIX_MISREAD, MIXED, UNREACHED, CopyWarning
from clef_fp8.checkpoint.calibration import CALIBRATION, Calibration, name_keys
from clef_fp8.checkpoint.hashes import SHA256_DIGITS
from clef_fp8.checkpoint.source import Source
from clef_fp8.checkpoint.tensors import Tensor, natural_key
from clef_fp8.families.family import Family
from clef_fp8.formats.base import Format
from clef_fp8.formats.compressed_tensors import mixed_config, write_group
from clef_fp8.formats.hardware import GROUP_SIZES
from clef_fp8.formats.table import SCHEMES
from clef_fp8.kernels.jobs import Job, MatrixKernel, WithConstant
from clef_fp8.make.decide.budget import Choice, estimate_harm, spend
from clef_fp8.make.decide.conversion import Conversion, Decisions
from clef_fp8.make.decide.quantize import Quantizer

WITH_FEEDBACK = "W4A16", "W8A16", "NVFP4A16", "NVFP4"
EIGHT_BITS = "W8A16", "W8A8", "int8", "FP8_DYNAMIC", "fp8-channel"
# W8A8 would run in more places beside W4A16, but leaves SmolLM2-135M with much more KL.
DEFAULT_UPGRADES = {"W4A16": "W8A16", "NVFP4A16": "W8A16", "NVFP4": "FP8_DYNAMIC"}
BEFORE_BLACKWELL = ": on an AMD MI210, a CPU, and NVIDIA cards before Blackwell"
WHERE_MIXES_RUN: Mapping[tuple[str, ...], str] = {
    ("W4A16", "W8A8"): BEFORE_BLACKWELL,
    ("W4A16", "int8"): BEFORE_BLACKWELL,
    ("W4A16", "W8A16"): ": on NVIDIA cards. --upgrade-to W8A8 runs on an AMD MI210 and a CPU",
}
ROOM_FOR_MORE = "--max-size has room for it"
HEADER_BYTES = 110  # that a tensor takes at most, besides its name


def require_use_for_calibration(options: Options, *, is_quantized: bool) -> None:
    if is_quantized:
        raise ConversionError("--calibration goes only with quantizing an unquantized source.")
    if options.scheme not in (*WITH_FEEDBACK, "FP8", *(EIGHT_BITS if options.max_size else ())):
        raise ConversionError(
            f"--calibration goes with --scheme {', '.join(WITH_FEEDBACK)} or FP8; "
            f"and with --max-size, with {', '.join(EIGHT_BITS[1:])} too."
        )
    if options.search_scales:
        raise ConversionError("--calibration searches the scales itself. Leave out --search-scales.")
    if options.upgrade_to and (options.upgrade_to not in EIGHT_BITS or options.scheme not in DEFAULT_UPGRADES):
        raise ConversionError(f"--upgrade-to goes with a 4-bit scheme, and takes one of {', '.join(EIGHT_BITS)}.")


def require_own_calibration(calibration: Calibration, source: Source) -> None:
    """As far as can be told before the shards are read. The stream checks the rest."""
    shards, named = {tensor.file for tensor in source.tensors.values()}, calibration.about["shards"]
    known = {name: each.digest(SHA256_DIGITS) for name, each in source.origin.expected.items()}
    if shards != named.keys() or any(known.get(name) not in (None, named[name]) for name in shards):
        origin = printable(f"{calibration.about.get('source') or 'a folder'!s:.200}")
        raise ConversionError(
            f"The calibration file is of another model ({origin}): its shards are not {source.store}'s."
        )


def count_bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.size + len(ascii(tensor.name)) + HEADER_BYTES for tensor in tensors)


class CalibratedQuantizer(Quantizer):
    def __init__(self, source: Source, options: Options, calibration: Calibration) -> None:
        require_own_calibration(calibration, source)
        upgrade = options.upgrade_to or (DEFAULT_UPGRADES.get(str(options.scheme)) if options.max_size else None)
        super().__init__(source, replace(options, calibration=calibration.sha256, upgrade_to=upgrade))
        self.calibration = calibration
        if upgrade:
            columns = (
                each.shape[-1] for each in source.tensors.values() if f"{each.module}.rms" in calibration.tensors
            )
            group = self.options.group_size or max(math.gcd(GROUP_SIZES[0], *columns), GROUP_SIZES[-1])
            self.offered[upgrade] = SCHEMES[upgrade].with_options(Options(group_size=group))

    def why_skip(self, family: Family, included: Collection[str], weight: Tensor) -> str | None:
        reason = super().why_skip(family, included, weight)
        is_unknown = self.format.is_static and not self.calibration.absmax(weight.module)
        return reason or ("the calibration text did not reach it" if is_unknown else None)

    def list_outputs(self, weight: Tensor, format: Format) -> tuple[Tensor, ...]:
        return (*format.outputs(weight), *(format.scale_inputs(weight, 1)[:1] if format.is_static else ()))

    def fits(self, weight: Tensor, format: Format) -> bool:
        return format.strategy != "group" or weight.shape[1] % format.weights.block[1] == 0

    def list_choices(self, weights: Sequence[Tensor]) -> Iterator[Choice]:
        layers = [self.calibration.sensitivity(key) for key in sorted({name_keys(each.module)[1] for each in weights})]
        for name, format in self.offered.items():
            if all(self.fits(weight, format) for weight in weights):
                size = sum(count_bytes(self.list_outputs(weight, format)) for weight in weights)
                yield Choice(size, math.fsum(estimate_harm(format, layer) for layer in layers), name)
        yield Choice(count_bytes(weights), 0, None)

    def choose(self, family: Family) -> tuple[dict[str, str], dict[str, str]]:
        schemes, skipped = super().choose(family)
        if not self.options.max_size:
            return schemes, skipped
        tensors, groups = self.list_tensors(family.stacks), defaultdict(list)
        for weight in (tensor for tensor in tensors if tensor.name in schemes):
            groups[family.joined_group(weight.module)].append(weight)
        choices = {group: list(self.list_choices(weights)) for group, weights in groups.items()}
        fixed = count_bytes(tensor for tensor in tensors if tensor.name in skipped)
        chosen = spend(choices, self.options.max_size - fixed)
        if (size := fixed + sum(choice.size for choice in chosen.values())) > self.options.max_size:
            least = f"{math.ceil(size / 1000)}KB" if size < 10**8 else f"{math.ceil(size / 10**6)}MB"
            raise ConversionError(f"No {self.format.name} copy is that small. The smallest is --max-size {least}.")
        found = {weight.name: chosen[group].scheme for group, weights in groups.items() for weight in weights}
        if not any(found.values()):
            raise ConversionError(f"{self.source.store} fits --max-size as it is: nothing would be quantized.")
        skipped |= {name: ROOM_FOR_MORE for name, scheme in found.items() if not scheme}
        return {name: scheme for name, scheme in found.items() if scheme}, skipped

    def find_forbidden(self, schemes: Mapping[str, str], family: Family) -> Iterator[str]:
        yield from super().find_forbidden(schemes, family)
        first: dict[str, str] = {}
        for weight in self.list_tensors(family.stacks):
            if scheme := schemes.get(weight.name):
                is_alike = first.setdefault(family.joined_group(weight.module), scheme) == scheme
                if not (is_alike and scheme in self.offered and self.fits(weight, self.offered[scheme])):
                    yield weight.name

    def complete(self, schemes: Mapping[str, str], skipped: Mapping[str, str], family: Family) -> Decisions:
        decisions, aliases = super().complete(schemes, skipped, family), {}
        formats = self.list_formats(decisions)
        for format in formats if len(formats) > 1 else ():
            weights = [weight for weight in self.list_weights(decisions) if schemes[weight.name] == format.name]
            everything = list(self.source.tensors.values())
            names = family.with_engine_names(family.list_linears(weights) - {"lm_head"}, weights, everything)
            aliases[format.name] = sorted(names.difference(weight.module for weight in weights))
        return replace(decisions, aliases={name: each for name, each in aliases.items() if each})

    def make_job(self, weight: Tensor, format: Format, kernel: MatrixKernel) -> Job:
        if inputs := self.calibration.inputs(weight.module):
            if len(inputs.rms) != weight.shape[1]:
                raise ConversionError(f"The calibration file is of another model: {weight.name} has another width.")
            kernel = format.calibrated_kernel(inputs) or kernel
        if format.is_static:
            _, scale = format.scale_inputs(weight, self.calibration.absmax(weight.module) or 1)
            kernel = WithConstant(kernel, scale)
        return Job(weight, self.list_outputs(weight, format), kernel)

    def write_config(self, decisions: Decisions) -> Json:
        formats, groups = self.list_formats(decisions), []
        if len(formats) == 1:
            return formats[0].config(decisions.ignore)
        for format in formats:
            modules = [
                name.removesuffix(".weight") for name, scheme in decisions.schemes.items() if scheme == format.name
            ]
            targets = sorted([*modules, *decisions.aliases.get(format.name, ())], key=natural_key)
            groups.append(write_group(*format.write_sides()) | {"targets": targets, "format": format.layout})
        return mixed_config(groups, decisions.ignore)

    def list_limits(self, decisions: Decisions, jobs: Sequence[Job]) -> Iterator[CopyWarning]:
        if len(names := tuple(format.name for format in self.list_formats(decisions))) > 1:
            yield MIXED.about(first=names[0], second=names[1], where=WHERE_MIXES_RUN.get(names, ""))
            yield MIX_MISREAD
        yield from super().list_limits(decisions, jobs)
        weights = (each for each in self.list_weights(decisions) if decisions.schemes[each.name] in WITH_FEEDBACK)
        if unreached := [weight.module for weight in weights if not self.calibration.inputs(weight.module)]:
            yield UNREACHED.about(unreached, count=len(unreached))

    def build(self, decisions: Decisions, edition: int) -> Conversion:
        conversion, counts = super().build(decisions, edition), Counter(decisions.schemes.values())
        formats, choice = self.list_formats(decisions), None
        summary = f"{formats[0].summary}, by calibration"
        if len(formats) > 1:
            summary = (
                f"become a calibrated mix: {' and '.join(f'{counts[each.name]:,} {each.name}' for each in formats)}"
            )
        if self.options.max_size:
            upgraded = [name for name, scheme in decisions.schemes.items() if scheme != self.format.name]
            layers = {printable(self.family.joined_group(name.removesuffix(".weight"))) for name in upgraded}
            choice = f"Within {format_size(self.options.max_size)}, these get {self.options.upgrade_to}: "
            choice = f"{choice}{list_by_kind(layers)}." if layers else None
        files, shards = {CALIBRATION: self.calibration.data}, self.calibration.about["shards"]
        return replace(conversion, summary=summary, choice=choice, texts=files, calibrated_on=shards)


def list_by_kind(layers: Iterable[str]) -> str:
    """As in "mlp.down_proj of layers 2, 11"."""
    numbers = defaultdict(list)
    for name in sorted(layers, key=natural_key):
        match = re.fullmatch(r".*?\.(\d+)\.(.*)", name)
        numbers[match[2] if match else name].append(match[1] if match else "no number")
    return "; ".join(f"{kind} in layer {', '.join(each)}" for kind, each in numbers.items())
