"""The outline of a comparison: open both models, choose the eval set, run them, and judge."""

import argparse
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import transformers

import parity
from clef_fp8.base.errors import ConversionError
from clef_fp8.base.jsonfile import Json
from clef_fp8.base.log import format_size, log, some_of
from clef_fp8.base.options import DEFAULT_CONTEXT, DEFAULT_TOKENS
from clef_fp8.measure.differences import compare_around_weights, compare_unused, count_unreached_experts
from clef_fp8.measure.errors import first_line
from clef_fp8.measure.eval_set import ADVISED, COPY, DEEP_GEMM, NOISE, ORIGINAL, SERVED, EvalSet
from clef_fp8.measure.language import LanguageEvalSet
from clef_fp8.measure.metrics import CaseMetrics, break_down, pooled, summarize
from clef_fp8.measure.running.deep_gemm import suits_deep_gemm
from clef_fp8.measure.running.model import Model, open_model
from clef_fp8.measure.running.streamed import StreamedModel
from clef_fp8.measure.running.weights import ModelFiles, open_files
from clef_fp8.measure.second_run import describe_second_run, start_second_run
from clef_fp8.measure.suggest import advise, describe_advice, with_unquantized
from clef_fp8.measure.text import Document, Passage, built_in_documents, cut_passages, read_documents
from clef_fp8.serve.release import HEAD_WEIGHTS

TEXT_FLAGS = ("text", "tokens", "context")
CLEF_FLAGS = ("requests", "no_built_in", "text_only", "image_dir", "runs")


def refuse_flags(args: argparse.Namespace, flags: Sequence[str], reason: str) -> None:
    for flag in flags:
        if getattr(args, flag):
            raise ConversionError(f"--{flag.replace('_', '-')} {reason}.")


def choose_device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.zeros(1, device=device).item()
    except (AssertionError, ImportError, RuntimeError) as error:  # a torch built without CUDA asserts
        raise ConversionError(f"The device {name!r} cannot be used: {first_line(error)}") from error
    return device


def load_tokenizer(files: ModelFiles, trust_remote_code: bool) -> Any:
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(files.folder, trust_remote_code=trust_remote_code)
    except Exception as error:  # each kind of tokenizer fails in its own way
        raise ConversionError(f"{files.name} has no tokenizer that loads: {first_line(error)}") from error
    if len(tokenizer) <= len(tokenizer.all_special_tokens):  # what transformers makes of a folder that has none
        raise ConversionError(f"{files.name} has no tokenizer.")
    return tokenizer


def count_outputs(model: Model) -> int:
    return int(model.config.get_text_config().vocab_size)


def cut_text(documents: Iterable[Document], tokenizer: Any, budget: int, context: int, model: Model) -> list[Passage]:
    longest = getattr(model.config.get_text_config(), "max_position_embeddings", None) or DEFAULT_CONTEXT
    if context > max(longest, DEFAULT_CONTEXT):
        raise ConversionError(f"--context is more than the {longest:,} positions of {model.files.name}.")
    if not (passages := cut_passages(documents, tokenizer, budget, min(context, longest))):
        raise ConversionError("There is no passage of two tokens or more to run on.")
    if max(max(passage.tokens) for passage in passages) >= count_outputs(model):
        raise ConversionError(f"The tokenizer of {model.files.name} gives tokens that its model does not have.")
    return passages


def language_eval_set(args: argparse.Namespace, original: Model, tokenizer: Any, warnings: list[str]) -> EvalSet:
    refuse_flags(args, CLEF_FLAGS, "goes with a Clef release. For a language model, see --text")
    budget = args.tokens or DEFAULT_TOKENS
    own = (document for path in args.text for document in read_documents(path, budget))
    documents = own if args.text else built_in_documents(has_template=bool(tokenizer.chat_template))
    passages = cut_text(documents, tokenizer, budget, args.context or DEFAULT_CONTEXT, original)
    count = sum(len(passage.tokens) for passage in passages)
    if args.tokens and count < budget - 1:
        warnings.append(f"The text has only {count:,} tokens, without repeats, of the {budget:,} asked for.")
    if args.text and not args.tokens and count >= budget - 1:
        warnings.append(f"Only the text's first {count:,} tokens were used. --tokens N takes more.")
    return LanguageEvalSet(passages, tokenizer, args.batch)


def clef_eval_set(args: argparse.Namespace, original: Model, copy: Model, device: torch.device) -> Any:
    from clef_fp8.measure.clef import ClefEvalSet  # its processor needs torchvision

    refuse_flags(args, TEXT_FLAGS, "goes with a language model. For a Clef release, see --requests")
    asked = parity.build_parser().parse_args(["prepare"])
    vars(asked).update({flag: getattr(args, flag) for flag in CLEF_FLAGS if getattr(args, flag)})
    return ClefEvalSet(parity.gather_requests(asked), original, copy, device, args.batch)


def start_noise(original: Model, device: torch.device, warnings: list[str]) -> StreamedModel | None:
    """Unless a few tokens show that transformers cannot run it in BF16 here."""
    try:
        with torch.no_grad():
            model = StreamedModel(original, torch.bfloat16, device)
            model.run_backbone(input_ids=torch.zeros(1, 2, dtype=torch.long, device=device))
    except RuntimeError as error:
        warnings.append(f"The noise was not measured, as the original does not run in BF16: {first_line(error)}")
        return None
    return model


def describe_model(model: Model) -> Json:
    weights = model.weights.values()
    return {
        "name": model.files.name,
        "bytes": sum(tensor.size for tensor in model.files.source.tensors.values()),
        "quantized_weights": sum(len(weight.stored_as) for weight in weights if weight.quantized),
        "rounds_activations": any(weight.rounding for weight in weights),
    }


def find_warnings(eval_set: EvalSet, models: dict[str, StreamedModel], metrics: Sequence[CaseMetrics]) -> Iterator[str]:
    original, kl = models[ORIGINAL].model, pooled(metrics, "kl")
    if original.files.source.config.get("random_weights") is True:
        yield parity.RANDOM_WEIGHTS
    if len(kl) < eval_set.fewest:
        yield f"{len(kl):,} {eval_set.predictions} are too few to judge a copy by."
    if not kl.any():
        yield "The two give the very same predictions. Is the second really the quantized copy?"
    if original.files.quantization:
        yield "The original is itself quantized, so this change comes on top of its own."
    if original.unexpected:
        yield f"transformers has no use for the original's {some_of(list(original.unexpected), 3)}."
    if count := count_unreached_experts(models[COPY]):
        yield f"No token reached {parity.counted(count, 'expert')}. Only their weights were checked."


def judge(args: argparse.Namespace, runs: Sequence[Json], unmeasured: Sequence[str]) -> str:
    within = args.max_kl is None or all(figures["kl_mean"] <= args.max_kl for figures in runs)
    agrees = args.min_agreement is None or all(figures["same_top_token"] >= args.min_agreement for figures in runs)
    return "PASS" if within and agrees and (args.accept_unmeasured or not unmeasured) else "FAIL"


def compare(args: argparse.Namespace) -> tuple[Json, dict[str, list[CaseMetrics]]]:
    """All that the report says, as `--json` writes it, and the metrics that it sums up."""
    device, trust = choose_device(args.device), args.trust_remote_code
    load = partial(open_model, trust_remote_code=trust, weights_only=args.weights_only)
    original, copy = load(open_files(args.original)), load(open_files(args.copy))
    if count_outputs(original) != count_outputs(copy):
        raise ConversionError(f"{args.copy} has another size of vocabulary than {args.original}, so it is no copy.")
    tokenizer = load_tokenizer(original.files, trust)
    unmeasured, warnings, judged_by = compare_around_weights(original.files, copy.files)
    is_clef = (original.files.folder / HEAD_WEIGHTS).exists()
    clef = clef_eval_set(args, original, copy, device) if is_clef else None
    eval_set: EvalSet = clef or language_eval_set(args, original, tokenizer, warnings)

    in_f32 = partial(StreamedModel, dtype=torch.float32, device=device)
    models = {ORIGINAL: in_f32(original), COPY: in_f32(copy)}
    work = f"{parity.counted(len(eval_set.lengths), eval_set.cases[:-1])}, {sum(eval_set.lengths):,} tokens"
    largest = format_size(models[ORIGINAL].largest)
    log.info("%s, on %s. The largest part in memory takes %s in F32.", work, device, largest)
    if not args.no_noise and (noise := start_noise(original, device, warnings)):
        models[NOISE] = noise
    if not args.no_deep_gemm and any(map(suits_deep_gemm, copy.files.quantized.values())):
        models[DEEP_GEMM] = in_f32(load(replace(copy.files, in_deep_gemm=True)))
    has_limit = args.max_kl is not None or args.min_agreement is not None
    if has_limit:
        models[SERVED] = start_second_run(original, copy, device, has_noise=NOISE in models)
    advice = advise(original, copy, eval_set, args.suggest, device) if args.suggest else None
    if advice and advice.ignored:
        models[ADVISED] = in_f32(with_unquantized(original, copy, advice.ignored))
    metrics = eval_set.measure(models)
    unmeasured += compare_unused(models[ORIGINAL], models[COPY])
    warnings += find_warnings(eval_set, models, metrics[COPY])

    figures, count = summarize(metrics[COPY]), len(pooled(metrics[COPY], "kl"))
    noise_figures, deep_gemm = (summarize(metrics[role]) if role in metrics else None for role in (NOISE, DEEP_GEMM))
    second_run = describe_second_run(models[SERVED], summarize(metrics[SERVED]), noise_figures) if has_limit else None
    verdict = judge(args, [run for run in (figures, second_run, deep_gemm) if run], unmeasured) if has_limit else None
    if verdict == "PASS" and count < eval_set.fewest:
        measured = f"{count:,} {eval_set.predictions}"
        raise ConversionError(f"The limits are met, but on {measured}, and a PASS takes {eval_set.fewest:,} or more.")
    if clef and args.runs:
        clef.save_runs(args.runs)
    result = {"verdict": verdict, **figures} | {
        "limits": {"max_kl": args.max_kl, "min_agreement": args.min_agreement},
        "noise": noise_figures,
        "second_run": second_run,
        "deep_gemm": deep_gemm,
        "unmeasured": unmeasured,
        "unmeasured_accepted": args.accept_unmeasured,
        "judged_by": judged_by,
        "warnings": warnings,
        "original": describe_model(original),
        "copy": describe_model(copy),
        "device": str(device),
        "trial": {"cases": eval_set.cases, "predictions": eval_set.predictions},
        eval_set.cases: len(eval_set.lengths),
        eval_set.predictions: count,
        **break_down(metrics[COPY], metrics.get(NOISE, ())),
    }
    if advice:
        result["suggested_ignore"] = [pattern for group in advice.ignored for pattern in group.patterns]
        result["suggestion"] = describe_advice(advice, args.suggest, metrics[COPY], metrics.get(ADVISED, metrics[COPY]))
    return result, metrics
