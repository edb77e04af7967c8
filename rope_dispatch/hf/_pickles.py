"""What a pickle holds of a switch. Loading probes again, since the model's code may have changed since.

Stored files name `load_attention`, and hold its arguments in order.
"""

import contextlib
import copyreg
import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from ._common.findings import UnprovenError
from ._install.attention import AttentionSwitch
from ._probes.methods import rotating_methods
from ._probes.norm import norm_specimen, recognise_norm
from ._read.members import Members


def load_attention(
    base: type, norms: dict[str, nn.Module], keep_dtype: bool | None, members: Members = frozenset()
) -> Callable[[], Any]:
    """Returns a maker of blank instances, which are patched if the probes still allow it."""
    kinds = {attribute: kind for attribute, norm in norms.items() if (kind := recognise_norm(norm))}
    # An IP-Adapter's processor is a module too, but has no forward.
    has_forward = getattr(base, "forward", nn.Module.forward) is not nn.Module.forward
    with contextlib.suppress(UnprovenError):
        if methods := rotating_methods(base, not has_forward and base.__call__ is not nn.Module.__call__, members):
            return AttentionSwitch(base, methods, kinds if len(kinds) == len(norms) else {}, keep_dtype)
    return functools.partial(object.__new__, base)


def _reduce_attention(switch: AttentionSwitch) -> tuple[Any, ...]:
    norms = {attribute: norm_specimen(kind) for attribute, kind in switch.norms.items()}
    return load_attention, (switch.base, norms, switch.keep_dtype, switch.members)


copyreg.pickle(AttentionSwitch, _reduce_attention)
