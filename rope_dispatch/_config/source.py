"""From a config object, a dict or a file to nested dicts."""

import dataclasses
import json
import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from torch import nn

from .._base.checks import wrong_type
from ..backends._support.notices import warn_caller
from .fields import ConfigFields


def read_config(source: object) -> ConfigFields:
    if isinstance(source, str | os.PathLike):
        source = _read_file(Path(source).expanduser())
    if isinstance(source, nn.Module):
        raise wrong_type("config", source, "a model's config, not the model")
    values = _attributes(source)
    if values is None:
        raise wrong_type("config", source, "a config object, a dict or a path")
    return ConfigFields.of("config", _with_nested_dicts(values, ancestors=(id(source),)))


def _read_file(path: Path) -> object:
    file = path / "config.json" if path.is_dir() else path
    if not file.exists():
        raise FileNotFoundError(
            f"there is no config at {file}; for a model on the hub, pass transformers.AutoConfig.from_pretrained(name)"
        )
    try:
        values = json.loads(file.read_bytes(), object_pairs_hook=partial(_last_of_each_key, file))
    except json.JSONDecodeError as error:
        found = repr(error.doc[error.pos :].splitlines()[0][:40]) if error.pos < len(error.doc) else "the file's end"
        raise ValueError(f"{file} is not valid JSON: {error}, at {found}") from error
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not valid JSON: {error}; save it as UTF-8") from error
    if not isinstance(values, dict):
        raise ValueError(f"{file} must hold a JSON object, got {type(values).__name__}")
    return values


def _last_of_each_key(file: Path, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A `rope_scaling` that is pasted at the top of a file loses to the null one further down."""
    values = dict(pairs)
    for key, value in pairs:
        if value is not None and value is not values[key] and value != values[key]:
            warn_caller(f"{file} gives {key} more than once, and only the last value counts: {values[key]!r}")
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
        return {key: getattr(source, key, None) for key in dir(source) if not key.startswith("_")}
    return None


def _with_nested_dicts(values: Mapping[Any, Any], ancestors: tuple[int, ...]) -> dict[Any, Any]:
    """Turns each nested config object into a dict. A reference back to an enclosing one is dropped."""
    result = {}
    for key, value in values.items():
        if id(value) not in ancestors:
            nested = _attributes(value) if _is_config(str(key), value) else None
            result[key] = value if nested is None else _with_nested_dicts(nested, (*ancestors, id(value)))
    return result


def _is_config(key: str, value: object) -> bool:
    if isinstance(value, nn.Module):
        return False
    is_record = isinstance(value, Mapping | SimpleNamespace) or dataclasses.is_dataclass(value)
    return is_record or hasattr(value, "model_type") or key.endswith("config")
