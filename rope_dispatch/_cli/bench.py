"""`bench`: what the patch gains on one model, on the user's own machine."""

import argparse
import functools
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..hf import patch
from .bench_models import BenchError, check_fits, load_config, load_model, training_bytes, twin_of

_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
_PROMPT_TOKENS, _NEW_TOKENS = 8, 32
_LEAST_ROUNDS, _MOST_ROUNDS, _SECONDS = 8, 32, 10
# Of the relative difference. Each layer rounds again, so the 16-bit bound is many of their steps.
_BOUNDS = {torch.bfloat16: 0.1, torch.float16: 0.02, torch.float32: 1e-3}
_SMALLER = "pass fewer --tokens or --layers"


class _Work(NamedTuple):
    title: str
    run: Callable[[Any], list[Tensor]]  # takes a model, and returns what the two must agree on
    steps: int = 1  # in one run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="the name or the folder of a transformers model; only its config.json is read")
    parser.add_argument("--pretrained", action="store_true", help="load its weights, in place of random ones")
    parser.add_argument("--device", type=_device, help="default: the accelerator, if there is one")
    parser.add_argument("--dtype", choices=_DTYPES, help="default: bfloat16 on an accelerator, float32 on the CPU")
    parser.add_argument("--tokens", type=_count, help="in a training step; default: 2048, or 256 on the CPU")
    parser.add_argument("--layers", type=_count, help="keep only the first layers, for a model that does not fit")
    parser.add_argument("--trust-remote-code", action="store_true", help="run the code that comes with the model")


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, got {text!r}")
    return int(text)


def _device(text: str) -> torch.device:
    try:
        return torch.empty(0, device=text).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise argparse.ArgumentTypeError(f"PyTorch cannot use {text!r}: {error}") from error


def bench(options: argparse.Namespace) -> int:
    try:
        return _bench(options)
    except BenchError as error:
        message = str(error)
    except torch.OutOfMemoryError:
        message = f"the device ran out of memory; {_SMALLER}"
    print(f"error: {message}", file=sys.stderr)
    return 1


def _bench(options: argparse.Namespace) -> int:
    device = options.device or torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    dtype = _DTYPES[options.dtype or ("float32" if device.type == "cpu" else "bfloat16")]
    tokens = options.tokens or (256 if device.type == "cpu" else 2048)
    _progress(f"Reading the config of {options.model}")
    config = load_config(options.model, options.layers, options.trust_remote_code)
    _progress(f"Making the model with {'its own' if options.pretrained else 'random'} weights")
    torch.manual_seed(0)
    stock = load_model(options.model, config, device, dtype, options.pretrained, options.trust_remote_code).eval()
    handle = patch(patched := twin_of(stock))
    layers, size = config.get_text_config().num_hidden_layers, sum(map(Tensor.numel, stock.parameters()))
    print(f"{type(stock).__name__}, {layers} layers, {size / 1e6:,.0f}M parameters, {dtype} on {device}", flush=True)
    if not handle.patched and not handle.skipped:
        raise BenchError("this model has no rotary embedding, so the patch has nothing to speed up")

    agrees = _compare(_decoding(stock), stock, patched)
    check_fits("a training step", training_bytes(stock, tokens), device, _SMALLER)
    agrees &= _compare(_training(stock, tokens), stock, patched)
    print(handle)
    return 0 if agrees else 1


def _random_tokens(model: Any, count: int) -> Tensor:
    return torch.randint(model.get_input_embeddings().num_embeddings, (1, count), device=model.device)


def _decoding(stock: Any) -> _Work:
    """It forces one token at every step, or the two models could round a near tie apart and decode different texts."""
    prompt = _random_tokens(stock, _PROMPT_TOKENS)
    options: dict[str, Any] = {"max_new_tokens": _NEW_TOKENS, "do_sample": False, "num_beams": 1, "eos_token_id": None}
    options |= {"use_cache": True, "output_logits": True, "return_dict_in_generate": True}

    def force(_: Tensor, scores: Tensor) -> Tensor:
        return scores.index_fill(1, prompt[0, :1], torch.inf)

    def decode(model: Any) -> list[Tensor]:
        mask = torch.ones_like(prompt)
        return list(model.generate(prompt, attention_mask=mask, logits_processor=[force], **options).logits)

    return _Work("Decoding with generate, a token", decode, _NEW_TOKENS)


def _training(stock: Any, count: int) -> _Work:
    """Without dropout, so that the two models' results can be compared."""
    tokens = _random_tokens(stock, count)

    def step(model: Any) -> list[Tensor]:
        model.zero_grad()
        result = model(tokens, labels=tokens, use_cache=False)
        result.loss.backward()
        return [result.logits.detach(), model.get_input_embeddings().weight.grad]  # it has come through every layer

    return _Work(f"Training, forward and backward over {count} tokens", step)


def _compare(work: _Work, stock: Any, patched: Any) -> bool:
    """Prints the two times, and returns whether the models agree."""
    _progress(f"{work.title}: comparing the results. A first call may compile kernels")
    expected = work.run(stock)
    difference = _difference(expected, work.run(patched))
    if not (difference <= _BOUNDS[stock.dtype] or difference <= 2 * _rounding_noise(work, stock, expected)):
        print(f"{work.title}: THE RESULTS DIFFER, by {difference:.2g} of their size. Please report this.", flush=True)
        return False
    times = ([1e3 * seconds / work.steps for seconds in own] for own in _seconds(work, [stock, patched]))
    print(f"{work.title}: {_summary(*times)}\n  The results agree to {difference:.1g}.", flush=True)
    return True


def _difference(expected: list[Tensor], results: list[Tensor]) -> float:
    pairs = zip(expected, results, strict=True)
    return torch.stack([(result - own).float().norm() / own.float().norm() for own, result in pairs]).max().item()


def _rounding_noise(work: _Work, stock: Any, expected: list[Tensor]) -> float:
    """How far the stock model's results move if its embeddings round otherwise. A deep model magnifies that."""

    def nudged(module: object, tokens: object, embeddings: Tensor) -> Tensor:
        return embeddings + embeddings * (torch.finfo(embeddings.dtype).eps / 2 * torch.randn_like(embeddings))

    with stock.get_input_embeddings().register_forward_hook(nudged):
        return _difference(expected, work.run(stock))


def _summary(stock_ms: list[float], patched_ms: list[float]) -> str:
    """Noise only adds time, and page faults can add half to a CPU's step, so each model's fastest round counts."""
    before, after = min(stock_ms), min(patched_ms)
    low, _, high = statistics.quantiles([own / ours for own, ours in zip(stock_ms, patched_ms, strict=True)])
    doubt = ", so the difference is within the noise" if low <= 1 <= high else ""
    return (
        f"{before:.1f} ms, and {after:.1f} ms with the patch: {before / after:.2f}x.\n"
        f"  Those are the fastest of {len(stock_ms)} rounds. A typical round gave {low:.2f}x to {high:.2f}x{doubt}."
    )


def _seconds(work: _Work, models: list[Any]) -> list[list[float]]:
    """Each model's time in each round. Each goes first as often, so that a drifting machine slows both alike."""
    synchronize = functools.partial(torch.get_device_module(models[0].device).synchronize, models[0].device)
    times: dict[int, list[float]] = {id(model): [] for model in models}
    deadline, rounds = time.perf_counter() + _SECONDS, 0
    while rounds < _LEAST_ROUNDS or rounds % 2 or (rounds < _MOST_ROUNDS and time.perf_counter() < deadline):
        rounds += 1
        _progress(f"{work.title}: round {rounds}", is_passing=True)
        for model in models[:: 1 if rounds % 2 else -1]:
            synchronize()
            start = time.perf_counter()
            work.run(model)
            synchronize()
            times[id(model)].append(time.perf_counter() - start)
    _progress("", is_passing=True)
    return list(times.values())


def _progress(text: str, is_passing: bool = False) -> None:
    """A passing line is for a terminal alone, where the next one replaces it."""
    if not is_passing:
        print(f"{text} ...", file=sys.stderr, flush=True)
    elif sys.stderr.isatty():
        print(f"\r{text:<79}\r", end="", file=sys.stderr, flush=True)
