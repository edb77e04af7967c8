"""What the config of an image or video model says about its axial rotation."""

from typing import NamedTuple

from .._base.checks import check_int
from ..backends._support.notices import warn_caller
from .diffusion_families import FAMILIES, FIXED_THETA, REFUSED, Family
from .fields import ConfigFields
from .key_names import any_word, words

_CLASS = "_class_name"
_WIDTH_KEYS = tuple(dict.fromkeys(it.widths_key for it in FAMILIES.values() if it.split is None))
# Every listed class that has one of these, and no key for theta, fixes it at `FIXED_THETA`.
_KEYS_THAT_IMPLY_THETA = ("axes_dims_rope", "axes_dim_rope")
_HEAD_KEYS = ("attention_head_dim", "head_dim")
_ROTARY = any_word("rope|rotary|theta|ntk|yarn")
# These choose positions, or belong to another part of the model.
_IDLE_KEYS = ("time_theta", "use_layer3d_rope", "rope_type", "ca_rope", "index_rope_ref_image", "text_rope_max_pos")
_POSITION_SCALES = {"rope_temporal_scale": "multiplies its frames' positions", "scale_factor": "divides its positions"}
_LONGEST = 2**31 - 1


class AxialRotation(NamedTuple):
    widths: list[int]
    max_positions: int
    theta: float
    style: str


def read_axial_rotation(
    config: ConfigFields, max_positions: int | None, style: str | None, stored: bool
) -> AxialRotation | None:
    """None if the config neither states its axes nor names a class whose axes are known."""
    if (family := _family_of(config, style)) is None:
        return None
    if family.switch and not config.flag(family.switch, False):
        raise ValueError(f"{config.name(family.switch)} is not true: this model does not rotate")
    given = config.only(*config)  # diffusers saves a null for a default that it works out later
    fields = given.over(ConfigFields.of(f"the model's default for {config.path}", family.defaults))
    theta = FIXED_THETA if family.theta_key is None else fields.number(family.theta_key)
    widths = _widths(fields, family)
    if max_positions is None:
        max_positions = _longest_axis(fields, family, stored)
    _warn_of_unread_keys(config, family)
    return AxialRotation(widths, max_positions, theta, family.style if style is None else style)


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
    """Also for a model that was built in code, and not loaded: diffusers leaves the class out of its config."""
    remedy = f"add {_CLASS} to the config if it is a class of diffusers, or else call RopeTable.axial"
    if len(keys) > 1:
        raise ValueError(f"{config.name(keys[0])} and {config.name(keys[1])} both state the axes; {remedy}")
    (key,), head_key = keys, next((it for it in _HEAD_KEYS if it in config), None)
    theta_key = next((it for it in ("rope_theta", "theta") if it in config), None)
    lengths_key = "axes_lens" if "axes_lens" in config else None
    family = Family(key, theta_key, {}, lengths_key=lengths_key)
    # CogView4 and ERNIE-Image mean other things by `rope_axes_dim`.
    if head_key is None and key == "rope_axes_dim":
        raise ValueError(f"{config.name(key)} means different things in different models; {remedy}")
    if head_key is not None and sum(_widths(config, family)) != config.integer(head_key):
        raise ValueError(f"{config.name(key)} does not add up to {config.name(head_key)}; {remedy}")
    if theta_key is None and key not in _KEYS_THAT_IMPLY_THETA:
        raise ValueError(f"{config.name(key)} states the axes, but there is no rope_theta; {remedy}")
    return family


def _widths(config: ConfigFields, family: Family) -> list[int]:
    key = family.widths_key
    if family.split is None:
        widths = [check_int(name, width, minimum=2) for name, width in config.items(key)]
    else:
        widths = list(family.split(config.integer(key)))
    if not widths or any(width % 2 or not width for width in widths):
        raise ValueError(f"{config.name(key)} must give each axis an even count of channels, but gives {widths}")
    return widths


def _longest_axis(config: ConfigFields, family: Family, stored: bool) -> int:
    if (key := family.lengths_key) is None:
        if not stored:
            return _LONGEST
        raise ValueError(f"{config.path} does not state the length of its axes; pass max_positions, or stored=False")
    lengths = config.items(key) if config.has_list(key) else [(config.name(key), config.get(key))]
    if not lengths:
        raise ValueError(f"{config.name(key)} is empty; pass max_positions")
    return max(check_int(name, length, minimum=1) for name, length in lengths)


def _warn_of_unread_keys(config: ConfigFields, family: Family) -> None:
    read = family.widths_key, family.theta_key, family.lengths_key, family.switch
    for key in config.without(*filter(None, read), *_IDLE_KEYS):
        value = config.get(key)
        if key in _POSITION_SCALES:
            if any(it != 1 for it in (value if config.has_list(key) else [value])):
                warn_caller(
                    f"{config.name(key)} is not in this table: the model {_POSITION_SCALES[key]} by it, so do the "
                    "same to float32 positions, with stored=False"
                )
        elif _ROTARY.search(words(key)) and value is not False and not (key == "rope_theta" and value == FIXED_THETA):
            warn_caller(f"{config.name(key)} is ignored: this model's axial table does not depend on it")
