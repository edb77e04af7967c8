"""Tiny random diffusion transformers, each with its inputs."""

import sys

import diffusers
import torch
from diffusers.models.embeddings import get_3d_rotary_pos_embed

from .models import with_random_norms

_HEADS = {"num_attention_heads": 2, "attention_head_dim": 16}
_TEXT, _IMAGE = 5, 12


def _text(width=8):
    return {"encoder_hidden_states": torch.randn(2, _TEXT, width), "timestep": torch.tensor([0.3, 0.7])}


def _mask():
    return torch.arange(_TEXT) < torch.tensor([[_TEXT], [3]])


def _ids(axes):
    return {"img_ids": 9 * torch.rand(_IMAGE, axes), "txt_ids": 9 * torch.rand(_TEXT, axes)}


def flux():
    sizes = {"in_channels": 4, "joint_attention_dim": 8, "pooled_projection_dim": 8, "axes_dims_rope": (4, 6, 6)}
    model = diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=1, **sizes, **_HEADS)
    return model, {
        "hidden_states": torch.randn(2, _IMAGE, 4),
        "pooled_projections": torch.randn(2, 8),
    } | _text() | _ids(3)


def flux2():
    sizes = {"in_channels": 4, "joint_attention_dim": 8, "axes_dims_rope": (4,) * 4, "guidance_embeds": False}
    model = diffusers.Flux2Transformer2DModel(num_layers=1, num_single_layers=1, **sizes, **_HEADS)
    return model, {"hidden_states": torch.randn(2, _IMAGE, 4)} | _text() | _ids(4)


def qwen_image():
    sizes = {"in_channels": 4, "out_channels": 1, "joint_attention_dim": 8, "axes_dims_rope": (4, 6, 6)}
    model = diffusers.QwenImageTransformer2DModel(num_layers=2, **sizes, **_HEADS)
    inputs = {"hidden_states": torch.randn(2, _IMAGE, 4), "img_shapes": [(1, 3, 4)] * 2}
    return model, inputs | _text() | {"encoder_hidden_states_mask": _mask()}


def hunyuan_video():
    layers = {"num_layers": 1, "num_single_layers": 1, "num_refiner_layers": 1, "guidance_embeds": False}
    sizes = {"text_embed_dim": 8, "pooled_projection_dim": 8, "rope_axes_dim": (4, 6, 6)}
    model = diffusers.HunyuanVideoTransformer3DModel(4, 4, **layers, **sizes, **_HEADS)
    inputs = {"hidden_states": torch.randn(2, 4, 2, 4, 6), "pooled_projections": torch.randn(2, 8)}
    return model, inputs | _text() | {"encoder_attention_mask": _mask()}


def z_image():
    sizes = {"dim": 32, "n_heads": 2, "n_kv_heads": 2, "cap_feat_dim": 8, "axes_dims": [4, 6, 6], "axes_lens": [64] * 3}
    model = diffusers.ZImageTransformer2DModel(in_channels=4, n_layers=1, n_refiner_layers=1, **sizes)
    for token in (model.x_pad_token, model.cap_pad_token):
        torch.nn.init.normal_(token)
    captions = [torch.randn(_TEXT, 8), torch.randn(3, 8)]
    return model, {"x": list(torch.randn(2, 4, 1, 6, 4)), "t": torch.tensor([0.3, 0.7]), "cap_feats": captions}


def lumina2():
    sizes = {
        "hidden_size": 48,
        "num_attention_heads": 4,
        "num_kv_heads": 2,
        "axes_dim_rope": (4, 4, 4),
        "multiple_of": 2,
    }
    model = diffusers.Lumina2Transformer2DModel(
        in_channels=4, num_layers=1, num_refiner_layers=1, cap_feat_dim=8, **sizes
    )
    return model, {"hidden_states": torch.randn(2, 4, 6, 4), "encoder_attention_mask": _mask()} | _text()


def wan():
    model = diffusers.WanTransformer3DModel(
        in_channels=4, out_channels=4, text_dim=8, ffn_dim=32, num_layers=2, **_HEADS
    )
    return model, {"hidden_states": torch.randn(2, 4, 2, 4, 6)} | _text()


def cogvideox():
    sizes = {"time_embed_dim": 8, "text_embed_dim": 8, "use_rotary_positional_embeddings": True}
    model = diffusers.CogVideoXTransformer3DModel(in_channels=4, out_channels=4, num_layers=2, **sizes, **_HEADS)
    tables = get_3d_rotary_pos_embed(16, ((0, 0), (2, 3)), (2, 3), 2)
    return model, {"hidden_states": torch.randn(2, 2, 4, 4, 6), "image_rotary_emb": tables} | _text()


def cogview4():
    sizes = {"text_embed_dim": 8, "time_embed_dim": 8, "condition_dim": 4}
    model = diffusers.CogView4Transformer2DModel(in_channels=4, out_channels=4, num_layers=2, **sizes, **_HEADS)
    conditions = dict.fromkeys(("original_size", "target_size", "crop_coords"), torch.ones(2, 2))
    return model, {"hidden_states": torch.randn(2, 4, 6, 8)} | conditions | _text()


def ltx():
    sizes = {"in_channels": 4, "out_channels": 4, "cross_attention_dim": 32, "caption_channels": 8}
    model = diffusers.LTXVideoTransformer3DModel(num_layers=2, **sizes, **_HEADS)
    inputs = {"hidden_states": torch.randn(2, _IMAGE, 4), "num_frames": 2, "height": 2, "width": 3}
    return model, inputs | _text() | {"encoder_attention_mask": _mask()}


def ltx2():
    video = {"in_channels": 4, "out_channels": 4, "cross_attention_dim": 32} | _HEADS
    audio = {f"audio_{name}": size for name, size in video.items()}
    model = diffusers.LTX2VideoTransformer3DModel(num_layers=1, caption_channels=8, rope_type="split", **video, **audio)
    inputs = {"hidden_states": torch.randn(2, _IMAGE, 4), "num_frames": 2, "height": 2, "width": 3} | _text()
    sound = {"audio_hidden_states": torch.randn(2, 7, 4), "audio_encoder_hidden_states": torch.randn(2, _TEXT, 8)}
    return model, inputs | sound | {"audio_num_frames": 7}


def prx():
    sizes = {"in_channels": 4, "context_in_dim": 8, "hidden_size": 32, "num_heads": 2, "axes_dim": [8, 8]}
    return diffusers.PRXTransformer2DModel(depth=2, **sizes), {"hidden_states": torch.randn(2, 4, 6, 8)} | _text()


_KANDINSKY = {"time_dim": 8, "model_dim": 32, "ff_dim": 32, "num_visual_blocks": 1, "axes_dims": (4, 6, 6)}
_KANDINSKY_TEXT = {"in_visual_dim": 4, "out_visual_dim": 4, "in_text_dim": 8, "in_text_dim2": 8, "num_text_blocks": 1}


def _kandinsky_inputs():
    inputs = {"hidden_states": torch.randn(2, 2, 4, 6, 4), "pooled_projections": torch.randn(2, 8)} | _text()
    return inputs | {"visual_rope_pos": [torch.arange(size) for size in (2, 2, 3)]}


def kandinsky5():
    model = diffusers.Kandinsky5Transformer3DModel(**_KANDINSKY, **_KANDINSKY_TEXT)
    return model, _kandinsky_inputs() | {"text_rope_pos": torch.arange(_TEXT)}


def kandinsky6():
    model = diffusers.Kandinsky6Transformer3DModel(visual_cond=False, **_KANDINSKY, **_KANDINSKY_TEXT)
    return model, _kandinsky_inputs() | {"audio_hidden_states": torch.randn(2, 7, 20)}


def kandinsky_s2v():
    def grid(start, *sizes):
        return [start + torch.arange(sizes[0]), *map(torch.arange, sizes[1:])]

    sizes = {"in_audio_dim": 8, "num_audio_blocks": 1, "enable_framepack": False}
    model = diffusers.KandinskyS2VTransformer3DModel(**sizes, **_KANDINSKY, **_KANDINSKY_TEXT)
    names = "hidden_states", "encoder_hidden_states", "audio_hidden_states", "reference_hidden_states"
    shapes = (1, 2, 4, 6, 4), (1, _TEXT, 8), (1, 4, 8), (1, 1, 4, 6, 4)
    inputs = {name: torch.randn(shape) for name, shape in zip(names, shapes, strict=True)}
    inputs |= {"memory_hidden_states": torch.randn(3, 1, 1, 4, 6, 4), "memory_rope_pos": [grid(5, 1, 2, 3)] * 3}
    inputs |= {"pooled_projections": torch.randn(1, 8)}
    inputs |= {"visual_rope_pos": grid(0, 2, 2, 3), "reference_rope_pos": grid(9, 1, 2, 3)}
    positions = {"text_rope_pos": torch.arange(_TEXT), "audio_rope_pos": torch.arange(4) // 2}
    return model, inputs | positions | {"timestep": torch.tensor([0.3])}


def ernie_image():
    sizes = {"hidden_size": 32, "ffn_hidden_size": 32, "text_in_dim": 8, "rope_axes_dim": (4, 6, 6)}
    model = diffusers.ErnieImageTransformer2DModel(num_attention_heads=2, num_layers=2, in_channels=4, **sizes)
    inputs = {"hidden_states": torch.randn(2, 4, 3, 4), "timestep": torch.tensor([0.3, 0.7])}
    return model, inputs | {"text_bth": torch.randn(2, _TEXT, 8), "text_lens": torch.tensor([_TEXT, 3])}


def helios():
    sizes = {"text_dim": 8, "ffn_dim": 32, "rope_dim": (4, 6, 6)}
    model = diffusers.HeliosTransformer3DModel(in_channels=4, out_channels=4, num_layers=2, **sizes, **_HEADS)
    return model, {"hidden_states": torch.randn(2, 4, 2, 4, 6)} | _text()


def stable_audio3():
    sizes = {"embed_dim": 128, "num_heads": 2, "cond_token_dim": 8, "global_cond_dim": 8, "num_memory_tokens": 2}
    inputs = {"hidden_states": torch.randn(2, 4, 9), "global_hidden_states": torch.randn(2, 8)}
    return diffusers.StableAudio3DiTModel(io_channels=4, depth=2, **sizes), inputs | _text()


# These pack their angles otherwise: as 2 x 2 matrices, as cos and sin in one table, or as the angles themselves.
WITH_OTHER_TABLES = {make.__name__: make for make in (prx, kandinsky5, ernie_image, helios, stable_audio3)}
if sys.version_info >= (3, 11):  # Python 3.10 gets no diffusers after 0.41, which lacks these
    WITH_OTHER_TABLES |= {make.__name__: make for make in (kandinsky6, kandinsky_s2v)}

# For each family: its rotating modules, which are all fused, and our calls in a forward pass. A stream of tokens with
# norms of its own takes a call, and so do q and k where they have different angles, as between LTX-2's sound and video.
COUNTS = {
    flux: (2, 3),
    flux2: (2, 3),
    qwen_image: (2, 4),
    hunyuan_video: (2, 2),
    z_image: (3, 3),
    lumina2: (3, 3),
    wan: (2, 2),
    cogvideox: (2, 2),
    cogview4: (2, 2),
    ltx: (2, 2),
    ltx2: (4, 6),
}
FAMILIES = {make.__name__: make for make in COUNTS}


def diffusion_model(family, device="cpu"):
    model, inputs = (FAMILIES | WITH_OTHER_TABLES)[family]()
    moved = torch.utils._pytree.tree_map_only(torch.Tensor, lambda it: it.to(device), inputs)
    return with_random_norms(model).to(device), moved


def run(model, inputs):
    output = model(**inputs, return_dict=False)[0]
    return torch.stack(output) if isinstance(output, list) else output


def output_and_gradients(model, inputs):
    """The gradients are one tensor, since some of them are zero but for rounding."""
    model.zero_grad()
    output = run(model, inputs)
    (output * torch.arange(output.numel(), device=output.device).view(output.shape).sin()).sum().backward()
    gradients = {name: it.grad.flatten() for name, it in model.named_parameters() if it.grad is not None}
    of_norms = [
        it for name, it in gradients.items() if name.endswith(("_q.weight", "_k.weight", "norm_q.bias")) and it.any()
    ]
    return [output.detach(), torch.cat(list(gradients.values())), *of_norms]
