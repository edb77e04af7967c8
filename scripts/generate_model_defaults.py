"""Writes rope_dispatch/_config/models/defaults.py from the installed transformers.

To list a model type, add it to `families.py` beside that file, and run `python -m scripts.generate_model_defaults`.
"""

import copy
import dataclasses
import re
import subprocess
import sys
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto import configuration_auto, modeling_auto

from rope_dispatch._config.formulas.scaling import EXTENDED_LENGTH, FRACTION, TRAINED_LENGTH
from rope_dispatch._config.models.families import FAMILIES, Model
from rope_dispatch._config.models.spellings import HEAD_COUNT_SPELLINGS, HEAD_SPELLINGS
from rope_dispatch._config.refusals.key_names import looks_rotary

OUTPUT = Path(__file__).resolve().parents[1] / "rope_dispatch/_config/models/defaults.py"
SIZES = ("hidden_size", "num_attention_heads", EXTENDED_LENGTH)
# The types that transformers lacks, and the type whose class it loads them with, if any.
OUTSIDE_TRANSFORMERS = {"chatglm": None, "kimi_k2": "deepseek_v3"}
_ODD_THETA = 12345.0  # no model's default, so it shows which values follow a config's rope_theta
_ROTATES = re.compile(r"class \w*(Rotary|RoPE|Rope)|[= ] apply_rot|\.apply_rot|AutoModel\w*\.from")
_LANGUAGE_MODELS = (
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
)


def class_name_of(model_type: str) -> str | None:
    """The type of the transformers class that loads `model_type`, or None if this transformers has no such class."""
    name = OUTSIDE_TRANSFORMERS.get(model_type, model_type)
    return name if name in configuration_auto.CONFIG_MAPPING else None


def defaults_of(name: str, family: Model) -> dict[str, Any]:
    """The values that the config class `name` gives to the keys that a config omits."""
    config = _load(name)
    row = {key: getattr(config, key, None) for key in SIZES}
    row |= _widths(name, family)
    row[TRAINED_LENGTH] = getattr(config, TRAINED_LENGTH, None)
    row |= _angles(name, family)
    return {key: value for key, value in row.items() if value is not None}


def _load(name: str, **values: object) -> Any:
    return configuration_auto.CONFIG_MAPPING[name].from_dict(copy.deepcopy(values))


def _widths(name: str, family: Model) -> dict[str, Any]:
    config = _load(name)
    if family.width_key and family.fraction is None:
        return {family.width_key: getattr(config, family.width_key)}
    saved = config.to_dict()
    widths = {}
    key = config.attribute_map.get("head_dim", "head_dim")
    # A head_dim that follows hidden_size is no default: the reader derives it too.
    if saved.get(key) == _load(name, hidden_size=2 * config.hidden_size).to_dict().get(key):
        widths["head_dim"] = saved.get(key)
    for layer in (saved.get("per_layer_config") or {}).values():
        widths["global_head_dim"] = layer.get("head_dim")
    return widths


def _angles(name: str, family: Model) -> dict[str, Any]:
    config = _load(name)
    parameters = getattr(config, "rope_parameters", None) or {}
    if family.layers:
        layers = reversed([*family.layers.items()])  # where two share a key, the first gives its value
        return {layer.theta_keys[0]: parameters[key]["rope_theta"] for key, layer in layers}
    row = {"rope_theta": config.default_theta}
    if any(isinstance(value, Mapping) for value in parameters.values()):
        moved = _load(name, rope_theta=_ODD_THETA).rope_parameters
        nested = {key: value for key, value in sorted(parameters.items()) if isinstance(value, Mapping | None)}
        return row | {"rope_parameters": {key: value and _fixed(value, moved[key]) for key, value in nested.items()}}
    if parameters.get("rope_type", "default") != "default":
        return row | {"rope_parameters": _fixed(parameters, _load(name, rope_theta=_ODD_THETA).rope_parameters)}
    fraction = parameters.get(FRACTION) if family.fraction else None
    return {"rope_theta": parameters.get("rope_theta", config.default_theta), FRACTION: fraction}


def _fixed(parameters: Mapping[str, Any], with_odd_theta: Mapping[str, Any]) -> dict[str, Any]:
    """Leaves out what follows the config's top level, and what the table does not need."""
    dropped = {"type", EXTENDED_LENGTH, "llama_4_scaling_beta"}
    if with_odd_theta.get("rope_theta") == _ODD_THETA:
        dropped.add("rope_theta")
    return {key: value for key, value in sorted(parameters.items()) if key not in dropped}


def types_without_rotation() -> list[str]:
    """The models with attention heads of their own, whose config or whose code has no rotation."""
    names = sorted(set(configuration_auto.CONFIG_MAPPING.keys()) - set(FAMILIES))
    return [name for name in names if _lacks_rotation(name)]


def _lacks_rotation(name: str) -> bool:
    config_class, code = configuration_auto.CONFIG_MAPPING[name], _code_of(name)
    keys = {*(field.name for field in dataclasses.fields(config_class)), *config_class.attribute_map}
    rotates = any(map(looks_rotary, keys)) and _ROTATES.search(code)  # some configs have a key that nothing reads
    if rotates or not code:
        return False
    if keys & {*HEAD_COUNT_SPELLINGS, *HEAD_SPELLINGS}:
        return "text_config" not in keys
    return any(name in names for names in _LANGUAGE_MODELS) and not _ROTATES.search(code)


def _code_of(name: str) -> str:
    folder = Path(transformers.__file__).parent / "models" / configuration_auto.model_type_to_module_name(name)
    return "".join(file.read_text(encoding="utf-8") for file in folder.glob("modeling_*.py"))


def render() -> str:
    rows = []
    constants: dict[str, str] = {}  # from the source of a `rope_parameters` dict to its name
    for model_type, family in sorted(FAMILIES.items()):
        if name := class_name_of(model_type):
            rows.append(f"    {model_type!r}: {_render_row(model_type, defaults_of(name, family), constants)},")
        elif model_type not in OUTSIDE_TRANSFORMERS:
            sys.exit(f"transformers {transformers.__version__} lacks {model_type!r}; install a newer one")
    return _TEMPLATE.format(
        version=transformers.__version__,
        constants="\n".join(f"{constant} = {source}" for source, constant in constants.items()),
        rows="\n".join(rows),
        without_rotation=_render_names(types_without_rotation()),
    )


def _render_names(names: list[str]) -> str:
    return textwrap.fill(" ".join(names), 116, break_on_hyphens=False)


def _render_row(model_type: str, row: Mapping[str, Any], constants: dict[str, str]) -> str:
    sources = {key: repr(value) for key, value in row.items() if key not in SIZES}
    if "rope_parameters" in sources:
        constant = "_" + re.sub(r"\W", "_", model_type.removesuffix("_text").upper())
        sources["rope_parameters"] = constants.setdefault(sources["rope_parameters"], constant)
    others = [f"{key}={source}" for key, source in sources.items()]
    return f"_row({', '.join([*(repr(row.get(key)) for key in SIZES), *others])})"


_TEMPLATE = '''"""The defaults of each model type in transformers {version}.

Generated by scripts/generate_model_defaults.py. Do not edit.
"""

from typing import Any


def _row(hidden_size: int, heads: int, positions: int | None, **others: Any) -> dict[str, Any]:
    sizes = {{"hidden_size": hidden_size, "num_attention_heads": heads, "max_position_embeddings": positions}}
    return {{key: value for key, value in sizes.items() if value is not None}} | others


# Each `rope_parameters` is named for the first type that has it.
{constants}

# Sizes have defaults too, since a saved `text_config` often omits the keys that equal them.
DEFAULTS = {{
{rows}
}}

_WITHOUT_ROTATION = """
{without_rotation}
"""
TYPES_WITHOUT_ROTATION = frozenset(_WITHOUT_ROTATION.split())
'''


def main() -> None:
    transformers.logging.set_verbosity_error()
    command = [sys.executable, "-m", "ruff", "format", "--stdin-filename", str(OUTPUT)]
    formatted = subprocess.run(command, input=render(), stdout=subprocess.PIPE, encoding="utf-8", check=True)
    OUTPUT.write_text(formatted.stdout, encoding="utf-8")


if __name__ == "__main__":
    main()
