import shutil
from functools import cache

import pytest
from prove.audit.copies import MAKERS, tiny_llama


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    return tiny_llama(tmp_path_factory.mktemp("audit") / "original")


@pytest.fixture(scope="session")
def made(original):
    """From a maker and a scheme to its copy of the original. Shared by many tests: none may change it."""
    return cache(lambda maker, scheme: MAKERS[maker](original, original.with_name(f"{maker}-{scheme}"), scheme))


@pytest.fixture
def own(made, tmp_path):
    return lambda scheme="W4A16", maker="model_free": shutil.copytree(made(maker, scheme), tmp_path / "copy")
