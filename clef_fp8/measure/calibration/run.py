"""The outline of a calibration: hash the original, choose the text, run it forward and back, and write the file."""

import argparse
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

import parity
from clef_fp8.base.errors import ConversionError
from clef_fp8.base.log import format_size, log
from clef_fp8.base.options import CALIBRATION_TOKENS, DEFAULT_CONTEXT, default_threads
from clef_fp8.checkpoint.calibration import encode_calibration, name_keys, parse_calibration
from clef_fp8.checkpoint.hashes import changed_files, hash_files
from clef_fp8.checkpoint.origin import refuse_source
from clef_fp8.checkpoint.store import Folder
from clef_fp8.measure.calibration.statistics import Recorder, name_experts
from clef_fp8.measure.eval_set import EvalSet
from clef_fp8.measure.language import SCORED_TOKENS, LanguageEvalSet
from clef_fp8.measure.results import CalibrationSummary
from clef_fp8.measure.run import choose_device, cut_text, load_tokenizer, refuse_flags
from clef_fp8.measure.running.model import Model, open_model
from clef_fp8.measure.running.streamed import holds_experts
from clef_fp8.measure.running.weights import ModelFiles, open_files
from clef_fp8.measure.text import Document, built_in_documents, read_documents
from clef_fp8.serve.release import HEAD_WEIGHTS

FEWEST_TOKENS = 256
# For Clef, each passage is a state, with the next three of these.
QUESTIONS = [
    parity.choice("What kind of text is this?", "narrative", "dialogue", "program", "report", "other"),
    parity.noul("Does it state a quantity?"),
    parity.score("How much expertise does a reader need?", "none", "a little", "a great deal"),
    parity.noul("Is anyone in it dissatisfied?", true="A complaint or a worry is voiced", false="None is"),
    parity.choice("Who should see it first?", legal="Contracts", support="Customers", engineering="Software"),
    parity.score("How formal is its tone?", "very casual", "casual", "neutral", "formal", "very formal"),
    parity.noul("Is all of it in English?"),
]


def hash_shards(files: ModelFiles) -> dict[str, str]:
    source = files.source
    shards = sorted({tensor.file for tensor in source.tensors.values()})
    hashes = hash_files(Folder(files.folder), shards, source.origin.expected, default_threads())
    refuse_source(source.store, source.origin, changed_files(hashes, source.origin.expected))
    return {name: hashes[name].sha256 for name in shards}


def ask_about(documents: Iterator[Document], tokenizer: Any, tokens: int, model: Model) -> Iterator[parity.Request]:
    questions = itertools.cycle(QUESTIONS)
    for number, passage in enumerate(cut_text(documents, tokenizer, tokens, DEFAULT_CONTEXT, model)):
        state = tokenizer.decode(list(passage.tokens), skip_special_tokens=True)
        yield parity.Request(
            str(number), "", {"state": state, "questions": {f"q{n}": next(questions) for n in range(3)}}
        )


def choose_text(args: argparse.Namespace, model: Model, device: torch.device) -> EvalSet:
    tokenizer, tokens = load_tokenizer(model.files, args.trust_remote_code), args.tokens or CALIBRATION_TOKENS
    own = (document for path in args.text for document in read_documents(path, tokens))
    documents = own if args.text else built_in_documents(__package__, has_template=bool(tokenizer.chat_template))
    if not (model.files.folder / HEAD_WEIGHTS).exists():
        refuse_flags(args, ["requests"], "goes with a Clef release. For a language model, see --text")
        return LanguageEvalSet(cut_text(documents, tokenizer, tokens, DEFAULT_CONTEXT, model), tokenizer, SCORED_TOKENS)
    from clef_fp8.measure.clef import ClefEvalSet  # its processor needs torchvision

    requests: list[parity.Request] = []
    for path in args.requests:
        requests += parity.read_requests(path, requests)
    if args.text or not requests:
        requests += ask_about(documents, tokenizer, tokens, model)
    return ClefEvalSet(requests, model, model, device, SCORED_TOKENS)


def list_modules(recorder: Recorder) -> Iterator[str]:
    for name in recorder.linears:
        weight = recorder.model.weights[name]
        modules: Sequence[str] = [each.removesuffix(".weight") for each in weight.stored_as]
        yield from name_experts(modules[0], weight.shape[0]) if holds_experts(name, weight) else modules


def calibrate(args: argparse.Namespace) -> CalibrationSummary:
    device, files = choose_device(args.device), open_files(args.original)
    if files.quantization:
        raise ConversionError(f"{files.name} is quantized. Calibrate the model that it was made from.")
    model = open_model(files, trust_remote_code=args.trust_remote_code, weights_only=True)
    text = choose_text(args, model, device)
    if (tokens := sum(text.lengths)) < FEWEST_TOKENS:
        raise ConversionError(f"The text has {tokens:,} tokens, and calibrating takes {FEWEST_TOKENS} or more.")
    shards, recorder = hash_shards(files), Recorder(model, device)
    if not recorder.linears:
        raise ConversionError(f"{files.name} has no Linear that convert-weights would quantize.")
    log.info(
        "%s tokens, on %s. The largest part takes %s in F32.", f"{tokens:,}", device, format_size(recorder.largest)
    )

    with torch.random.fork_rng(), torch.enable_grad():
        torch.manual_seed(0)
        for loss in text.losses(recorder, range(len(text.lengths)), torch.Generator().manual_seed(0)):
            if not loss.isfinite():
                raise ConversionError(f"{files.name} gives NaN or infinity on this text, so it cannot be calibrated.")
            loss.backward()
        tensors = dict(recorder.list_tensors(tokens))
    data = encode_calibration({"source": files.source.origin.name, "shards": shards, "tokens": tokens}, tensors)
    calibration = parse_calibration(data, f"the statistics of {files.name}")
    parity.write_file(args.out, data)
    keys = {name_keys(module)[0] for module in list_modules(recorder)}
    unreached = sorted(key for key in keys if f"{key}.rms" not in tensors)
    return CalibrationSummary(args.out, calibration.sha256, len(data), tokens, len(keys) - len(unreached), unreached)
