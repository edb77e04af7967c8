"""What the config of a diffusion model says about its rotation."""

from collections.abc import Iterable, Mapping

from torch import Tensor

from .fields import ConfigFields, check_positive, is_off
from .formulas.angles import TableSpec
from .formulas.axes import axial_frequencies, axis_of_each_pair, check_widths, interleaved_axes, read_sections
from .formulas.scaling import EXTENDED_LENGTH, Spectrum
from .limits import MAX_POSITIONS
from .models.diffusion_families import FAMILIES, REFUSED, Family
from .refusals.key_names import any_word, is_harmless
from .refusals.switches import turns_rotation_on

_CLASS = "_class_name"
_WIDTH_KEYS = tuple(dict.fromkeys(next(iter(family.sizes)) for family in FAMILIES.values() if family.split is None))
# Every listed class that has one of these keys, and no key for theta, fixes theta at 10000.
_KEYS_THAT_IMPLY_THETA = ("axes_dims_rope", "axes_dim_rope")
_HEAD_KEYS = ("attention_head_dim", "head_dim")
_may_change_angles = any_word("m?rope|rotary|theta|ntk|yarn|^scale_factor$")
_names_a_stretch = any_word("scal[a-z]*|factor|ratio")
# These choose positions, or belong to another part of the model.
_is_idle = any_word("time_theta|layer3d_rope|ca_rope|index_rope|max_pos|skip_len|unified_3d_mrope|fps")
_PLAIN_KINDS = ("default", "rope", "rope3d", "3d_rope")


def diffusion_spec(
    config: ConfigFields, max_positions: int | None, style: str | None, stored: bool
) -> TableSpec | None:
    """None if the config neither states its axes nor names a class whose rotation is known."""
    if (family := _family_of(config, style)) is None:
        return None
    given = config.only(*config)  # diffusers saves a null for a default that it works out later
    for key in family.sections:
        given = given.updated(config.first_as(key, [key, "rope_scaling.mrope_section"]))
    defaults = {key: value for field in family if isinstance(field, Mapping) for key, value in field.items()}
    fields = given.with_defaults(defaults, f"the model's default for {config.path}")
    for key in family.switch:
        if not fields.flag(key, False):
            raise ValueError(f"{config.name(key)} is not true: this model does not rotate")
    theta = fields.number(next(iter(family.theta))) if isinstance(family.theta, dict) else family.theta
    widths = _widths(fields, family)
    frequencies = _frequencies(fields, family, widths, theta)
    axes = axis_of_each_pair(widths) if len(widths) > 1 or family.split is None else None
    for key in family.sections:
        axes = interleaved_axes(read_sections(fields, key), len(frequencies))
    length = max_positions or _default_length(fields, family, stored)
    _check_unread_keys(config.without(*defaults), family, theta)
    return TableSpec(Spectrum(frequencies), length, family.style if style is None else style, axes, len(widths))


def _family_of(config: ConfigFields, style: str | None) -> Family | None:
    name = config.get(_CLASS) if isinstance(config.get(_CLASS), str) else None
    if name in REFUSED:
        raise ValueError(
            f"{config.name(_CLASS)} is {name!r}, whose angles are not those of an axial table: {REFUSED[name]}"
        )
    if name in FAMILIES:
        return FAMILIES[name]
    keys = [key for key in _WIDTH_KEYS if config.has_list(key)]
    if not keys or any(key in config for key in ("model_type", "vocab_size", "text_config")):
        return None
    if name is not None and style is None:
        raise ValueError(f"{config.name(_CLASS)} is {name!r}, whose style is not known here; pass style")
    return _unlisted_family(config, keys)


def _unlisted_family(config: ConfigFields, keys: list[str]) -> Family:
    """For an unknown class, or for a model that was built in code, whose config diffusers gives no class name."""
    remedy = f"add {_CLASS} to the config if it is a class of diffusers, or else call RopeTable.axial"
    if len(keys) > 1:
        raise ValueError(f"{config.name(keys[0])} and {config.name(keys[1])} both state the axes; {remedy}")
    key, head_key = keys[0], config.first_key(*_HEAD_KEYS)
    theta_key = config.first_key("rope_theta", "theta")
    length = {"axes_lens": None} if "axes_lens" in config else None
    family = Family({key: None}, theta={theta_key: None} if theta_key else 10000.0, length=length)
    # CogView4 and ERNIE-Image mean other things by `rope_axes_dim`.
    if head_key is None and key == "rope_axes_dim":
        raise ValueError(f"{config.name(key)} means different things in different models; {remedy}")
    if head_key is not None and sum(_widths(config, family)) != config.integer(head_key):
        raise ValueError(f"{config.name(key)} does not add up to {config.name(head_key)}; {remedy}")
    if theta_key is None and key not in _KEYS_THAT_IMPLY_THETA:
        raise ValueError(f"{config.name(key)} states the axes, but there is no rope_theta; {remedy}")
    return family


def _widths(config: ConfigFields, family: Family) -> list[int]:
    key = next(iter(family.sizes))
    if family.split is None:
        widths = config.counts(key)
    else:
        sizes = (config.fraction(key, 1) if "ratio" in key else config.integer(key) for key in family.sizes)
        widths = list(family.split(*sizes))
    check_widths(config.name(key), widths)
    return widths


def _frequencies(config: ConfigFields, family: Family, widths: list[int], theta: float) -> Tensor:
    stretches = _factor_of_each_axis(config, family.stretches, len(widths))
    thetas = [theta * stretch ** (width / max(width - 2, 1)) for stretch, width in zip(stretches, widths, strict=True)]
    # The radians by which each axis's fastest pair turns at each position.
    speeds = [family.unit / divisor for divisor in _factor_of_each_axis(config, family.divisors, len(widths))]
    for key in family.time_scale:
        speeds[0] *= config.number(key)
    frequencies = axial_frequencies(widths, thetas)
    return frequencies * frequencies.new_tensor(speeds)[list(axis_of_each_pair(widths))]


def _factor_of_each_axis(config: ConfigFields, keys: Iterable[str], axes: int) -> list[float]:
    if (key := config.first_key(*keys)) is None:
        return [1.0] * axes
    factors = [check_positive(name, value) for name, value in config.items(key)]
    if len(factors) != axes or max(factors) > MAX_POSITIONS:
        raise ValueError(f"{config.name(key)} must have a factor below 2^31 for each of the {axes} axes")
    return factors


def _default_length(config: ConfigFields, family: Family, stored: bool) -> int:
    if isinstance(family.length, dict):
        (key,) = family.length
        lengths = config.counts(key, minimum=1) if config.has_list(key) else [config.integer(key)]
        if not lengths:
            raise ValueError(f"{config.name(key)} is empty; pass max_positions")
        return max(lengths)
    if family.length is None and EXTENDED_LENGTH in config:
        return config.integer(EXTENDED_LENGTH)
    if family.length is None and stored:
        raise ValueError(f"{config.path} does not state the length of its axes; pass max_positions, or stored=False")
    return family.length or MAX_POSITIONS


def _check_unread_keys(config: ConfigFields, family: Family, theta: float) -> None:
    for key in filter(config.is_on, config):
        if _may_change_angles(key) and not _leaves_the_angles(key, config.get(key), family, theta):
            raise ValueError(
                f"{config.name(key)} may change the angles, but this model's table is not known to depend on it; "
                f"remove the key if the model's code does not read it, add a missing {_CLASS}, or call RopeTable.axial"
            )


def _leaves_the_angles(key: str, value: object, family: Family, theta: float) -> bool:
    if isinstance(value, dict):
        entries = ((name, item) for name, item in value.items() if not is_off(item))
        return all(_leaves_the_angles(*entry, family, theta) for entry in entries)
    if is_harmless(key) or _is_idle(key) or turns_rotation_on(key, value) or value in _PLAIN_KINDS:
        return True
    if key.startswith("mrope_"):
        return bool(family.sections)
    if key in ("rope_theta", "theta"):
        return value == theta
    factors = value if isinstance(value, list) else [value]
    return _names_a_stretch(key) and value is not True and all(factor == 1 for factor in factors)
