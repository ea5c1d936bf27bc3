"""Print what a Clef folder holds, for `serve-clef --describe`."""

import re
from collections import defaultdict
from collections.abc import Collection

from clef_fp8.base.jsonfile import Json, read_json
from clef_fp8.checkpoint.files import CONFIG, INDEX, MANIFEST
from clef_fp8.checkpoint.tensors import Tensor
from clef_fp8.serve.release import HEAD_CODE, LM_HEAD, Release, ServeError, is_published

LANGUAGE_LAYER = re.compile(r"model\.language_model\.layers\.(\d+)\.")


def holds_published(release: Release, file: str) -> bool:
    path = release.folder / file
    return path.is_file() and is_published(file, path.read_bytes())


def name_release(release: Release) -> str:
    if release.has_random_weights:
        return "a miniature with random weights"
    if holds_published(release, CONFIG) and holds_published(release, INDEX):
        return "Cloudflare/clef-flash, by its config and index (the weights were not hashed)"
    if (release.folder / MANIFEST).is_file():
        return name_copy(read_json(release.folder / MANIFEST))
    return "a Clef release other than the published Cloudflare/clef-flash"


def name_copy(manifest: Json) -> str:
    if manifest.get("source"):
        return f"a copy of {manifest['source']}, by its manifest (not verified)"
    if manifest.get("source_claim"):
        return f"a copy of a source that is claimed to be {manifest['source_claim']}; the converter did not check that"
    return "a copy of a source that its manifest does not name"


def group_by_part(release: Release) -> dict[str, list[Tensor]]:
    parts: dict[str, list[Tensor]] = {"language": [], "vision": [], "lm_head": [], "head": [*release.head.values()]}
    for name, tensor in release.backbone.items():
        part = "lm_head" if name == LM_HEAD else "vision" if ".visual." in name else "language"
        parts[part].append(tensor)
    return parts


def group_by_layer(release: Release, spans: Collection[range]) -> dict[str, list[Tensor]]:
    layers = defaultdict(list)
    for name, tensor in release.backbone.items():
        if match := LANGUAGE_LAYER.match(name):
            layers[int(match[1])].append(tensor)
    if absent := [span[-1] for span in spans if span[-1] not in layers]:
        raise ServeError(f"There is no layer {absent[0]}: the language model has {len(layers)}, counted from 0.")
    chosen = sorted({number for span in spans for number in span})
    return {f"layer {number}": layers[number] for number in chosen}


def describe(release: Release, layers: Collection[range] = ()) -> str:
    def row(part: str, dtype: str, tensors: list[Tensor]) -> str:
        return f"{part:<10}{dtype:<9}{len(tensors):>8,}{sum(tensor.size for tensor in tensors):>17,}"

    storage = f" ({release.quantization.method} format)" if release.quantization else ""
    code = "as published" if holds_published(release, HEAD_CODE) else "changed: needs --trust-remote-code"
    lines = [
        f"release    {name_release(release)}",
        f"scheme     {release.scheme}{storage}",
        f"head code  {code}",
        "",
        f"{'part':<10}{'dtype':<9}{'tensors':>8}{'bytes':>17}",
    ]
    parts = group_by_layer(release, layers) if layers else group_by_part(release)
    for part, tensors in parts.items():
        for dtype in sorted({tensor.dtype for tensor in tensors}):
            lines.append(row(part, dtype, [tensor for tensor in tensors if tensor.dtype == dtype]))
    lines.append(row("total", "", [tensor for tensors in parts.values() for tensor in tensors]))
    return "\n".join(lines)
