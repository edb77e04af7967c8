"""The part of a config that applies to one type of layer, with the legacy spellings resolved."""

from .._base.checks import check_choice, one_of, wrong_type
from .fields import ConfigFields
from .formulas.scaling import (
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
        indices = list(range(layer_count(config)))
    else:
        indices = [index for index, name in enumerate(type_of_each_layer(config)) if name == layer_type]
        if "layer_types" not in config:
            raise config.absent("layer_types")
    shared = config.only(*KEYS_THAT_SHAPE_A_TABLE)
    layers = [shared.updated(overrides[index]) for index in indices if index in overrides]
    layers += [shared] * (len(layers) < len(indices))
    for key in KEYS_THAT_SHAPE_A_TABLE:
        if any(layer.get(key) is not layers[0].get(key) and layer.get(key) != layers[0].get(key) for layer in layers):
            advice = "pass layer_type" if layer_type is None else f"no one table fits the {layer_type} layers"
            raise ValueError(f"{listed.path} gives layers different values of {key}; {advice}")
    return config.updated(layers[0]) if layers else config


def layer_count(config: ConfigFields) -> int:
    return check_limit(config.name("num_hidden_layers"), config.integer("num_hidden_layers"), MAX_LAYERS, "layers")


def type_of_each_layer(config: ConfigFields) -> list[str]:
    items = config.items("layer_types") if "layer_types" in config else []
    check_limit(config.name("layer_types"), len(items), MAX_LAYERS, "layers")
    for name, value in items:
        if not isinstance(value, str):
            raise wrong_type(name, value, "a string")
    return [value for _, value in items]


def rope_parameters(config: ConfigFields, model: Model, layer_type: str | None) -> ConfigFields:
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
    if "rope_parameters" not in config:
        default = ConfigFields.of("the model's default rope_parameters", model.defaults.get("rope_parameters", {}))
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
    if choices := choices or sorted(set(type_of_each_layer(config))):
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
