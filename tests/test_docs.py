"""docs/reference.md against the real parsers and signatures, and every link in the manual."""

import argparse
import inspect
import re
import subprocess
from functools import partial

import pytest
from checkpoints import ROOT, bell, edit_package, llama_tensors, load, relative_error, run_script, save

import clef_fp8
import parity
from clef_fp8.cli import calibrate_model, compare_models, convert_weights, quantize_fp8
from clef_fp8.serve import cli as serve_clef

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FUNCTIONS = [name for name in clef_fp8.__all__ if inspect.isfunction(getattr(clef_fp8, name))]


def prose(page):
    return re.sub(r"(?ms)^```.*?^```$", "", page.read_text(encoding="utf-8"))


def quoted(text):
    return re.findall(r"`([^`]+)`", text)


def reference_rows(header):
    """The heading and the two cells of each row, in the tables whose first column is `header`."""
    for section in re.split(r"(?m)^#+ ", prose(ROOT / "docs" / "reference.md")):
        for table in re.findall(rf"(?m)^\| {header} \|.*\n\|[-|]+\n((?:\|.*\n)+)", section):
            for row in table.splitlines():
                yield section.partition("\n")[0], *row.strip("| ").split(" | ")


class ParserFoundError(BaseException):
    """Carries a parser out of its `main`, past any handler."""


def parser_of(main):
    def give_up(parser, *args, **kwargs):
        raise ParserFoundError(parser)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(ParserFoundError) as found:
        patch.setattr(argparse.ArgumentParser, "parse_known_args", give_up)
        main([])
    return found.value.args[0]


def flags_of(parser):
    names = (action.option_strings or [(action.metavar or action.dest).upper()] for action in parser._actions)
    return {name for spellings in names for name in spellings} - {"-h", "--help"}


def flags_of_main(main):
    return flags_of(parser_of(main))


def flags_of_run_all():
    usage = subprocess.run([ROOT / "run_all.sh", "--help"], capture_output=True, text=True, check=True).stdout
    return set(re.findall(r"(?m)^  (--[a-z-]+)", usage))


SUBCOMMANDS = next(action.choices for action in parity.build_parser()._actions if action.choices)
COMMANDS = {
    "convert-weights": partial(flags_of_main, convert_weights.main),
    "quantize-fp8": partial(flags_of_main, quantize_fp8.main),
    "compare-models": partial(flags_of_main, compare_models.main),
    "calibrate-model": partial(flags_of_main, calibrate_model.main),
    "serve-clef": partial(flags_of_main, serve_clef.main),
    "run_all.sh": flags_of_run_all,
    **{f"clef-parity {name}": partial(flags_of, parser) for name, parser in SUBCOMMANDS.items()},
}


@pytest.mark.parametrize("command", COMMANDS)
def test_the_reference_lists_each_flag_once_and_no_other(command):
    cells = [flags for heading, flags, _ in reference_rows("Flag") if command in quoted(heading)]
    listed = [flag.split()[0] for cell in cells for flag in quoted(cell)]
    assert sorted(listed) == sorted(COMMANDS[command]())


@pytest.mark.parametrize("function", FUNCTIONS)
def test_the_reference_lists_each_argument_once_and_no_other(function):
    cells = [names for _, names, functions in reference_rows("Arguments") if function in quoted(functions)]
    listed = [name for cell in cells for name in quoted(cell)]
    assert sorted(listed) == sorted(inspect.signature(getattr(clef_fp8, function)).parameters)


def test_the_reference_names_only_real_commands_and_functions():
    for heading, _, _ in reference_rows("Flag"):
        assert quoted(heading), heading
        assert set(quoted(heading)) <= set(COMMANDS)
    assert {name for _, _, functions in reference_rows("Arguments") for name in quoted(functions)} == set(FUNCTIONS)


def anchors_of(page):
    """As GitHub makes them."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links_of(page):
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)) if "://" not in link]


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors_of(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_resolves(page):
    assert [link for link in links_of(page) if not resolves(page, link)] == []


def test_the_readme_links_to_every_page():
    assert set(PAGES[1:]) <= {ROOT / link.partition("#")[0] for link in links_of(PAGES[0])}


def test_the_examples_of_a_new_format_and_a_new_family_work(tmp_path):
    format, row, family = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs" / "contributing.md").read_text())
    rows, families = "ROWS = {", "FAMILIES: Mapping[str, Json] = {"
    imports = "from clef_fp8.checkpoint.quantization import TENSOR\nfrom clef_fp8.formats.new import Int8Tensor\n"
    edits = {"formats/table.py": (rows, imports + rows + row), "families/table.py": (families, families + family)}
    script = edit_package(tmp_path, edits)
    (tmp_path / "clef_fp8" / "formats" / "new.py").write_text(format)
    name, weight = "model.layers.0.mixer_in.weight", bell(128, 128)
    source = save(tmp_path / "source", llama_tensors() | {name: weight}, {"model_type": "my_model"})

    run_script(script, "--src", source, "--dst", tmp_path / "copy", "--scheme", "int8-tensor").expect(0)
    assert load(tmp_path / "copy")[f"{name}_scale"].shape == (1,)
    run_script(script, "--verify", tmp_path / "copy", "--src", source).expect(0)
    run_script(script, "--src", tmp_path / "copy", "--dst", tmp_path / "back", "--scheme", "bf16").expect(0)
    assert 0 < relative_error(load(tmp_path / "back")[name], weight) < 0.02
