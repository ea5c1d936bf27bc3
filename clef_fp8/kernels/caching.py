"""Compiled kernels on disk. numba's own cache goes by file times, cannot tell closures apart, and trusts its files."""

import contextlib
import hashlib
import os
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core import caching, compiler, runtime, serialize

from clef_fp8.checkpoint.files import QUANTIZER_SCRIPT
from clef_fp8.checkpoint.manifest import describe_code

SOURCE_HASH = describe_code(QUANTIZER_SCRIPT)["script_sha256"]  # the manifest's, so what runs is what that names


def name_uniquely(function: Callable[..., Any]) -> None:
    """By what it closes over. Machine code is linked by name, so two of one name could stand in for each other."""
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    names = [f"{each.__module__}.{each.__qualname__}" if callable(each) else repr(each) for each in cells]
    function.__qualname__ += "_" + hashlib.sha256(repr(names).encode()).hexdigest()[:16]


class KernelCache(caching.NullCache):
    """Whatever is wrong with it costs only the time to compile."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.name = f"{function.__module__}.{function.__qualname__}"

    def locate(self, signature: object, codegen: Any) -> Path:
        key = SOURCE_HASH, self.name, str(signature), codegen.magic_tuple(), numba.__version__, sys.version
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        return home / "clef-fp8" / "kernels" / hashlib.sha256(repr(key).encode()).hexdigest()

    def load_overload(self, signature: object, context: Any) -> Any:
        with contextlib.suppress(Exception):
            path = self.locate(signature, context.codegen())
            data = path.read_bytes()
            if hashlib.sha256(path.name.encode() + data[32:]).digest() == data[:32]:
                runtime.rtsys.initialize(context)
                return compiler.CompileResult._rebuild(context, *pickle.loads(data[32:]))
        return None

    def save_overload(self, signature: object, compiled: Any) -> None:
        with contextlib.suppress(Exception):
            path, data = self.locate(signature, compiled.codegen), serialize.dumps(compiled._reduce())
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            path.write_bytes(hashlib.sha256(path.name.encode() + data).digest() + data)  # a torn write fails the hash
