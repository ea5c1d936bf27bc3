"""Calibrated rounding, against a dense GPTQ and a plain search in F64."""

import numpy as np
import pytest
import torch
from checkpoints import bell, convert, hashes_of, load, save
from presets import decompress

from tools.standin_calibration import make_up, write_calibration

MODULE = "model.layers.0.mlp.down_proj"
NAME, ROWS, COLUMNS = f"{MODULE}.weight", 200, 128
GRIDS = {"W4A16": torch.arange(-8, 8), "W8A16": torch.arange(-128, 128)}
GRIDS["NVFP4A16"] = torch.tensor([sign * each for sign in (1, -1) for each in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])


def calibrated(tmp_path, scheme, statistics, *flags):
    weight = bell(ROWS, COLUMNS, dtype=torch.float32)
    source = tmp_path / "source" if (tmp_path / "source").exists() else save(tmp_path / "source", {NAME: weight})
    file = write_calibration(tmp_path / "file", source, statistics)
    flags += ("--group-size", 32) if scheme != "NVFP4A16" else ()
    copy = convert(
        source, tmp_path / str(len(list(tmp_path.iterdir()))), "--scheme", scheme, "--calibration", file, *flags
    )
    tensors = load(copy)
    scales = tensors[f"{NAME}_scale"].float() / tensors.get(f"{NAME}_global_scale", 1)
    return copy, weight.double(), scales.double().repeat_interleave(COLUMNS // scales.shape[1], 1)


def hessian_of(statistics):
    rms, directions = (torch.from_numpy(statistics[f"{MODULE}.{kind}"]).double() for kind in ("rms", "directions"))
    directions /= 127
    diagonal = rms**2 * (1 - directions.square().sum(1)).clamp(min=0.01) + 0.01 * (rms**2).quantile(0.5)
    return diagonal.diag() + (rms[:, None] * directions) @ (rms[:, None] * directions).T, rms.argsort(descending=True)


def nearest(values, grid):
    return grid.double()[(values[..., None] - grid).abs().argmin(-1)]


def group_absmax(weight, scheme):
    group = 16 if scheme == "NVFP4A16" else 32
    return weight.abs().unflatten(1, (-1, group)).amax(2).repeat_interleave(group, 1)


@pytest.mark.parametrize("rank", [3, 32])
@pytest.mark.parametrize("scheme", GRIDS)
def test_every_value_is_that_of_dense_gptq(tmp_path, scheme, rank):
    statistics = make_up({MODULE: COLUMNS}, rank=rank)
    copy, weight, scales = calibrated(tmp_path, scheme, statistics)
    hessian, order = hessian_of(statistics)
    limits = group_absmax(weight, scheme) / (64 if scheme == "W8A16" else 4)
    factor = torch.linalg.cholesky(hessian[order][:, order].inverse(), upper=True)
    moving, expected = weight[:, order].clone(), torch.empty_like(weight)
    for place, column in enumerate(order):
        wanted = moving[:, place].clamp(weight[:, column] - limits[:, column], weight[:, column] + limits[:, column])
        expected[:, column] = nearest(wanted / scales[:, column], GRIDS[scheme])
        error = (moving[:, place] - expected[:, column] * scales[:, column]) / factor[place, place]
        moving[:, place:] -= error[:, None] * factor[place, place:]
    found = nearest(decompress(copy)[NAME].double() / scales, GRIDS[scheme])
    assert (found != expected).any(1).sum() <= (2 if scheme == "W8A16" else 0)  # rows where F32 falls across a tie
    assert (found != nearest(weight / scales, GRIDS[scheme])).float().mean() > 0.02


def test_each_scale_is_the_candidate_of_least_weighted_error(tmp_path):
    statistics = make_up({MODULE: COLUMNS})
    _, weight, scales = calibrated(tmp_path, "W4A16", statistics)
    hessian, order = hessian_of(statistics)
    importance = torch.empty(COLUMNS, dtype=torch.float64)
    importance[order] = torch.linalg.cholesky(hessian[order][:, order].inverse(), upper=True).diag() ** -2

    def errors(scales):
        error = nearest(weight / scales, GRIDS["W4A16"]) * scales - weight
        return (importance * error**2).unflatten(1, (-1, 32)).sum(2)

    usual = group_absmax(weight, "W4A16") / 7.5
    best = torch.stack([errors(usual * factor) for factor in (0.7, 0.76, 0.82, 0.88, 0.94, 1, 1.06)]).amin(0)
    torch.testing.assert_close(errors(scales), best, rtol=1e-3, atol=0)


@pytest.mark.parametrize(("scheme", "bound"), [("W4A16", 0.35), ("W8A16", 0.02), ("NVFP4A16", 0.55)])
def test_no_file_moves_a_weight_beyond_the_bound(tmp_path, monkeypatch, scheme, bound):
    monkeypatch.setattr("clef_fp8.formats.nvfp4.Nvfp4.largest_error", 1)
    random = np.random.default_rng(0)
    statistics = {f"{MODULE}.rms": (10.0 ** random.uniform(-30, 30, COLUMNS)).astype(np.float32)}
    statistics[f"{MODULE}.directions"] = random.choice([-128, 127], (COLUMNS, 32)).astype(np.int8)
    for each in (statistics, statistics | {f"{MODULE}.rms": np.geomspace(1, 30, COLUMNS, dtype=np.float32)}):
        copy, weight, _ = calibrated(tmp_path, scheme, each)
        assert ((decompress(copy)[NAME] - weight).abs() / group_absmax(weight, scheme)).max() < bound


@pytest.mark.parametrize("scheme", GRIDS)
def test_the_bytes_do_not_depend_on_strips_or_threads(tmp_path, scheme):
    statistics = make_up({MODULE: COLUMNS})
    settings = (), ("--chunk-rows", 1, "--threads", 3), ("--chunk-rows", 37)
    first, *others = (hashes_of(calibrated(tmp_path, scheme, statistics, *flags)[0]) for flags in settings)
    assert others == [first, first]
