"""Layouts: matches each tensor of a call to one grid of tokens, and makes it an operand."""

from collections.abc import Sequence

from torch import Tensor

from .._base.checks import FLOAT_DTYPES, INDEX_DTYPES, check_alike, check_choice, check_device, check_tensor, one_of
from ..backends.job import ABSENT, Operand

LAYOUTS = ("thd", "bshd", "bhsd", "sbhd")
DEFAULT_LAYOUTS = {3: "thd", 4: "bshd"}


def _axes(letters: str) -> tuple[int, int, int]:
    letters = letters.replace("t", "s")
    return letters.find("b"), letters.find("s"), letters.find("h")  # find() gives -1, which is ABSENT


def _is_one_of(sizes: Sequence[int], shapes: list[list[int]]) -> bool:
    # Comparing a size with one of another rank would still constrain a symbolic token count.
    return any(len(shape) == len(sizes) and list(sizes) == shape for shape in shapes)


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
                    f"along the wrong axis; pass {one_of([repr(it) for it in LAYOUTS if len(it) == len(shape)])}"
                )
            layout = DEFAULT_LAYOUTS[len(shape)]
        self.layout = check_choice("layout", layout, LAYOUTS)
        letters = self.layout.replace("h", "") if shared and len(shape) != len(self.layout) else self.layout
        if len(shape) != len(letters):
            raise ValueError(f"{name} must have {len(letters)} dimensions in layout {layout!r}, got {shape}")
        operand = Operand(self.leader, _axes(letters))
        self.batch, self.sequence = operand.size(0), operand.size(1)

    @staticmethod
    def of_shared_head(name: str, leader: object, layout: object, slots: object) -> "TokenGrid":
        """The leader may lack a head axis, so only the slots tell [T, 1, width] from [B, S, width]."""
        if layout is None:
            layout = "bshd" if isinstance(slots, Tensor) and slots.ndim > 1 else "thd"
        return TokenGrid(name, leader, layout, has_default_layout=True, shared=True)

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

    def positions(self, value: object, axis_count: int | None = None) -> Operand:
        """M-RoPE's position axes take the place of the heads."""
        shapes = self._position_shapes()
        if axis_count is None:
            return self._indices("positions", value, shapes)
        operand = self._indices("positions", value, shapes + [[axis_count, *shape] for shape in shapes[:2]])
        if operand.tensor.ndim <= len(shapes[0]):
            return operand
        return Operand(operand.tensor, (ABSENT, 1, 0) if self.layout == "thd" else (1, 2, 0))

    def angles(self, name: str, value: object) -> Tensor:
        """Each token's own cos or sin."""
        tensor = check_tensor(name, value, FLOAT_DTYPES, sharded=True)
        check_device(name, tensor, self._name, self.leader.device)
        if not _is_one_of(tensor.shape[:-1], self._position_shapes()) or tensor.shape[-1] == 0:
            shapes = (f"[{', '.join(map(str, shape))}, rotary_dim / 2]" for shape in self._position_shapes())
            raise self._mismatch(name, tensor, one_of(dict.fromkeys(shapes)))
        return tensor

    def _position_shapes(self) -> list[list[int]]:
        shapes = [[self.batch, self.sequence], [1, self.sequence], [self.sequence]]
        return shapes[2:] if self.layout == "thd" else shapes

    def slots(self, value: object) -> Operand:
        shape = [self.sequence] if self.layout == "thd" else [self.batch, self.sequence]
        return self._indices("slots", value, [shape])

    def _activation(self, name: str, value: object, letters: str) -> Operand:
        tensor = check_tensor(name, value, FLOAT_DTYPES, sharded=True)
        check_alike(name, tensor, self._name, self.leader)
        operand = Operand(tensor, _axes(letters))
        if tensor.ndim != len(letters) or (operand.size(0), operand.size(1)) != (self.batch, self.sequence):
            sizes = {"b": self.batch, "s": self.sequence, "t": self.sequence, "h": "heads", "d": "channels"}
            raise self._mismatch(name, tensor, f"[{', '.join(str(sizes[letter]) for letter in letters)}]")
        return operand

    def _indices(self, name: str, value: object, shapes: list[list[int]]) -> Operand:
        tensor = check_tensor(name, value, INDEX_DTYPES, sharded=True)
        check_device(name, tensor, self._name, self.leader.device)
        if not _is_one_of(tensor.shape, shapes):
            raise self._mismatch(name, tensor, one_of(dict.fromkeys(map(str, shapes))))
        return Operand(tensor, (0, 1, ABSENT) if tensor.ndim == 2 else (ABSENT, 0, ABSENT))

    def _mismatch(self, name: str, tensor: Tensor, expected: str) -> ValueError:
        hint = "; pass layout= if that is not the layout" if self._guessed and self.layout != "thd" else ""
        return ValueError(
            f"{name} must have shape {expected} to match {self._name} {list(self.leader.shape)} "
            f"in layout {self.layout!r}, got {list(tensor.shape)}{hint}"
        )
