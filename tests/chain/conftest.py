import shutil

import pytest
from chain_support import Host

from clef_fp8.serve.release import NEEDED_FILES


@pytest.fixture(scope="session")
def source(tiny_clef, tmp_path_factory):
    """Real weights for the converters. Only the fake server would read the rest."""
    folder = shutil.copytree(tiny_clef, tmp_path_factory.mktemp("source") / 'Clef, "the $(original)"')
    for name in NEEDED_FILES:
        if not (folder / name).exists():
            (folder / name).write_text("{}")
    return folder


@pytest.fixture
def host(tmp_path, source):
    return Host(tmp_path, source)
