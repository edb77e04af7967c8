"""Makes the model that `bench` times, once it is known to fit."""

import copy
import os
from typing import Any

import torch
from torch import nn

_GIB = 2**30


class BenchError(Exception):
    """Its message is all that the user needs."""


def load_config(name: str, layers: int | None, trusts_code: bool) -> Any:
    try:
        from transformers import AutoConfig
    except ImportError as error:
        raise BenchError("bench needs transformers; install rope-dispatch with its hf extra") from error
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=trusts_code)
    except Exception as error:  # transformers, the hub's client and the config's own checks each have their own classes
        raise BenchError(f"found no usable config.json for {name!r}, as a folder or on the hub: {error}") from error
    text = config.get_text_config()
    if layers is not None and layers < text.num_hidden_layers:
        if getattr(text, "layer_types", None):
            text.layer_types = text.layer_types[:layers]
        text.num_hidden_layers = layers
    return config


def load_model(
    name: str, config: Any, device: torch.device, dtype: torch.dtype, is_pretrained: bool, trusts_code: bool
) -> Any:
    from transformers import AutoModelForCausalLM

    options = {"dtype": dtype, "trust_remote_code": trusts_code}
    try:
        with torch.device("meta"):
            outline = AutoModelForCausalLM.from_config(copy.deepcopy(config), **options)
    except ValueError as error:
        cause = str(error).partition("\n")[0]  # the rest lists every model that transformers has
        raise BenchError(f"bench takes causal language models, and could not make one of {name!r}: {cause}") from error
    check_fits("the model", weight_bytes(outline), device, "pass --layers to time only its first layers")
    if not is_pretrained:
        with device:
            return AutoModelForCausalLM.from_config(config, **options)
    try:
        return AutoModelForCausalLM.from_pretrained(name, config=config, **options).to(device)
    except OSError as error:
        raise BenchError(f"found no weights for {name!r}; leave --pretrained out for random ones: {error}") from error


def twin_of(model: nn.Module) -> Any:
    """A second model over the same weights."""
    return copy.deepcopy(model, {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())})


def weight_bytes(model: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in model.parameters())


def training_bytes(model: Any, tokens: int) -> int:
    """A low estimate of what a step adds: the gradients, each layer's activations, and fp32 logits with theirs."""
    text = model.config.get_text_config()
    activations = 16 * text.hidden_size * text.num_hidden_layers * model.dtype.itemsize
    return int(weight_bytes(model) + tokens * (activations + 3 * 4 * text.vocab_size))


def check_fits(what: str, needed: int, device: torch.device, remedy: str) -> None:
    """An accelerator raises when its memory runs out, but the host may end the process without a word."""
    if (room := _room_on(device)) is not None and needed > room:
        raise BenchError(
            f"{what} does not fit: it needs {needed / _GIB:.1f} GiB, and {device} has {room / _GIB:.1f}; {remedy}"
        )


def _room_on(device: torch.device) -> int | None:
    if device.type == "cpu":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else None
    module = torch.get_device_module(device)
    if not hasattr(module, "mem_get_info"):
        return None
    module.empty_cache()
    return int(module.mem_get_info(device)[0])
