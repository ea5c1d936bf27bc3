"""The plan: every output byte's place, known from the headers alone."""

import hashlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

from clef_fp8.engine.design import Design
from clef_fp8.engine.errors import ConversionError
from clef_fp8.engine.jobs import Job, keep
from clef_fp8.engine.jsonfile import encode_json
from clef_fp8.engine.notice import write_notice
from clef_fp8.engine.source import Source
from clef_fp8.engine.tensors import Tensor, count_totals, fill_shards, lay_out_shard
from clef_fp8.models.files import CONFIG, INDEX, LONE_SHARD, NOTICE, RECIPE


@dataclass(frozen=True)
class Plan:
    source: Source
    design: Design  # with each job's outputs in their places
    texts: Mapping[str, bytes]  # how output files begin: the small ones whole, and each shard's header
    sizes: Mapping[str, int]  # of every output file

    @property
    def shards(self) -> list[str]:
        return [name for name in self.texts if name.endswith(".safetensors")]

    @property
    def warnings(self) -> list[str]:
        return [*self.source.warnings, *self.design.warnings]

    def jobs_by_source_file(self) -> dict[str, list[Job]]:
        """A file that is copied is one job."""
        jobs: dict[str, list[Job]] = {name: [] for name in self.source.stamps}
        for job in self.design.jobs:
            jobs[job.source.file].append(job)
        for name in self.source.copied:
            jobs[name].append(keep(Tensor(name, "U8", (self.sizes[name],), name)))
        return jobs

    def digest(self) -> str:
        """The same for two plans that take the same bytes to the same places."""
        hasher = hashlib.sha256(repr(sorted(self.sizes.items())).encode())
        for name in sorted(self.texts):
            hasher.update(self.texts[name])
        hasher.update(repr(sorted(self.source.beginnings.items())).encode())
        return hasher.hexdigest()


def make_plan(source: Source, design: Design) -> Plan:
    outputs = [tensor for job in design.jobs for tensor in job.outputs]
    texts, sizes = dict(design.texts), {}
    placed: dict[str, Tensor] = {}
    for file, tensors in fill_shards(outputs, design.options["max_shard_size"]).items():
        texts[file], tensors = lay_out_shard(file, tensors)
        sizes[file] = tensors[-1].offset + tensors[-1].size
        placed |= {tensor.name: tensor for tensor in tensors}
    if len(placed) < len(outputs):
        [(name, _)] = Counter(tensor.name for tensor in outputs).most_common(1)
        raise ConversionError(f"The source already has a tensor {name}, yet no quantization_config to read it by.")
    if clashes := [name for name in source.copied if name in sizes or name == LONE_SHARD]:
        raise ConversionError(f"{source.store}/{clashes[0]} is not in the index, yet named as a shard. Move it away.")

    bare = LONE_SHARD in sizes and RECIPE in texts  # as in the original recipe's index of a lone shard
    index = {
        "metadata": {} if bare else count_totals(outputs),
        "weight_map": {tensor.name: tensor.file for tensor in placed.values()},
    }
    texts[INDEX] = encode_json(index, sort_keys=True)
    texts[CONFIG] = encode_json(design.config)
    texts[NOTICE] = write_notice(source, design)
    sizes = {name: len(text) for name, text in texts.items()} | sizes
    sizes |= {name: source.stamps[name].size for name in source.copied}
    jobs = [job._replace(outputs=tuple(placed[tensor.name] for tensor in job.outputs)) for job in design.jobs]
    return Plan(source, replace(design, jobs=jobs), texts, sizes)
