import json
from functools import cache

import pytest
from checkpoints import run_cli
from compare_support import PROSE, make_model

import clef_fp8
from clef_fp8.cli import compare_models as cli


@pytest.fixture(scope="session")
def miniature(tmp_path_factory):
    """A family's miniature, or its copy in a scheme. They are shared: no test may change one."""
    root = tmp_path_factory.mktemp("miniatures")

    @cache
    def make(family, scheme=None):
        folder = root / str(len(list(root.iterdir())))
        folder.mkdir()
        if not scheme:
            return make_model(family, folder)
        return clef_fp8.convert(make(family), folder, scheme=scheme).path

    return make


@pytest.fixture
def prose(tmp_path):
    (tmp_path / "prose.txt").write_text(PROSE)
    return tmp_path / "prose.txt"


@pytest.fixture
def compare(capsys, tmp_path):
    """The exit status, the result or None, and all that was printed."""

    def run(*arguments):
        file = tmp_path / "result.json"
        outcome = run_cli(cli.main, (*arguments, "--json", file), capsys)
        return outcome.status, json.loads(file.read_text()) if file.exists() else None, outcome.out + outcome.err

    return run
