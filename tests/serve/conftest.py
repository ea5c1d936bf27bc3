"""The miniature release and its copies, which no test may change."""

import pytest
from presets import PRESETS
from serve_support import link_files

import clef_fp8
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
MIX = ["--scheme", "W4A16", "--upgrade-to", "W8A8", "--max-size", "8MB"]
CALIBRATED = {"FP8": ["--scheme", "FP8"], "NVFP4": ["--scheme", "NVFP4"], "mix": MIX}


@pytest.fixture(scope="session")
def miniature(tmp_path_factory):
    folder = tmp_path_factory.mktemp("serve") / "miniature"
    make_miniature(folder)
    return folder


@pytest.fixture(scope="session")
def copy_of(miniature):
    def make(kind):
        folder, file = miniature.with_name(kind), miniature.with_name("calibration")
        converter, options = COPIES.get(kind) or (convert_weights, [*CALIBRATED[kind], "--calibration", str(file)])
        if kind in CALIBRATED and not file.exists():
            assert clef_fp8.calibrate(miniature, file, tokens=600).calibrated == 25
        if not folder.exists():
            assert converter.main(["--src", str(miniature), "--dst", str(folder), "--unverified", *options]) == 0
        return folder

    return make


@pytest.fixture
def snapshot(miniature, tmp_path):
    return link_files(miniature, tmp_path / "snapshot")
