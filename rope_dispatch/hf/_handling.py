"""Finds code that changes cos on its way from a rotary module to a layer, where no probe would see it."""

import dis
import itertools
from types import CodeType

from torch import nn

from ._dependencies import code_objects
from ._methods import methods_of


def method_that_changes_cos(owner: nn.Module) -> str | None:
    """Looks at a module that the tables pass through, and at those of its children that are given cos."""
    for cls in dict.fromkeys(map(type, (owner, *owner.children()))):
        for label, _, function in methods_of(cls):
            handles_tables = cls is type(owner) or "cos" in _parameters(function.__code__)
            if handles_tables and any(map(_computes_cos, code_objects(function.__code__))):
                return label
    return None


def _parameters(code: CodeType) -> tuple[str, ...]:
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]


def _computes_cos(code: CodeType) -> bool:
    """Whether it takes a cosine, or assigns to `cos` in any way but `cos, sin = tables`."""
    if "cos" in code.co_names:
        return True
    if "cos" not in code.co_varnames + code.co_cellvars:
        return False
    instructions = [it for it in dis.get_instructions(code) if it.opname != "EXTENDED_ARG"]
    # From Python 3.12 on, a comprehension is inlined, and ends by restoring its variables.
    is_restored = any(it.opname == "LOAD_FAST_AND_CLEAR" and it.argval == "cos" for it in instructions)
    harmless = ("UNPACK_SEQUENCE", "SWAP", "STORE_FAST") if is_restored else ("UNPACK_SEQUENCE",)
    for before, instruction in itertools.pairwise(instructions):
        # Python 3.13 fuses a store with the next instruction.
        name = (
            instruction.argval[0]
            if isinstance(instruction.argval, tuple) and instruction.argval
            else instruction.argval
        )
        is_store = instruction.opname.startswith(("STORE_FAST", "STORE_DEREF"))
        if is_store and name == "cos" and not before.opname.startswith(harmless):
            return True
    return False
