"""The model card. It stays out of a manifest's `files`, so people may edit it."""

from clef_fp8.base.jsonfile import Json
from clef_fp8.checkpoint.origin import Origin
from clef_fp8.make.decide.conversion import Conversion

# These name formats of the source's files, which the copy does not have.
STALE_TAGS = {"onnx", "openvino", "gguf", "coreml", "transformers.js", "fp8", "int8", "compressed-tensors"}


def write_card(source_card: Json, origin: Origin, conversion: Conversion, quantization_md: bytes) -> bytes | None:
    if conversion.rules == 1:
        return None
    from huggingface_hub import ModelCardData  # slow to import

    repo, _, revision = (origin.name or "").partition("@")
    method = conversion.config.get("quantization_config", {}).get("quant_method")
    tags = source_card.get("tags", [])
    tags = [tag for tag in ([tags] if isinstance(tags, str) else tags) if tag.lower() not in STALE_TAGS]
    metadata: Json = source_card | {"tags": [*tags, method] if method else tags or None}
    if repo:
        metadata |= {"base_model": repo, "base_model_relation": "quantized" if method else None}
        about = f"A copy of [{repo}](https://huggingface.co/{repo}) at revision `{revision}`, under its licence."
    else:
        about = "The original was a folder with no checked name. Before you publish this, add its name as `base_model`."
    changes = quantization_md.decode().partition("\n\n")[2]
    title = f"{repo.partition('/')[2] or 'A model'} in {conversion.recipe['scheme']}"
    text = f"---\n{ModelCardData(**metadata).to_yaml()}\n---\n\n# {title}\n\n{about}\n\n{changes}"
    return text.encode(errors="backslashreplace")
