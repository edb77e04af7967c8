"""A call in diffusers' manner: its arguments go by their order, and its tables are packed before they are read."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from ..._base.tracing import is_traced, may_be_transformed
from ...backends import faults
from ...backends._torch.devices import is_capturing
from ...backends._torch.internals import in_backward, outermost_called_module
from .._common.findings import REPEATED_COLUMNS, Variant
from .deferred import HEADS, Deferred, Heads, Joined, Normed, computed
from .joins import cat_rotated
from .launch import LaunchSpec, are_usable_tables, launch_spec
from .packed_tables import PackedTables, Planes
from .pending import Pending
from .table_memory import has_copies_in_this_pass, memory_of

Packing = Literal["cos, sin", "(cos, sin)", "complex"]


class Convention(NamedTuple):
    """One way to call a rotation function."""

    activations: int  # q, or q and k
    packing: Packing
    table_head_axis: int | None  # where 4-D tables have their axis for the heads
    is_headless: bool  # the activations are [batch, sequence, channel], and so not yet split into heads


class PackedCall:
    """The call's keyword arguments are literals of the source, and were part of the probe."""

    def __init__(self, convention: Convention, variant: Variant, keep_dtype: bool) -> None:
        self._convention, self._columns, self._keep_dtype = convention, variant.columns, keep_dtype
        self._variant = variant._replace(columns="single")  # as it reads the packed tables
        # The tables' axis of size 1. Beside headless activations each head has its own angles, as in LTX-2.
        self._idle_axis = None if convention.is_headless else convention.table_head_axis

    def look_ahead(self, attention: object, cos: Tensor, sin: object) -> bool:
        """Whether the two are doubled tables, whose check is under way or done once this returns."""
        if self._columns not in REPEATED_COLUMNS or is_traced():
            return False
        if has_copies_in_this_pass(cos, id(attention)):
            return True
        tables = self._cos_and_sin((cos, sin))
        return tables is not None and self._packed(id(attention), *tables, torch.float32, cos.device) is not None

    def rotate(self, pending: Pending | None, attention: object, args: tuple[Any, ...], literals: object) -> Any:
        """None if the call is left to the model's function."""
        if pending is None:
            own = Pending()
            return own.now(self.rotate(own, attention, args, literals))
        count, packing, _, is_headless = self._convention
        given = args[count:]
        if packing != "cos, sin":
            given = () if len(given) != 1 else given * 2 if packing == "complex" else given[0]
        if (tables := self._cos_and_sin(given)) is None:
            return None
        q, k = args[0], args[1] if count == 2 else None
        if not isinstance(q, HEADS) or (count == 2 and not isinstance(k, HEADS)) or (is_headless and q.ndim != 3):
            return None
        dtype = torch.float64 if q.dtype is torch.float64 else torch.float32
        if self._variant.promotes and tables[0].dtype is not dtype:
            return None

        key = id(tables[0]), id(tables[1]), self._columns, self._idle_axis, dtype, q.device
        _, packed = pending.packed.get(key) or (tables, self._packed((id(attention), self), *tables, dtype, q.device))
        if packed is None or (planes := packed.planes(q.device)) is None:
            return None
        if is_headless:
            heads = getattr(attention, "heads", None)
            rotated = self._rotate_headless(pending, planes, q, heads if type(heads) is int else 0)
        else:
            rotated = self._rotate_heads(pending, packed, planes, q, k)
        if isinstance(rotated, (Deferred, tuple)):  # it waits
            pending.packed[key] = tables, packed  # holding the tables keeps their ids theirs
        return rotated

    def _cos_and_sin(self, given: object) -> Planes | None:
        if not isinstance(given, (tuple, list)) or len(given) != 2 or not type(given[0]) is type(given[1]) is Tensor:
            return None
        (cos, sin), (_, _, axis, is_headless) = given, self._convention
        fits = cos.ndim in (2, 3) if axis is None else cos.ndim == 4 and (is_headless or cos.shape[axis] == 1)
        return (cos, sin) if fits else None

    def _packed(
        self, reader: object, cos: Tensor, sin: Tensor, dtype: torch.dtype, device: torch.device
    ) -> PackedTables | None:
        """This pass's copy of the tables, for heads on `device`. `reader` is as in `memory_of`."""
        # CogView4 makes its tables on the CPU, and leaves it to the rotation function to move them.
        home = cos.device if cos.is_cpu and not is_capturing(device) else device
        if may_be_transformed() or not are_usable_tables(self._columns, cos, sin, home):
            return None
        form = self._columns, self._idle_axis, dtype
        # The ops must be the same at every run of a checkpoint or a graph. On the host, sharing would save no wait.
        if is_traced() or is_capturing(cos.device) or faults.checked_on_host(device):
            return PackedTables(cos, sin, *form)
        # Layers that are called one by one, or by two models, are not in one pass.
        copies, caller = memory_of(cos, sin, reader).copies, id(outermost_called_module())
        if form not in copies or (copies[form][0] != caller and not in_backward()):
            with torch.inference_mode(False):  # a later pass may train
                copies[form] = caller, PackedTables(cos, sin, *form)
        packed: PackedTables = copies[form][1]
        return packed

    def _spec(self, packed: PackedTables, planes: Planes, q: Heads, k: Heads | None = None) -> LaunchSpec | None:
        """`planes` belong to `packed`, so their id lasts as long as its specs do."""
        key = self, id(planes), q.shape, q.dtype, None if k is None else (k.shape, k.dtype)
        if (spec := packed.specs.get(key)) is None:
            spec = packed.specs[key] = launch_spec(self._variant, self._keep_dtype, q, k, *planes)
        return spec

    def _rotate_heads(self, pending: Pending, packed: PackedTables, planes: Planes, q: Heads, k: Heads | None) -> Any:
        is_joined = type(q) is Joined and k is None
        if is_joined and (rotated := self._rotate_each_stream(pending, packed, planes, q)) is not None:
            return rotated
        if (spec := self._spec(packed, planes, q, k)) is None:
            return None
        rotated = pending.rotate(spec, planes, q, packed)
        return rotated if k is None else (rotated, pending.rotate(spec, planes, k, packed))

    def _rotate_each_stream(self, pending: Pending, packed: PackedTables, planes: Planes, joined: Any) -> Any:
        """Each stream has its own norm, so the streams are joined after the rotation and not before it."""
        dim, layout = joined.dim, self._variant.layout_of(len(joined.shape), planes[0], None)
        is_along_tokens = layout is not None and layout[dim] in "st"
        if not is_along_tokens or joined.shape[dim] != planes[0].shape[-2] or not joined.is_waiting:
            return None
        rotated, lengths = [], tuple([stream.shape[dim] for stream in joined.streams])
        for stream, rows in zip(joined.streams, packed.streams(lengths), strict=True):
            if (spec := self._spec(packed, rows, stream)) is None:
                return None
            rotated.append(pending.rotate(spec, rows, stream))
        return cat_rotated(rotated, dim, joined.shape, are_private=True)

    def _rotate_headless(self, pending: Pending, planes: Planes, q: Any, head_count: int) -> Deferred | None:
        """Splits the channels into heads that each have their own angles, or else takes them as one wide head."""
        q, (cos, sin) = q if isinstance(q, Normed) else computed(q), planes
        shape, pairs = q.shape, cos.shape[-1]
        # Neighbouring pairs may be split into heads anywhere, and the kernels' norms are tuned for the model's heads.
        may_split = isinstance(q, Normed) and self._variant.style == "interleaved" and 2 * pairs == shape[-1]
        if cos.ndim == 4:
            cos, sin = cos.transpose(1, 2), sin.transpose(1, 2)
        else:
            count = head_count if may_split and head_count and pairs % head_count == 0 else 1
            cos, sin = cos.unflatten(-1, (count, -1)), sin.unflatten(-1, (count, -1))
        count = cos.shape[-2]
        if shape[-1] % count:
            return None
        heads = q.unflatten(-1, (count, shape[-1] // count))
        if (spec := launch_spec(self._variant, self._keep_dtype, heads, None, cos[..., 0, :], sin[..., 0, :])) is None:
            return None
        if count > 1:
            spec = spec._replace(cos=cos if cos.ndim == 4 else cos[None], sin=sin if sin.ndim == 4 else sin[None])
        rotated = pending.rotate(spec, planes, heads)
        return Deferred(shape, rotated.dtype, rotated.device, lambda: rotated.value().flatten(2))
