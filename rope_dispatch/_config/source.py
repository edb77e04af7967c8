"""From a config object, a dict or a file to nested dicts and lists of a bounded size."""

import dataclasses
import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from torch import nn

from .._base.checks import wrong_type
from . import limits
from .fields import ConfigFields
from .limits import check_limit
from .models.spellings import SPELLED_KEYS
from .refusals.key_names import looks_positional

_SHAPING_KEYS = {"model_type", "type", "factor", *SPELLED_KEYS}
_TOO_LARGE = 10**limits.MAX_DIGITS
# Such a key can hold a table of labels or of modules, far larger than the rest of the config.
_SKIPPED = re.compile(r"id2\w+|\w+(2|_to_)id|vocab(ulary)?(_map)?|(quant(ization)?|compression)_config|quantization")


def read_config(source: object) -> ConfigFields:
    if isinstance(source, str | os.PathLike):
        source = _read_file(Path(source).expanduser())
    if isinstance(source, nn.Module):
        raise wrong_type("config", source, "a model's config, not the model")
    values = _attributes(source)
    if values is None:
        raise wrong_type("config", source, "a config object, a dict or a path")
    return ConfigFields.of("config", _BoundedCopy("config").of_dict("config", values, (id(source),)))


def bounded_fields(name: str, values: object) -> ConfigFields:
    if not isinstance(values, Mapping):
        raise wrong_type(name, values, "a dict")
    return ConfigFields.of(name, _BoundedCopy(name).of_dict(name, values, (id(values),)))


def _read_file(path: Path) -> object:
    file = path / "config.json" if path.is_dir() else path
    if not file.exists():
        raise FileNotFoundError(
            f"there is no config at {file}; for a model on the hub, pass transformers.AutoConfig.from_pretrained(name)"
        )
    if not file.is_file():  # opening a pipe can wait for ever
        raise ValueError(f"{file} is not a regular file; pass the model's config.json, or its contents as a dict")
    with file.open("rb") as stream:
        data = stream.read(limits.MAX_FILE_BYTES + 1)
    if len(data) > limits.MAX_FILE_BYTES:
        raise ValueError(f"{file} is past the limit of {limits.MAX_FILE_BYTES} bytes; pass the model's config.json")
    # A parsed value takes up to 50 times its bytes, so the values are counted first.
    check_limit(str(file), sum(map(data.count, (b",", b"[", b"{"))), limits.MAX_FILE_VALUES, "values")
    try:
        values = json.loads(data, object_pairs_hook=_without_conflicts, parse_int=_short_int)
    except json.JSONDecodeError as error:
        rest = error.doc[error.pos : error.pos + 40]
        found = repr(rest.splitlines()[0]) if rest else "the file's end"
        raise ValueError(f"{file} is not valid JSON: {error}, at {found}") from error
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not valid JSON: {error}; pass the model's config.json, saved as UTF-8") from error
    except RecursionError:
        raise ValueError(f"{file} is past the limit of {limits.MAX_DEPTH} levels of nesting") from None
    except ValueError as error:
        raise ValueError(f"{file} {error}") from None
    if not isinstance(values, dict):
        raise ValueError(f"{file} must hold a JSON object, got {type(values).__name__}")
    return values


def _short_int(digits: str) -> int:
    check_limit("has an int that", len(digits), limits.MAX_DIGITS, "digits")
    return int(digits)


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Refuses a repeated key: a `rope_scaling` pasted at the top of a file would lose to the null one further down."""
    values = dict(pairs)
    lost = {
        key: value for key, value in pairs if value is not None and value is not values[key] and value != values[key]
    }
    for key, value in lost.items():
        if key in _SHAPING_KEYS or isinstance(value, dict) or looks_positional(key[: limits.MAX_KEY_LENGTH]):
            raise ValueError(f"gives {key} more than once, with different values; keep only the one that applies")
    return values


def _attributes(source: object) -> Mapping[Any, Any] | None:
    if isinstance(source, Mapping):
        return source
    if hasattr(source, "to_dict") and not isinstance(source, type):
        values = source.to_dict()
        # A transformers config answers to the common names, but stores its model's own.
        names = getattr(source, "attribute_map", {})
        return {common: values[own] for common, own in names.items() if values.get(own) is not None} | dict(values)
    if hasattr(source, "__dict__") or hasattr(source, "model_type"):
        names = [key for key in dir(source) if not key.startswith("_") or key in ("_class_name", "_name_or_path")]
        return {key: getattr(source, key, None) for key in names}
    return None


@dataclasses.dataclass
class _BoundedCopy:
    """Copies nested config objects as dicts, and arrays as lists. A reference back to an enclosing one is dropped."""

    root: str
    values: int = 0
    characters: int = 0

    def of_dict(self, name: str, values: Mapping[Any, Any], ancestors: tuple[int, ...]) -> dict[str, Any]:
        self._count(values=len(values))
        result = {}
        for key, value in zip(map(str, values), values.values(), strict=True):
            check_limit(f"a key of {name}", len(key), limits.MAX_KEY_LENGTH, "characters")
            self._count(characters=len(name) + len(key))
            if id(value) not in ancestors and not _SKIPPED.fullmatch(key):
                result[key] = self._of_value(f"{name}.{key}", value, ancestors)
        return result

    def _of_value(self, name: str, value: Any, ancestors: tuple[int, ...]) -> Any:
        if isinstance(value, int) and abs(value) >= _TOO_LARGE:
            raise ValueError(f"{name} is past the limit of {limits.MAX_DIGITS} digits")
        if isinstance(value, str):
            self._count(characters=len(value))
        if value is None or isinstance(value, str | bytes | int | float | nn.Module):
            return value
        check_limit(self.root, len(ancestors), limits.MAX_DEPTH, "levels of nesting")
        ancestors = (*ancestors, id(value))
        if _is_config(name, value) and (nested := _attributes(value)) is not None:
            return self.of_dict(name, nested, ancestors)
        if isinstance(getattr(value, "shape", None), tuple) and hasattr(value, "tolist"):
            self._count(values=math.prod(size or 1 for size in value.shape))
            return value.tolist()
        if not isinstance(value, Sequence):
            return value
        self._count(values=len(value), characters=len(value) * len(name))
        return [self._of_value(name, item, ancestors) for item in value if id(item) not in ancestors]

    def _count(self, values: int = 0, characters: int = 0) -> None:
        self.values = check_limit(self.root, self.values + values, limits.MAX_VALUES, "keys and list items")
        self.characters = check_limit(self.root, self.characters + characters, limits.MAX_CHARACTERS, "characters")


def _is_config(name: str, value: object) -> bool:
    is_record = isinstance(value, Mapping | SimpleNamespace) or dataclasses.is_dataclass(value)
    return is_record or hasattr(value, "model_type") or (name.endswith("config") and not isinstance(value, Sequence))
