"""`norm_backward`, which a stored program of format 1 or 2 calls if it was exported with its backward pass."""

from typing import Any

import torch

from .._ops import NORM_GRADIENTS
from ..backends.base import Outputs
from ..backends.job import arithmetic_dtype
from .arguments import PARAMETER_NAMES, Reader, call_of
from .library import register
from .schemas import SCHEMAS

_READER = Reader(NORM_GRADIENTS)


def _norm_backward(*arguments: Any) -> Outputs:
    """Returns the gradients of q and k, and for each a row with the unrounded sums of its weight and its bias."""
    values = dict(zip(PARAMETER_NAMES[NORM_GRADIENTS.name], arguments, strict=False))
    checked, dtype = NORM_GRADIENTS.validate(call_of(_READER.key(arguments))), arithmetic_dtype(arguments[0].dtype)
    for name, norm in checked.norms.items():
        heads, width = checked.operands[name].size(2), checked.operands[name].width
        for key in (f"{name}_weight", f"{name}_bias"):
            if values.get(key) is not None:
                rows = values[key].to(dtype).reshape(-1, width)
                values[key] = rows.expand(norm.summed_rows(heads, width), width).flatten()
    q, k, *sums = torch.ops.rope_dispatch.norm_gradients(*values.values())
    return q, k, *(torch.cat([part.to(dtype) for part in pair])[None] for pair in (sums[:2], sums[2:]))


_PARAMETERS = SCHEMAS[NORM_GRADIENTS.name].removeprefix(NORM_GRADIENTS.name).partition(" -> ")[0]
register(f"norm_backward{_PARAMETERS} -> (Tensor, Tensor, Tensor, Tensor)", _norm_backward, _norm_backward)
