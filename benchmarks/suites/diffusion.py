"""One denoising step of diffusers models, with a few blocks of the real size."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import timing
from ..bench import Bench
from ..model_contestants import (
    CEILING,
    PATCHED,
    STOCK,
    Contestant,
    Target,
    patched,
    ratios,
    verifier,
    with_random_norms,
    without_norms,
)

DEVICE = "cuda"
# Where the host sets even the ceiling's pace, the gain over the stock model depends on the host.
SLOW_HOST_TARGET = Target(CEILING, 1.05)
_HOST_BOUND = 0.8  # the share of the ceiling's step that a slow host spends queueing it
Inputs = dict[str, Any]


def flux(diffusers: Any) -> tuple[Any, Inputs]:
    """1024 x 1024 pixels, which is 4096 tokens, beside 512 of text."""
    grid = torch.cartesian_prod(torch.zeros(1), torch.arange(64.0), torch.arange(64.0))
    inputs = {"hidden_states": torch.randn(1, 4096, 64), "encoder_hidden_states": torch.randn(1, 512, 4096)}
    inputs |= {"pooled_projections": torch.randn(1, 768), "img_ids": grid, "txt_ids": torch.zeros(512, 3)}
    model = diffusers.FluxTransformer2DModel(num_layers=2, num_single_layers=4)
    return model, inputs | {"timestep": torch.full([1], 0.5)}


def wan(diffusers: Any) -> tuple[Any, Inputs]:
    """81 frames of 480 x 832 pixels, which is 32760 tokens."""
    inputs = {"hidden_states": torch.randn(1, 16, 21, 60, 104), "encoder_hidden_states": torch.randn(1, 512, 4096)}
    model = diffusers.WanTransformer3DModel(num_attention_heads=12, ffn_dim=8960, num_layers=4)
    return model, inputs | {"timestep": torch.full([1], 500.0)}


def qwen_image(diffusers: Any) -> tuple[Any, Inputs]:
    """The same tokens as Flux's."""
    inputs = {"hidden_states": torch.randn(1, 4096, 64), "encoder_hidden_states": torch.randn(1, 512, 3584)}
    others = {"img_shapes": [(1, 64, 64)], "timestep": torch.full([1], 0.5)}
    return diffusers.QwenImageTransformer2DModel(num_layers=4), inputs | others


Maker = Callable[[Any], tuple[Any, Inputs]]
# How to make each model, its module that makes the angles, and the speed-up to reach.
MODELS: dict[str, tuple[Maker, str, float]] = {
    "Flux, 2 double and 4 single blocks": (flux, "pos_embed", 1.30),
    "Wan 1.3B, 4 blocks": (wan, "rope", 1.07),
}


def diffusion(bench: Bench) -> None:
    for title, (make, rotary, speedup) in MODELS.items():
        contestants, inputs = contestants_of(make, rotary, bench.backend)
        steps = {name: functools.partial(denoise, inputs, contestant) for name, contestant in contestants.items()}
        times = timing.eager_microseconds(steps, calls=4, waits=True, more_rounds=2)
        queueing = timing.eager_microseconds({CEILING: steps[CEILING]}, calls=1, waits=False)[CEILING]
        bench.report.table(title, {"ms": {name: time / 1e3 for name, time in times.items()}} | ratios(times))
        if queueing > _HOST_BOUND * times[CEILING]:
            SLOW_HOST_TARGET.check(bench.report, f"{title}, on a slow host", times)
        else:
            Target(STOCK, 1 / speedup).check(bench.report, title, times)


def contestants_of(make: Maker, rotary: str, backend: str) -> tuple[dict[str, Contestant], Inputs]:
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model, inputs = make(importlib.import_module("diffusers"))
    _cast_as_from_pretrained_does(with_random_norms(model).eval())
    contestants = {STOCK: Contestant(model), PATCHED: patched(model, backend)}
    verifier(model, functools.partial(denoise, inputs))(PATCHED, contestants[PATCHED])
    contestants[CEILING] = Contestant(without_norms(model))
    getattr(contestants[CEILING].model, rotary).forward = lambda *args, **kwargs: None
    return contestants, inputs


def _cast_as_from_pretrained_does(model: Any) -> None:
    """To cast the modules that it keeps in fp32 would flatter the stock model."""
    kept = set(model._keep_in_fp32_modules or ())
    for name, weight in model.named_parameters():
        if not kept & set(name.split(".")):
            weight.data = weight.data.bfloat16()


def denoise(inputs: Inputs, contestant: Contestant) -> tuple[Tensor]:
    dtype = contestant.model.proj_out.weight.dtype
    cast = inputs | {name: inputs[name].to(dtype) for name in inputs if name.endswith(("states", "projections"))}
    with contestant.setting(), torch.no_grad():
        output: tuple[Tensor] = contestant.model(**cast, return_dict=False)
    return output
