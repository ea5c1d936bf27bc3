"""The demo's own parts. `make demo` runs the whole chain."""

import os
import shlex
import subprocess
import sys

import pytest
from chain_support import values_of, write_program
from serve_support import ROOT

import parity
from tools import draw_images


@pytest.mark.parametrize(
    ("options", "ci", "folder"),
    [([], "1", "drawn-images"), (["--draw-images"], "", "drawn-images"), (["--gpu", "0"], "", "images")],
)
def test_the_demo_sets_itself_up_needs_no_docker_and_tries_commons_only_outside_ci(options, ci, folder):
    command = [ROOT / "run_all.sh", "--demo", "--dry-run", *options]
    printed = subprocess.check_output(command, env=os.environ | {"CI": ci, "PYTHON": sys.executable}, text=True)
    commands = [shlex.split(line) for line in printed.splitlines()]
    assert commands[0] == [f"{ROOT}/tools/setup_env.sh", "dev"]
    assert not any(command[0] == "docker" for command in commands)
    caches = {cache for command in commands for cache in values_of("--image-dir", command)}
    assert caches == {f"{ROOT}/runs/demo/{folder}"}
    assert any("--device=cpu" in command for command in commands) == ("--gpu" not in options)


def test_the_demo_draws_the_images_when_fetching_them_fails(tmp_path):
    python = write_program(  # supervises for real, fails to fetch, and stops the run once the images are settled
        tmp_path / "python",
        f"""[ "$2" != clef_fp8.chain ] || exec {sys.executable} "$@"
        echo "$*" >>"$0.calls"
        case "$*" in *prepare*/images | *make_miniature*) exit 2;; esac""",
    )
    command = [ROOT / "run_all.sh", "--demo", "--python", python, "--out", tmp_path / "out"]
    assert subprocess.run(command, env=os.environ | {"CI": ""}).returncode == 2
    folders = [call.rpartition("/")[2] for call in (tmp_path / "python.calls").read_text().splitlines()]
    assert folders[-3:] == ["images", "drawn-images", "miniature"]


def test_the_miniature_is_made_again_only_when_it_or_its_maker_changed(tmp_path):
    for name in (".state", "logs"):
        (tmp_path / name).mkdir()
    maker = write_program(tmp_path / "maker", 'mkdir "$1" && echo made >"$1/weights" && echo >>"$0.calls"')
    folder = tmp_path / "miniature"

    def times_made():
        step = ["once", "--input", maker, "miniature", folder, maker, folder]
        subprocess.run([sys.executable, "-m", "clef_fp8.chain", "--out", tmp_path, *step], cwd=ROOT, check=True)
        return len((tmp_path / "maker.calls").read_text())

    assert [times_made(), times_made()] == [1, 1]
    (folder / "weights").write_text("damaged")
    assert times_made() == 2
    maker.write_text(maker.read_text() + "# changed")
    assert times_made() == 3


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
