"""Serves the calls of one form, by the reading that was proven for it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._base.checks import is_dtensor
from ...backends._torch.internals import PLAIN_TENSORS
from .._common.findings import HEADLESS, Reading, UnprovenError
from .deferred import Deferred, Joined, Normed, NormedSlice, computed
from .forms import TensorForm
from .joins import cat_rotated
from .launch import LaunchSpec, narrowed
from .pending import Pending
from .planes import Planes, planes_of, sources_of

_IN_PIECES = Joined, NormedSlice


def rotary_dim_of(reading: Reading, table: Sequence[int]) -> int:
    """How many channels of a head rotate, given a table's shape. 0 if its columns cannot be read so."""
    if reading.packing == "matrices":
        return 2 * table[-3]
    columns = table[-2] if reading.packing == "pairs" else table[-1]
    if reading.packing in ("side by side", "alternating"):
        columns = 0 if columns % 2 else columns // 2
    return 2 * columns if reading.columns == "single" else 0 if columns % 2 else columns


class Plan:
    """It holds no tensor. Raises `UnprovenError` if the channels do not fit the reading.

    Attributes:
        length: The count of tokens in a sequence.
        head_count: The heads that headless channels are split into.
        is_contiguous: Whether the function's results are, for heads that are not. One token cannot show that.
        may_be_replayed: Whether a replay can stand for it, which takes the first of three axes for tokens.
    """

    def __init__(self, reading: Reading, tensors: Sequence[TensorForm], keep_dtype: bool = False) -> None:
        shape, table = tensors[reading.heads[0]][0], tensors[reading.tables[0]][0]
        table = table[1:] if reading.packing == "stacked" else table
        rotary_dim, self._is_headless = rotary_dim_of(reading, table), reading.layout == HEADLESS
        self.head_count = shape[-1] // max(rotary_dim, 1) if reading.repeats else 1
        if self._is_headless and "h" in reading.axes:
            self.head_count = table[reading.axes.index("h")]
        width, rest = divmod(shape[-1], max(self.head_count, 1))
        if rest or not 0 < rotary_dim <= width or (rotary_dim < width) != (reading.partial is not None):
            raise UnprovenError("is given tables whose columns do not fit the heads")
        dtype = reading.dtype
        for place in reading.heads:  # a function that narrows its results does so last
            if (own := tensors[place][1]) is not dtype:  # a dispatch mode would see `promote_types`
                dtype = torch.float64 if torch.float64 in (own, dtype) else torch.float32
        layout = "bshd" if self._is_headless else reading.layout
        offset = width - rotary_dim if reading.partial == "trailing" else 0
        by_channel = reading.columns == "each channel"
        self.spec = LaunchSpec(layout, reading.style, rotary_dim, by_channel, offset, dtype, keep_dtype)
        self.reading, self.length = reading, shape[0 if layout == "thd" else layout.index("s")]
        self.is_contiguous = reading.is_contiguous and self.length > 1
        self.may_be_replayed = len(shape) == 4 or (layout == "thd" and reading.rows == "all")
        self._narrows, self._shares_angles = dtype is not reading.dtype, "h" not in reading.axes
        self._is_one_launch = not (self._is_headless or self._narrows)

    def rotate(self, pending: Pending | None, attention: object, tensors: Sequence[Any]) -> Any:
        """With `pending`, the results are deferred. Raises `UnprovenError` for tables that no launch can read."""
        reading, spec = self.reading, self.spec
        q, k = tensors[reading.heads[0]], tensors[reading.heads[1]] if len(reading.heads) == 2 else None
        device, sources = q.device, sources_of(reading, tensors)
        for source in sources:
            if source is not None:
                _check_usable(source, device)
        if pending is None and self._is_one_launch and type(q) not in _IN_PIECES and type(k) not in _IN_PIECES:
            q_norm = k_norm = None
            if isinstance(q, Deferred):
                q, q_norm = q.fusable(spec.layout) or (q.value(), None)
            if isinstance(k, Deferred):
                k, k_norm = k.fusable(spec.layout) or (k.value(), None)
            results = spec.launch(planes_of(*sources, reading, self.length, spec.dtype, device), q, k, q_norm, k_norm)
            rotated = results[0] if k is None else results
            return narrowed(rotated) if spec.keep_dtype else rotated
        waiting = pending or Pending()
        planes = waiting.shared(planes_of, sources, reading, self.length, spec.dtype, device)
        rotated = self._deferred(waiting, attention, planes, q)
        if k is not None:
            rotated = rotated, self._deferred(waiting, attention, planes, k)
        return rotated if pending else waiting.now(rotated)

    def _deferred(self, pending: Pending, attention: object, planes: Planes, heads: Any) -> Any:
        spec = self.spec
        if self._is_headless:
            rotated = self._rotate_headless(pending, planes, heads, getattr(attention, "heads", None))
        elif type(heads) is Joined and spec.layout[heads.dim] in "st" and heads.is_waiting and self._shares_angles:
            rotated = _rotate_each_stream(pending, spec, planes, heads)
        else:
            rotated = pending.rotate(spec, planes, heads)
        if not self._narrows:
            return rotated
        dtype = self.reading.dtype
        return Deferred(rotated.shape, dtype, rotated.device, lambda: computed(rotated).to(dtype))

    def _rotate_headless(self, pending: Pending, planes: Planes, heads: Any, model_heads: object) -> Deferred:
        """Splits the channels into heads, or else takes them as one wide head."""
        heads, shape = heads if isinstance(heads, Normed) else computed(heads), heads.shape
        spec, count = self.spec, self.head_count
        # Neighbouring pairs may be split into heads anywhere, and the kernels' norms are tuned for the model's heads.
        may_split = isinstance(heads, Normed) and spec.style == "interleaved" and spec.rotary_dim == shape[-1]
        wanted = model_heads if type(model_heads) is int else 0
        if may_split and self._shares_angles and wanted > 0 and spec.rotary_dim % (2 * wanted) == 0:
            count, spec = wanted, spec._replace(rotary_dim=spec.rotary_dim // wanted)
            planes = pending.shared(_by_head, planes, count)
        rotated = pending.rotate(spec, planes, heads.unflatten(-1, (count, shape[-1] // count)))
        return Deferred(shape, rotated.dtype, rotated.device, lambda: rotated.value().flatten(2))


def _check_usable(table: Any, device: torch.device) -> None:
    if type(table) not in PLAIN_TENSORS and not (is_dtensor(table) and all(p.is_replicate() for p in table.placements)):
        kind = "sharded DTensor" if is_dtensor(table) else type(table).__name__
        raise UnprovenError(f"is given a table that is a {kind}")
    if table.device != device and not table.is_cpu:
        raise UnprovenError(f"is given a table on {table.device} for heads on {device}; move the table there")
    # Its gradient would take us no less time than it takes the model.
    if table.requires_grad and torch.is_grad_enabled():
        raise UnprovenError("is given a table that needs a gradient; freeze it if it is not meant to be learned")


def _by_head(cos: Tensor, sin: Tensor, count: int) -> Planes:
    """As [batch or 1, sequence, head, column]."""
    cos, sin = cos.unflatten(-1, (count, -1)), sin.unflatten(-1, (count, -1))
    return (cos, sin) if cos.ndim == 4 else (cos[None], sin[None])


def _rotate_each_stream(pending: Pending, spec: LaunchSpec, planes: Planes, joined: Joined) -> Any:
    """Each stream has its own norm, so the streams are joined after the rotation and not before it."""
    runs = pending.shared(_cut, planes, tuple([stream.shape[joined.dim] for stream in joined.streams]))
    rotated = [pending.rotate(spec, rows, stream) for stream, rows in zip(joined.streams, runs, strict=True)]
    return cat_rotated(rotated, joined.dim, joined.shape, are_private=True)


def _cut(cos: Tensor, sin: Tensor, lengths: tuple[int, ...]) -> list[Planes]:
    return list(zip(cos.split_with_sizes(lengths, -2), sin.split_with_sizes(lengths, -2), strict=True))
