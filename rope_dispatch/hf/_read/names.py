"""Finds code that may rotate, by the names that it uses. Only a probe can show what it computes."""

import dis
import inspect
import re
from types import FunctionType

from torch import nn

from ...backends._torch.internals import own_modules
from .._common.functions import argument_names, code_objects, is_library_code, parameters_of

TABLE_NAME = re.compile(r"rotary|(?<![a-z])rope|freqs", re.IGNORECASE)
COS_NAME, SIN_NAME = (re.compile(rf"(?<![a-z]){word}(?![a-z])") for word in ("cos", "sin"))
# What swaps each pair's channels, as one step of a rotation.
SWAP_NAME = re.compile(r"rotate_(half|every|interleaved)", re.IGNORECASE)
_ROTATION_NAME = re.compile(r"apply\w*_(rope|rot(?!at|s\b))|rope_(apply|rotate)|rotate_queries", re.IGNORECASE)
_ROTARY_NAME = re.compile(r"[Rr]otary|Rope|RoPE|(?<![A-Za-z])rope")


def names_a_rotation(name: str) -> bool:
    return bool(_ROTATION_NAME.search(name)) and not SWAP_NAME.search(name)


def is_named_for_rope(name: str) -> bool:
    return bool(_ROTARY_NAME.search(name))


def takes_cos_and_sin(function: object) -> bool:
    return isinstance(function, FunctionType | nn.Module) and {"cos", "sin"} <= parameters_of(function).keys()


def names_in(function: FunctionType) -> set[str]:
    """Its globals and attributes."""
    return {name for code in code_objects(function.__code__) for name in code.co_names}


def rotary_modules(model: nn.Module) -> list[str]:
    """The modules that are named for RoPE, or else those that use a function which is, or else such an argument."""
    named = ((name, type(module)) for name, module in model.named_modules())
    own = [(name, cls) for name, cls in named if not issubclass(cls, nn.ModuleList | nn.ModuleDict)]
    found = [name for name, cls in own if is_named_for_rope(f"{name.rpartition('.')[2]} {cls.__name__}")]
    forwards = {} if found else {cls: inspect.unwrap(cls.forward) for cls in {cls for _, cls in own}}
    forwards = {cls: it for cls, it in forwards.items() if isinstance(it, FunctionType) and not is_library_code(it)}
    for names_used in (_functions_named, _arguments_read):
        users = {cls for cls, forward in forwards.items() if any(map(is_named_for_rope, names_used(forward)))}
        found = found or [name for name, cls in own if cls in users]
    return found


def _functions_named(function: FunctionType) -> set[str]:
    return {name for name in names_in(function) if isinstance(function.__globals__.get(name), FunctionType)}


def processor_of(module: nn.Module) -> object | None:
    processor = vars(module).get("processor", own_modules(module).get("processor"))
    return processor if callable(processor) and isinstance(type(processor).__call__, FunctionType) else None


def reads_a_table(function: FunctionType) -> bool:
    """Whether it does anything with a parameter that is named like a table of angles."""
    return any(map(TABLE_NAME.search, _arguments_read(function)))


def _arguments_read(function: FunctionType) -> set[str]:
    code = function.__code__
    loads = (step.argval for step in dis.get_instructions(code) if "LOAD_FAST" in step.opname or "DEREF" in step.opname)
    loaded = {name for load in loads for name in (load if isinstance(load, tuple) else (load,))}
    return loaded.intersection(argument_names(code))
