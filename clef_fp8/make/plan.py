"""The plan: every output byte's place, known from the headers alone."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from clef_fp8.base.errors import ConversionError
from clef_fp8.base.jsonfile import Json, encode_json
from clef_fp8.checkpoint.files import CONFIG, INDEX, LONE_SHARD, RECIPE
from clef_fp8.checkpoint.source import Source
from clef_fp8.checkpoint.tensors import Tensor, count_totals, fill_shards, lay_out_shard
from clef_fp8.kernels.jobs import Job, copy_tensor
from clef_fp8.make.decide.conversion import Conversion


@dataclass(frozen=True)
class Plan:
    source: Source
    conversion: Conversion  # with each job's outputs in their places
    texts: Mapping[str, bytes]  # how output files begin: the small ones whole, and each shard's header
    sizes: Mapping[str, int]  # of every output file
    watched: Sequence[Tensor]  # the source's tensors that jobs read ahead of the stream

    @property
    def shards(self) -> list[str]:
        return [name for name in self.texts if name.endswith(".safetensors")]

    @property
    def warnings(self) -> list[str]:
        return [*self.source.warnings, *map(str, (*self.conversion.advice, *self.conversion.limits))]

    def record(self) -> Json:
        """The manifest's `decisions`."""
        shards = sorted({tensor.file for tensor in self.source.tensors.values()})
        return self.conversion.decisions.record() | {"shards": shards, "copied": list(self.source.copied)}

    def jobs_by_source_file(self) -> dict[str, list[Job]]:
        """A file that is copied is one job."""
        jobs: dict[str, list[Job]] = {name: [] for name in self.source.stats}
        for job in self.conversion.jobs:
            jobs[job.source.file].append(job)
        for name in self.source.copied:
            jobs[name].append(copy_tensor(Tensor(name, "U8", (self.sizes[name],), name)))
        return jobs

    def digest(self) -> str:
        """The same for two plans that take the same bytes to the same places."""
        hasher = hashlib.sha256(repr(sorted(self.sizes.items())).encode())
        for name in sorted(self.texts):
            hasher.update(self.texts[name])
        hasher.update(repr(sorted(self.source.prefixes.items())).encode())
        return hasher.hexdigest()


def mirror_shards(jobs: Sequence[Job]) -> dict[str, list[Tensor]]:
    """One output shard for each source shard, under its name."""
    files: dict[Tensor, str] = {}
    for job in jobs:
        for tensor in job.outputs:
            if files.setdefault(tensor, job.source.file) != job.source.file:
                raise ConversionError(f"{tensor.name} is made from several shards, so --keep-shards cannot be used.")
    shards = defaultdict(list)
    for tensor, file in files.items():
        shards[file if file.endswith(".safetensors") else f"{file}.safetensors"].append(tensor)
    if LONE_SHARD in shards and len(shards) > 1:  # transformers would read that one alone
        shards["model-main.safetensors"] = shards.pop(LONE_SHARD)
    return shards


def as_bytes(text: str | bytes) -> bytes:
    return text if isinstance(text, bytes) else text.encode(errors="backslashreplace")


def make_plan(source: Source, conversion: Conversion) -> Plan:
    outputs = list(dict.fromkeys(tensor for job in conversion.jobs for tensor in job.outputs))  # jobs may share one
    texts = {name: as_bytes(text) for name, text in conversion.texts.items()}
    sizes, placed = {}, dict[str, Tensor]()
    keeps_shards, limit = conversion.options.get("keep_shards"), conversion.options["max_shard_size"]
    for file, tensors in (mirror_shards(conversion.jobs) if keeps_shards else fill_shards(outputs, limit)).items():
        texts[file], tensors = lay_out_shard(file, tensors)
        sizes[file] = tensors[-1].offset + tensors[-1].size
        placed |= {tensor.name: tensor for tensor in tensors}
    if len(placed) < len(outputs):
        [(name, _)] = Counter(tensor.name for tensor in outputs).most_common(1)
        raise ConversionError(f"The source already has a tensor {name}, yet no quantization_config to read it by.")
    if clashes := [name for name in source.copied if name in sizes or name == LONE_SHARD]:
        raise ConversionError(f"{source.store}/{clashes[0]} is not in the index, yet named as a shard. Move it away.")

    bare = LONE_SHARD in sizes and RECIPE in texts  # as in the original recipe's index of a lone shard
    weight_map = {tensor.name: tensor.file for tensor in placed.values()}
    index = {"metadata": {} if bare else count_totals(outputs), "weight_map": weight_map}
    texts[INDEX] = encode_json(index, sort_keys=True)
    texts[CONFIG] = encode_json(conversion.config)
    sizes = {name: len(text) for name, text in texts.items()} | sizes
    sizes |= {name: source.stats[name].size for name in source.copied}
    jobs = [job._replace(outputs=tuple(placed[tensor.name] for tensor in job.outputs)) for job in conversion.jobs]
    watched = list({tensor for job in jobs for tensor in (*job.side_inputs, *job.statistic.tensors)})
    return Plan(source, replace(conversion, jobs=jobs), texts, sizes, watched)
