"""Remember finished steps. One counts as done while its inputs and the files that it wrote stay as they were."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, default=str).encode()).hexdigest()[:16]


def digest_files(path: Path) -> str:
    """Of a small file, or of the names and contents of a folder's."""
    files = [file for file in sorted([path, *path.rglob("*")]) if file.is_file()]
    return digest([(file.relative_to(path), hashlib.sha256(file.read_bytes()).hexdigest()) for file in files])


@dataclass(frozen=True)
class DoneMarker:
    file: Path
    inputs: str
    output: Path

    def is_done(self) -> bool:
        return self.file.is_file() and self.file.read_bytes() == self.checksum()

    def mark_done(self) -> None:
        self.file.write_bytes(self.checksum())

    def checksum(self) -> bytes:
        return digest(self.inputs, digest_files(self.output)).encode()
