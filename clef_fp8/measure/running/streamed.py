"""Running a model with one layer in memory. transformers' own forward pass does the work, on a whole batch."""

import contextlib
import ctypes
import math
import platform
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import transformers
from torch.nn import Module
from torch.utils.checkpoint import checkpoint

from clef_fp8.base.errors import ConversionError
from clef_fp8.base.log import Advance, progress
from clef_fp8.checkpoint.tensors import Tensor, is_expert_stack
from clef_fp8.measure.running.hooks import ExpertHook, Product, WeightHook
from clef_fp8.measure.running.model import Model, build_empty
from clef_fp8.measure.running.rounding import Rounding
from clef_fp8.measure.running.weights import Weight


class HeadReached(Exception):
    """Ends a forward pass before the logits, which for a whole batch would be larger than any layer."""


def find_layers(module: Module, prefix: str = "") -> Iterator[str]:
    for name, child in module.named_children():
        if isinstance(module, torch.nn.ModuleList):
            yield prefix + name
        else:
            yield from find_layers(child, f"{prefix}{name}.")


def find_embeddings(network: Any) -> Iterator[str]:
    """The embeddings of tokens, of which Gemma has two. Those of positions are small, and not always called."""
    tokens = len(network.get_input_embeddings().weight)
    for path, module in network.named_modules():
        if isinstance(module, torch.nn.Embedding) and module.num_embeddings > tokens / 2:
            yield path


def holds_experts(name: str, weight: Weight) -> bool:
    return is_expert_stack(Tensor(name, "F32", weight.shape)) and "bias" not in name


def multiply_rounded(
    rounding: Rounding, product: Product, inputs: Any, weight: Any, limits: Any = None
) -> torch.Tensor:
    if limits is not None:
        inputs = inputs.clamp(-limits[..., :1, :1], limits[..., :1, :1])
    return product(rounding(inputs), weight)


class StreamedModel:
    """Each layer, the embedding and the head are read when they are called, and dropped when they return."""

    def __init__(self, model: Model, dtype: torch.dtype, device: torch.device) -> None:
        self.model, self.dtype, self.device = model, dtype, device
        self.network = build_empty(model.config, dtype, model.trust_remote_code)
        self.advance: Advance = lambda size: None
        self.ran: set[str] = set()  # the parameters whose own module was called, with an input that is not all zeros
        self.saw_media = False
        self.loaded: set[str] = set()  # those of the layers that were called, which need not use them all
        self.reached: dict[str, set[int]] = defaultdict(set)  # of each stack, the experts
        self.head, embedding = self.network.get_output_embeddings(), self.network.get_input_embeddings()
        if self.head is None:
            raise ConversionError(f"{model.files.name} has no output head that transformers knows of.")
        # What precedes the head. They may be nested, and the model need not call the outermost.
        parts = (part for part in self.network.modules() if isinstance(part, transformers.PreTrainedModel))
        self.backbones = [part for part in parts if embedding in part.modules() and self.head not in part.modules()]

        for name, buffer in list(self.network.named_buffers(remove_duplicate=False)):
            self.put(name, buffer.to(device))
        self.absent = {name: self.placeholder(name, each) for name, each in self.network.state_dict().items()}
        layers, self.embeddings = list(find_layers(self.network)), list(find_embeddings(self.network))
        heads = [path for path, module in self.network.named_modules() if module is self.head]
        resident = set(model.weights)
        self.layer_bytes: Counter[str] = Counter()  # of each list of layers
        self.largest = 0  # the bytes of the largest part
        for path in (*layers, *self.embeddings, *heads):
            module = self.network.get_submodule(path)
            names = [f"{path}.{name}" for name in module.state_dict() if f"{path}.{name}" in resident]
            resident.difference_update(names)
            size = sum(self.absent[name].nbytes for name in names)
            self.largest = max(self.largest, size)
            counted = size if path in layers else 0
            self.layer_bytes[path.rpartition(".")[0]] += counted
            module.forward = partial(self.call, module.forward, names, counted)
        for name in model.weights:
            self.put(name, self.load(name) if name in resident else self.absent[name])
            owner = self.network.get_submodule(name.rpartition(".")[0])
            owner.register_forward_pre_hook(partial(self.note_call, name))

    def note_call(self, name: str, module: Module, args: Sequence[Any]) -> None:
        if name not in self.ran and (not (args and isinstance(args[0], torch.Tensor)) or args[0].any()):
            self.ran.add(name)

    def list_beside_text(self) -> set[str]:
        """Towers and their projections. Given only text, a model may still call them, and drop what they give."""
        paths = {module: path for path, module in self.network.named_modules()}
        outer, inner = (f"{paths[self.backbones[place]]}." for place in (0, -1))
        return {name for name in self.model.weights if name.startswith(outer) and not name.startswith(inner)}

    def placeholder(self, name: str, like: torch.Tensor) -> torch.Tensor:
        """It takes no memory, and a weight that is used out of its turn cannot go unnoticed."""
        dtype, value = like.dtype, math.nan if like.is_floating_point() else 0
        if like.is_floating_point() and like.is_meta:
            stays_wide = any(part in name for part in self.network._keep_in_fp32_modules_strict or ())
            dtype = torch.float32 if stays_wide else self.dtype
        return torch.full((), value, dtype=dtype, device=self.device).expand(like.shape)

    def put(self, name: str, value: Any) -> None:
        path, _, attribute = name.rpartition(".")
        module = self.network.get_submodule(path)
        (module._parameters if attribute in module._parameters else module._buffers)[attribute] = value

    def read(self, name: str, weights: Mapping[str, Weight]) -> torch.Tensor:
        return weights[name].read().to(self.device).to(self.absent[name].dtype)

    def load(self, name: str) -> Any:
        weight, values = self.model.weights[name], self.read(name, self.model.weights)
        if rounding := weight.rounding:
            versions = [values, rounding.spread_limits(values)] if rounding.limits else [values]
            return WeightHook(name, versions, partial(multiply_rounded, rounding), self.reached[name])
        return ExpertHook(values, self.reached[name]) if holds_experts(name, weight) else values

    def call(self, forward: Callable[..., Any], names: Sequence[str], size: int, /, *args: Any, **kwargs: Any) -> Any:
        try:
            for name in names:
                self.put(name, self.load(name))
            self.loaded.update(names)
            return forward(*args, **kwargs)
        finally:
            for name in names:
                self.put(name, self.absent[name])
            self.advance(size)

    def run_backbone(self, **inputs: Any) -> tuple[torch.Tensor, Callable[[torch.Tensor], torch.Tensor]]:
        """The last hidden states of a batch, and a function from any rows of them to their logits."""
        outputs = []
        self.saw_media |= inputs.keys() != {"input_ids"}

        def stop(*_: Any) -> None:
            raise HeadReached

        with contextlib.ExitStack() as hooks, contextlib.suppress(HeadReached):
            hooks.enter_context(self.head.register_forward_pre_hook(stop))
            for part in self.backbones:
                hooks.enter_context(part.register_forward_hook(lambda part, _, output: outputs.append((part, output))))
            self.network(**inputs, use_cache=False)
        if not outputs:
            raise ConversionError(f"The layers of {self.model.files.name} cannot be run apart from its head.")
        backbone, output = outputs.pop()

        def predict(rows: torch.Tensor) -> torch.Tensor:
            # The model is called again around these rows, as many architectures scale or cap the head's logits.
            backbone.forward = lambda *args, **kwargs: type(output)(last_hidden_state=rows[None])
            try:
                tokens = torch.zeros(1, len(rows), dtype=torch.long, device=self.device)
                return self.network(input_ids=tokens, use_cache=False).logits[0]
            finally:
                del backbone.forward

        return output[0], predict


def trim_heap() -> None:
    """The graph's small nodes lie among each layer's freed tensors, and glibc would not give those back unasked."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


class BackwardModel(StreamedModel):
    """For a backward pass, which reads each layer again."""

    def call(self, forward: Callable[..., Any], names: Sequence[str], size: int, /, *args: Any, **kwargs: Any) -> Any:
        if "past_key_values" in kwargs:  # some models make a cache unasked, and a second run would add to it
            kwargs["past_key_values"] = None
        run = partial(super().call, forward, names, size, *args, **kwargs)

        def run_after_trimming() -> Any:
            trim_heap()
            return run()

        return checkpoint(run_after_trimming, use_reentrant=False)


@contextlib.contextmanager
def showing_progress(label: str, models: Sequence[StreamedModel], passes: int) -> Iterator[None]:
    """By the bytes of the layers that have run. A tower seldom does, so only the largest list of layers is expected."""
    with progress(label, passes * sum(max(model.layer_bytes.values()) for model in models)) as advance:
        for model in models:
            model.advance = advance
        yield
