"""Whole models that share their weights and differ in how q and k are normalised and rotated."""

import contextlib
import copy
import functools
import importlib
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

import rope_dispatch as rd

from .bench import Bench
from .report import Report

STOCK, PATCHED, LIGER, CEILING = "stock", "rope_dispatch.hf.patch", "Liger", "no norm or rotation (the ceiling)"
QWEN3: dict[str, Any] = {
    "model_type": "qwen3",
    "num_hidden_layers": 28,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "tie_word_embeddings": True,
    "max_position_embeddings": 40960,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
}
LLAMA: dict[str, Any] = {
    "model_type": "llama",
    "num_hidden_layers": 16,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "vocab_size": 128256,
    "tie_word_embeddings": True,
    "max_position_embeddings": 131072,
    "rope_parameters": {
        "rope_type": "llama3",
        "rope_theta": 5e5,
        "factor": 32.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}
REAL_MODELS = {"Qwen3-0.6B": QWEN3, "Llama-3.2-1B": LLAMA}
_QK_NORMS = ("q_norm", "k_norm", "norm_q", "norm_k", "norm_added_q", "norm_added_k")


class Contestant(NamedTuple):
    model: Any
    setting: Callable[[], AbstractContextManager[object]] = contextlib.nullcontext


class Target(NamedTuple):
    """The most time that the patched model may take, as a multiple of another contestant's."""

    over: str
    limit: float

    def check(self, report: Report, what: str, times: dict[str, float]) -> None:
        other = "the ceiling" if self.over == CEILING else self.over
        report.target(f"{what}, patched time over {other}", times[PATCHED] / times[self.over], self.limit)


def ratios(times: dict[str, float]) -> dict[str, dict[str, float]]:
    """The columns of a table that compare each contestant with the stock model, and with the ceiling if it ran."""
    columns = {"speed-up": {name: times[STOCK] / time for name, time in times.items()}}
    if CEILING in times:
        columns["time over the ceiling"] = {name: time / times[CEILING] for name, time in times.items()}
    return columns


def language_model(sizes: dict[str, Any], device: str) -> Any:
    transformers = importlib.import_module("transformers")
    config = transformers.AutoConfig.for_model(**copy.deepcopy(sizes), eos_token_id=None)
    torch.manual_seed(0)
    with torch.device(device):
        return with_random_norms(transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval())


def with_random_norms(model: nn.Module) -> Any:
    """So that the check of the results would notice a norm's weight left out."""
    for parent, name in _qk_norms(model):
        weight = getattr(parent, name).weight.detach()
        weight.add_(0.2 * torch.randn_like(weight))
    return model


def patched(model: nn.Module, backend: str) -> Contestant:
    twin = _twin(model)
    handle = rd.hf.patch(twin)
    if handle.skipped or not handle.patched or (_qk_norms(model) and handle.fused != handle.patched):
        raise SystemExit(f"not every layer was patched and fused: {handle}")
    return Contestant(twin, lambda: rd.use_backend(backend))


def language_contestants(bench: Bench, model: Any, verify: Callable[[str, Contestant], None]) -> dict[str, Contestant]:
    contestants = {STOCK: Contestant(model), PATCHED: patched(model, bench.backend)}
    verify(PATCHED, contestants[PATCHED])
    try:
        liger = _liger(model)
        verify(LIGER, liger)
        contestants[LIGER] = liger
    except Exception as error:  # absent, or without a kernel for this device
        bench.report.skip(LIGER, error)
    return contestants | {CEILING: language_ceiling(model)}


def language_ceiling(model: nn.Module) -> Contestant:
    return _with_rotation(without_norms(model), lambda q, k, cos, sin: (q, k))


def with_all_of_liger(model: nn.Module) -> Contestant:
    """What Liger changes in the model's file holds only within the setting."""
    twin, scope = _twin(model), vars(sys.modules[type(model).__module__])
    liger = importlib.import_module("liger_kernel.transformers")
    with mock.patch.dict(scope):
        before = dict(scope)
        getattr(liger, f"apply_liger_kernel_to_{twin.config.model_type}")(model=twin)
        changes = {name: value for name, value in scope.items() if value is not before.get(name)}
    return Contestant(twin, lambda: mock.patch.multiple(type(model).__module__, **changes))


def without_norms(model: nn.Module) -> Any:
    twin = _twin(model)
    for parent, name in _qk_norms(twin):
        setattr(parent, name, nn.Identity())
    return twin


def verifier(
    model: nn.Module, results: Callable[[Contestant], Sequence[Tensor]], reference: nn.Module | None = None
) -> Callable[[str, Contestant], None]:
    """Rounding grows from layer to layer, so the yardstick is the stock model's own distance from fp32.

    `reference` is the model without autocast, if it has that.
    """
    exact = results(Contestant(copy.deepcopy(reference or model).float()))

    def errors(contestant: Contestant) -> list[float]:
        pairs = zip(results(contestant), exact, strict=True)
        return [float((found.float() - wanted).norm() / wanted.norm()) for found, wanted in pairs]

    usual_errors = errors(Contestant(model))

    def verify(name: str, contestant: Contestant) -> None:
        for error, usual in zip(errors(contestant), usual_errors, strict=True):
            refuse_large_error(name, error, usual)

    return verify


def refuse_large_error(name: str, error: float, usual: float) -> None:
    if not error <= 2 * usual:
        raise SystemExit(f"{name} gives wrong results: relative error {error:.3g}, and {usual:.3g} for {STOCK}")


def _twin(model: nn.Module) -> Any:
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})


def _qk_norms(model: nn.Module) -> list[tuple[nn.Module, str]]:
    """Wan's cross-attention, `attn2`, has norms that no rotation follows."""
    parents = (module for name, module in model.named_modules() if not name.endswith("attn2"))
    return [(parent, name) for parent in parents for name in _QK_NORMS if getattr(parent, name, None) is not None]


def _liger(model: nn.Module) -> Contestant:
    """Liger's q/k norm and rotation, and none of its other kernels."""
    rms_norm = importlib.import_module("liger_kernel.ops.rms_norm").LigerRMSNormFunction.apply

    def forward(norm: Any, heads: Tensor) -> Any:
        if hasattr(norm, "variance_epsilon"):
            return rms_norm(heads, norm.weight, norm.variance_epsilon)
        return rms_norm(heads, norm.weight, norm.eps, 1.0, "gemma", False)

    twin = _twin(model)
    for parent, name in _qk_norms(twin):
        getattr(parent, name).forward = functools.partial(forward, getattr(parent, name))
    return _with_rotation(twin, importlib.import_module("liger_kernel.ops.rope").LigerRopeFunction.apply)


def _with_rotation(model: Any, rotate: Callable[..., Any]) -> Contestant:
    """Rebinds the function in the model's file, as Liger does."""
    return Contestant(model, lambda: mock.patch(f"{type(model).__module__}.apply_rotary_pos_emb", rotate))
