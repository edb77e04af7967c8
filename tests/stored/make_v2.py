"""Writes version 2 of the stored files: `python -m tests.stored.make_v2 FOLDER`, with the package of commit 3d86d1f.

Later packages refuse some of these calls. Files that are committed are never made again.
"""

import dataclasses
import pickle
import sys
from pathlib import Path

import torch
from torch import nn

import rope_dispatch as rd

from . import fused_models as models
from .models import HEADS, WIDTH

SLOTS = torch.tensor([5, 0, 3])
E4M3, E8M0, FP4 = torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2


def tables():
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4}
    plain = rd.RopeTable.build(WIDTH // 2, 16)
    return {
        "scaled": rd.RopeTable.build(WIDTH, 16, scaling=yarn),
        "computed": rd.RopeTable.build(WIDTH, 16, scaling=yarn, style="interleaved_to_half", stored=False),
        "of_frequencies": rd.RopeTable.from_frequencies(torch.rand(WIDTH // 2), attention_factor=1.25),
        "mrope": rd.RopeTable.build(WIDTH, 16, axes=[0, 0, 1, 1]),
        "axial": rd.RopeTable.axial([4, 4], 16),
        "computed_axial": rd.RopeTable.axial([2, 6], 16, stored=False),
        "of_a_cache": rd.RopeTable.from_cos_sin_cache(torch.randn(16, WIDTH)),
        "doubled": rd.RopeTable(plain.cos.repeat(1, 2), plain.sin.repeat(1, 2)),
    }


def norms():
    return {
        "plain": rd.HeadNorm(torch.randn(WIDTH), 1e-3, 1.0),
        "weightless": rd.HeadNorm(None),
        "layer": rd.HeadNorm(torch.randn(WIDTH), bias=torch.randn(WIDTH), centered=True),
        "by_head": rd.HeadNorm(torch.randn(HEADS, WIDTH)),
        "across_heads": rd.HeadNorm(torch.randn(HEADS * WIDTH), across_heads=True),
        "after_rotation": rd.HeadNorm(nn.Parameter(torch.randn(WIDTH)), after_rotation=True),
    }


def zeros(dtype, *shape):
    return torch.zeros(*shape[:-1], shape[-1] * dtype.itemsize, dtype=torch.uint8).view(dtype)


def kv(dtype, shape=(2, 4, HEADS, WIDTH)):
    return zeros(dtype, *shape), zeros(dtype, *shape)


def dynamic(dtype, leading=(2, 4, HEADS), **options):
    return {name: rd.DynamicScales(zeros(dtype, *leading, 2), **options) for name in ("k_scale", "v_scale")}


def caches():
    k, k_scales, v, v_scales = zeros(torch.uint8, 2, HEADS, 4, 2 * (WIDTH + 4)).split([WIDTH, 4, WIDTH, 4], dim=3)
    inline = {
        "k_scale": rd.DynamicScales(k_scales.view(torch.float32)),
        "v_scale": rd.DynamicScales(v_scales.view(torch.float32)),
    }
    runs = zeros(torch.float16, 2, HEADS, 2, 4, WIDTH // 2)
    fp4_shape, latents = (2, 4, HEADS, WIDTH // 2), kv(torch.int8, (2, 4, WIDTH))
    k_bytes, v_bytes = zeros(torch.uint8, 2, 4, HEADS, 3 * WIDTH).split([WIDTH, 2 * WIDTH], dim=3)
    return {
        "flat": rd.KVCache(*kv(torch.bfloat16, (8, HEADS, WIDTH))),
        "square_pages": rd.KVCache(*kv(torch.float32, (4, HEADS, HEADS, WIDTH))),
        "pooled": rd.KVCache(*torch.zeros(2, 2, 2, HEADS, 4, WIDTH)[1].unbind(), layout="hnd"),
        "keys_in_runs": rd.KVCache(runs, zeros(torch.float16, 2, HEADS, WIDTH, 4).transpose(2, 3), layout="hnd"),
        "keys_alone": rd.KVCache(zeros(torch.float32, 2, 4, HEADS, WIDTH), None),
        "fp8_unscaled": rd.KVCache(*kv(E4M3)),
        "fp8": rd.KVCache(*kv(torch.float8_e5m2), k_scale=torch.tensor([0.5, 0.25]), v_scale=torch.tensor(2.0)),
        "int8_unscaled": rd.KVCache(*kv(torch.int8)),
        "int8_half_scaled": rd.KVCache(*kv(torch.int8), k_scale=torch.tensor(0.125)),
        "int8_unscaled_in_a_mixed_buffer": rd.KVCache(k_bytes.view(torch.int8), v_bytes.view(torch.bfloat16)),
        "int8_dynamic": rd.KVCache(*kv(torch.int8), **dynamic(torch.float32, min_scale=1e-3, power_of_two=True)),
        "int8_inline": rd.KVCache(k.view(torch.int8), v.view(torch.int8), layout="hnd", **inline),
        "fp4_unscaled": rd.KVCache(*kv(FP4, fp4_shape)),
        "mxfp4": rd.KVCache(*kv(FP4, fp4_shape), **dynamic(E8M0)),
        "nvfp4": rd.KVCache(*kv(FP4, fp4_shape), **dynamic(E4M3, global_scale=torch.tensor(0.5))),
        "mla": rd.MLACache(*torch.zeros(2, 4, 2 * WIDTH).chunk(2, -1)),
        "mla_fp8": rd.MLACache(*kv(E4M3, (8, WIDTH)), scale=torch.tensor(0.5)),
        "mla_int8_unscaled": rd.MLACache(*kv(torch.int8, (2, 4, WIDTH))),
        "mla_int8_rope_beside_dynamic": rd.MLACache(*latents, scale=rd.DynamicScales(torch.zeros(2, 4, 1))),
        "mla_packed": rd.MLACache.from_packed(zeros(torch.uint8, 2, 3, 656), "fp8_ds_mla"),
    }


def appended(cache, seed):
    """Stores seeded tokens in `SLOTS`, and reads the whole cache."""
    generator = torch.Generator().manual_seed(seed)
    shapes = (it if it is None else it.shape for it in cache.gather(SLOTS))
    new = [shape and 3 * torch.randn(shape, generator=generator) for shape in shapes]
    (rd.append_kv if isinstance(cache, rd.KVCache) else rd.append_mla)(*new, cache, SLOTS)
    return contents(cache)


def contents(cache):
    return cache.gather(torch.arange(6), dtype=torch.float32)


def rotated(table, norm=None):
    generator = torch.Generator().manual_seed(0)
    shape = (5,) if table.axes is None else (2, 5)
    q, positions = torch.randn(5, HEADS, WIDTH, generator=generator), torch.randint(16, shape, generator=generator)
    with torch.no_grad():
        return rd.rotary_embedding(q, None, table, positions, q_norm=norm)[0]


def attributes_of(value):
    """What an object shows its user, as plain values. Tensors become their dtype, strides and bytes."""
    if isinstance(value, torch.Tensor):
        return str(value.dtype), value.stride(), value.detach().contiguous().flatten().view(torch.uint8).tolist()
    if isinstance(value, rd.RopeTable):
        names = "cos sin frequencies style axes rotary_dim max_positions attention_factor softmax_scale_factor"
        return {name: attributes_of(getattr(value, name)) for name in names.split()}
    if dataclasses.is_dataclass(value):
        return {field.name: attributes_of(getattr(value, field.name)) for field in dataclasses.fields(value)}
    return value


def patched_models():
    """Each with the options of its patch."""
    rms, across = (lambda: nn.RMSNorm(WIDTH, 1e-6)), (lambda: nn.RMSNorm(HEADS * WIDTH, 1e-6))
    return {
        "rms_norms": (models.Model(models.Attention(rms)), {}),
        "layer_norms": (models.Model(models.Attention(lambda: nn.LayerNorm(WIDTH))), {"keep_dtype": True}),
        "norms_across_heads": (models.Model(models.AttentionWithNormsAcrossHeads(across)), {}),
        "norms_last": (models.Model(models.AttentionWithNormsLast(rms)), {}),
        "own_norms": (models.Model(models.Attention(rms)), {"fuse_norms": False}),
        "processor": (models.DiffusionModel(), {}),
        "processor_with_own_norms": (models.DiffusionModel(), {"fuse_norms": False, "keep_dtype": True}),
    }


def flux():
    import diffusers

    sizes = {"in_channels": 4, "joint_attention_dim": 4, "pooled_projection_dim": 4, "axes_dims_rope": (2, 2, 4)}
    heads = {"num_attention_heads": 1, "attention_head_dim": 8}
    model = diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=1, **sizes, **heads)
    inputs = {"hidden_states": torch.randn(1, 6, 4), "encoder_hidden_states": torch.randn(1, 3, 4)}
    inputs |= {"pooled_projections": torch.randn(1, 4), "timestep": torch.tensor([0.3])}
    return model, inputs | {"img_ids": 9 * torch.rand(6, 3), "txt_ids": 9 * torch.rand(3, 3)}


def with_random_norms(model):
    for name, parameter in model.named_parameters():
        if "norm" in name and parameter.ndim == 1:
            nn.init.normal_(parameter)
    return model


def main(folder):
    folder.mkdir()
    torch.manual_seed(0)
    objects = {"tables": tables(), "norms": norms(), "caches": caches()}
    expected = {"contents": {name: appended(cache, seed=1) for name, cache in objects["caches"].items()}}
    for kind, values in objects.items():
        torch.save(values, folder / f"{kind}.pt")
        expected[kind] = {name: attributes_of(value) for name, value in values.items()}
    (folder / "tables.pickle").write_bytes(pickle.dumps(objects["tables"]))
    expected["appended"] = {name: appended(cache, seed=2) for name, cache in objects["caches"].items()}
    expected["rotated"] = {name: rotated(table) for name, table in objects["tables"].items()}
    expected["normed"] = {name: rotated(objects["tables"]["scaled"], norm) for name, norm in objects["norms"].items()}

    hidden_states, learned = torch.randn(2, 3, HEADS * WIDTH), models.LearnedAngles()
    expected |= {"hidden_states": hidden_states, "learned": learned(hidden_states).detach(), "models": {}}
    torch.save(learned, folder / "learned.pt")
    torch.save(learned.state_dict(), folder / "learned_state.pt")

    patched = {}
    for name, (model, options) in patched_models().items():
        expected["models"][name] = with_random_norms(model)(hidden_states).detach()
        handle, patched[name] = rd.hf.patch(model, **options), model
        assert (len(handle.patched), len(handle.fused)) == (1, options.get("fuse_norms", True)), name
    torch.save(patched, folder / "patched_models.pt")
    model, inputs = flux()
    expected["flux"] = inputs, with_random_norms(model)(**inputs).sample.detach()
    assert len(rd.hf.patch(model).fused) == 2
    torch.save(model, folder / "patched_flux.pt")

    made = caches()
    inputs = torch.randn(3, HEADS, WIDTH), SLOTS, made["int8_unscaled"], made["int8_dynamic"], objects["norms"]["layer"]
    torch.save(inputs, folder / "step_inputs.pt")
    program = torch.export.export(models.Step(), inputs)
    for node in program.graph.nodes:  # they hold paths of the machine
        node.meta.pop("stack_trace", None)
    torch.export.save(program, folder / "step.pt2")
    expected["step"] = models.Step()(*inputs)
    torch.save(expected, folder / "expected.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
