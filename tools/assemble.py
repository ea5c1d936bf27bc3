"""Join the modules that quantize-fp8 needs into quantize_fp8.py. It joins text, so that comments survive.

python -m tools.assemble
"""

import ast
import re
import sys
import textwrap
import tomllib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).parent.parent
PACKAGE = "clef_fp8"
# The path of the data, which is the order to read in. Whatever else these modules import is put ahead of them.
OUTLINE = (
    "engine.store", "engine.origin", "engine.source", "formats.recipe", "engine.plan", "engine.stream",
    "engine.output", "engine.workdir", "engine.check", "engine.convert", "reference", "engine.commands",
    "engine.verdicts", "quantizer",
)  # fmt: skip
SCRIPT = ROOT / "quantize_fp8.py"
DEPENDENCIES = ("filelock", "huggingface-hub", "numba", "numpy", "pyyaml", "requests", "safetensors", "tqdm", "xxhash")
WIDTH = 120

HEAD = '''\
#!/usr/bin/env python3
# Generated from the modules of clef_fp8/ by tools/assemble.py. Edit those, and run `make script`.
# /// script
# requires-python = ">=3.11"
# dependencies = [
{dependencies}
# ]
# ///
# SPDX-License-Identifier: Apache-2.0
"""Make the block-FP8 copy of a BF16 checkpoint with llm-compressor's exact bytes, and prove the copy right.

The data goes:  store -> origin -> plan -> stream -> read back -> publish.  Each part below needs only those above it.
For the outline, start at `main`, at the end, and at engine/commands.py and engine/verdicts.py.
"""

{standard_imports}

if __name__ == "__main__":
    # numpy would start a thread for each core, and crash where it may not. We multiply no matrices.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
try:
{other_imports}
except (ImportError, MemoryError, OSError) as error:  # uncaught, these would exit with 1, which means "differs"
    if __name__ != "__main__":
        raise
    print(f"error: A library could not be loaded ({{error!r}}). Use `uv run`, and check ulimit -v.", file=sys.stderr)
    sys.exit(2)

__all__ = ["main"]
'''
TAIL = 'if __name__ == "__main__":\n    sys.exit(main())\n'


class AssemblyError(Exception):
    pass


@dataclass
class Module:
    name: str
    docstring: str
    code: str  # all after the docstring and the imports
    needs: list[str] = field(default_factory=list)  # modules of the package
    imports: set[tuple[str, str]] = field(default_factory=set)  # ("os", "") for `import os`; ("a", "b") for `from`
    bindings: dict[str, str] = field(default_factory=dict)  # what each top-level name stands for


def spell(alias: ast.alias) -> str:
    return f"{alias.name} as {alias.asname}" if alias.asname else alias.name


def defined_names(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return [statement.name]
    names = (node for node in ast.walk(statement) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
    in_loops = (node.target for node in ast.walk(statement) if isinstance(node, ast.comprehension))
    local = {node for target in in_loops for node in ast.walk(target)}
    return [node.id for node in names if node not in local]


def read_module(root: Path, name: str) -> Module:
    text = (root / f"{name.replace('.', '/')}.py").read_text(encoding="utf-8")
    tree = ast.parse(text)
    heading = [node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
    end = max(node.end_lineno or 0 for node in [tree.body[0], *heading])
    module = Module(name, ast.get_docstring(tree) or "", "\n".join(text.split("\n")[end:]).strip())
    for node in ast.walk(tree):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        origin = (node.module or "") if isinstance(node, ast.ImportFrom) else ""
        if (origin or node.names[0].name).partition(".")[0] == PACKAGE:
            if node not in heading or not origin or any(alias.asname for alias in node.names):
                raise AssemblyError(f"{name} must take names of the package by a plain `from` import at its top.")
            module.needs.append(origin)
        elif node in heading:
            for alias in node.names:
                module.imports.add((origin, spell(alias)) if origin else (spell(alias), ""))
                bound = alias.asname or alias.name.partition(".")[0]
                module.bindings[bound] = f"{origin}.{alias.name}" if origin else alias.name.partition(".")[0]
    for statement in tree.body:
        if statement.lineno > end:
            module.bindings |= dict.fromkeys(defined_names(statement), name)
        elif statement not in heading and statement is not tree.body[0]:
            raise AssemblyError(f"{name} has code among its imports.")
    return module


def read_modules(root: Path, outline: Sequence[str]) -> list[Module]:
    """The modules of the outline in its order, each after those that it needs."""
    modules: dict[str, Module] = {}

    def visit(name: str, importers: list[str]) -> None:
        if name in importers:
            raise AssemblyError(f"These modules import each other: {' -> '.join([*importers, name])}")
        if name not in modules:
            module = read_module(root, name)
            for needed in module.needs:
                visit(needed, [*importers, name])
            modules[name] = module

    for name in outline:
        visit(f"{PACKAGE}.{name}", [])
    return list(modules.values())


def refuse_duplicates(modules: list[Module]) -> None:
    meanings: dict[str, str] = {}
    for module in modules:
        for name, meaning in module.bindings.items():
            if meanings.setdefault(name, meaning) != meaning:
                raise AssemblyError(f"The name {name} is taken twice: by {meanings[name]} and by {meaning}.")


def write_imports(imports: set[tuple[str, str]]) -> str:
    members = defaultdict(list)
    for origin, member in sorted(imports):
        if member:
            members[origin].append(member)
    lines = [f"import {origin}" for origin, member in sorted(imports) if not member]
    return "\n".join(lines + [f"from {origin} import {', '.join(names)}" for origin, names in members.items()])


def write_part(module: Module) -> str:
    title = module.name.removeprefix(f"{PACKAGE}.").replace(".", "/") + ".py"
    banner = f"# ──── {title} ".ljust(WIDTH, "─")
    about = "\n".join(f"# {line}".rstrip() for line in module.docstring.split("\n"))
    gap = "\n\n\n" if re.match(r"@|def |class ", module.code) else "\n\n"
    return f"{banner}\n{about}{gap}{module.code}\n"


def assemble(root: Path = ROOT, outline: Sequence[str] = OUTLINE) -> str:
    modules = read_modules(root, outline)
    refuse_duplicates(modules)
    imports = {("os", ""), ("sys", "")}.union(*(module.imports for module in modules))
    standard = {each for each in imports if each[0].partition(".")[0] in sys.stdlib_module_names}
    requirements = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    head = HEAD.format(
        dependencies="\n".join(f'#     "{each}",' for each in requirements if each.partition(">")[0] in DEPENDENCIES),
        standard_imports=write_imports(standard),
        other_imports=textwrap.indent(write_imports(imports - standard), "    "),
    )
    return "\n\n".join([head, *map(write_part, modules), TAIL])


def main() -> None:
    try:
        SCRIPT.write_text(assemble(), encoding="utf-8")
    except AssemblyError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
