"""Room on the disk."""

import shutil
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from clef_fp8.base.errors import ConversionError
from clef_fp8.base.log import format_size


def nearest_existing(path: Path) -> Path:
    return next(folder for folder in (path.resolve(), *path.resolve().parents) if folder.exists())


def free_disk(path: Path) -> int:
    return shutil.disk_usage(nearest_existing(path)).free


def find_shortage(needs: Mapping[Path, int]) -> str | None:
    """Why these bytes cannot be added to these folders. Folders on one disk must fit together."""
    by_disk = defaultdict(list)
    for path, size in needs.items():
        if size > 0:
            by_disk[nearest_existing(path).stat().st_dev].append(path)
    for paths in by_disk.values():
        needed, free = sum(needs[path] for path in paths), free_disk(paths[0])
        if needed > free:
            folders = " with ".join(map(str, paths))
            return f"{folders} needs {format_size(needed)} of disk and has {format_size(free)} free"
    return None


def require_room(needs: Mapping[Path, int]) -> None:
    if shortage := find_shortage(needs):
        raise ConversionError(f"{shortage}. Make room, or move the copy with --dst or the download with HF_HUB_CACHE.")
