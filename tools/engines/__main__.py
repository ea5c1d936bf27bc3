"""Learn the families' tables from the engines, try every family's copies in them, and write down what they did.

    python -m tools.engines [MODEL_TYPE...]

Each step leaves a report in the family's folder under build/engines/, and is skipped if that is there.
It rewrites clef_fp8/families/learned.json and the tables of docs/models.md.
"""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path

from clef_fp8.base.warnings import TRANSFORMERS, VERSIONS, VLLM
from clef_fp8.families.learned import read_learned
from tools.engines.jobs import Json, read_report, run_each
from tools.engines.learn import learn_family
from tools.engines.lists import list_misread, make_respelled
from tools.engines.oneshot import list_misjudged, make_with_oneshot
from tools.engines.page import write_page
from tools.engines.trials import list_false_alarms, list_unknown_fusions, list_wrong_oks, make_copies, record_trials

ROOT = Path(__file__).parents[2]
WORK = Path(os.environ.get("CLEF_ENGINES_WORK", ROOT / "build" / "engines"))
LEARNED = ROOT / "clef_fp8" / "families" / "learned.json"
# The environments of tools/setup_env.sh that have each engine's versions.
ENVIRONMENTS = {TRANSFORMERS: (".venv", ".venv-vllm"), VLLM: (".venv-vllm-mi210", ".venv-vllm")}


def run(environment: str, module: str, *arguments: object) -> None:
    print(f"{environment}: {module} {' '.join(map(str, arguments[:2]))}", flush=True)
    command = [str(ROOT / environment / "bin" / "python"), "-m", module, *map(str, arguments)]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"PYTHONPATH": "tests", "OMP_NUM_THREADS": "1"}, check=True)


def run_engines(command: str, folders: Sequence[Path]) -> None:
    with ThreadPoolExecutor(2) as pool:
        runs = []
        for engine, environments in ENVIRONMENTS.items():
            for version, environment in zip(VERSIONS[engine], environments, strict=True):
                module, report = f"tools.engines.in_{engine.lower()}", f"{command}-{engine.lower()}-{version}"
                runs.append(pool.submit(run, environment, module, command, report, *folders))
        for each in runs:
            each.result()


def build_miniatures(model_types: Sequence[str]) -> None:
    WORK.mkdir(parents=True, exist_ok=True)
    for version, environment in zip(VERSIONS[VLLM], ENVIRONMENTS[VLLM], strict=True):
        if not (listing := WORK / f"{version}.architectures").exists():
            run(environment, "tools.engines.in_vllm", "architectures", listing)
    for environment in ENVIRONMENTS[TRANSFORMERS]:
        run(environment, "tools.engines.miniatures", WORK, *model_types)
    run(".venv", "families.miniatures", WORK)


def write_learned(rows: Json) -> None:
    """A line for each field, so that a change reads well."""
    families = []
    for name, row in sorted(rows.items()):
        fields = ",\n".join(f'  "{key}": {json.dumps(value, ensure_ascii=False)}' for key, value in row.items())
        families.append(f' "{name}": {{\n{fields}}}')
    body = ",\n".join(families)
    LEARNED.write_text(f'{{"versions": {json.dumps(VERSIONS)},\n"families": {{\n{body}\n}}}}\n', encoding="utf-8")
    read_learned.cache_clear()


def try_other_lists(folders: Sequence[Path]) -> list[str]:
    seed = int(os.environ.get("CLEF_ENGINES_SEED", 0))
    places = [folder / f"lists-{seed}" for folder in folders]
    missing = [place for place in places if not place.exists()]
    with ProcessPoolExecutor(2) as pool:
        list(pool.map(partial(make_respelled, seed=seed), [place.parent for place in missing], missing))
    run_engines("try", places)
    refused = [fault for place in places for fault in list_misread(place, loudly=True)]
    print(*refused, f"An engine refuses {len(refused)} lists that the audit accepts.", sep="\n")
    return [fault for place in places for fault in list_misread(place)]


def try_oneshot(folders: Sequence[Path]) -> list[str]:
    places = [folder / "oneshot" for folder in folders]
    run_each(make_with_oneshot, places, "made")
    run_engines("try", [place for place in places if any(place.glob("copies/*"))])
    return [fault for place in places for fault in list_misjudged(place)]


def learn_and_try(model_types: Sequence[str]) -> int:
    families: dict[str, list[Path]] = {}
    for original in sorted(WORK.glob("*/original")):
        families.setdefault(original.parent.name.partition("@")[0], []).append(original.parent)
    families = {name: each for name, each in families.items() if name in model_types or not model_types}
    folders = [folder for each in families.values() for folder in each]
    run_engines("ask", folders)
    others = read_learned()["families"] if model_types else {}
    rows = {name: learn_family(each) for name, each in families.items()}
    write_learned(others | rows)  # with no trials yet, so that each copy prints its lines
    make_copies(folders)
    run_engines("try", folders)
    write_learned(others | {name: rows[name] | record_trials(each) for name, each in families.items()})
    if not model_types:
        built = {path.parent.name: read_report(path.parent, "built") for path in sorted(WORK.glob("*/built.json"))}
        print(write_page(ROOT / "docs" / "models.md", folders, [name for name in built if "error" in built[name]]))
    alarms = list(list_false_alarms(folders))
    print(*alarms, f"The audit rejects {len(alarms)} of our copies that run.", sep="\n")
    wrong = [*list_unknown_fusions(folders), *list_wrong_oks(folders), *try_other_lists(folders)]
    print(*wrong, f"{len(wrong)} copies end in OK with no warning, and do not run.", sep="\n")
    misjudged = try_oneshot(folders)
    print(*misjudged, f"The audit misjudges {len(misjudged)} of oneshot's copies.", sep="\n")
    return 1 if wrong or alarms or misjudged else 0


if __name__ == "__main__":
    build_miniatures(sys.argv[1:])
    sys.exit(learn_and_try(sys.argv[1:]))
