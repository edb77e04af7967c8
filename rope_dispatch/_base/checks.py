"""Checks of single arguments. Each error names the argument, what came and what fits."""

import math
import numbers
import operator
from collections.abc import Collection
from typing import Any, cast

import torch
from torch import Tensor

FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INDEX_DTYPES = (torch.int32, torch.int64)
# Whether a style reads, and whether it writes, pair j at channels (2j, 2j + 1).
STYLES = {"half": (False, False), "interleaved": (True, True), "interleaved_to_half": (True, False)}
_OTHER_STYLE_NAMES = {"neox": "half", "gptneox": "half", "gptj": "interleaved"}


def wrong_type(name: str, value: object, expected: str) -> TypeError:
    return TypeError(f"{name} must be {expected}, got {type(value).__name__}")


def one_of(options: Collection[object]) -> str:
    *others, last = map(str, options)
    return f"{', '.join(others)} or {last}" if others else last


def name_of(dtype: torch.dtype) -> str:
    """`getattr(torch, name)` is the dtype."""
    return str(dtype).removeprefix("torch.")


def is_dtensor(tensor: Tensor) -> bool:
    return type(tensor).__name__ == "DTensor"


def check_tensor(name: str, value: object, dtypes: Collection[torch.dtype], sharded: bool = False) -> Tensor:
    if not isinstance(value, Tensor):
        raise wrong_type(name, value, "a tensor")
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{name} must be a dense tensor, got a {'nested' if value.is_nested else value.layout} one")
    if not sharded and is_dtensor(value):
        raise TypeError(f"{name} must be a plain tensor, got a DTensor; pass {name}.to_local()")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} must have dtype {one_of(dtypes)}, got {value.dtype}")
    return value


def check_device(name: str, tensor: Tensor, other_name: str, device: torch.device) -> None:
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but {other_name} is on {device}")


def check_alike(name: str, tensor: Tensor, other_name: str, other: Tensor) -> None:
    if tensor.dtype != other.dtype:
        raise TypeError(f"{name} must have {other_name}'s dtype, {other.dtype}, got {tensor.dtype}")
    check_device(name, tensor, other_name, other.device)


def is_int(value: object) -> bool:
    return isinstance(value, int) or hasattr(value, "__index__")


def check_int(name: str, value: Any, minimum: int | None = None) -> int:
    # A tensor has __index__ too, but reading it would stall the device.
    if isinstance(value, (bool, Tensor)) or not is_int(value):  # torch 2.9 cannot compile `bool | Tensor`
        raise wrong_type(name, value, "an int")
    # operator.index would fix a symbolic int at its present value.
    number: Any = value if type(value) in (int, torch.SymInt) else operator.index(value)
    if minimum is not None and number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {number}")
    return cast(int, number)


def check_real(name: str, value: object, minimum: float) -> float:
    if isinstance(value, bool) or not isinstance(value, (int, float, numbers.Real)):
        raise wrong_type(name, value, "a number")
    number = float(value)
    if not (number >= minimum and abs(number) < math.inf):
        raise ValueError(
            f"{name} must be finite{f' and at least {minimum}' if minimum > -math.inf else ''}, got {value}"
        )
    return number


def check_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise wrong_type(name, value, "True or False")
    return value


def check_choice(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        error = ValueError if isinstance(value, str) else TypeError
        raise error(f"{name} must be {one_of([repr(choice) for choice in choices])}, got {value!r}")
    return value


def check_style(style: object) -> str:
    if isinstance(style, str) and (ours := _OTHER_STYLE_NAMES.get(style.lower().replace("-", "").replace("_", ""))):
        raise ValueError(f"style must be {ours!r} for the pairs that other libraries call {style!r}")
    return check_choice("style", style, STYLES)


def check_hadamard(size: object) -> int:
    if (number := check_int("the Hadamard size", size)) not in (2, 4, 8, 16, 32, 64, 128, 256):
        raise ValueError(f"the Hadamard size must be a power of two from 2 to 256, got {number}")
    return number


def check_table(cos: Any, sin: Any, style: str) -> None:
    check_tensor("cos", cos, FLOAT_DTYPES)
    check_alike("sin", check_tensor("sin", sin, FLOAT_DTYPES), "cos", cos)
    if cos.ndim != 2 or cos.numel() == 0:
        raise ValueError(f"cos must be [max_positions, rotary_dim / 2] and not empty, got {list(cos.shape)}")
    if sin.shape != cos.shape:
        raise ValueError(f"sin must have cos's shape, {list(cos.shape)}, got {list(sin.shape)}")
    check_style(style)
