"""Join what quantize-fp8 uses of the package into quantize_fp8.py. It joins text, so that comments survive.

python -m tools.assemble
"""

import ast
import itertools
import sys
import textwrap
import tomllib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).parent.parent
PACKAGE = "clef_fp8"
# The order to read in. Whatever else these modules need is put ahead of them. The last has `main`.
OUTLINE = (
    "checkpoint.store", "checkpoint.origin", "checkpoint.source", "kernels.recipe", "make.decide.recipe", "make.plan",
    "make.stream", "make.output", "make.workdir", "make.run", "make.commands", "prove.commands", "cli.quantize_fp8",
)  # fmt: skip
# What a reviewer of the output's bytes must read.
RECIPE = {
    "kernels.scalars": "rounding to E4M3",
    "kernels.blocks": "the loops over a block",
    "kernels.recipe": "each block's scale, and each value",
    "make.decide.selection": "which weights are skipped",
    "make.decide.recipe": "the tensors, config.json and recipe.yaml",
}
SCRIPT = ROOT / "quantize_fp8.py"
DEPENDENCIES = ("filelock", "huggingface-hub", "numba", "numpy", "pyyaml", "safetensors", "tqdm", "xxhash")
WIDTH = 120

HEAD = '''\
#!/usr/bin/env python3
"""Make the block-FP8 copy of a BF16 checkpoint with llm-compressor's exact bytes, and prove the copy right.

Contents, by line. The data goes: store -> origin -> decide -> plan -> stream -> read back -> publish.

{contents}
"""

# Generated from the modules of clef_fp8/ by tools/assemble.py. Edit those, and run `make script`.
# SPDX-License-Identifier: Apache-2.0
# /// script
# requires-python = ">=3.11"
# dependencies = [
{dependencies}
# ]
# ///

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
    lines: list[str]
    definitions: dict[str, ast.stmt] = field(default_factory=dict)
    from_package: dict[str, str] = field(default_factory=dict)  # the module that each imported name comes from
    from_libraries: dict[str, tuple[str, str]] = field(default_factory=dict)  # ("os", "") or, for `from`, ("a", "b")
    used_names: set[str] = field(default_factory=set)
    used_code: set[ast.stmt] = field(default_factory=set)  # top-level statements, and methods


def defined_names(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return [statement.name]
    targets = statement.targets if isinstance(statement, ast.Assign) else []
    targets += [statement.target] if isinstance(statement, ast.AnnAssign) else []
    names = [node for target in targets for node in ast.walk(target) if isinstance(node, ast.Name)]
    return [name.id for name in names if isinstance(name.ctx, ast.Store)]


def read_module(root: Path, name: str) -> Module:
    text = (root / PACKAGE / f"{name.replace('.', '/')}.py").read_text(encoding="utf-8")
    tree = ast.parse(text)
    module = Module(name, ast.get_docstring(tree) or "", text.split("\n"))
    for node in ast.walk(tree):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        origin = (node.module or "") if isinstance(node, ast.ImportFrom) else ""
        if (origin or node.names[0].name).partition(".")[0] == PACKAGE:
            if node not in tree.body or not origin or any(alias.asname for alias in node.names):
                raise AssemblyError(f"{name} must take names of the package by a simple `from` import at its top.")
            module.from_package |= {alias.name: origin.removeprefix(f"{PACKAGE}.") for alias in node.names}
        elif node in tree.body:
            for alias in node.names:
                spelled = f"{alias.name} as {alias.asname}" if alias.asname else alias.name
                bound = alias.asname or alias.name.partition(".")[0]
                module.from_libraries[bound] = (origin, spelled) if origin else (spelled, "")
    for statement in tree.body[1:]:
        names = defined_names(statement)
        is_import = isinstance(statement, ast.Import | ast.ImportFrom)
        if not is_import and (not names or module.definitions.keys() & names):
            raise AssemblyError(f"Line {statement.lineno} of {name} defines no new name, so it would be left out.")
        module.definitions |= dict.fromkeys(names, statement)
    return module


def optional_methods(statement: ast.stmt) -> list[ast.FunctionDef]:
    """Those that run only where our code names them. A library may call any method of a class that extends its own."""
    if not isinstance(statement, ast.ClassDef) or any(isinstance(base, ast.Attribute) for base in statement.bases):
        return []
    return [node for node in statement.body if isinstance(node, ast.FunctionDef) and not node.name.startswith("__")]


def walk(node: ast.AST, skipped: Sequence[ast.AST]) -> Iterator[ast.AST]:
    yield node
    annotation = getattr(node, "annotation", None) or getattr(node, "returns", None)
    if isinstance(annotation, ast.Constant) and isinstance(annotation.value, str):
        yield from ast.walk(ast.parse(annotation.value))
    for child in ast.iter_child_nodes(node):
        if child not in skipped:
            yield from walk(child, skipped)


@dataclass
class Uses:
    """The definitions and methods that can be reached from a name."""

    root: Path
    modules: dict[str, Module] = field(default_factory=dict)
    attributes: set[str] = field(default_factory=set)

    def add_name(self, module_name: str, name: str) -> None:
        if module_name not in self.modules:
            self.modules[module_name] = read_module(self.root, module_name)
        module = self.modules[module_name]
        if name not in module.used_names:
            module.used_names.add(name)
            if name in module.definitions:
                self.add_code(module, module.definitions[name])
            elif name in module.from_package:
                self.add_name(module.from_package[name], name)

    def add_code(self, module: Module, statement: ast.stmt) -> None:
        module.used_code.add(statement)
        for node in walk(statement, optional_methods(statement)):
            if isinstance(node, ast.Name):
                self.add_name(module.name, node.id)
            elif isinstance(node, ast.Attribute):
                self.attributes.add(node.attr)

    def add_methods(self) -> None:
        while named := [
            (module, method)
            for module in self.modules.values()
            for statement in module.used_code
            for method in optional_methods(statement)
            if method.name in self.attributes and method not in module.used_code
        ]:
            for module, method in named:
                self.add_code(module, method)


def find_used_modules(root: Path, outline: Sequence[str]) -> list[Module]:
    """In the outline's order, each after those that it needs."""
    uses, ordered = Uses(root), dict[str, Module]()
    uses.add_name(outline[-1], "main")
    uses.add_methods()

    def visit(name: str, importers: list[str]) -> None:
        if name in importers:
            raise AssemblyError(f"These modules import each other: {' -> '.join([*importers, name])}")
        if name not in ordered:
            module = uses.modules[name]
            for imported, origin in module.from_package.items():
                if imported in module.used_names:
                    visit(origin, [*importers, name])
            ordered[name] = module

    for name in outline:
        visit(name, [])
    return list(ordered.values())


def refuse_duplicates(modules: Iterable[Module]) -> None:
    meanings: dict[str, str] = {}
    for module in modules:
        libraries = {name: origin.partition(".")[0] for name, (origin, _) in module.from_libraries.items()}
        own = {name: module.name for name, code in module.definitions.items() if code in module.used_code}
        for name, meaning in (libraries | own).items():
            if (name in own or name in module.used_names) and meanings.setdefault(name, meaning) != meaning:
                raise AssemblyError(f"The name {name} is taken twice: by {meanings[name]} and by {meaning}.")


def write_imports(imports: set[tuple[str, str]]) -> str:
    members = defaultdict(list)
    for origin, member in sorted(imports):
        if member:
            members[origin].append(member)
    lines = [f"import {origin}" for origin, member in sorted(imports) if not member]
    return "\n".join(lines + [f"from {origin} import {', '.join(names)}" for origin, names in members.items()])


def lines_of(module: Module, statement: ast.stmt) -> range:
    """From 0, with its decorators and the comments above it."""
    first = min(node.lineno for node in (statement, *getattr(statement, "decorator_list", ()))) - 1
    while module.lines[first - 1].lstrip().startswith("#"):
        first -= 1
    return range(first, statement.end_lineno or 0)


def write_statement(module: Module, statement: ast.stmt) -> str:
    numbers = set(lines_of(module, statement))
    for method in set(optional_methods(statement)) - module.used_code:
        unused = lines_of(module, method)
        blank_line = unused.stop if module.lines[unused.start - 1] else unused.start - 1
        numbers -= {*unused, blank_line}
    return "\n".join(module.lines[number] for number in sorted(numbers))


def write_module(module: Module) -> str:
    title, *about = module.docstring.replace("\n\n", "\n").split("\n")
    banner = f"# ──── {module.name.replace('.', '/')}.py ──── "
    head = [banner + title] if len(banner + title) <= WIDTH else [banner.strip(), f"# {title}"]
    text, is_block = "\n".join([*head, *(f"# {line}" for line in about)]), False
    statements = [code for code in dict.fromkeys(module.definitions.values()) if code in module.used_code]
    for statement in statements:
        follows_block, is_block = is_block, isinstance(statement, ast.FunctionDef | ast.ClassDef)
        blank_lines = 0 if module.lines[lines_of(module, statement).start - 1] else 1
        if is_block or follows_block:
            blank_lines = 2
        text += "\n" * (1 if statement is statements[0] else 1 + blank_lines) + write_statement(module, statement)
    return f"{text}\n"


def write_contents(parts: dict[str, str], first_line: int) -> str:
    lengths = (text.count("\n") + 2 for text in parts.values())
    starts = dict(zip(parts, itertools.accumulate(lengths, initial=first_line), strict=False))
    labels = {name: f"{start:6}  {name.replace('.', '/')}" for name, start in starts.items()}
    recipe = {name: text for name, text in parts.items() if name in RECIPE}
    lines = [f"The recipe, {sum(text.count(chr(10)) for text in recipe.values())} lines:"]
    lines += [f"{labels[name]:37} {RECIPE[name]}" for name in recipe]
    lines += ["", "The rest. Each part needs only those before it; make/commands and prove/commands are the outline:"]
    others = [label for name, label in labels.items() if name not in recipe]
    rows = -(-len(others) // 3)
    lines += ["".join(f"{label:38}" for label in others[row::rows]).rstrip() for row in range(rows)]
    return "\n".join(lines)


def assemble(root: Path = ROOT, outline: Sequence[str] = OUTLINE) -> str:
    modules = find_used_modules(root, outline)
    refuse_duplicates(modules)
    imports = {("os", ""), ("sys", "")}
    for module in modules:
        imports.update(each for name, each in module.from_libraries.items() if name in module.used_names)
    standard = {each for each in imports if each[0].partition(".")[0] in sys.stdlib_module_names}
    requirements = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    dependencies = "\n".join(f'#     "{each}",' for each in requirements if each.partition(">")[0] in DEPENDENCIES)
    parts = {module.name: write_module(module) for module in modules}

    def write_head(first_line: int) -> str:
        return HEAD.format(
            contents=write_contents(parts, first_line),
            dependencies=dependencies,
            standard_imports=write_imports(standard),
            other_imports=textwrap.indent(write_imports(imports - standard), "    "),
        )

    return "\n\n".join([write_head(write_head(0).count("\n") + 3), *parts.values(), TAIL])


def main() -> None:
    try:
        SCRIPT.write_text(assemble(), encoding="utf-8")
    except AssemblyError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
