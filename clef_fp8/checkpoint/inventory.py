"""Which of a source's files are read, and why each of the others is left behind."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from clef_fp8.base.errors import DamagedError
from clef_fp8.checkpoint.files import LONE_SHARD, READ_BY_LOADERS
from clef_fp8.checkpoint.headers import Checkpoint
from clef_fp8.checkpoint.origin import Origin, Trust, stands_for_clef_flash
from clef_fp8.checkpoint.store import Folder, Store

PICKLES = (".bin", ".pt", ".pth")
SHARD = re.compile(r"model\.safetensors|[^/]*-\d+-of-\d+\.safetensors")
SENTENCE_MODULE = re.compile(r"(\w+_)?\d+_\w+")  # a folder of sentence-transformers, such as 2_Dense

HIDDEN, NO_HASH, SECOND_SET = "hidden", "no hash vouches for them", "a second set of weights"
NOT_OF_RECIPE = "not of the recipe"
TOO_LARGE, UNREAD, MORE_LAYERS = "too large to be a head", "read by no loader", "more layers of the model"


@dataclass(frozen=True)
class FileRules:
    """Regular expressions, in the verbose syntax. Editions share the methods, and have expressions of their own."""

    left_behind: str  # each group's name is the reason that is reported
    read_by_loaders: str
    layer_tensor: str  # of one more layer of the model, as a draft layer for speculative decoding is

    def leave_by_name(self, names: Iterable[str]) -> dict[str, str]:
        matches = map(re.compile(self.left_behind, re.VERBOSE | re.DOTALL).fullmatch, names)
        return {match[0]: str(match.lastgroup).replace("_", " ") for match in matches if match}

    def leave_behind(self, sizes: Mapping[str, int]) -> dict[str, str]:
        """The reason for each file that is not taken, from the names and sizes alone."""
        left = self.leave_by_name(sizes)
        # A head is small beside the model. Weights of unknown use that are not are the model again.
        shards = [size for name, size in sizes.items() if name not in left and SHARD.fullmatch(name)]
        largest_head = sum(shards) / 2 if shards else float("inf")
        folders = defaultdict(list)
        for name in sizes.keys() - left.keys():
            top, slash, _ = name.partition("/")
            if name.endswith("/pytorch_model.bin") and name.replace("pytorch_model.bin", LONE_SHARD) in sizes:
                left[name] = "weights in another format"
            elif slash:
                folders[top].append(name)
            elif name.endswith(PICKLES) and sizes[name] > largest_head:
                left[name] = TOO_LARGE
        for folder, names in folders.items():
            weights = sum(sizes[name] for name in names if name.endswith((*PICKLES, ".safetensors")))
            if not any(re.fullmatch(self.read_by_loaders, name, re.VERBOSE | re.DOTALL) for name in names):
                left |= dict.fromkeys(names, UNREAD)
            elif weights > largest_head and not SENTENCE_MODULE.fullmatch(folder):
                left |= dict.fromkeys(names, TOO_LARGE)
        return left

    def classify(self, name: str, tensors: Sequence[str], checkpoint: Checkpoint) -> str | None:
        """What a safetensors file outside the index is. None for a head of its own, which is copied."""
        if sum(tensor in checkpoint.tensors for tensor in tensors) > len(tensors) / 2:
            return SECOND_SET
        return MORE_LAYERS if any(re.match(self.layer_tensor, tensor) for tensor in tensors) else None


FILE_RULES = FileRules(
    left_behind=r"""(?P<hidden> (.*/)? \..* | .*/ | (.*/)? __pycache__/.* )
    | (?P<describes_the_source> README\.md | MANIFEST\.json | QUANTIZATION\.md | recipe\.yaml
        | (hf_quant|quantize|quantization)_config\.json | quantize_fp8\.py | convert_weights\.py | parity\.py
        | quantization\.calibration )
    | (?P<a_second_set_of_weights> consolidated[^/]*\.(safetensors|pth)(\.index\.json)? | params\.json
        | model\.(fp16|bf16|fp32) [^/]* \.(safetensors|json) | model\.safetensors\.index\.[^/]+\.json )
    | (?P<weights_in_another_format> (onnx|openvino|original|coreml|metal|mlx|gguf|tflite|nemo) / .*
        | (pytorch_)?model([-.][^/]*)? \.(bin|pt|pth) (\.index\.json)? | (.*/)? openvino_[^/]*
        | .* \.(ckpt|ggml|gguf|h5|keras|mlmodel|msgpack|nemo|onnx|onnx_data|ot|tflite) (\.(index|data|meta)[^/]*)? )
    | (?P<the_state_of_training> (checkpoint-\d+|global_step\d+|runs) / .*
        | (optimizer|scheduler|scaler|rng_state(_\d+)?) \.(bin|pt|pth) )""",
    read_by_loaders=READ_BY_LOADERS.pattern,
    layer_tensor=r"(.*\.)?(mtp|nextn)[._]|model\.(language_model\.)?layers\.\d+\.",
)


def choose_inputs(store: Store, origin: Origin, rules: FileRules) -> tuple[set[str], dict[str, str]]:
    """The files to read, and the reason for each that is not read, be it here or only expected."""

    def size_of(name: str) -> int:
        size = origin.expected[name].size if name in origin.expected else None
        return size or (0 if store.fault(name) else store.stat(name).size)

    listed = dict.fromkeys([*store.names(), *origin.expected])
    by_name = rules.leave_by_name(listed)  # spares a look at what may not even be readable
    left = rules.leave_behind({name: 0 if name in by_name else size_of(name) for name in listed})
    names = listed.keys() - left.keys()
    if origin.kind is Trust.UNVERIFIED:
        return names, left
    # What is chosen of the expected files must not depend on what else lies in the folder.
    left_of_expected = rules.leave_behind({name: size_of(name) for name in origin.expected})
    chosen = (origin.expected.keys() - left_of_expected.keys()) | (origin.unhashed & names)
    unchosen = NOT_OF_RECIPE if stands_for_clef_flash(store, origin) and not isinstance(store, Folder) else NO_HASH
    return chosen, {name: left_of_expected.get(name, left.get(name, unchosen)) for name in listed if name not in chosen}


def sort_unindexed(checkpoint: Checkpoint, names: Collection[str], rules: FileRules) -> dict[str, str]:
    """Classify the safetensors files outside the index. Those with more layers join the checkpoint."""
    kinds = {}
    for name in sorted(set(names) - checkpoint.prefixes.keys()):
        # The plan refuses a lone shard beside an index: engines disagree on which of the two is the model.
        if "/" in name or not name.endswith(".safetensors") or name == LONE_SHARD:
            continue
        try:
            tensors = [tensor.name for tensor in checkpoint.store.header(name).tensors]
        except DamagedError:
            continue  # we cannot tell what it is, so it is copied
        if kind := rules.classify(name, tensors, checkpoint):
            kinds[name] = kind
        if kind == MORE_LAYERS:
            checkpoint.add_shard(name)
    return kinds
