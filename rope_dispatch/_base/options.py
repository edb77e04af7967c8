"""A call's options, in named groups. This is their one declaration.

The public functions pass plain tuples in the order of these classes, because making a NamedTuple costs
0.4 µs. A tuple may leave out trailing Nones, so a new field goes last, and its default is None.
Nothing in a group has been validated: the annotations say what a valid call holds.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor


class TableGroup(NamedTuple):
    """A table has cos and sin, or else turns, max_positions and attention_factor."""

    cos: Tensor | None
    sin: Tensor | None
    style: str
    axis_masks: Tensor | None = None
    turns: Tensor | None = None  # see `ComputedAngles` in `backends/job.py`
    max_positions: int | None = None
    attention_factor: float | None = None
    # These two only decide what the caller's own call is refused for. No registered op has them.
    is_axial: bool | None = None
    rotary_dim: int | None = None  # if stated, `apply_cos_sin` does not look for doubled columns
    by_channel: bool | None = None  # for the patch, and only of each token's own angles: see `StoredAngles`
    hadamard: int | None = None


def own_angles(cos: Tensor, sin: Tensor, style: str, rotary_dim: int, by_channel: bool = False) -> tuple[Any, ...]:
    """The fields of a `TableGroup`, for each token's own cos and sin."""
    return cos, sin, style, None, None, None, None, None, rotary_dim, by_channel or None


class CacheGroup(NamedTuple):
    """For an MLA cache, k is the latent, v is the rope, there is no layout, and `k_scale` is the one scale.

    A `DynamicScales` is spread over the fields of its tensor. Its `global_scale` is that tensor's scale.
    """

    k: Tensor
    v: Tensor | None  # None if there is none, or if it lies in k's pool
    layout: str | None = None
    geometry: str | Tensor | None = None  # see `_compile/pool.py`
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None
    k_scales: Tensor | None = None
    v_scales: Tensor | None = None
    k_min_scale: float | None = None
    v_min_scale: float | None = None
    k_power_of_two: bool | None = None
    v_power_of_two: bool | None = None


class NormGroup(NamedTuple):
    weight: Tensor | None
    eps: float | None = None
    weight_offset: float | None = None
    bias: Tensor | None = None
    centered: bool | None = None
    across_heads: bool | None = None
    after_rotation: bool | None = None
    frozen_weight: bool | None = None  # in a backward pass: it needs no gradient
    frozen_bias: bool | None = None
    channels: int | None = None  # that a torch module without a weight normalises together; only validation looks at it


class PagedSlots(NamedTuple):
    """In place of an append's slots: FlashInfer's page table, under its names. See `PageTable` in `backends/job.py`."""

    positions: Tensor
    batch_indices: Tensor  # `signature.h` expects the two tensors with an entry for each token first
    kv_indices: Tensor
    kv_indptr: Tensor


class Options(NamedTuple):
    table: TableGroup | None  # `signature.h` expects it first
    layout: str | None
    rotary_offset: int = 0
    inverse: bool = False
    inplace: bool = False
    cache: CacheGroup | None = None
    q_norm: NormGroup | None = None
    k_norm: NormGroup | None = None
    v_norm: NormGroup | None = None
    latent_norm: NormGroup | None = None
    omits_k: bool | None = None  # `return_k=False`
    q_scale: Tensor | None = None
    result_dtype: str | None = None  # of new results: `gather`'s, an adapter's, and fp8 q in a stored program
    # The outputs' scales are spread over fields as in a `CacheGroup`.
    q_min_scale: float | None = None
    q_power_of_two: bool | None = None
    k_scale: Tensor | None = None
    k_min_scale: float | None = None
    k_power_of_two: bool | None = None
    # `signature.h` knows this place. From here on, a tensor has an entry for each token, so other fields go above.
    q_factor: Tensor | None = None
    q_scales: Tensor | None = None
    k_scales: Tensor | None = None


FIRST_OPTION_BY_TOKEN = Options._fields.index("q_factor")


# Each group's class; the prefix of its fields where all options stand side by side, as in an op's schema; and the field
# that shows that the group is present when its first field is None.
_GROUPS: dict[str, tuple[Any, str, str]] = {
    "table": (TableGroup, "", "turns"),
    "cache": (CacheGroup, "cache_", "k"),
    "q_norm": (NormGroup, "q_", "eps"),
    "k_norm": (NormGroup, "k_", "eps"),
    "v_norm": (NormGroup, "v_", "eps"),
    "latent_norm": (NormGroup, "latent_", "eps"),
}
_DEFAULTS = dict(Options._field_defaults)


def _field(name: str) -> tuple[Any, tuple[str, ...], str]:
    if name not in _GROUPS:
        return None, (name,), name
    group, prefix, key = _GROUPS[name]
    return group, tuple(prefix + field for field in group._fields), prefix + key


# For each field of `Options`: its group's class, or None if it is a single value; its flat names; and its key's.
_FIELDS = [_field(name) for name in Options._fields]
_FIELD_NAMES = {group: group._fields for group, _, _ in _GROUPS.values()}


def named(plain: Sequence[Any]) -> Options:
    """From the tuples of a public function."""
    values: list[Any] = []
    for place, value in enumerate(plain):
        group = _FIELDS[place][0]
        values.append(value if group is None or value is None else group(*value))
    return Options(*values)


def flat(options: Options) -> dict[str, Any]:
    """Each option that is not None by its flat name, such as "q_weight"."""
    values = {}
    value: Any
    for (group, names, _), value in zip(_FIELDS, options, strict=True):
        if value is None:
            continue
        if group is None:
            values[names[0]] = value
            continue
        for name, member in zip(names, value, strict=True):
            if member is not None:
                values[name] = member
    return values


def from_flat(values: dict[str, Any]) -> Options:
    """The inverse of `flat`. Other names are ignored."""
    fields: list[Any] = []
    for group, names, key in _FIELDS:
        if group is None:
            fields.append(values.get(key, _DEFAULTS.get(key)))
        elif values.get(names[0]) is None and values.get(key) is None:
            fields.append(None)
        else:
            fields.append(group(*[values.get(name) for name in names]))
    return Options(*fields)


def changed(options: Options, changes: dict[str, Any]) -> Options:
    """`_replace` by flat names, in a form that torch.compile traces."""
    return from_flat(flat(options) | changes)


def labelled(label: str, cls: type, group: tuple[Any, ...] | None) -> dict[str, Any]:
    """A group's members by the names that error messages give them, such as "q_norm.weight"."""
    if group is None:
        return {}
    return {f"{label}.{field}": value for field, value in zip(_FIELD_NAMES[cls], group, strict=True)}
