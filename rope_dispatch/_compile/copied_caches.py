"""For fake kernels: keeps Inductor, before torch 2.13, from copying a cache that does not start its buffer.

Where it cannot let an op write a tensor in place, it writes a copy, and copies that back. It reads the copy from
twice the tensor's offset, so every slot that the op leaves alone gets another's contents.
"""

from typing import Any

import torch

from ..backends._torch.internals import example_value, node_being_lowered

MISPLACES_COPIES = torch.__version__ < "2.13"


def refuse_misplaced_copies() -> None:
    """For the cases that show only in Inductor's final graph. `graph_inputs.py` meets the others in Dynamo."""
    if not MISPLACES_COPIES or (node := node_being_lowered()) is None:
        return
    for argument in node.all_input_nodes:
        copy = _viewed(argument)
        if copy.target is torch.ops.aten.clone.default and copy.args[0].target is torch.ops.aten.as_strided.default:
            source = _viewed(copy.args[0])
            if source.op == "placeholder" and example_value(source.meta["val"].storage_offset()) != 0:
                raise RuntimeError(
                    "this graph makes Inductor copy a cache that is a slice of a buffer, which torch before 2.13 "
                    "would corrupt; read what the cache held in a graph before the one that writes it, "
                    "or give each layer's K and V buffers of their own"
                )


def _viewed(node: Any) -> Any:
    while getattr(node.target, "is_view", False):
        node = node.args[0]
    return node
