"""The `torch.ops.rope_dispatch` namespace.

Exported programs name these ops, so a schema may only ever gain arguments at its end, with defaults.
"""

from collections.abc import Callable
from typing import Any

import torch

LIBRARY = torch.library.Library("rope_dispatch", "DEF")


def register(schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    # The fake kernels derive their outputs' strides from their inputs'.
    name = LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
    LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    op = getattr(torch.ops.rope_dispatch, name).default
    torch.library.register_fake(op, fake, lib=LIBRARY)
    return op
