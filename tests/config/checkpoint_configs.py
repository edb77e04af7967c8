"""Configs in the shapes and spellings that published checkpoints use, cut down to what bears on the rotation."""

TRAINED = "original_max_position_embeddings"


def config(model_type, hidden_size, heads, positions, **others):
    sizes = {"hidden_size": hidden_size, "num_attention_heads": heads, "max_position_embeddings": positions}
    return {"model_type": model_type, **sizes, **others}


def long_and_short(pairs):
    return {"short_factor": [1 + j / 40 for j in range(pairs)], "long_factor": [1.1 + j * 1.3 for j in range(pairs)]}


def llama3(factor, high=4.0):
    return {"rope_type": "llama3", "factor": factor, "low_freq_factor": 1.0, "high_freq_factor": high, TRAINED: 8192}


def deepseek_yarn(mscale, factor=40, trained=4096):
    betas = {"beta_fast": 32, "beta_slow": 1}
    return {"type": "yarn", "factor": factor, "mscale": mscale, "mscale_all_dim": mscale, TRAINED: trained, **betas}


_MLA = {"qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "rope_theta": 10000}
_PHI3 = {TRAINED: 4096, "rope_theta": 10000.0}
_QWEN_VL = config("qwen2_vl", 3584, 28, 32768, rope_theta=1e6, num_key_value_heads=4)
_HUNYUAN = {"type": "dynamic", "alpha": 1000.0, "factor": 1.0, "beta_fast": 32, "beta_slow": 1, "mscale": 1.0}

CHECKPOINTS = {
    "llama-2": config("llama", 4096, 32, 4096, rope_scaling=None),
    "llama-2-linear": config("llama", 4096, 32, 16384, rope_scaling={"type": "linear", "factor": 4.0}),
    "llama-2-dynamic": config("llama", 4096, 32, 4096, rope_scaling={"type": "dynamic", "factor": 2.0}),
    "llama-3.1": config("llama", 4096, 32, 131072, rope_theta=500000.0, rope_scaling=llama3(8.0)),
    "llama-3.2": config("llama", 2048, 32, 131072, head_dim=64, rope_theta=500000.0, rope_scaling=llama3(32.0)),
    "llama-4-scout": {
        "model_type": "llama4",
        "text_config": config("llama4_text", 5120, 40, 10485760, rope_theta=5e5, rope_scaling=llama3(16.0, high=1.0)),
    },
    "llava-1.5": {"model_type": "llava", "text_config": {"model_type": "llama", "max_position_embeddings": 4096}},
    "mistral-nemo": config("mistral", 5120, 32, 131072, head_dim=128, rope_theta=1e6),
    "mixtral-null-head": config("mixtral", 6144, 48, 65536, head_dim=None, rope_theta=1000000),
    "qwen2.5-yarn": config(
        "qwen2", 3584, 28, 32768, rope_theta=1e6, rope_scaling={"type": "yarn", "factor": 4.0, TRAINED: 32768}
    ),
    "qwen3-yarn-bare": config("qwen3", 1024, 16, 40960, rope_theta=1e6, rope_scaling={"type": "yarn", "factor": 4.0}),
    "qwen2-vl-flat": _QWEN_VL | {"rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]}},
    "qwen2.5-vl-yarn": _QWEN_VL
    | {
        "model_type": "qwen2_5_vl",
        "rope_scaling": {"type": "yarn", "mrope_section": [20, 26, 18], "factor": 4, TRAINED: 32768},
    },
    "qwen3-vl": {
        "model_type": "qwen3_vl",
        "text_config": config("qwen3_vl_text", 2560, 32, 262144, head_dim=128, rope_theta=5000000)
        | {"rope_scaling": {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [28, 20, 16]}},
    },
    "glm-4.1v": {
        "model_type": "glm4v",
        "text_config": config("glm4v_text", 4096, 32, 65536, partial_rotary_factor=0.5, rope_theta=10000.0)
        | {"rope_scaling": {"rope_type": "default", "mrope_section": [8, 12, 12]}},
    },
    "gemma-3-1b": config("gemma3_text", 1152, 4, 32768, rope_theta=2e6, rope_local_base_freq=20000, rope_scaling=None),
    "gemma-3-4b": {
        "model_type": "gemma3",
        "text_config": {"hidden_size": 2560, "rope_scaling": {"factor": 8.0, "rope_type": "linear"}},
    },
    "gemma-4-global-head": config("gemma4_text", 1536, 8, 131072, head_dim=128, global_head_dim=256),
    "gemma-4-equal-heads": config("gemma4_text", 1536, 8, 131072, head_dim=128, global_head_dim=128),
    "olmo-3": config("olmo3", 4096, 32, 65536, rope_theta=500000)
    | {"rope_scaling": {"rope_type": "yarn", "factor": 8.0, "attention_factor": 1.2079441541679836, TRAINED: 8192}},
    "modernbert": config("modernbert", 768, 12, 8192, global_rope_theta=80000.0, local_rope_theta=20000.0),
    "pythia": config("gpt_neox", 512, 8, 2048, rotary_emb_base=10000, rotary_pct=0.25),
    "redpajama": config("gpt_neox", 2560, 32, 2048, rotary_emb_base=25000, rotary_pct=1.0),
    "gpt-j": {"model_type": "gptj", "n_embd": 4096, "n_head": 16, "n_positions": 1024, "rotary_dim": 32},
    "falcon": {"model_type": "falcon", "n_embed": 2048, "num_attention_heads": 16, "alibi": False},
    "phi-2": config("phi", 2560, 32, 2048, partial_rotary_factor=0.4, rope_theta=10000.0),
    "phi-3-su": config("phi3", 3072, 32, 131072, **_PHI3, rope_scaling={"type": "su", **long_and_short(48)}),
    "phi-3-yarn": config("phi3", 3072, 32, 131072, **_PHI3, rope_scaling={"type": "yarn", **long_and_short(48)}),
    "phi-4-mini": config("phi3", 3072, 24, 131072, **_PHI3, partial_rotary_factor=0.75)
    | {"rope_scaling": {"type": "longrope", **long_and_short(48)}},
    "minicpm3": config("minicpm3", 2560, 40, 32768, qk_rope_head_dim=32)
    | {"rope_scaling": {"type": "longrope", TRAINED: 32768, **long_and_short(16)}},
    "minimax-m2": config("minimax_m2", 3072, 48, 196608, head_dim=128, rotary_dim=64, rope_theta=5000000),
    "hunyuan": config("hunyuan_v1_dense", 4096, 32, 32768, head_dim=128, rope_theta=10000.0, rope_scaling=_HUNYUAN),
    "gpt-oss": config("gpt_oss", 2880, 64, 131072, head_dim=64, rope_theta=150000)
    | {"rope_scaling": {"rope_type": "yarn", "factor": 32.0, "truncate": False, TRAINED: 4096}},
    "deepseek-v2": config("deepseek_v2", 2048, 16, 163840, **_MLA, rope_scaling=deepseek_yarn(0.707)),
    "deepseek-v3": config("deepseek_v3", 7168, 128, 163840, **_MLA, rope_scaling=deepseek_yarn(1.0)),
    "deepseek-v3-half": config("deepseek_v3", 7168, 128, 4096, qk_rope_head_dim=32, rope_interleave=False),
    "deepseek-v4": config("deepseek_v4", 4096, 64, 1048576, head_dim=512, qk_rope_head_dim=128)
    | {"compress_rope_theta": 40000, "rope_scaling": {"type": "yarn", "factor": 16, TRAINED: 65536}},
}
