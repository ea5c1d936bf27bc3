"""The miniature release and its copies, which no test may change."""

import pytest
from presets import PRESETS
from serve_support import link_files

import convert_weights
from clef_fp8.cli import quantize_fp8 as quantizer
from tools.make_miniature import make_miniature

COPIES = {
    "recipe": (quantizer, []),
    "fp8-format": (convert_weights, ["--scheme", "fp8-block"]),
    "fp8-channel": (convert_weights, ["--scheme", "fp8-channel"]),
    "int8": (convert_weights, ["--scheme", "int8"]),
    "fp8-tensor": (convert_weights, ["--scheme", "fp8-tensor"]),
} | {preset: (convert_weights, ["--scheme", preset]) for preset in PRESETS}


@pytest.fixture(scope="session")
def miniature(tmp_path_factory):
    folder = tmp_path_factory.mktemp("serve") / "miniature"
    make_miniature(folder)
    return folder


@pytest.fixture(scope="session")
def copy_of(miniature):
    def make(kind):
        folder, (converter, options) = miniature.with_name(kind), COPIES[kind]
        if not folder.exists():
            assert converter.main(["--src", str(miniature), "--dst", str(folder), "--unverified", *options]) == 0
        return folder

    return make


@pytest.fixture
def snapshot(miniature, tmp_path):
    return link_files(miniature, tmp_path / "snapshot")
