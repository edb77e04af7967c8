"""Ordinary files of models that transformers may lack, with the keys that could be mistaken for a change of angles.

The entries and their expected tables are model-labelled. Each is a config, a rotated width, a theta and a scaling.
"""

from .checkpoint_configs import TRAINED, config, deepseek_yarn, llama3

_OWN_CODE = {"auto_map": {"AutoModel": "modeling_rope.Model"}, "vocab_size": 32000}
_YARN = {"type": "yarn", "factor": 16.0, TRAINED: 4096}
_DEEPSEEK_OCR = {"hidden_size": 1280, "num_attention_heads": 10, "max_position_embeddings": 8192, "use_mla": False}
_DEEPSEEK_OCR |= {"qk_rope_head_dim": 0, "qk_nope_head_dim": 0, "v_head_dim": 0, "kv_lora_rank": None, **_OWN_CODE}
_TOWER = {"image_size": 448, "patch_size": 14, "num_attention_heads": 16, "rope_theta": 100.0}

QWEN1 = config("qwen", 4096, 32, 32768, kv_channels=128, rotary_emb_base=10000, rotary_pct=1.0, seq_length=8192)
QWEN1 |= {"use_dynamic_ntk": True, "use_logn_attn": False, "use_flash_attn": "auto", **_OWN_CODE}
GPT_OSS = {"hidden_size": 2880, "head_dim": 64, "num_attention_heads": 64, "vocab_size": 201088, "sliding_window": 128}
GPT_OSS |= {"initial_context_length": 4096, "rope_theta": 150000, "rope_scaling_factor": 32}
GPT_OSS |= {"rope_ntk_alpha": 1, "rope_ntk_beta": 32}

PUBLISHED = {
    "qwen-1": (QWEN1, 128, 1e4, None),
    "deepseek-ocr": (
        {"model_type": "deepseek_vl_v2", "language_config": _DEEPSEEK_OCR, "vision_config": _TOWER, **_DEEPSEEK_OCR},
        *(128, 1e4, None),
    ),
    "deepseek-vl2-tiny": ({"language_config": _DEEPSEEK_OCR | {"model_type": "deepseek_v2"}}, 128, 1e4, None),
    "deepseek-ocr-renamed": ({"model_type": "other", "language_config": _DEEPSEEK_OCR}, 128, 1e4, None),
    "deepseek-vl2-small": (
        {"model_type": "deepseek_vl_v2", "language_config": {"hidden_size": 2048, "num_attention_heads": 16}},
        *(64, 1e4, None),
    ),
    "kimi-k2": (config("kimi_k2", 7168, 64, 131072, rope_theta=5e4, qk_rope_head_dim=64, **_OWN_CODE), 64, 5e4, None),
    "kimi-vl": (
        {"model_type": "kimi_vl", "text_config": {"qk_rope_head_dim": 64, "rope_theta": 8e5}, "vision_config": _TOWER},
        *(64, 8e5, None),
    ),
    "smollm2": (config("llama", 960, 15, 8192, rope_theta=1e5, rope_interleaved=True), 64, 1e5, None),
    "yarn-llama": (
        config("llama", 4096, 32, 65536, rope_scaling=_YARN | {"finetuned": True}, **_OWN_CODE),
        *(128, 1e4, _YARN),
    ),
    "yarn-for-vllm": (
        config("qwen2", 4096, 32, 65536, rope_scaling=_YARN | {"attn_factor": 1, "extrapolation_factor": 1.0}),
        *(128, 1e4, _YARN),
    ),
    "llama-3.1-for-old-code": (
        config("llama", 4096, 32, 131072, rope_scaling=llama3(8.0) | {"rope_type": "linear"}),
        *(128, 1e4, {"type": "linear", "factor": 8}),
    ),
    "unscaled-with-yarns-keys": (
        config("qwen3", 4096, 32, 40960, rope_scaling=deepseek_yarn(1.0, factor=1.0) | {"type": "default"}),
        *(128, 1e4, None),
    ),
    "scaled-rope-unscaled": (
        config("llama", 4096, 32, 2048, use_xpos=False, position_interpolation_scale=1, ntk_alpha=None),
        *(128, 1e4, None),
    ),
    "llama-2-params": ({"dim": 4096, "n_heads": 32, "multiple_of": 256, "vocab_size": -1}, 128, 1e4, None),
    "pixtral-params": (
        {"dim": 5120, "n_heads": 32, "head_dim": 128, "rope_theta": 1e9, "vocab_size": 9, "vision_encoder": _TOWER},
        *(128, 1e9, None),
    ),
    "megatron": (
        {"hidden_size": 4096, "num_attention_heads": 32, "position_embedding_type": "rope", "rotary_base": 5e5}
        | {"rotary_percent": 1.0, "rotary_interleaved": False, "use_rope_scaling": False, "rope_scaling_factor": 8.0}
        | {"rotary_seq_len_interpolation_factor": None, "apply_rope_fusion": True, "add_position_embedding": False}
        | {"kv_lora_rank": None, "mscale": 1.0, "mscale_all_dim": 0.0, "no_rope_freq": None, "mrope_section": None},
        *(128, 5e5, None),
    ),
    "hunyuan-a13b": (
        config("hunyuan_v1_moe", 4096, 32, 32768, attention_head_dim=128, use_mla=False, qk_rope_head_dim=64)
        | {"use_rotary_pos_emb": True, "position_embedding_xdrope": False, "vit_add_patchemb_bias": False},
        *(128, 1e4, None),
    ),
    "phi-4-multimodal": (
        config("phi4mm", 3072, 24, 4096, partial_rotary_factor=0.75, interpolate_factor=1, **_OWN_CODE)
        | {"audio_processor": {"config": {"relative_attention_bias_args": {"type": "t5"}}}},
        *(96, 1e4, None),
    ),
    "minicpm-v": (config("minicpmv", 3584, 28, 32768, image_size=448, patch_size=14, **_OWN_CODE), 128, 1e4, None),
    "nomic-bert": (
        {"model_type": "nomic_bert", "n_embd": 768, "n_head": 12, "n_positions": 8192, "rotary_emb_base": 1000}
        | {"rotary_emb_fraction": 1.0, "rotary_emb_scale_base": None, "rotary_emb_interleaved": False}
        | {"rotary_scaling_factor": 2, "max_trained_positions": 2048},
        *(64, 1e3, None),
    ),
    "jina-v3": (
        config("xlm-roberta", 1024, 16, 8194, position_embedding_type="rotary", rotary_emb_base=2e4),
        *(64, 2e4, None),
    ),
    "telechat-2": (config("telechat", 4096, 32, 8192, base_seqlen=8192, training_seqlen=8192), 128, 1e4, None),
    "baichuan-7b": (config("baichuan", 4096, 32, 4096, model_max_length=4096), 128, 1e4, None),
    "internlm2": (config("internlm2", 4096, 32, 32768, rope_scaling={"type": "dynamic", "factor": 2}), 128, 1e4, None),
    "olmo-1": (
        {"model_type": "hf_olmo", "d_model": 4096, "n_heads": 32, "max_sequence_length": 2048, "rope": True}
        | {"rope_full_precision": True, "alibi": False, "alibi_bias_max": 8.0},
        *(128, 1e4, None),
    ),
    "minimax-text": (
        config("minimax_text_01", 6144, 64, 10240000, head_dim=128, rotary_dim=64, rope_theta=1e7),
        *(64, 1e7, None),
    ),
    "stablelm": (config("stablelm", 2560, 32, 4096, rope_pct=0.25, rotary_scaling_factor=1.0), 20, 1e4, None),
    "lfm2": (config("lfm2", 2048, 32, 128000, rope_theta=1e6, theta=1e6, use_pos_enc=True), 64, 1e6, None),
    "bamba": (config("bamba", 4096, 32, 4096, attn_rotary_emb=64, rope_theta=1e4), 64, 1e4, None),
    "minitron": (
        config("nemotron", 3072, 24, 4096, partial_rotary_factor=0.5, rope_percent=0.5, kv_channels=128),
        *(64, 1e4, None),
    ),
}
