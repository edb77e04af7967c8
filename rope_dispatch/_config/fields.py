"""Typed reads from nested dicts. Each value remembers where it came from, so that an error can name its key."""

import numbers
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from .._base.checks import check_flag, check_int, wrong_type
from .limits import MAX_COUNT

_OFF_WORDS = ("", "none", "null", "false", "off", "no", "disabled")


def check_positive(name: str, value: Any, *, allow_zero: bool = False) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise wrong_type(name, value, "a number")
    number = value if isinstance(value, int) else float(value)  # a huge int has no float
    if not (0 < number <= sys.float_info.max or (allow_zero and number == 0)):
        raise ValueError(f"{name} must be {'zero or ' if allow_zero else ''}positive and finite, got {value}")
    return float(number)


def check_count(name: str, value: Any, minimum: int = 1) -> int:
    if (count := check_int(name, value, minimum)) > MAX_COUNT:
        raise ValueError(f"{name} must be at most 2^53")
    return count


def is_off(value: object) -> bool:
    """Whether `value` is one of the ways in which configs turn a feature off."""
    if isinstance(value, Mapping):
        return not value or any(value.get(key) is False for key in ("enabled", "enable"))
    return value.lower() in _OFF_WORDS if isinstance(value, str) else value in (None, 0, -1, [])


class _Entry(NamedTuple):
    name: str
    value: Any


@dataclass(frozen=True)
class ConfigFields:
    """One level of a config. Reading a missing key raises, unless a default is given.

    A null counts as missing, except that it hides the value that `over` would fall back on.
    """

    path: str
    entries: Mapping[str, _Entry]

    @classmethod
    def of(cls, path: str, values: object) -> "ConfigFields":
        if not isinstance(values, Mapping):
            raise wrong_type(path, values, "a dict")
        return cls(path, {str(key): _Entry(f"{path}.{key}", value) for key, value in values.items()})

    def over(self, fallback: "ConfigFields") -> "ConfigFields":
        return ConfigFields(self.path, {**fallback.entries, **self.entries})

    def with_defaults(self, values: Mapping[str, Any], path: str | None = None) -> "ConfigFields":
        """`path` is where an error says that such a value is from."""
        return self.over(ConfigFields.of(path or self.path, values))

    def updated(self, changes: "ConfigFields") -> "ConfigFields":
        return ConfigFields(self.path, {**self.entries, **changes.entries})

    def first_key(self, *keys: str) -> str | None:
        return next((key for key in keys if key in self), None)

    def only(self, *keys: str) -> "ConfigFields":
        return ConfigFields(self.path, {key: self.entries[key] for key in keys if key in self})

    def without(self, *keys: str) -> "ConfigFields":
        dropped = set(keys)
        return ConfigFields(self.path, {key: entry for key, entry in self.entries.items() if key not in dropped})

    def first_as(self, key: str, spellings: Sequence[str]) -> "ConfigFields":
        """The first of `spellings` that has a value, under the name `key`. "a.b" is the b in the dict a."""
        for spelling in spellings:
            parent, _, leaf = spelling.rpartition(".")
            if parent and not self.has_dict(parent):
                continue
            holder = self.child(parent) if parent else self
            if leaf in holder:
                return ConfigFields(self.path, {key: holder.entries[leaf]})
        return self.only()

    def renamed(self, **new_keys: str) -> "ConfigFields":
        moved = {new: self.entries[old] for old, new in new_keys.items() if old in self}
        return ConfigFields(self.path, {**self.without(*new_keys).entries, **moved})

    def replaced(self, old_key: str, key: str, value: object) -> "ConfigFields":
        """Holds `value` under `key` in place of `old_key`. Errors go on naming the old key."""
        return ConfigFields(self.path, {**self.without(old_key).entries, key: _Entry(self.name(old_key), value)})

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and self.get(key) is not None

    def __iter__(self) -> Iterator[str]:
        return (key for key in self.entries if key in self)

    def is_null(self, key: str) -> bool:
        return key in self.entries and key not in self

    def has_dict(self, key: str) -> bool:
        return isinstance(self.get(key), Mapping)

    def has_list(self, key: str) -> bool:
        return isinstance(self.get(key), list | tuple)

    def is_on(self, key: str) -> bool:
        return not is_off(self.get(key))

    def name(self, key: str) -> str:
        return self.entries[key].name if key in self.entries else f"{self.path}.{key}"

    def get(self, key: str) -> Any:
        return self.entries[key].value if key in self.entries else None

    def absent(self, key: str) -> ValueError:
        return ValueError(f"{self.name(key)} is needed, but is {'null' if self.is_null(key) else 'missing'}")

    def _read(self, key: str, default: object = None) -> Any:
        if key not in self and default is None:
            raise self.absent(key)
        return self.get(key) if key in self else default

    def number(self, key: str, default: float | None = None, *, allow_zero: bool = False) -> float:
        return check_positive(self.name(key), self._read(key, default), allow_zero=allow_zero)

    def fraction(self, key: str, default: float) -> float:
        fraction = self.number(key, default, allow_zero=True)
        if fraction > 1:
            raise ValueError(f"{self.name(key)} must be at most 1, got {fraction}")
        return fraction

    def integer(self, key: str, minimum: int = 1) -> int:
        return check_count(self.name(key), self._read(key), minimum)

    def flag(self, key: str, default: bool) -> bool:
        """A null is false, as it is to transformers."""
        return not self.is_null(key) and check_flag(self.name(key), self._read(key, default))

    def text(self, key: str, default: str | None = None) -> str:
        if not isinstance(value := self._read(key, default), str):
            raise wrong_type(self.name(key), value, "a string")
        return value

    def items(self, key: str) -> list[tuple[str, Any]]:
        """The name and the value of each item of a list."""
        values = self._read(key)
        if not isinstance(values, list | tuple):
            raise wrong_type(self.name(key), values, "a list")
        return [(f"{self.name(key)}[{index}]", value) for index, value in enumerate(values)]

    def counts(self, key: str, minimum: int = 0) -> list[int]:
        return [check_count(name, value, minimum) for name, value in self.items(key)]

    def child(self, key: str) -> "ConfigFields":
        value = self._read(key, {})
        return value if isinstance(value, ConfigFields) else ConfigFields.of(self.name(key), value)
