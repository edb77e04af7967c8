"""Reads the lists that give each layer its own theta, fraction or scaling, or that turn its rotation off."""

from typing import NamedTuple

from .._base.checks import check_choice, check_int, one_of
from ..backends._torch.notices import warn_caller
from .fields import ConfigFields, check_number
from .formulas.scaling import CONTAINERS, EXTENDED_LENGTH, FRACTION, MROPE_KEYS
from .layers import layer_count, type_of_each_layer
from .models.families import Model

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


class LayerValues(NamedTuple):
    values: ConfigFields  # the `rope_theta` and `partial_rotary_factor` that lists give
    scaled: bool


class _Layers(NamedTuple):
    """The layers that the caller asks about."""

    config: ConfigFields
    layer_type: str | None

    def types(self) -> list[str]:
        return type_of_each_layer(self.config)

    def indices(self, count: int) -> list[int]:
        """The indices of these layers, below `count`. A list may also cover the layers of multi-token prediction."""
        types = self.types()
        if self.layer_type is None or not types:
            return list(range(count))
        check_choice("layer_type", self.layer_type, sorted(set(types)))
        return [index for index, name in enumerate(types[:count]) if name == self.layer_type]

    def difference_error(self, key: str) -> ValueError:
        types = sorted(set(self.types()))
        if self.layer_type is None and len(types) > 1:
            advice = f"pass layer_type={one_of(list(map(repr, types)))}"
        else:
            advice = f"{self.config.name('layer_types')} does not tell them apart, so use RopeTable.build for each"
        return ValueError(f"{self.config.name(key)} gives layers different tables; {advice}")


def read_layer_lists(config: ConfigFields, model: Model, layer_type: str | None) -> LayerValues:
    layers, values = _Layers(config, layer_type), config.only()
    _check_type_rotates(config, model, layer_type)
    for key in filter(config.is_on, _MASKS):
        _check_mask(layers, key, [value for _, value in config.items(key)], model)
    if not config.is_on("no_rope_layers") and "no_rope_layers" in model.idle_keys and layers.types():
        key = "no_rope_layer_interval"
        _check_mask(layers, key, [(index + 1) % config.integer(key) > 0 for index in range(len(layers.types()))], model)
    for key, common in _NUMBER_LISTS.items():
        if config.is_on(key) and (key != common or config.has_list(key)):
            values = values.updated(config.only(key).replaced(key, common, _common_number(layers, key)))
    return LayerValues(values, _is_scaled(layers))


def without_scaling(scaling: ConfigFields) -> ConfigFields:
    return scaling.only("rope_theta", FRACTION, EXTENDED_LENGTH, *MROPE_KEYS)


def _check_type_rotates(config: ConfigFields, model: Model, layer_type: str | None) -> None:
    if layer_type is None:
        return
    # Some models that are not listed rotate in their linear attention.
    has_no_rotation = layer_type in _TYPES_THAT_NEVER_ROTATE or (model.listed and layer_type == "linear_attention")
    if has_no_rotation or (model.rotates and not model.rotates(config, layer_type)):
        raise ValueError(
            f"the {layer_type} layers of this model do not rotate; use no table in them (append_kv takes table=None)"
        )


def _check_mask(layers: _Layers, key: str, mask: list[object], model: Model) -> None:
    name = layers.config.name(key)
    if any(value not in (0, 1) for value in mask):
        if layers.layer_type is not None:
            raise ValueError(f"{name} must have a 1 for each layer that rotates, and a 0 for each other")
        return _warn_of_skipped(name, "some layers")
    if not any(mask):
        raise ValueError(f"{name} has a 0 for every layer: this model does not rotate")
    indices = layers.indices(len(mask))
    skipped = [index for index in indices if not mask[index]]
    if skipped and skipped == indices:
        raise ValueError(f"{name} shows that the {layers.layer_type} layers do not rotate; use no table in them")
    if skipped and key not in model.idle_keys:
        _warn_of_skipped(name, f"layers {skipped}")


def _warn_of_skipped(name: str, layers: str) -> None:
    warn_caller(f"{name} turns the rotation off in {layers}; do not apply this table there")


def _common_number(layers: _Layers, key: str) -> float:
    config, name = layers.config, layers.config.name(key)
    numbers = [check_number(*item, allow_zero=True) for item in config.items(key)]
    count = len(layers.types())
    if "num_hidden_layers" in config:
        count = min(count, config.integer("num_hidden_layers"))
    if len(numbers) < count:
        raise ValueError(f"{name} must have an entry for each of the {count} layers, got {len(numbers)}")
    indices = layers.indices(len(numbers))
    distinct = {numbers[index] for index in indices} - {0}
    if not distinct:
        raise ValueError(f"{name} is 0 for all of these layers: they do not rotate")
    if len(distinct) > 1:
        raise layers.difference_error(key)
    if skipped := [index for index in indices if not numbers[index]]:
        _warn_of_skipped(name, f"layers {skipped}")
    return distinct.pop()


def _is_scaled(layers: _Layers) -> bool:
    config = layers.config
    if not _has_flat_scaling(config):
        return True
    if config.is_on(key := "yarn_only_types"):
        scaled_types = {str(value) for _, value in config.items(key)}
        asked = [layers.layer_type] if layers.layer_type else layers.types()
        answers = {name in scaled_types for name in asked}
    elif (key := "rope_scaling_layers") in config:
        scaled_layers = {check_int(*item, minimum=0) for item in config.items(key)}
        indices = layers.indices(len(layers.types()) or layer_count(config))
        answers = {index in scaled_layers for index in indices}
    else:
        return True
    if len(answers) != 1:
        raise layers.difference_error(key)
    return answers.pop()


def _has_flat_scaling(config: ConfigFields) -> bool:
    kinds = (part.get(key) for part in map(config.child, CONTAINERS) for key in ("rope_type", "type"))
    return any(kind not in (None, "default") for kind in kinds)
