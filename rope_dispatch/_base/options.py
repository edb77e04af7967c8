"""A call's options, in named groups. This is their one declaration.

The public functions pass plain tuples in the order of these classes, because making a NamedTuple costs
0.4 µs. A tuple may leave out trailing Nones, so a new field goes last, and its default is None.
Nothing in a group has been validated: the annotations say what a valid call holds.
"""

from typing import Any, NamedTuple, get_args, get_type_hints

from torch import Tensor


class TableGroup(NamedTuple):
    cos: Tensor
    sin: Tensor
    style: str
    axis_masks: Tensor | None = None


class CacheGroup(NamedTuple):
    """For an MLA cache, k is the latent, v is the rope, and `k_scale` is the one scale."""

    k: Tensor
    v: Tensor | None  # None if it lies in k's pool
    layout: str | None = None
    geometry: str | Tensor | None = None  # see `_paging/pool.py`
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None


class NormGroup(NamedTuple):
    weight: Tensor
    eps: float | None = None
    weight_offset: float | None = None


class Options(NamedTuple):
    table: TableGroup | None  # `signature.h` expects it first
    layout: str | None
    rotary_offset: int = 0
    inverse: bool = False
    inplace: bool = False
    cache: CacheGroup | None = None
    q_norm: NormGroup | None = None
    k_norm: NormGroup | None = None


# Each group's class, and the prefix of its fields where all options stand side by side, as in an op's schema.
_GROUPS: dict[str, tuple[Any, str]] = {
    "table": (TableGroup, ""),
    "cache": (CacheGroup, "cache_"),
    "q_norm": (NormGroup, "q_"),
    "k_norm": (NormGroup, "k_"),
}
_DEFAULTS = dict(Options._field_defaults)
# For each field of `Options`: its group's class, or None if it is a single value, and its flat names.
_FIELDS: list[tuple[Any, tuple[str, ...]]] = [
    (_GROUPS[name][0], tuple(_GROUPS[name][1] + field for field in _GROUPS[name][0]._fields))
    if name in _GROUPS
    else (None, (name,))
    for name in Options._fields
]
_FIELD_NAMES = {group: group._fields for group, _ in _GROUPS.values()}


def named(plain: tuple[Any, ...]) -> Options:
    """From the tuples of a public function."""
    values: list[Any] = []
    for place, value in enumerate(plain):
        group = _FIELDS[place][0]
        values.append(value if group is None or value is None else group(*value))
    return Options(*values)


def flat(options: Options) -> dict[str, Any]:
    """Each option by its flat name, such as "q_weight". An absent group has no entries."""
    values = {}
    value: Any
    for (group, names), value in zip(_FIELDS, options, strict=True):
        if group is None:
            values[names[0]] = value
        elif value is not None:
            for name, member in zip(names, value, strict=True):
                values[name] = member
    return values


def from_flat(values: dict[str, Any]) -> Options:
    """The inverse of `flat`. A group is absent if its first field is. Other names are ignored."""
    fields: list[Any] = []
    for group, names in _FIELDS:
        first = values.get(names[0], _DEFAULTS.get(names[0]))
        fields.append(first if group is None or first is None else group(*[values.get(name) for name in names]))
    return Options(*fields)


def changed(options: Options, changes: dict[str, Any]) -> Options:
    """`_replace` by flat names, in a form that torch.compile traces."""
    return from_flat(flat(options) | changes)


def labelled(label: str, cls: type, group: tuple[Any, ...] | None) -> dict[str, Any]:
    """A group's members by the names that error messages give them, such as "q_norm.weight"."""
    if group is None:
        return {}
    return {f"{label}.{field}": value for field, value in zip(_FIELD_NAMES[cls], group, strict=True)}


def _type_names() -> dict[str, str]:
    names = {}
    for group, prefix in _GROUPS.values():
        for field, hint in get_type_hints(group).items():
            names[prefix + field] = (get_args(hint) or [hint])[0].__name__
    return names


# The type of each group's fields in a schema, by flat name: "Tensor", "float" and so on.
SCHEMA_TYPES = _type_names()
# The options that get a gradient.
LEARNED = tuple(
    name for group, names in _FIELDS if group is NormGroup for name in names if SCHEMA_TYPES[name] == "Tensor"
)
