"""A model as transformers builds it, with no weights in it, and the weight that belongs in each of its parameters."""

import copy
import inspect
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from clef_fp8.base.errors import ConversionError, DamagedError
from clef_fp8.base.log import some_of
from clef_fp8.measure.errors import first_line
from clef_fp8.measure.running.weights import ModelFiles, Weight, combine, list_weights
from clef_fp8.prove.audit.tensors.pairing import COMPUTED


@dataclass(frozen=True)
class Model:
    files: ModelFiles
    config: Any
    trust_remote_code: bool
    weights: Mapping[str, Weight]  # by the parameter's name
    unexpected: Mapping[str, Weight]  # those for which transformers has no parameter, such as a draft layer's


def read_config(files: ModelFiles, trust_remote_code: bool) -> Any:
    stated = files.source.config
    if stated.get("model_type") not in transformers.CONFIG_MAPPING and "auto_map" in stated and not trust_remote_code:
        raise ConversionError(f"{files.name} needs its own code to run. Read that, then pass --trust-remote-code.")
    try:
        config = transformers.AutoConfig.from_pretrained(files.folder, trust_remote_code=trust_remote_code)
    except Exception as error:  # each architecture validates in its own way
        raise ConversionError(f"transformers cannot read the config of {files.name}: {first_line(error)}") from error
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    if config.is_encoder_decoder or is_encoder or not choose_class(config, trust_remote_code):
        raise ConversionError(f"{files.name} is a {config.model_type}, and only causal language models are compared.")
    return config


def choose_class(config: Any, trust_remote_code: bool) -> Any:
    """With its towers, if it has any, so that every tensor has its place."""
    if trust_remote_code and "AutoModelForCausalLM" in getattr(config, "auto_map", {}):
        return transformers.AutoModelForCausalLM
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING else None


def build_empty(config: Any, dtype: torch.dtype, trust_remote_code: bool) -> Any:
    """Eager experts multiply by one matrix at a time, which is where their inputs can be rounded."""
    options = {"dtype": dtype, "experts_implementation": "eager", "trust_remote_code": trust_remote_code}
    with init_empty_weights(include_buffers=False):
        return choose_class(config, trust_remote_code).from_config(copy.deepcopy(config), **options).eval()


def convert_members(network: Any, converter: Any, target: str, members: Sequence[tuple[str, Weight]]) -> Iterator[Any]:
    """The parameters that transformers makes of these tensors, by stacking, joining, splitting or transposing them."""

    def convert(*, shapes_only: bool) -> dict[str, torch.Tensor]:
        filled = copy.deepcopy(converter)
        for pattern, weight in members:
            read = partial(torch.empty, weight.shape, device="meta") if shapes_only else weight.read
            filled.add_tensor(target, weight.stored_as[0], pattern, read)
        made = filled.convert(target, model=network, config=network.config)
        return {name: tensor[0] if isinstance(tensor, list) else tensor for name, tensor in made.items()}

    def read(name: str) -> torch.Tensor:
        return convert(shapes_only=False)[name]

    goes_by_shape = any(getattr(operation, "check_dims", False) for operation in converter.operations)
    if goes_by_shape and any(weight.members and weight.shape[1] == weight.shape[2] for _, weight in members):
        raise ConversionError(f"{target} is square, so transformers cannot tell whether it is transposed.")
    try:
        shapes = convert(shapes_only=True)
    except (RuntimeError, ValueError) as error:
        raise DamagedError(f"A part of {target} is missing or of the wrong shape: {first_line(error)}") from error
    for name, tensor in shapes.items():
        yield name, combine([weight for _, weight in members], tensor.shape, partial(read, name))


def place(network: Any, stored: Mapping[str, Weight]) -> Iterator[tuple[str, Weight]]:
    """Under transformers' names, by the tables with which it loads an unquantized checkpoint."""
    transforms, parameters = get_model_conversion_mapping(network), network.state_dict()
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    converter_of = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    gathered = defaultdict(list)
    for name in sorted(stored, key=dot_natural_key):
        target, pattern = rename_source_key(name, renamings, converters, network.base_model_prefix, parameters)
        if target not in parameters:
            target, pattern = rename_source_key(name, [], [], network.base_model_prefix, parameters)
        if pattern:
            gathered[target].append((pattern, stored[name]))
        else:
            yield target, stored[name]
    for target, members in gathered.items():
        yield from convert_members(network, converter_of[members[0][0]], target, members)


def open_model(files: ModelFiles, *, trust_remote_code: bool, weights_only: bool) -> Model:
    config = read_config(files, trust_remote_code)
    try:
        network = build_empty(config, torch.float32, trust_remote_code)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise ConversionError(f"transformers cannot build {files.name} from its config: {first_line(error)}") from error
    try:
        inspect.signature(network.forward).bind(input_ids=None)
    except TypeError as error:
        raise ConversionError(f"{files.name} does not run on text alone: {error}.") from error
    parameters = network.state_dict()
    weights: dict[str, Weight] = {}
    try:
        for name, weight in place(network, list_weights(files, weights_only=weights_only)):
            if name in weights:
                raise DamagedError(f"{weight.stored_as[0]} and {weights[name].stored_as[0]} are the same parameter.")
            weights[name] = weight
    except ConversionError as error:
        raise ConversionError(f"In {files.name}: {error}") from error
    for tied, holder in network.get_expanded_tied_weights_keys(all_submodels=True).items():
        if shared := weights.get(holder) or weights.get(tied):
            weights.setdefault(tied, shared)
            weights.setdefault(holder, shared)

    unexpected = {name: weights[name] for name in weights if name not in parameters and not COMPUTED.search(name)}
    if missing := [name for name in parameters if name not in weights]:
        instead = f" It has no use for {some_of(list(unexpected), 2)}." if unexpected else ""
        raise DamagedError(f"{files.name} lacks {some_of(missing)}, which its architecture needs.{instead}")
    for name, parameter in parameters.items():
        if (shape := weights[name].shape) != parameter.shape:
            raise DamagedError(f"{name} of {files.name} is {list(shape)}, but by the config {list(parameter.shape)}.")
    return Model(files, config, trust_remote_code, {name: weights[name] for name in parameters}, unexpected)
