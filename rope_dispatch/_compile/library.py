"""Registers ops with PyTorch's dispatcher.

Exported programs name these ops, so a schema may only ever gain arguments at its end, with defaults.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ..backends._torch.internals import decompose_in_export, hidden_from_dynamo

LIBRARY = torch.library.Library("rope_dispatch", "DEF")


def register(
    schema: str,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    library: torch.library.Library = LIBRARY,
    plain: Callable[..., Any] | None = None,
) -> Any:
    """`run_decompositions` puts `plain` in the op's place. A kernel that is its own fake kernel is plain already."""
    # The fake kernels derive their outputs' strides from their inputs'.
    name = library.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
    # After a graph break Dynamo would trace the kernel.
    library.impl(name, hidden_from_dynamo(kernel), "CompositeExplicitAutograd")
    op = getattr(getattr(torch.ops, library.ns), name).default
    if plain is not None or fake is kernel:
        decompose_in_export(op, plain or kernel)
    else:
        fake = functools.partial(_unless_for_onnx, name, fake)
    torch.library.register_fake(op, fake, lib=library)
    return op


def _unless_for_onnx(name: str, fake: Callable[..., Any], *arguments: Any) -> Any:
    if torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export():
        raise no_onnx_form(name)
    return fake(*arguments)


def no_onnx_form(name: str) -> NotImplementedError:
    return NotImplementedError(f"{name} does not export to ONNX; only rotary_embedding, apply_cos_sin and mla_rope do")
