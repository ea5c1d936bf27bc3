"""The assembled script, and the shape of the package."""

import ast

import pytest
from checkpoints import ROOT

from tools.assemble import SCRIPT, AssemblyError, assemble


def test_the_script_is_not_stale():
    is_current = SCRIPT.read_text(encoding="utf-8") == assemble()
    assert is_current, "run `make`"


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        ("from clef_fp8.b import y\nx = 1", "y = 2\ndef x(): pass", "The name x is taken twice"),
        ("from clef_fp8.b import y\nfrom os import path", "y = path = 2", "The name path is taken twice"),
        ("from clef_fp8.b import y\nx = 1", "from clef_fp8.a import x\ny = 2", "import each other"),
        ("import clef_fp8.b", "y = 2", "plain `from` import"),
        ("def f():\n    from clef_fp8.b import y", "y = 2", "plain `from` import"),
        ("x = 1\nimport os", "", "code among its imports"),
    ],
)
def test_what_cannot_be_joined_is_refused(tmp_path, first, second, words):
    (tmp_path / "clef_fp8").mkdir()
    for name, code in (("a", first), ("b", second)):
        (tmp_path / "clef_fp8" / f"{name}.py").write_text(f'"""A module."""\n{code}\n')
    with pytest.raises(AssemblyError, match=words):
        assemble(tmp_path, ["a"])


@pytest.mark.parametrize(
    ("folder", "allowed"),
    [("models", {"models"}), ("engine", {"models", "engine"}), ("formats", {"models", "engine", "formats"})],
)
def test_imports_point_one_way(folder, allowed):
    for path in (ROOT / "clef_fp8" / folder).glob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("clef_fp8"):
                assert node.module.split(".")[1] in allowed, f"{path} imports {node.module}"
