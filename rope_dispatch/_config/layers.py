"""The part of a config that applies to the layers that the caller asks about, with the legacy spellings resolved."""

from collections.abc import Sequence

from .._base.checks import check_choice, check_int, one_of, wrong_type
from ..backends._torch.notices import warn_caller
from .fields import ConfigFields, check_positive
from .formulas.scaling import (
    CONTAINERS,
    EXTENDED_LENGTH,
    FRACTION,
    MROPE_KEYS,
    NEUTRAL_VALUES,
    TRAINED_LENGTH,
    layer_types,
    rope_type,
)
from .limits import MAX_LAYERS, check_limit
from .models.families import Layer, Model

_HEAD_KEYS_BY_LAYER_TYPE = {
    "full_attention": ("global_head_dim",),
    "sliding_attention": ("swa_head_dim", "sliding_head_dim", "attention_other_setting.head_dim"),
}
KEYS_THAT_SHAPE_A_TABLE = (
    *("head_dim", "hidden_size", "num_attention_heads", "qk_rope_head_dim", "rotary_dim"),
    *("rope_parameters", "rope_scaling", "rope_theta", FRACTION),
)
# Each list of numbers, and the key that one of its entries stands for. A layer with a zero does not rotate.
_NUMBER_LISTS = {
    "rope_theta": "rope_theta",
    "layer_rope_theta": "rope_theta",
    FRACTION: FRACTION,
    "partial_rotary_factors": FRACTION,
}
_MASKS = ("no_rope_layers", "use_rope_layers")  # in both, 1 marks a layer that rotates
_TYPES_THAT_NEVER_ROTATE = ("mamba", "conv", "recurrent", "moe", "mlp", "nope", "no_rope")
LAYER_LISTS = (*_NUMBER_LISTS, *_MASKS, "yarn_only_types", "rope_scaling_layers")


def with_layer_overrides(config: ConfigFields, layer_type: str | None) -> ConfigFields:
    """Applies `per_layer_config`, or its forerunners, such as `global_head_dim`."""
    if "per_layer_config" not in config.entries:
        return config.updated(config.first_as("head_dim", _HEAD_KEYS_BY_LAYER_TYPE.get(layer_type or "", ())))
    listed = config.child("per_layer_config")
    check_limit(listed.path, len(listed.entries), MAX_LAYERS, "layers")
    overrides = {}
    for key in listed:
        if not key.isdecimal():
            raise ValueError(f"{listed.path} must be keyed by layer index, got {key!r}")
        overrides[int(key)] = listed.child(key).only(*KEYS_THAT_SHAPE_A_TABLE)
    if not any(override.entries for override in overrides.values()):
        return config
    if layer_type is None:
        indices = list(range(_layer_count(config)))
    elif "layer_types" in config:
        indices = [index for index, name in enumerate(_type_of_each_layer(config)) if name == layer_type]
    else:
        raise config.absent("layer_types")
    shared = config.only(*KEYS_THAT_SHAPE_A_TABLE)
    layers = [shared.updated(overrides[index]) for index in indices if index in overrides]
    layers += [shared] * (len(layers) < len(indices))
    for key in KEYS_THAT_SHAPE_A_TABLE:
        if any(layer.get(key) is not layers[0].get(key) and layer.get(key) != layers[0].get(key) for layer in layers):
            advice = "pass layer_type" if layer_type is None else f"no one table fits the {layer_type} layers"
            raise ValueError(f"{listed.path} gives layers different values of {key}; {advice}")
    return config.updated(layers[0]) if layers else config


def layer_scaling(config: ConfigFields, model: Model, layer_type: str | None) -> ConfigFields:
    """The `rope_parameters` of these layers, with what the lists that have an entry for each layer say."""
    _check_layers_rotate(config, model, layer_type)
    listed = config.only()
    for key, common in _NUMBER_LISTS.items():
        if config.is_on(key) and (key != common or config.has_list(key)):
            listed = listed.updated(config.only(key).replaced(key, common, _common_number(config, layer_type, key)))
    is_scaled = _is_scaled(config, layer_type)
    scaling = _rope_parameters(config.updated(listed), model, layer_type).updated(listed)
    return scaling if is_scaled else scaling.only("rope_theta", FRACTION, EXTENDED_LENGTH, *MROPE_KEYS)


def _layer_count(config: ConfigFields) -> int:
    return check_limit(config.name("num_hidden_layers"), config.integer("num_hidden_layers"), MAX_LAYERS, "layers")


def _type_of_each_layer(config: ConfigFields) -> list[str]:
    items = config.items("layer_types") if "layer_types" in config else []
    check_limit(config.name("layer_types"), len(items), MAX_LAYERS, "layers")
    for name, value in items:
        if not isinstance(value, str):
            raise wrong_type(name, value, "a string")
    return [value for _, value in items]


def _indices(config: ConfigFields, layer_type: str | None, count: int) -> list[int]:
    """The indices of these layers, below `count`. A list may also cover the layers of multi-token prediction."""
    types = _type_of_each_layer(config)
    if layer_type is None or not types:
        return list(range(count))
    check_choice("layer_type", layer_type, sorted(set(types)))
    return [index for index, name in enumerate(types[:count]) if name == layer_type]


def _check_layers_rotate(config: ConfigFields, model: Model, layer_type: str | None) -> None:
    # Some models that are not listed rotate in their linear attention.
    has_no_rotation = layer_type in _TYPES_THAT_NEVER_ROTATE or (model.listed and layer_type == "linear_attention")
    if has_no_rotation or (layer_type is not None and not model.rotates(config, layer_type)):
        raise ValueError(
            f"the {layer_type} layers of this model do not rotate; use no table in them (append_kv takes table=None)"
        )
    for key in filter(config.is_on, _MASKS):
        _check_mask(config, model, layer_type, key, [value for _, value in config.items(key)])
    if not config.is_on("no_rope_layers") and "no_rope_layers" in model.idle_keys:
        key = "no_rope_layer_interval"
        if mask := [(index + 1) % config.integer(key) > 0 for index in range(len(_type_of_each_layer(config)))]:
            _check_mask(config, model, layer_type, key, mask)


def _check_mask(config: ConfigFields, model: Model, layer_type: str | None, key: str, mask: Sequence[object]) -> None:
    name = config.name(key)
    if any(value not in (0, 1) for value in mask):
        if layer_type is not None:
            raise ValueError(f"{name} must have a 1 for each layer that rotates, and a 0 for each other")
        return _warn_of_skipped(name, "some layers")
    if not any(mask):
        raise ValueError(f"{name} has a 0 for every layer: this model does not rotate")
    indices = _indices(config, layer_type, len(mask))
    skipped = [index for index in indices if not mask[index]]
    if skipped and skipped == indices:
        raise ValueError(f"{name} shows that the {layer_type} layers do not rotate; use no table in them")
    if skipped and key not in model.idle_keys:
        _warn_of_skipped(name, f"layers {skipped}")


def _warn_of_skipped(name: str, layers: str) -> None:
    warn_caller(f"{name} turns the rotation off in {layers}; do not apply this table there")


def _common_number(config: ConfigFields, layer_type: str | None, key: str) -> float:
    name = config.name(key)
    numbers = [check_positive(*item, allow_zero=True) for item in config.items(key)]
    count = len(_type_of_each_layer(config))
    if "num_hidden_layers" in config:
        count = min(count, config.integer("num_hidden_layers"))
    if len(numbers) < count:
        raise ValueError(f"{name} must have an entry for each of the {count} layers, got {len(numbers)}")
    indices = _indices(config, layer_type, len(numbers))
    distinct = {numbers[index] for index in indices} - {0}
    if not distinct:
        raise ValueError(f"{name} is 0 for all of these layers: they do not rotate")
    if len(distinct) > 1:
        raise _difference_error(config, layer_type, key)
    if skipped := [index for index in indices if not numbers[index]]:
        _warn_of_skipped(name, f"layers {skipped}")
    return distinct.pop()


def _is_scaled(config: ConfigFields, layer_type: str | None) -> bool:
    kinds = (part.get(key) for part in map(config.child, CONTAINERS) for key in ("rope_type", "type"))
    if all(kind in (None, "default") for kind in kinds):  # there is no scaling that all layer types share
        return True
    if config.is_on(key := "yarn_only_types"):
        scaled_types = {str(value) for _, value in config.items(key)}
        asked = [layer_type] if layer_type else _type_of_each_layer(config)
        answers = {name in scaled_types for name in asked}
    elif (key := "rope_scaling_layers") in config:
        scaled_layers = {check_int(*item, minimum=0) for item in config.items(key)}
        indices = _indices(config, layer_type, len(_type_of_each_layer(config)) or _layer_count(config))
        answers = {index in scaled_layers for index in indices}
    else:
        return True
    if len(answers) != 1:
        raise _difference_error(config, layer_type, key)
    return answers.pop()


def _difference_error(config: ConfigFields, layer_type: str | None, key: str) -> ValueError:
    types = sorted(set(_type_of_each_layer(config)))
    if layer_type is None and len(types) > 1:
        advice = f"pass layer_type={one_of(list(map(repr, types)))}"
    else:
        advice = f"{config.name('layer_types')} does not tell them apart, so use RopeTable.build for each"
    return ValueError(f"{config.name(key)} gives layers different tables; {advice}")


def _rope_parameters(config: ConfigFields, model: Model, layer_type: str | None) -> ConfigFields:
    """One flat dict in the current spelling, completed from the config's top level."""
    flat, nested = _containers(config, model)
    _check_layer_type(config, model, nested, layer_type)
    layer = model.layers.get(layer_type or "", Layer())
    if not layer.scaled:
        flat = flat.only()
    elif "rope_theta" not in layer.theta_keys:
        flat = flat.without("rope_theta")

    parameters = flat
    if nested is not None:
        own = nested.child(layer_type or layer_types(nested)[0])
        _check_keys_beside_layer_types(nested, own)
        parameters = _replace_scaling(own, flat) if flat.entries else own
    elif layer.yarn_attention_factor and rope_type(flat) == "yarn":
        parameters = flat.with_defaults({"attention_factor": layer.yarn_attention_factor})

    parameters = parameters.over(config.first_as("rope_theta", layer.theta_keys)).over(config.only(FRACTION))
    if "rope_theta" not in parameters.entries:
        raise config.absent(layer.theta_keys[0])
    if rope_type(parameters) == "yarn":
        parameters = parameters.over(config.only("apply_yarn_scaling"))
    if rope_type(parameters) == model.longrope_alias:
        parameters = parameters.updated(ConfigFields.of(parameters.path, {"rope_type": "longrope"}))
    return _with_lengths(parameters, config, per_layer=nested is not None or bool(model.layers))


def _containers(config: ConfigFields, model: Model) -> tuple[ConfigFields, ConfigFields | None]:
    """The parameters that no layer type owns, and those that are keyed by layer type."""
    legacy, current = config.child("rope_scaling"), config.child("rope_parameters")
    if "rope_parameters" not in config and "rope_parameters" in model.defaults:
        default = ConfigFields.of("the model's default rope_parameters", model.defaults["rope_parameters"])
        current = default if layer_types(default) or not legacy.entries else current
    if layer_types(legacy):
        return legacy.only(), legacy
    if layer_types(current):
        return legacy, current
    return _replace_scaling(current, legacy) if legacy.entries else current, None


def _replace_scaling(current: ConfigFields, legacy: ConfigFields) -> ConfigFields:
    """A `rope_scaling` beside `rope_parameters` replaces their scaling, but keeps their theta, fraction and axes."""
    return legacy.over(current.only("rope_theta", FRACTION, *MROPE_KEYS))


def _check_keys_beside_layer_types(nested: ConfigFields, own: ConfigFields) -> None:
    """Refuses a key that lies beside the layer types' dicts, except transformers' copies and defaults."""
    for key in nested.without(*layer_types(nested)):
        is_copy = nested.get(key) in ("default", rope_type(own)) if key in ("rope_type", "type") else key in own
        if nested.is_on(key) and not is_copy and nested.get(key) != NEUTRAL_VALUES.get(key):
            raise ValueError(
                f"{nested.name(key)} belongs to no layer type; move it into the dict of each that it is for"
            )


def _check_layer_type(config: ConfigFields, model: Model, nested: ConfigFields | None, layer_type: str | None) -> None:
    choices = list(model.layers) or (layer_types(nested) if nested is not None else [])
    if layer_type is None:
        if len(choices) > 1:
            raise ValueError(
                f"this config has a table for each type of layer; pass layer_type={one_of(list(map(repr, choices)))}"
            )
        return
    if nested is not None and nested.is_null(layer_type) and not model.layers:
        raise ValueError(f"{nested.name(layer_type)} is null: these layers do not rotate")
    if choices := choices or sorted(set(_type_of_each_layer(config))):
        check_choice("layer_type", layer_type, choices)


def _with_lengths(parameters: ConfigFields, config: ConfigFields, per_layer: bool) -> ConfigFields:
    extended = config.first_as(TRAINED_LENGTH, [EXTENDED_LENGTH])
    if rope_type(parameters) == "dynamic":  # it stretches only past the config's own length
        candidates = [extended, parameters]
    else:
        candidates = [parameters, extended] if per_layer else [config, parameters, extended]
    lengths = config.only(EXTENDED_LENGTH)
    for candidate in candidates:
        lengths = lengths.over(candidate.only(TRAINED_LENGTH))
    return parameters.updated(lengths)
