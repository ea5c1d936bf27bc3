"""Casting an F16 or F32 source to BF16."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace

from clef_fp8.base.errors import ConversionError
from clef_fp8.base.jsonfile import Json
from clef_fp8.families.family import Family
from clef_fp8.formats.bf16 import CAST_KERNELS
from clef_fp8.kernels.jobs import Job, copy_tensor
from clef_fp8.make.decide.conversion import Conversion, Decisions
from clef_fp8.make.decide.converter import Converter


class Caster(Converter):
    def choose(self, family: Family) -> tuple[dict[str, str], dict[str, str]]:
        tensors = self.source.tensors
        schemes = {name: "bf16" for name, tensor in tensors.items() if tensor.dtype in CAST_KERNELS and tensor.size}
        if not any(len(tensors[name].shape) > 1 for name in schemes):
            raise ConversionError(f"{self.source.store} is BF16 already: there is nothing to convert.")
        return schemes, {name: "not F16 or F32" for name in tensors if name not in schemes}

    def find_forbidden(self, schemes: Mapping[str, str], family: Family) -> Iterable[str]:
        return (name for name, _ in schemes.items() ^ self.choose(family)[0].items())

    def list_jobs(self, decisions: Decisions) -> tuple[list[Job], dict[str, str]]:
        jobs = [copy_tensor(self.source.tensors[name]) for name in decisions.skipped]
        for tensor in self.list_weights(decisions):
            matrix = tensor._replace(shape=(math.prod(tensor.shape[:-1]), math.prod(tensor.shape[-1:])))
            jobs.append(Job(matrix, self.format.outputs(tensor), CAST_KERNELS[tensor.dtype]))
        return jobs, dict(decisions.skipped)

    def build(self, decisions: Decisions, edition: int) -> Conversion:
        conversion = super().build(decisions, edition)
        return replace(conversion, config=declaring_bf16(conversion.config))


def declaring_bf16(config: Json) -> Json:
    declared = {key: declaring_bf16(value) if isinstance(value, dict) else value for key, value in config.items()}
    return declared | {key: "bfloat16" for key in ("dtype", "torch_dtype") if key in config}
