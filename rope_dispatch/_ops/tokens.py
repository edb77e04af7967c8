"""Layouts: matches each tensor of a call to one grid of tokens, and makes it an operand."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._base.checks import FLOAT_DTYPES, INDEX_DTYPES, check_alike, check_choice, check_device, check_tensor, one_of
from .._base.options import PagedSlots
from ..backends.job import ABSENT, ROWS, Operand, PageTable

LAYOUTS = ("thd", "bshd", "bhsd", "sbhd")
DEFAULT_LAYOUTS = {3: "thd", 4: "bshd"}


def _axes(letters: str) -> tuple[int, int, int]:
    letters = letters.replace("t", "s")
    return letters.find("b"), letters.find("s"), letters.find("h")  # find() gives -1, which is ABSENT


def _is_one_of(sizes: Sequence[int], shapes: list[list[int]]) -> bool:
    # Comparing a size with one of another rank would still constrain a symbolic token count.
    return any(len(shape) == len(sizes) and list(sizes) == shape for shape in shapes)


def _looks_packed(shared: Tensor, positions: Any) -> bool:
    """Whether a tensor that all heads share is [T, width] or [T, 1, width], beside positions of [T] or [A, T]."""
    if shared.ndim != 3:
        return shared.ndim < 3
    has_token_axis_alone = positions.ndim == 1 or (positions.ndim == 2 and positions.shape[0] > 1)
    return bool(shared.shape[1] == 1 and has_token_axis_alone and positions.shape[-1] == shared.shape[0])


def _is_transposed(tensor: Tensor) -> bool:
    """An axis of size 1 may have any stride, and cannot be taken for another without a mismatch of shapes."""
    sizes, strides = tensor.shape, tensor.stride()
    return any(
        0 < strides[outer] < strides[inner] and sizes[outer] > 1 and sizes[inner] > 1
        for outer, inner in ((0, 1), (1, 2), (0, 2))
    )


def check_index_list(name: str, value: object, owner: str, device: torch.device) -> Tensor:
    indices = check_tensor(name, value, INDEX_DTYPES)
    check_device(name, indices, owner, device)
    if indices.ndim != 1:
        raise ValueError(f"{name} must have one dimension, got {list(indices.shape)}")
    return indices


class TokenGrid:
    """The [batch, sequence] grid that a call's leading tensor sets. Packed tokens are one batch."""

    def __init__(
        self,
        name: str,
        leader: object,
        layout: object,
        has_default_layout: bool = False,
        has_indices: bool = True,
        shared: bool = False,
    ) -> None:
        """A default layout needs a tensor of positions or slots, whose shape will show whether it was right."""
        self._name = name
        self.leader = check_tensor(name, leader, FLOAT_DTYPES, sharded=True)
        self._guessed = layout is None
        shape = list(self.leader.shape)
        if layout is None and has_default_layout:
            if len(shape) not in DEFAULT_LAYOUTS:
                raise ValueError(f"{name} must be [tokens, heads, head_dim] or have 4 dimensions, got {shape}")
            if not has_indices:
                raise ValueError(
                    f"layout is needed unless positions is a tensor, since a guess could rotate {name} {shape} "
                    f"along the wrong axis; pass {one_of([repr(fit) for fit in LAYOUTS if len(fit) == len(shape)])}"
                )
            layout = DEFAULT_LAYOUTS[len(shape)]
        self.layout = check_choice("layout", layout, LAYOUTS)
        letters = self.layout.replace("h", "") if shared and len(shape) != len(self.layout) else self.layout
        if len(shape) != len(letters):
            raise ValueError(f"{name} must have {len(letters)} dimensions in layout {layout!r}, got {shape}")
        operand = Operand(self.leader, _axes(letters))
        self.batch, self.sequence = operand.size(0), operand.size(1)

    @staticmethod
    def of_shared_head(name: str, leader: object, layout: object, slots: object, positions: object) -> "TokenGrid":
        """The leader may lack a head axis, so only the indices tell [T, 1, width] from [B, S, width]."""
        is_guess = layout is None
        if layout is None and isinstance(slots, Tensor):
            layout = "bshd" if slots.ndim > 1 else "thd"
        elif layout is None and not isinstance(positions, Tensor):
            raise ValueError(f"layout is needed unless slots or positions is a tensor; pass {one_of(LAYOUTS)}")
        elif layout is None:
            layout = (
                "thd" if _looks_packed(check_tensor(name, leader, FLOAT_DTYPES, sharded=True), positions) else "bshd"
            )
        grid = TokenGrid(name, leader, layout, has_default_layout=True, shared=True)
        grid._guessed = is_guess
        return grid

    def heads(self, name: str, value: object) -> Operand:
        return self._activation(name, value, self.layout)

    def shared_head(self, name: str, value: object) -> Operand:
        """A tensor that all heads share: it has no head axis, or one of size 1."""
        if not isinstance(value, Tensor) or value.ndim != len(self.layout):
            return self._activation(name, value, self.layout.replace("h", ""))
        operand = self.heads(name, value)
        if operand.size(2) != 1:
            raise ValueError(f"{name} is shared by all heads, so its head axis must be 1, got {list(value.shape)}")
        return operand

    def positions(self, value: Tensor, axis_count: int | None = None, takes_floats: bool = False) -> Operand:
        """M-RoPE's position axes take the place of the heads."""
        if value.is_floating_point() and not takes_floats:
            raise TypeError(
                f"positions must have dtype {one_of(INDEX_DTYPES)}, got {value.dtype}; "
                "float32 positions need a table built with stored=False"
            )
        if value.requires_grad:
            raise ValueError("positions have no gradient, but require grad; to learn angles, use apply_cos_sin")
        shapes, dtypes = self._position_shapes(), (*INDEX_DTYPES, torch.float32) if takes_floats else INDEX_DTYPES
        if axis_count is None:
            return self._indices("positions", value, shapes, dtypes)
        operand = self._indices("positions", value, shapes + [[axis_count, *shape] for shape in shapes[:2]], dtypes)
        if operand.tensor.ndim <= len(shapes[0]):
            return operand
        return Operand(operand.tensor, (ABSENT, 1, 0) if self.layout == "thd" else (1, 2, 0))

    def factor(self, value: object) -> Operand:
        operand = self._indices("q_factor", value, self._position_shapes(), [torch.float32])
        if operand.tensor.requires_grad:
            raise ValueError("q_factor has no gradient, but requires grad; detach it, or multiply q's result by it")
        return operand

    def angles(self, name: str, value: object) -> Operand:
        """Each token's own cos or sin. The caller checks the count of heads."""
        tensor = check_tensor(name, value, FLOAT_DTYPES, sharded=True)
        check_device(name, tensor, self._name, self.leader.device)
        if tensor.ndim == len(self.layout):
            operand = Operand(tensor, _axes(self.layout))
            fits = (operand.size(0) == 1 or operand.size(0) == self.batch) and operand.size(1) == self.sequence
        else:
            operand = Operand(tensor, (0, 1, ABSENT) if tensor.ndim == 3 else ROWS)
            fits = _is_one_of(tensor.shape[:-1], self._position_shapes())
        if not fits or tensor.shape[-1] == 0:
            sizes = {"b": f"{self.batch} or 1", "s": self.sequence, "t": self.sequence, "h": "heads or 1"}
            shapes: list[Any] = [*self._position_shapes(), [sizes[letter] for letter in self.layout[:-1]]]
            described = (f"[{', '.join(map(str, shape))}, rotary_dim / 2]" for shape in shapes)
            raise self._mismatch(name, tensor, one_of(dict.fromkeys(described)))
        return operand

    def _position_shapes(self) -> list[list[int]]:
        shapes = [[self.batch, self.sequence], [1, self.sequence], [self.sequence]]
        return shapes[2:] if self.layout == "thd" else shapes

    def slots(self, value: object) -> Operand:
        shape = [self.sequence] if self.layout == "thd" else [self.batch, self.sequence]
        if not isinstance(value, PagedSlots):
            return self._indices("slots", value, [shape], INDEX_DTYPES)
        positions = self._indices("positions", value.positions, [shape], INDEX_DTYPES)
        requests = self._indices("batch_indices", value.batch_indices, [shape], INDEX_DTYPES)
        pages = check_index_list("kv_indices", value.kv_indices, self._name, self.leader.device)
        starts = check_index_list("kv_indptr", value.kv_indptr, self._name, self.leader.device)
        return Operand(positions.tensor, positions.axes, page_table=PageTable(requests, pages, starts))

    def _activation(self, name: str, value: object, letters: str) -> Operand:
        tensor = check_tensor(name, value, FLOAT_DTYPES, sharded=True)
        check_alike(name, tensor, self._name, self.leader)
        if self._guessed and tensor.ndim == 4 and _is_transposed(tensor):
            raise ValueError(
                f"layout is needed, since {name} {list(tensor.shape)} has the strides of a transposed view, "
                f"{list(tensor.stride())}; pass layout='bhsd' for transformers' order, or else 'bshd' or 'sbhd'"
            )
        operand = Operand(tensor, _axes(letters))
        if tensor.ndim != len(letters) or (operand.size(0), operand.size(1)) != (self.batch, self.sequence):
            sizes = {"b": self.batch, "s": self.sequence, "t": self.sequence, "h": "heads", "d": "channels"}
            raise self._mismatch(name, tensor, f"[{', '.join(str(sizes[letter]) for letter in letters)}]")
        return operand

    def _indices(self, name: str, value: object, shapes: list[list[int]], dtypes: Sequence[torch.dtype]) -> Operand:
        tensor = check_tensor(name, value, dtypes, sharded=True)
        check_device(name, tensor, self._name, self.leader.device)
        if not _is_one_of(tensor.shape, shapes):
            raise self._mismatch(name, tensor, one_of(dict.fromkeys(map(str, shapes))))
        return Operand(tensor, (0, 1, ABSENT) if tensor.ndim == 2 else ROWS)

    def _mismatch(self, name: str, tensor: Tensor, expected: str) -> ValueError:
        hint = "; pass layout= if that is not the layout" if self._guessed and self.layout != "thd" else ""
        return ValueError(
            f"{name} must have shape {expected} to match {self._name} {list(self.leader.shape)} "
            f"in layout {self.layout!r}, got {list(tensor.shape)}{hint}"
        )


class SlotGrid(TokenGrid):
    """The grid of a call that has no activations, where slots of [T] or [B, S] lead."""

    def __init__(self, name: str, slots: object, device: torch.device) -> None:
        self._name, self._guessed = name, False
        self.leader = check_tensor(name, slots, INDEX_DTYPES)
        check_device(name, self.leader, "the cache", device)
        if self.leader.ndim not in (1, 2):
            raise ValueError(f"{name} must have shape [T] or [B, S], got {list(self.leader.shape)}")
        self.layout = "thd" if self.leader.ndim == 1 else "bshd"
        self.batch, self.sequence = 1 if self.leader.ndim == 1 else self.leader.shape[0], self.leader.shape[-1]
