"""The demo's own parts. `make demo` runs the whole chain."""

import os
import shlex
import subprocess
import sys

import pytest
from serve_support import ROOT

import parity
from tools import draw_images


def demo_commands(*options, ci):
    command = [ROOT / "run_all.sh", "--demo", "--dry-run", *options]
    return [
        shlex.split(line)
        for line in subprocess.check_output(command, env=os.environ | {"CI": ci}, text=True).splitlines()
    ]


@pytest.mark.parametrize(
    ("options", "ci", "folder"),
    [([], "1", "drawn-images"), (["--draw-images"], "", "drawn-images"), ([], "", "images")],
)
def test_the_demo_tries_commons_only_outside_ci(options, ci, folder):
    caches = {command[-1] for command in demo_commands(*options, ci=ci) if "--image-dir" in command}
    assert caches == {f"{ROOT}/runs/demo/{folder}"}


def test_the_demo_draws_the_images_when_fetching_them_fails(tmp_path):
    python = tmp_path / "python"  # fails to fetch, and stops the run once the images are settled
    python.write_text(
        '#!/bin/sh\necho "$*" >>"$0.calls"\ncase "$*" in *prepare*/images | *make_miniature*) exit 2;; esac\n'
    )
    python.chmod(0o755)
    command = [ROOT / "run_all.sh", "--demo", "--python", python, "--out", tmp_path / "out"]
    assert subprocess.run(command, env=os.environ | {"CI": ""}).returncode == 2
    folders = [call.rpartition("/")[2] for call in (tmp_path / "python.calls").read_text().splitlines()]
    assert folders[-4:] == ["images", "drawn-images", "drawn-images", "miniature"]


def test_the_demo_sets_itself_up_and_needs_no_docker():
    commands = demo_commands(ci="1")
    assert commands[0] == [f"{ROOT}/tools/setup_env.sh", "dev"]
    assert not any(command[0] == "docker" for command in commands)


def test_drawn_images_stand_in_for_commons_and_replace_nothing(tmp_path, monkeypatch, capsys):
    kept, *drawn = (tmp_path / name for name in parity.IMAGES)
    draw_images.draw_image("the user's own").save(kept)
    before = kept.read_bytes()
    monkeypatch.setattr(sys, "argv", ["draw_images", str(tmp_path)])
    draw_images.main()
    assert kept.read_bytes() == before
    assert len({path.read_bytes() for path in drawn}) == 4
    assert parity.main(["prepare", "--image-dir", str(tmp_path)]) == 0
    assert "5 images" in capsys.readouterr().out
