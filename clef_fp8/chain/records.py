"""What the --out folder says of where its report came from."""

import shutil
import subprocess
from pathlib import Path

from clef_fp8.chain.jobs import Runner

PROJECT = Path(__file__).parents[2]


def remove_verdict(runner: Runner) -> None:
    """An earlier run's must not pass for this one's."""
    for path in runner.out.glob("parity-report.*"):
        path.unlink()


def record_origins(runner: Runner, copy: Path, runtime: str) -> None:
    shutil.copyfile(copy / "MANIFEST.json", runner.out / "MANIFEST.json")
    sections = {
        "clef-fp8": f"{name_commit()}\n",
        "converter and parity.py": (runner.state / "versions-host").read_text(),
        f"server ({runtime})": (runner.state / "versions-server").read_text(),
        "source": (runner.state / "describe").read_text(),
    }
    (runner.out / "versions.txt").write_text("\n".join(f"# {title}\n{text}" for title, text in sections.items()))


def name_commit() -> str:
    if not (PROJECT / ".git").exists() or not shutil.which("git"):  # an installation may lie in another's repository
        return "not a git checkout"
    describe = ["git", "-C", str(PROJECT), "describe", "--always", "--dirty"]
    return subprocess.run(describe, capture_output=True, text=True, check=False).stdout.strip() or "an unknown commit"
