"""Chooses a table's length, and refuses one at which the model's frequencies depend on the sequence."""

import math

from .fields import ConfigFields
from .formulas.scaling import CONTAINERS, EXTENDED_LENGTH, TRAINED_LENGTH, layer_types, rope_type
from .limits import MAX_COUNT
from .models.families import Model

# Keys that make a model raise theta for a long sequence, and the key of the longest sequence that is not.
_STRETCHED_PAST = {
    "use_dynamic_ntk": "seq_length",  # Qwen 1
    "base_seqlen": "base_seqlen",  # TeleChat
    "rotary_scaling_factor": "max_trained_positions",  # Nomic BERT
}


def default_length(config: ConfigFields, model: Model, scaling: ConfigFields) -> int:
    if EXTENDED_LENGTH not in config:
        raise ValueError(f"{config.name(EXTENDED_LENGTH)} has no value; pass max_positions")
    length = config.integer(EXTENDED_LENGTH)
    if rope_type(scaling) == "longrope":
        short = scaling.integer(TRAINED_LENGTH)
        differ = any(scaling.get(f"short_{key}") != scaling.get(f"long_{key}") for key in ("factor", "mscale"))
        if length > short and differ:
            raise ValueError(
                f"LongRoPE has short factors for sequences of up to {short} tokens, and long factors for those of up "
                f"to {length}, and a table holds one set; pass max_positions={short} for the short factors, or the "
                f"longest sequence that you will run, up to max_positions={length}, for the long ones"
            )
    # Every type of layer meets the same sequences, so an unscaled one's table is extended too.
    containers = [config.child(key) for key in CONTAINERS]
    of_layers = [container.child(key) for container in containers for key in layer_types(container)]
    trained = config.only(TRAINED_LENGTH)
    if rope_type(scaling) == "linear" and not (model.layers or of_layers):  # Gemma states the extended length
        trained = trained.over(scaling.only(TRAINED_LENGTH))
    return max(_extended_length(part.over(trained), length) for part in (*containers, *of_layers))


def _extended_length(scaling: ConfigFields, length: int) -> int:
    """The length that a scaling reaches. Configs often gain a scaling, yet keep about the trained length."""
    kind = scaling.get("rope_type") or scaling.get("type")
    if kind in ("yarn", "deepseek_yarn") and "long_factor" not in scaling:
        trained = scaling.integer(TRAINED_LENGTH) if TRAINED_LENGTH in scaling else length
    elif kind in ("linear", "llama3") and scaling.get(TRAINED_LENGTH) == length:
        trained = length
    else:
        return length
    extended = min(scaling.number("factor", 1) * trained, MAX_COUNT)
    return max(length, math.ceil(extended)) if trained <= length else length


def check_length_is_unstretched(config: ConfigFields, scaling: ConfigFields, length: int) -> list[str]:
    """Raises if the model would change theta within `length`. Otherwise returns the keys that can change it."""
    keys = [key for key, bound in _STRETCHED_PAST.items() if config.is_on(key) and bound in config]
    for key in keys if rope_type(scaling) == "default" else ():
        bound = config.integer(_STRETCHED_PAST[key])
        if "training_seqlen" in config:  # TeleChat stretches every sequence as one of at least that length
            length = max(length, config.integer("training_seqlen"))
        if length > bound:
            stretch = {"factor": config.get(key), TRAINED_LENGTH: bound}
            if key != "rotary_scaling_factor":
                stretch = {"alpha": 2 ** (math.ceil(math.log2(length / bound)) + 1) - 1}
            raise ValueError(
                f"{config.name(key)} raises theta for a sequence longer than {config.name(_STRETCHED_PAST[key])}, "
                f"{bound}, so no one table fits all sequences of up to {length} tokens; pass max_positions={bound}, "
                f"or for a sequence of {length} pass scaling={ {'rope_type': 'dynamic', **stretch} } to RopeTable.build"
            )
    return keys
