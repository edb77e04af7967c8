"""Other models' names for the keys that the reader uses, and their translation into transformers' names."""

import re

from ..fields import ConfigFields
from ..formulas.scaling import CONTAINERS, EXTENDED_LENGTH, FRACTION, TRAINED_LENGTH
from .families import Model

# In each tuple, the first spelling that has a value wins.
THETA_SPELLINGS = (
    *("rope_theta", "rotary_emb_base", "rotary_base", "rotary_embedding_base", "rotary_theta", "rope_base"),
    *("rope_embedding_base", "rope_freq_base", "rope_freq_constant", "theta"),
)
SLIDING_THETA_SPELLINGS = ("swa_rope_theta", "sliding_rope_theta", "rope_local_theta", "local_rope_theta")
FRACTION_SPELLINGS = (
    *(FRACTION, "rotary_pct", "rotary_emb_fraction", "rotary_fraction", "rotary_percent", "rotary_percentage"),
    *("rope_pct", "rope_fraction", "rope_percent", "rope_percentage"),
)
WIDTH_SPELLINGS = ("rotary_dim", "rotary_emb_dim", "rotary_ndims", "rope_dim", "rope_head_dim")
OTHER_HEAD_SPELLINGS = (
    *("attention_head_dim", "kv_channels", "head_size", "hidden_size_per_head", "size_per_head", "d_head", "dim_head"),
    *("attn_head_dim", "attention_head_size", "head_dimension", "per_head_dim", "key_size"),
)
HEAD_SPELLINGS = ("head_dim", *OTHER_HEAD_SPELLINGS, "qk_head_dim")
HEAD_COUNT_SPELLINGS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads")
_SIZE_SPELLINGS = {
    "hidden_size": ("hidden_size", "n_embd", "n_embed", "d_model", "dim", "model_dim", "embed_dim"),
    "num_attention_heads": HEAD_COUNT_SPELLINGS,
}
ALL_SPELLINGS = {
    "rope_theta": (*THETA_SPELLINGS, "attn_config.rope_theta", "rotary.base"),
    FRACTION: FRACTION_SPELLINGS,
    "rotary_dim": WIDTH_SPELLINGS,
    "qk_rope_head_dim": ("qk_rope_head_dim", "qk_pos_emb_head_dim", *WIDTH_SPELLINGS),
    "head_dim": HEAD_SPELLINGS,
    EXTENDED_LENGTH: (
        *(EXTENDED_LENGTH, "n_positions", "max_seq_len", "max_seq_length", "max_sequence_length", "seq_length"),
        *("max_context_length", "context_length", "model_max_length", "initial_context_length"),
    ),
    **_SIZE_SPELLINGS,
}
SPELLED_KEYS = {key for keys in ALL_SPELLINGS.values() for key in keys}
_GPT_OSS_YARN = {"rope_scaling_factor": "factor", "rope_ntk_beta": "beta_fast", "rope_ntk_alpha": "beta_slow"}
_DEEPSEEK_YARN = {"rope_type": "deepseek_yarn", "factor": 40, TRAINED_LENGTH: 4096, "mscale": 1, "mscale_all_dim": 1}
_RATIO_OF_CHATGLM2 = 16
_LEAST_RATIO_OF_CHATGLM3 = 50
_VOCABULARY_OF_CHATGLM2_AND_3 = 65024


def with_common_names(config: ConfigFields, model: Model) -> ConfigFields:
    for key, spellings in model.spellings.items():
        config = config.first_as(key, spellings).over(config.without(key))
    for key, spellings in _SIZE_SPELLINGS.items():  # a size that the config states in any way beats the default
        config = config.over(config.first_as(key, spellings))
    return config


def with_stretches_translated(config: ConfigFields, model: Model) -> ConfigFields:
    """Replaces the keys that stretch the context by `rope_theta` or `rope_scaling`, unless the config has those."""
    for key in CONTAINERS:
        is_neutral = config.get(key) == 1.0 and config.get(key) is not True
        if is_neutral or (key in config and not config.is_on(key)):
            config = config.without(key)
    if "rope_parameters" in config:
        return config
    if model.theta_ratio_key and config.is_on(model.theta_ratio_key) and "rope_theta" not in config:
        config = _with_chatglm_ratio(config, model.theta_ratio_key, model.defaults["rope_theta"])
    if "rope_scaling" in config:
        return config
    if config.has_dict("yarn") and config.is_on("yarn"):
        return config.replaced("yarn", "rope_scaling", _mistral_yarn(config.child("yarn"), model))
    if "initial_context_length" in config and config.is_on("rope_scaling_factor"):
        return _with_gpt_oss_yarn(config)
    if model.listed:
        return config
    if config.has_dict("rotary") and config.child("rotary").get("type") == "dynamic":  # InternLM
        rotary = config.child("rotary").renamed(base="rope_theta", scaling_factor="factor")
        return config.replaced("rotary", "rope_scaling", rotary.with_defaults({"factor": 1}))
    if model.scales_softmax and "dim" in config and ("inter_dim" in config or not config.first_key(*THETA_SPELLINGS)):
        raise ValueError(
            f"{config.path} is in DeepSeek's own format, which leaves theta and YaRN to the model's code; pass the "
            f"model's config.json, or add that file's rope_scaling, which for DeepSeek-V3 is {_DEEPSEEK_YARN}"
        )
    return config


def _with_chatglm_ratio(config: ConfigFields, key: str, theta: float) -> ConfigFields:
    """ChatGLM 2 divides the positions by it, and its successors multiply theta. Their configs have the same keys."""
    ratio = config.number(key)
    linear = {"rope_type": "linear", "factor": ratio}
    names = f"{config.get('_name_or_path')} {config.get('auto_map')}".lower()
    generations = {digit == "2" for digit in re.findall(r"(?:glm|codegeex)[-_]?([234])(?![\db])", names)}
    if ratio == 1:
        return config
    is_glm4 = "padded_vocab_size" in config and config.integer("padded_vocab_size") > 2 * _VOCABULARY_OF_CHATGLM2_AND_3
    is_glm2 = generations == {True} or (ratio == _RATIO_OF_CHATGLM2 and not generations and not is_glm4)
    if is_glm2 and "rope_scaling" not in config:
        return config.replaced(key, "rope_scaling", linear)
    if generations == {False} or is_glm4 or ratio >= _LEAST_RATIO_OF_CHATGLM3:
        return config.replaced(key, "rope_theta", theta * ratio)
    raise ValueError(
        f"{config.name(key)} divides the positions in ChatGLM 2, and multiplies theta in ChatGLM 3, and "
        f"{config.name('_name_or_path')} does not say which this is; replace the key with rope_scaling={linear} "
        f"for the first, or with rope_theta={theta * ratio} for the second"
    )


def _with_gpt_oss_yarn(config: ConfigFields) -> ConfigFields:
    names = _GPT_OSS_YARN | {"initial_context_length": TRAINED_LENGTH}
    yarn = config.only(*names).renamed(**names).with_defaults({"rope_type": "yarn", "truncate": False})
    plain = config.without(*_GPT_OSS_YARN)
    return plain.replaced("rope_scaling", "rope_scaling", yarn) if yarn.number("factor") > 1 else plain


def _mistral_yarn(yarn: ConfigFields, model: Model) -> ConfigFields:
    # With latent attention, Mistral's models put the magnitude factor in the softmax, as DeepSeek's do.
    implied = {"rope_type": "yarn", **({"mscale": 1, "mscale_all_dim": 1} if model.scales_softmax else {})}
    return yarn.renamed(beta="beta_fast", alpha="beta_slow", apply_scale="apply_yarn_scaling").with_defaults(implied)
