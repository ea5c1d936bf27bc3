"""The assembled script, and the shape of the package."""

import ast
import re
from collections import Counter

import pytest
from checkpoints import ROOT

from tools.assemble import SCRIPT, AssemblyError, assemble


def test_the_script_is_not_stale():
    is_current = SCRIPT.read_text(encoding="utf-8") == assemble()
    assert is_current, "run `make`"


def test_the_script_does_not_grow_unnoticed():
    assert SCRIPT.read_bytes().count(b"\n") <= 4973


def test_the_script_opens_with_contents_that_lead_to_each_part():
    lines = SCRIPT.read_text(encoding="utf-8").split("\n")
    entries = re.findall(r"(\d+)  (\w+/[\w/]+)", ast.get_docstring(ast.parse("\n".join(lines))))
    assert len(entries) == sum(line.startswith("# ──── ") for line in lines) > 30
    for number, module in entries:
        assert lines[int(number) - 1].startswith(f"# ──── {module}.py ")


def assemble_two(tmp_path, first, second):
    (tmp_path / "clef_fp8").mkdir()
    for name, code in (("a", first), ("b", second)):
        (tmp_path / "clef_fp8" / f"{name}.py").write_text(f'"""A module."""\n{code}\n')
    return assemble(tmp_path, ["a"])


def test_only_what_main_reaches_is_joined(tmp_path):
    first = "from clef_fp8.b import Y, z\ndef main(y: 'Y'): y.called()\ndef idle(): z"
    second = "import csv\nz = csv\nclass Y:\n    def called(self): pass\n\n    def uncalled(self): z"
    script = assemble_two(tmp_path, first, second)
    assert "class Y:\n    def called(self): pass\n" in script
    assert not re.search("idle|uncalled|csv", script)


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        ("from clef_fp8.b import y\nx = 1\nmain = x, y", "def x(): pass\ny = x", "The name x is taken twice"),
        ("from clef_fp8.b import y\nfrom os import path\nmain = y, path", "y = path = 2", "path is taken twice"),
        ("from clef_fp8.b import y\nx = 1\nmain = y", "from clef_fp8.a import x\ny = x", "import each other"),
        ("import clef_fp8.b", "y = 2", "simple `from` import"),
        ("def main():\n    from clef_fp8.b import y", "y = 2", "simple `from` import"),
        ("main = {}\nmain[1] = 2", "", "Line 3 of a defines no new name"),
    ],
)
def test_what_cannot_be_joined_is_refused(tmp_path, first, second, words):
    with pytest.raises(AssemblyError, match=words):
        assemble_two(tmp_path, first, second)


# Each folder imports only from itself and from those after it.
LAYERS = ["quality", "api", "cli", "chain", "measure", "serve", "prove", "make", "formats", "kernels", "families"]
LAYERS += ["checkpoint", "base"]
PACKAGE = ROOT / "clef_fp8"


def list_imported(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_down(layer):
    paths = [*PACKAGE.glob(f"{layer}/**/*.py"), *PACKAGE.glob(f"{layer}.py")]
    assert paths
    for path in paths:
        imported = {name.split(".")[1] for name in list_imported(path) if name.startswith("clef_fp8.")}
        assert imported <= set(LAYERS[LAYERS.index(layer) :]), path


def test_no_module_lies_loose_and_no_folder_is_crowded():
    assert {path.stem for path in PACKAGE.glob("[!_]*") if path.suffix in ("", ".py")} == set(LAYERS)
    assert {path.name for path in PACKAGE.glob("*.py")} == {"__init__.py", "api.py"}
    folders = Counter(path.parent for path in PACKAGE.rglob("[!_]*.py"))
    assert max(folders.values()) <= 15, folders.most_common(1)
