"""A result in words: as text for a terminal, or as Markdown with the figure."""

import math
import shlex
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias
from urllib.parse import quote

from clef_fp8.base.jsonfile import Json
from clef_fp8.base.log import format_size, printable
from parity import NEAR_TIE, counted, markdown, percent_down, table

LISTED_GROUPS = 10


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


class Command(NamedTuple):
    words: Sequence[str]


Block: TypeAlias = str | Table | Command


def nats(value: float) -> str:
    """Three digits, rounded up: a figure that misses a limit never looks as if it met it."""
    if value <= 0:
        return "0"
    decimals = max(2 - math.floor(math.log10(value)), 0)
    rounded = math.ceil(round(value * 10**decimals, 6)) / 10**decimals
    return f"{rounded:.{decimals}f}" if decimals <= 7 else f"{rounded:.2e}"


def with_interval(figures: Json, key: str, interval: str, show: Callable[[float], str]) -> str:
    bounds = figures[interval]
    return show(figures[key]) + (f" ({show(bounds[0])} to {show(bounds[1])})" if bounds else "")


def top_choice(result: Json) -> str:
    return "top token" if result["trial"]["predictions"] == "tokens" else "top option"


def heading(result: Json) -> str:
    opening = f"{result['verdict']}: " if result["verdict"] else ""
    return f"{opening}{result['copy']['name']} against {result['original']['name']}"


def describe_run(result: Json) -> str:
    copy, (cases, predictions) = result["copy"], result["trial"].values()
    activations = "with activations rounded" if copy["rounds_activations"] else "with no activations rounded"
    return (
        f"{counted(result[predictions], predictions[:-1])} in {counted(result[cases], cases[:-1])}. "
        f"The copy takes {format_size(copy['bytes'])}, the original {format_size(result['original']['bytes'])}. "
        f"It has {counted(copy['quantized_weights'], 'quantized weight')}, and ran in F32 {activations}."
    )


def hold_against_limits(result: Json, figures: Json) -> Iterator[str]:
    max_kl, wanted = result["limits"]["max_kl"], result["limits"]["min_agreement"]
    kl, same = figures["kl_mean"], figures["same_top_token"]
    if max_kl is not None:
        yield f"The mean KL is {nats(kl)}, {'within' if kl <= max_kl else 'above'} the limit of {max_kl:g}."
    if wanted is not None:
        meets = "meets" if same >= wanted else "is below"
        yield f"{percent_down(same)} keep their {top_choice(result)}, which {meets} the {wanted * 100:g}% required."


def verdict_reasons(result: Json) -> Iterator[str]:
    max_kl, wanted = result["limits"]["max_kl"], result["limits"]["min_agreement"]
    yield from hold_against_limits(result, result)
    for limit, bounds in ((max_kl, result["kl_interval"]), (wanted, result["same_top_token_interval"])):
        if limit is not None and bounds and bounds[0] < limit < bounds[1]:
            yield f"A limit lies inside its interval, so other {result['trial']['cases']} could give another verdict."
            break
    if result["verdict"] and result["unmeasured"] and not result["unmeasured_accepted"]:
        yield "What was not measured bars a PASS. If it does no harm in your use, add --accept-unmeasured."


def second_run_reasons(result: Json) -> Iterator[str]:
    if second := result["second_run"]:
        allowance = ", and twice the noise was taken off" if result["noise"] else ""
        yield f"The copy also ran in {second['dtype']} with the original's activations{allowance}."
        yield from hold_against_limits(result, second)
    if result["verdict"] == "PASS" and not result["noise"]:
        yield "Without the noise, the copy was not run in 16 bits, where weights that cancel in F32 may ruin it."


def deep_gemm_reasons(result: Json) -> Iterator[str]:
    if not (figures := result["deep_gemm"]):
        return
    yield "On Hopper and Blackwell, vLLM's DeepGEMM rounds block FP8 again, so the copy also ran that way."
    yield from hold_against_limits(result, figures)
    if figures["kl_mean"] > result["kl_mean"]:
        yield (
            "A copy made with --scheme fp8-block --scale-fmt ue8m0 loses nothing more there. If you serve on other "
            "cards, or with VLLM_USE_DEEP_GEMM_E8M0=0, add --no-deep-gemm."
        )


def figures_column(figures: Json, top: str) -> dict[str, str]:
    same = with_interval(figures, "same_top_token", "same_top_token_interval", percent_down)
    column = {
        "KL divergence in nats: mean (95% interval)": with_interval(figures, "kl_mean", "kl_interval", nats),
        "KL divergence: 99th percentile, largest": f"{nats(figures['kl_p99'])}, {nats(figures['kl_max'])}",
        f"Same {top} (95% interval)": same,
        "Changed: near ties, clear changes": f"{figures['near_ties']:,}, {figures['changed'] - figures['near_ties']:,}",
    }
    if figures["perplexity_ratio"]:
        column["Perplexity ratio"] = f"{figures['perplexity_ratio']:.5g}"
    return column


def figures_section(result: Json) -> Iterator[Block]:
    noise, cases = result["noise"], result["trial"]["cases"]
    runs = {"The copy": result, "In DeepGEMM": result["deep_gemm"], "Noise: the original in BF16": noise}
    columns = {title: figures_column(figures, top_choice(result)) for title, figures in runs.items() if figures}
    rows = [[name, *(column[name] for column in columns.values())] for name in columns["The copy"]]
    yield Table(["Against the original in F32", *columns], rows)
    words = []
    if noise and noise["kl_mean"] and result["kl_mean"]:
        words.append(f"The copy's KL is {result['kl_mean'] / noise['kl_mean']:,.1f} times the noise.")
    if result["changed"]:
        words.append(f"In a near tie, both put the old and the new choice within {NEAR_TIE:g} of each other.")
    if not result["kl_interval"]:
        words.append(f"There are too few {cases} for an interval.")
    if words:
        yield " ".join(words)


def part_cells(part: Json) -> list[str]:
    noise = "" if part["noise_kl_mean"] is None else f" ({nats(part['noise_kl_mean'])})"
    return [part["name"], f"{part['predictions']:,}", nats(part["kl_mean"]) + noise, f"{part['same_top_token']:.1%}"]


def parts_section(result: Json) -> Iterator[Block]:
    cases, predictions = result["trial"].values()
    header = [predictions.title(), "KL (noise)" if result["noise"] else "KL", f"Same {top_choice(result)}"]
    if len(result["kinds"]) > 1:
        yield Table(["Kind", *header], [part_cells(kind) for kind in result["kinds"]])
    if result["worst"]:
        rows = [[*part_cells(part), f"{nats(part['kl_max'])} {part['where']}"] for part in result["worst"]]
        yield Table([f"Worst {cases}", *header, "Largest KL"], rows)


def advice_section(result: Json) -> Iterator[Block]:
    advice, predictions = result["suggestion"], result["trial"]["predictions"]
    ranking = advice["ranking"]
    if not ranking:
        yield "No layer of the copy differs from the original's, so there is none to leave unquantized."
        return
    rows = [
        [group["group"], f"{group['share']:.2%}", nats(group["kl_estimate"]), "ignore" if group["kept"] else ""]
        for group in ranking[:LISTED_GROUPS]
    ]
    yield Table(["Layers that cost most for their size", "Of the weights", "KL, estimated", "Advice"], rows)
    if not result["suggested_ignore"]:
        smallest = min(group["share"] for group in ranking)
        yield f"Nothing that matters fits in {advice['share'] * 100:g}%. The smallest group takes {smallest:.2%}."
        return
    before, after, bounds = advice["kl_before"], advice["kl_after"], advice["gain_interval"]
    gain = f", {1 - after / before:.0%} less" if after < before else ", which is no gain"
    gain += f" (95% interval: {bounds[0]:.0%} to {bounds[1]:.0%})" if bounds else ""
    yield (
        f"Ignoring {counted(sum(group['kept'] for group in ranking), 'group')}, {advice['kept_share']:.1%} of the "
        f"Linears' weights, takes KL from {nats(before)} to {nats(after)}{gain}. That was measured on "
        f"{advice['measured_on']:,} {predictions} that the choice did not see. "
        "Add this to the command that made the copy:"
    )
    yield Command(["--ignore", *result["suggested_ignore"]])


def list_blocks(result: Json) -> Iterator[Block]:
    for explain in (verdict_reasons, second_run_reasons, deep_gemm_reasons):
        if reasons := list(explain(result)):
            yield " ".join(reasons)
    yield from (f"Not measured: {difference}" for difference in result["unmeasured"])
    yield from (f"Warning: {warning}" for warning in result["warnings"])
    yield describe_run(result)
    yield from figures_section(result)
    yield from parts_section(result)
    if "suggestion" in result:
        yield from advice_section(result)
    elif result["verdict"] == "FAIL" and not result["unmeasured"]:
        yield "Add --suggest 5% to learn which layers are most worth leaving unquantized."


def align(block: Table) -> str:
    rows = [[printable(cell) for cell in row] for row in (block.header, *block.rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("   ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def as_text(result: Json) -> str:
    def render(block: Block) -> str:
        if isinstance(block, Table):
            return align(block)
        return printable(shlex.join(block.words) if isinstance(block, Command) else block)

    if "error" in result:
        return render(f"FAIL: {result['error']}")
    return "\n\n".join(map(render, [heading(result), *list_blocks(result)]))


def as_markdown(result: Json, figure: Path) -> str:
    def render(block: Block) -> str:
        if isinstance(block, Table):
            return table(*block)
        return f"    {printable(shlex.join(block.words))}" if isinstance(block, Command) else markdown(block)

    if "error" in result:
        return f"# FAIL: {markdown(result['error'])}\n"
    picture = f"![How common each size of KL is, and where it falls]({quote(figure.name)})"
    return "\n\n".join([f"# {markdown(heading(result))}", *map(render, list_blocks(result)), picture]) + "\n"
