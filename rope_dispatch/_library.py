"""The `torch.ops.rope_dispatch` namespace.

Exported programs name these ops, so a schema may only ever gain arguments at its end, with defaults.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._compile import _disable_dynamo

LIBRARY = torch.library.Library("rope_dispatch", "DEF")

# Trailing arguments of a schema, by their names in `Settings`, whose defaults they have.
Options = dict[str, str]
AXES: Options = {"axis_masks": "Tensor? axis_masks=None"}
NORMS: Options = {
    f"{tensor}_{name}": f"{kind}? {tensor}_{name}=None"
    for tensor in "qk"
    for name, kind in (("weight", "Tensor"), ("eps", "float"), ("weight_offset", "float"))
}


def register(schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    # The fake kernels derive their outputs' strides from their inputs'.
    name = LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
    # After a graph break Dynamo would trace the kernel. Unlike torch.compiler.disable, this imports it lazily.
    LIBRARY.impl(name, _disable_dynamo(kernel), "CompositeExplicitAutograd")
    op = getattr(torch.ops.rope_dispatch, name).default
    torch.library.register_fake(op, fake, lib=LIBRARY)
    return op
