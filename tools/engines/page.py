"""The tables of docs/models.md, from what the engines did."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from clef_fp8.base.warnings import VERSIONS
from tools.engines.jobs import read_report
from tools.engines.trials import COLUMNS, ENGINES, list_cells

GENERATED = re.compile(r"(?<=<!-- make engines -->\n).*?(?=<!-- end -->)", re.DOTALL)


def mark(engine: str, version: str) -> str:
    """t and v for the older version, T and V for the newer."""
    return engine[0].upper() if version == VERSIONS[engine][-1] else engine[0].lower()


def describe_cell(folder: Path, column: str) -> str:
    copy = read_report(folder, "copies").get(column)
    if not copy or "refused" in copy:
        return "refused" if copy else ""
    faults = {(cell.engine, cell.version): cell.fault for cell in list_cells([folder]) if cell.column == column}
    return "".join("?" if each not in faults else "✗" if faults[each] else mark(*each) for each in ENGINES)


def write_page(page: Path, folders: Sequence[Path], not_built: Sequence[str]) -> str:
    """Returns the counts."""
    rows = defaultdict(list)
    for folder in folders:
        rows[tuple(describe_cell(folder, column) for column in COLUMNS)].append(folder.name)
    table = f"| `model_type` | {' | '.join(COLUMNS)} |\n" + "|---" * (1 + len(COLUMNS)) + "|\n"
    for cells, names in sorted(rows.items(), key=lambda row: (-len(row[1]), row[1])):
        table += f"| {', '.join(names)} | {' | '.join(cells)} |\n"
    ran = Counter(not cell.fault for cell in list_cells(folders))
    refused = sum("refused" in copy for folder in folders for copy in read_report(folder, "copies").values())
    counts = (
        f"Of {len(folders)} miniatures' copies, {refused} are refused. Of the others' trials, {ran[True]:,} run, and "
        f"{ran[False]} fail and are warned of.\n"
        f"{len(not_built)} model types could not be built: {', '.join(not_built)}."
    )
    page.write_text(GENERATED.sub(lambda _: f"{table}\n{counts}\n", page.read_text("utf-8")), "utf-8")
    return counts
