"""Lets an adapter be replayed, as `_routes/observed.py` describes."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch import Tensor
from torch.compiler import is_dynamo_compiling  # noqa: F401 (`_WRAPPER` uses these)

from ..._base.options import FIRST_OPTION_BY_TOKEN
from ..._dispatch import override  # noqa: F401
from ..._ops import run  # noqa: F401
from ..._routes.observed import CALL, ObservedOp, without_launch  # noqa: F401
from ...backends._torch.internals import in_forward_ad  # noqa: F401
from . import constants

Adapter = TypeVar("Adapter", bound=Callable[..., Any])

# A wrapper has its adapter's own parameters, as sorting `*args` and `**kwargs` into a key costs as much as the replay.
_WRAPPER = """
def wrap(_function, _op):
    def {name}{parameters}:
        if is_dynamo_compiling() or in_forward_ad() or not run.replays:
            return _function({arguments})
        _key = _op, override.order, ({activations},), {positions}, {slots}, ({options},)
        _outputs = run.replays[0].replay(*_key)
        if type(_outputs) is tuple:
            return _outputs[_op.results]
        if _outputs is CALL:
            return _function({arguments})
        return without_launch(_key, _outputs, functools.partial(_function, {arguments}))
    return {name}
"""


class _PageTable(tuple[Tensor, ...]):
    """`signature.h` knows a page table by its being a subclass of tuple. This is quicker to make than `PagedSlots`."""


def replayed(
    *with_tokens: str, first_position: str | None = None, grid: str | None = None, page_table: tuple[str, ...] = ()
) -> Callable[[Adapter], Adapter]:
    """For an adapter that writes tensors only through our ops, and that reads no values on their device.

    Args:
        with_tokens: The parameters whose first dimension follows the token count. The first must have just that count.
            If it has over three dimensions, the tokens are not packed, and each shape has its own plan.
        first_position: The parameter that the op gets as its positions if it is an int. One plan serves every int.
        grid: A tensor that decides instead whether the tokens are packed, as they are if it has one dimension.
        page_table: The parameters in the order of `PagedSlots`, and then any with an entry for each request.
    """

    def decorate(function: Adapter) -> Adapter:
        parameters = inspect.signature(function).parameters
        bare = [inspect.Parameter(name, parameter.kind) for name, parameter in parameters.items()]
        placed = *with_tokens, first_position, grid, *page_table
        options = [parameter for name, parameter in parameters.items() if name not in placed]
        source = _WRAPPER.format(
            name=function.__name__,
            parameters=inspect.Signature(bare),
            arguments=", ".join(f"{name}={name}" for name in parameters),
            activations=", ".join(with_tokens),
            positions=first_position,
            slots=f"_PageTable(({', '.join(page_table)}))" if page_table else grid,
            options=", ".join(option.name for option in options),
        )
        defined: dict[str, Any] = {}
        exec(compile(source, f"<replayed {function.__name__}>", "exec"), globals(), defined)
        numbers = [place for place, option in enumerate(options) if "Tensor" not in str(option.annotation)]
        # A signature would take a later tensor to follow the token count.
        assert all(place in numbers for place in range(FIRST_OPTION_BY_TOKEN, len(options)))
        wrapper = defined["wrap"](function, ObservedOp(numbers, constants.is_kept))
        wrapper.__defaults__, wrapper.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
        return cast(Adapter, functools.update_wrapper(wrapper, function))

    return decorate
