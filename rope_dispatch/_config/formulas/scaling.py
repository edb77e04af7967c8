"""The frequencies and the amplitude of each `rope_type`, in float64."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..._base.checks import check_choice, one_of
from ..fields import ConfigFields, check_positive, is_off

TRAINED_LENGTH = "original_max_position_embeddings"
EXTENDED_LENGTH = "max_position_embeddings"
FRACTION = "partial_rotary_factor"
CONTAINERS = ("rope_scaling", "rope_parameters")  # the legacy key of a scaling, and the current one
MROPE_KEYS = ("mrope_section", "mrope_interleaved", "interleaved")


class Unscaled(NamedTuple):
    """What a scaling starts from. An odd `width`, which a fraction of a head can be, rounds up to whole pairs."""

    width: int
    theta: float
    max_positions: int

    @property
    def pairs(self) -> Tensor:
        return torch.arange((self.width + 1) // 2, dtype=torch.float64, device="cpu")

    @property
    def frequencies(self) -> Tensor:
        return self.theta ** -(2 * self.pairs / self.width)


class Spectrum(NamedTuple):
    frequencies: Tensor
    attention_factor: float = 1.0
    softmax_scale_factor: float = 1.0


def _default(base: Unscaled, scaling: ConfigFields) -> Spectrum:
    return Spectrum(base.frequencies)


def _linear(base: Unscaled, scaling: ConfigFields) -> Spectrum:
    return Spectrum(base.frequencies / scaling.number("factor"))


def _dynamic(base: Unscaled, scaling: ConfigFields) -> Spectrum:
    """Raises theta until the slowest pair is `stretch` times slower."""
    stretch = scaling.number("alpha", 0, allow_zero=True)
    if not stretch:
        excess = max(base.max_positions / scaling.integer(TRAINED_LENGTH) - 1, 0)
        stretch = 1 + scaling.number("factor") * excess
    return Spectrum(base.frequencies / stretch ** (2 * base.pairs / max(base.width - 2, 1)))


def _llama3(base: Unscaled, scaling: ConfigFields) -> Spectrum:
    factor, low, high = (scaling.number(key) for key in ("factor", "low_freq_factor", "high_freq_factor"))
    if high < low:
        raise ValueError(f"{scaling.name('high_freq_factor')} must be at least low_freq_factor, {low}, got {high}")
    turns = base.frequencies * scaling.integer(TRAINED_LENGTH) / math.tau
    # Llama 4 Scout sets the two bounds equal, which makes the ramp a step.
    slowed = (high - turns) / (high - low) if high > low else (turns < low).double()
    return Spectrum(_slow_down(base.frequencies, factor, slowed))


def _yarn(base: Unscaled, scaling: ConfigFields) -> Spectrum:
    factor = _extension(scaling) if scaling.is_null("factor") else scaling.number("factor")
    first, last = _yarn_ramp(base, scaling)
    frequencies = _slow_down(base.frequencies, factor, (base.pairs - first) / (last - first or 0.001))
    has_gain = "apply_yarn_scaling" not in scaling or scaling.flag("apply_yarn_scaling", True)

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1)) if has_gain else 1.0

    rotated, whole_head = (scaling.number(key, 0, allow_zero=True) for key in ("mscale", "mscale_all_dim"))
    if is_deepseek_yarn(scaling):  # DeepSeek's code takes the ratio even if the config omits one of the two
        amplitude = gain(scaling.number("mscale", 1, allow_zero=True)) / gain(whole_head)
    else:
        amplitude = gain(rotated) / gain(whole_head) if rotated and whole_head else gain(1)
    return Spectrum(frequencies, scaling.number("attention_factor", amplitude), gain(whole_head) ** 2)


def _yarn_ramp(base: Unscaled, scaling: ConfigFields) -> tuple[float, float]:
    """The pairs that turn `beta_fast` and `beta_slow` times over the trained length."""
    fast = scaling.number("beta_fast", 0, allow_zero=True) or 32
    slow = scaling.number("beta_slow", 0, allow_zero=True) or 1
    if fast < slow:
        raise ValueError(f"{scaling.name('beta_fast')} must be at least beta_slow, {slow}, got {fast}")
    if base.theta <= 1:
        raise ValueError(f"yarn needs a rope_theta above 1, got {base.theta}")
    fastest_turns = scaling.integer(TRAINED_LENGTH) / math.tau
    first, last = (base.width / 2 * math.log(fastest_turns / turns, base.theta) for turns in (fast, slow))
    if scaling.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    return max(first, 0), min(last, base.width - 1)  # this bounds pairs by channels, but models were trained so


def _longrope(base: Unscaled, scaling: ConfigFields) -> Spectrum:
    trained = scaling.integer(TRAINED_LENGTH, minimum=2)
    reach = "long" if base.max_positions > trained else "short"
    divisors = {name: _one_per_pair(base, scaling, f"{name}_factor") for name in ("short", "long")}
    frequencies = base.frequencies / divisors[reach]
    if key := scaling.first_key(f"{reach}_mscale", "attention_factor"):
        return Spectrum(frequencies, scaling.number(key))
    factor = scaling.number("factor") if "factor" in scaling else _extension(scaling)
    return Spectrum(frequencies, math.sqrt(1 + math.log(max(factor, 1), trained)))


def _proportional(base: Unscaled, scaling: ConfigFields) -> Spectrum:
    turning = base.pairs < scaling.fraction(FRACTION, 1) * base.width // 2
    return Spectrum(base.frequencies * turning / scaling.number("factor", 1))


def _slow_down(frequencies: Tensor, factor: float, share: Tensor) -> Tensor:
    return frequencies.lerp(frequencies / factor, share.clamp(0, 1))


def _extension(scaling: ConfigFields) -> float:
    """The factor that a config leaves out. It follows from the model's length, which need not be the table's."""
    if EXTENDED_LENGTH not in scaling:
        raise ValueError(f"{scaling.name('factor')} has no value; state it, or the model's {EXTENDED_LENGTH}")
    return scaling.number(EXTENDED_LENGTH) / scaling.integer(TRAINED_LENGTH)


def _one_per_pair(base: Unscaled, scaling: ConfigFields, key: str) -> Tensor:
    values = [check_positive(name, value) for name, value in scaling.items(key)]
    if len(values) != len(base.pairs):
        raise ValueError(
            f"{scaling.name(key)} must have an entry for each of {len(base.pairs)} pairs, got {len(values)}"
        )
    return torch.tensor(values, dtype=torch.float64, device="cpu")


_YARN_KEYS = ("factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim")
# Each type's formula, and its own keys.
_FORMULAS = {
    "default": (_default, ()),
    "linear": (_linear, ("factor",)),
    "dynamic": (_dynamic, ("alpha", *_YARN_KEYS)),  # Hunyuan's checkpoints carry YaRN's keys, unused
    "yarn": (_yarn, (*_YARN_KEYS, "attention_factor", "truncate", "apply_yarn_scaling")),
    "llama3": (_llama3, ("factor", "low_freq_factor", "high_freq_factor")),
    "longrope": (
        _longrope,
        ("factor", "attention_factor", "short_factor", "long_factor", "short_mscale", "long_mscale"),
    ),
    "proportional": (_proportional, ("factor",)),
}
_LEGACY_TYPES = {"su": "longrope", "mrope": "default", "deepseek_yarn": "yarn", "none": "default"}
_KEYS_OF_EVERY_TYPE = (
    *("rope_type", "type", "rope_theta", FRACTION, TRAINED_LENGTH, EXTENDED_LENGTH),
    *MROPE_KEYS,
    "llama_4_scaling_beta",  # scales q in the caller's attention
    "finetuned",  # in the YaRN authors' configs, whose static YaRN does not read it
)
# Configs carry these under types that lack them, at the values that every implementation assumes.
NEUTRAL_VALUES = {
    **dict.fromkeys(("factor", "attention_factor", "attn_factor", "extrapolation_factor", "mscale"), 1),
    **{"beta_fast": 32, "beta_slow": 1, "low_freq_factor": 1, "high_freq_factor": 4, "truncate": True},
}


def rope_type(scaling: ConfigFields) -> str:
    key = "rope_type" if "rope_type" in scaling else "type"
    name = scaling.text(key, "default")
    return check_choice(scaling.name(key), _LEGACY_TYPES.get(name, name), _FORMULAS)


def is_deepseek_yarn(scaling: ConfigFields) -> bool:
    return "deepseek_yarn" in (scaling.get("rope_type"), scaling.get("type")) and rope_type(scaling) == "yarn"


def layer_types(scaling: ConfigFields) -> list[str]:
    """The keys of a dict that holds one set of parameters for each type of layer; none for a flat dict."""
    return [key for key in scaling if scaling.has_dict(key)]


def scale(base: Unscaled, scaling: ConfigFields) -> Spectrum:
    name = rope_type(scaling)
    formula, keys = _FORMULAS[name]
    if nested := layer_types(scaling):
        raise ValueError(f"{scaling.path} must be the parameters of one layer type, such as its {one_of(nested)}")
    for key in scaling.without(*keys, *_KEYS_OF_EVERY_TYPE):
        is_idle = key == "mscale_all_dim" and name == "default"  # it weights the logarithm of a factor of 1
        if not (is_idle or is_off(scaling.get(key)) or scaling.get(key) == NEUTRAL_VALUES.get(key)):
            raise _foreign_key(scaling, key, name, keys)
    spectrum = formula(base, scaling)
    if not (spectrum.frequencies * base.max_positions).isfinite().all():
        raise ValueError(f"the angles overflow: theta, {base.theta}, or a factor in {scaling.path} is too small")
    return spectrum


def _foreign_key(scaling: ConfigFields, key: str, name: str, keys: tuple[str, ...]) -> ValueError:
    if key == "factor" and name == "default":
        example = {"rope_type": "linear", "factor": scaling.get(key)}
        remedy = f"state the scaling's rope_type, as in {example}"
    elif key == "attn_factor":
        remedy = "transformers skips it and vLLM multiplies YaRN's gain by it, so state the gain as attention_factor"
    else:
        remedy = f"its keys are {one_of(('rope_theta', *keys))}, so correct the key or the rope_type"
    return ValueError(f"{scaling.name(key)} is not a key of rope_type {name!r}; {remedy}, or else remove the key")
