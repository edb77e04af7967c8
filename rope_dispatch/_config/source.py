"""From a config object, a dict or a file to the settings of its text model."""

import json
import os
from collections.abc import Mapping
from pathlib import Path

from torch import nn

from .._checks import wrong_type
from .fields import ConfigFields


def read_text_config(source: object) -> ConfigFields:
    if isinstance(source, str | os.PathLike):
        source = _read_file(Path(source).expanduser())
    config = _as_fields("config", source)
    if "text_config" in config:
        return _as_fields(config.name("text_config"), config.get("text_config")).over(config.only("model_type"))
    return config


def _read_file(path: Path) -> object:
    file = path / "config.json" if path.is_dir() else path
    if not file.exists():
        raise FileNotFoundError(
            f"there is no config at {file}; for a model on the hub, pass transformers.AutoConfig.from_pretrained(name)"
        )
    try:
        values = json.loads(file.read_bytes())
    except json.JSONDecodeError as error:
        found = repr(error.doc[error.pos :].splitlines()[0][:40]) if error.pos < len(error.doc) else "the file's end"
        raise ValueError(f"{file} is not valid JSON: {error}, at {found}") from error
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not valid JSON: {error}; save it as UTF-8") from error
    if not isinstance(values, dict):
        raise ValueError(f"{file} must hold a JSON object, got {type(values).__name__}")
    return values


def _as_fields(name: str, source: object) -> ConfigFields:
    if isinstance(source, Mapping):
        return ConfigFields.of(name, source)
    if isinstance(source, nn.Module):
        raise wrong_type(name, source, "a model's config, not the model")
    if hasattr(source, "to_dict") and not isinstance(source, type):
        config = ConfigFields.of(name, source.to_dict())
        # A transformers config answers to the common names, but stores its model's own.
        for common, own in getattr(source, "attribute_map", {}).items():
            config = config.over(config.first_as(common, [own]))
        return config
    if hasattr(source, "__dict__") or hasattr(source, "model_type"):
        return ConfigFields.of(
            name, {key: getattr(source, key, None) for key in dir(source) if not key.startswith("_")}
        )
    raise wrong_type(name, source, "a config object, a dict or a path" if name == "config" else "a dict")
