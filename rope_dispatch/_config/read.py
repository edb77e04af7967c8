"""What a model's config says about its rotation."""

from dataclasses import replace

from .._base.checks import check_flag, is_int, wrong_type
from .diffusion import diffusion_spec
from .fields import ConfigFields, check_count
from .formulas.angles import TableSpec
from .formulas.axes import mrope_axes
from .formulas.scaling import FRACTION, Unscaled, is_deepseek_yarn, rope_type, scale
from .layers import layer_scaling, with_layer_overrides
from .lengths import default_length
from .limits import check_even_width, check_width
from .models.families import Model
from .models.lookup import model_of
from .models.spellings import with_common_names, with_stretches_translated
from .refusals.reflected import Reading
from .refusals.switches import check_model, shows_rotation
from .refusals.unread import check_unread_keys
from .source import read_config
from .text_model import find_text_model


def configured_spec(
    source: object, layer_type: str | None, max_positions: int | None, style: str | None, stored: bool
) -> TableSpec:
    if layer_type is not None and not isinstance(layer_type, str):
        raise wrong_type("layer_type", layer_type, "a string or None")
    if max_positions is not None:
        max_positions = check_count("max_positions", max_positions)
    root = read_config(source)
    spec = diffusion_spec(root, max_positions, style, check_flag("stored", stored))
    return spec or _text_spec(root, layer_type, max_positions, style)


def _text_spec(root: ConfigFields, layer_type: str | None, max_positions: int | None, style: str | None) -> TableSpec:
    stated = find_text_model(root)
    model = model_of(stated)
    check_model(stated, model, style)

    stated = with_stretches_translated(stated, model)
    defaults = {key: value for key, value in model.defaults.items() if key != "rope_parameters"}
    config = with_common_names(stated, model).with_defaults(defaults, f"the model's default for {stated.path}")
    config = with_layer_overrides(config, layer_type)
    scaling = layer_scaling(config, model, layer_type)
    if is_deepseek_yarn(scaling):
        model = replace(model, scales_softmax=True)
    width = _rotated_width(config, model, scaling)
    base = Unscaled(width, scaling.number("rope_theta"), max_positions or default_length(config, model, scaling))
    if style is None:
        style = model.style if model.style_flag is None or config.flag(model.style_flag, True) else "half"

    axes, spectrum = mrope_axes(scaling, len(base.pairs), model.mrope), scale(base, scaling)
    head, is_known_to_rotate = _known_head_width(config), model.listed or shows_rotation(stated)
    check_unread_keys(root, Reading(stated, model, layer_type, base, head, scaling, style, is_known_to_rotate))
    if model.turns_backwards:
        spectrum = spectrum._replace(frequencies=-spectrum.frequencies)
    if not model.scales_softmax:
        spectrum = spectrum._replace(softmax_scale_factor=1.0)
    spec = TableSpec(spectrum, base.max_positions, style, axes, rotates_end=model.rotates_end)
    return _with_indexer(spec, config, model, width)


def _with_indexer(spec: TableSpec, config: ConfigFields, model: Model, rotated_width: int) -> TableSpec:
    """Records how a sparse attention's indexer rotates. The table knows the indexer's heads by their width."""
    style = model.front_indexer_style
    if not (model.rotates_end and config.is_on("index_head_dim")) or (model.listed and style is None):
        return spec
    width = config.integer("index_head_dim")
    if width <= rotated_width:
        return spec
    end = width - rotated_width
    if style is None:
        problem = f"may rotate either end of them; pass rotary_offset=0 for the front, or rotary_offset={end}"
    elif config.get("qk_nope_head_dim") == end:
        problem = (
            f"so does its attention; pass rotary_offset={end} for the attention, or rotary_offset=0 for the indexer"
        )
    elif (style == "half") != (spec.style == "half"):
        problem = f"pairs their channels differently; make its table with style={style!r}"
    else:
        return spec._replace(front_rotating_width=width)
    return spec._replace(refused_heads=(width, f"this model's indexer has heads of {width} channels, and {problem}"))


def _rotated_width(config: ConfigFields, model: Model, scaling: ConfigFields) -> int:
    if model.width_key and (model.fraction is None or (model.width_key in config and FRACTION not in scaling)):
        return _stated_width(config, model.width_key)
    name, head = _head_width(config)
    fraction = scaling.fraction(FRACTION, model.fraction or 1)
    if fraction < 1 and model.fraction is None and rope_type(scaling) == "default":
        if "auto_map" in config:
            raise ValueError(
                f"{scaling.name(FRACTION)} is {fraction}, but transformers rotates whole heads of this model type, and "
                "the model has its own code; remove the key, or if that code reads it, remove model_type and pass style"
            )
        fraction = 1
    if fraction == 1 or rope_type(scaling) == "proportional":
        return check_even_width(name, head)
    if head * fraction < 2:
        raise ValueError(f"{scaling.name(FRACTION)}, {fraction}, leaves no pair of a head of {head} to rotate")
    return check_width(name, int(head * fraction))


def _stated_width(config: ConfigFields, key: str) -> int:
    if config.get(key) == 0:
        raise ValueError(f"{config.name(key)} is 0: this model does not rotate")
    width = check_even_width(config.name(key), config.integer(key))
    # MLA's rotated channels come on top of whatever the config calls a head.
    if key == "rotary_dim" and ("head_dim" in config or "hidden_size" in config):
        _, head = _head_width(config)
        if width > head:
            raise ValueError(f"{config.name(key)} must be at most the head's {head} channels, got {width}")
    return width


def _head_width(config: ConfigFields) -> tuple[str, int]:
    """The keys that give it, and the width."""
    if "head_dim" in config:
        return config.name("head_dim"), config.integer("head_dim")
    name = f"{config.name('hidden_size')} // {config.name('num_attention_heads')}"
    return name, config.integer("hidden_size") // config.integer("num_attention_heads")


def _known_head_width(config: ConfigFields) -> int | None:
    """None where the config gives the rotated width alone."""
    keys = ["head_dim"] if "head_dim" in config else ["hidden_size", "num_attention_heads"]
    return _head_width(config)[1] if all(is_int(config.get(key)) and config.get(key) > 0 for key in keys) else None
