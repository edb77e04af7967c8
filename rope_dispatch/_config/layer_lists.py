"""Reads the lists that give each layer its own theta, fraction or scaling, or that turn its rotation off."""

from collections.abc import Sequence
from typing import NamedTuple

from .._base.checks import check_choice, check_int, one_of, wrong_type
from ..backends._support.notices import warn_caller
from .families import Model
from .fields import ConfigFields, check_number
from .scaling import EXTENDED_LENGTH, FRACTION, MROPE_KEYS

# Each list of numbers, and the key that one of its entries stands for. A layer with a zero does not rotate.
_NUMBER_LISTS = {
    "rope_theta": "rope_theta",
    "layer_rope_theta": "rope_theta",
    FRACTION: FRACTION,
    "partial_rotary_factors": FRACTION,
}
_MASKS = ("no_rope_layers", "use_rope_layers")  # in both, 1 marks a layer that rotates
LAYER_LISTS = (*_NUMBER_LISTS, *_MASKS, "yarn_only_types", "rope_scaling_layers")


class LayerValues(NamedTuple):
    values: ConfigFields  # the `rope_theta` and `partial_rotary_factor` that lists give
    scaled: bool


class _Layers(NamedTuple):
    """The layers that the caller asks about."""

    config: ConfigFields
    layer_type: str | None

    def types(self) -> list[str]:
        items = self.config.items("layer_types") if "layer_types" in self.config else []
        for name, value in items:
            if not isinstance(value, str):
                raise wrong_type(name, value, "a string")
        return [value for _, value in items]

    def indices(self, count: int) -> list[int]:
        """Those among the first `count` layers. Lists may run on into the layers that predict further tokens."""
        types = self.types()
        if self.layer_type is None or not types:
            return list(range(count))
        check_choice("layer_type", self.layer_type, sorted(set(types)))
        return [index for index, name in enumerate(types[:count]) if name == self.layer_type]

    def differ(self, key: str) -> ValueError:
        types = sorted(set(self.types()))
        if self.layer_type is None and len(types) > 1:
            advice = f"pass layer_type={one_of(list(map(repr, types)))}"
        else:
            advice = f"{self.config.name('layer_types')} does not tell them apart, so use RopeTable.build for each"
        return ValueError(f"{self.config.name(key)} gives layers different tables; {advice}")


def read_layer_lists(config: ConfigFields, model: Model, layer_type: str | None) -> LayerValues:
    layers, values = _Layers(config, layer_type), config.only()
    for key in _MASKS:
        if key in config:
            _check_mask(layers, key, model)
    for key, common in _NUMBER_LISTS.items():
        if key in config and (key != common or config.has_list(key)) and config.items(key):
            values = values.updated(config.only(key).replaced(key, common, _common_number(layers, key)))
    return LayerValues(values, _is_scaled(layers))


def without_scaling(scaling: ConfigFields) -> ConfigFields:
    return scaling.only("rope_theta", FRACTION, EXTENDED_LENGTH, *MROPE_KEYS)


def _check_mask(layers: _Layers, key: str, model: Model) -> None:
    name, items = layers.config.name(key), layers.config.items(key)
    if not items:
        return
    if any(value not in (0, 1) for _, value in items):
        warn_caller(f"{name} is ignored: it is not a list of 1 for each layer that rotates and 0 for each other")
        return
    if not any(value for _, value in items):
        raise ValueError(f"{name} has a 0 for every layer: this model does not rotate")
    indices = layers.indices(len(items))
    skipped = [index for index in indices if not items[index][1]]
    if skipped and (skipped == indices or key not in model.idle_keys):
        _warn_of_skipped(name, skipped)


def _warn_of_skipped(name: str, layers: Sequence[int]) -> None:
    warn_caller(f"{name} turns the rotation off in layers {layers}; do not apply this table there")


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
        raise layers.differ(key)
    if skipped := [index for index in indices if not numbers[index]]:
        _warn_of_skipped(name, skipped)
    return distinct.pop()


def _is_scaled(layers: _Layers) -> bool:
    config = layers.config
    if not _has_flat_scaling(config):
        return True
    if (key := "yarn_only_types") in config and config.items(key):
        scaled_types = [value for _, value in config.items(key)]
        asked = [layers.layer_type] if layers.layer_type else layers.types()
        answers = {name in scaled_types for name in asked}
    elif (key := "rope_scaling_layers") in config:
        scaled_layers = {check_int(*item, minimum=0) for item in config.items(key)}
        indices = layers.indices(len(layers.types()) or config.integer("num_hidden_layers"))
        answers = {index in scaled_layers for index in indices}
    else:
        return True
    if len(answers) != 1:
        raise layers.differ(key)
    return answers.pop()


def _has_flat_scaling(config: ConfigFields) -> bool:
    containers = (config.child(key) for key in ("rope_scaling", "rope_parameters"))
    return any(it.get(key) not in (None, "default") for it in containers for key in ("rope_type", "type"))
