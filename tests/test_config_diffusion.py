"""`RopeTable.from_config` gives a diffusion model the angles that its own rotary module makes."""

import inspect
import json
import sys

import pytest
import torch

import rope_dispatch as rd
from rope_dispatch._config.diffusion_families import FAMILIES, REFUSED

from .processes import ROOT

diffusers = pytest.importorskip("diffusers")
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

GRID = (2, 3, 4)
FLUX = {"_class_name": "FluxTransformer2DModel", "attention_head_dim": 128, "axes_dims_rope": [16, 56, 56]}


def grid_positions(sizes):
    return torch.cartesian_prod(*map(torch.arange, sizes)).T


def scattered(axes):
    return torch.randint(1, 20, (axes, 7))


def of_doubled(tables):
    return torch.complex(*(it[..., ::2].float() for it in tables))


def of_matrices(matrices):
    return torch.complex(matrices[..., 0, 0], matrices[..., 1, 0])


# Each of these runs a rotary module, and returns its positions and, for each of them, cos + i sin of each pair.


def from_ids(module, axes):
    positions = scattered(axes)
    return positions, of_doubled(module(positions.T))


def from_batched_ids(module, axes):
    positions = scattered(axes)
    return positions, of_matrices(module(positions.T[None].float()))


def from_a_lookup(module, axes):
    positions = scattered(axes)
    return positions, module(positions.T)


def from_latents(module, axes, patch=(1, 2, 2)):
    sizes = [count * size for count, size in zip(GRID, patch, strict=True)][-axes:]
    return grid_positions(GRID[-axes:]), of_doubled(module(torch.empty(1, 1, *sizes)))


def from_latents_of_single_pixels(module, axes):
    return from_latents(module, axes, (1, 1, 1))


def pan2(module, axes):
    positions, turns = from_latents(module, axes, (module.patch_size_t, module.patch_size, module.patch_size))
    return positions * torch.tensor([[module.temporal_scale], [1], [1]]), turns


def framepack(module, axes):
    return grid_positions(GRID), of_doubled(module(torch.arange(2), 6, 8, "cpu"))


def helios(module, axes):
    return grid_positions(GRID), of_doubled(module(torch.arange(2)[None], 3, 4, "cpu")[0].flatten(1).T.chunk(2, -1))


def qwen_image(module, axes):
    positions = grid_positions(GRID) - torch.tensor([[0], [2], [2]])
    return positions.float(), module([GRID], max_txt_seq_len=1, device=torch.device("cpu"))[0]


def qwen_image_21(module, axes):
    positions = grid_positions((1, 3, 4)) - torch.tensor([[0], [2], [2]])
    return positions.float(), module([(1, 3, 4)], torch.ones(12, dtype=torch.bool), "cpu")


def lumina2(module, axes):
    positions = scattered(axes)
    return positions, module._get_freqs_cis(positions.T[None])


def kandinsky(module, axes):
    shapes = {"Kandinsky5RoPE3D": [(1, *GRID)], "KandinskyS2VRoPE3D": [GRID]}.get(type(module).__name__, [])
    return grid_positions(GRID), of_matrices(module(*shapes, [torch.arange(it) for it in GRID]))


def joy_image(model, axes):
    return grid_positions(GRID), of_doubled(model.get_rotary_pos_embed(GRID)[0])


def joy_image_plus(model, axes):
    return grid_positions(GRID), of_doubled(model._get_rotary_pos_embed_for_range((0, 0, 0), GRID))


def cogvideox(model, axes):
    make = diffusers.models.embeddings.get_3d_rotary_pos_embed
    return grid_positions(GRID), of_doubled(make(model.config.attention_head_dim, ((0, 0), (3, 4)), (3, 4), 2))


def cogview4(module, axes):
    cos, sin = (it.chunk(2, -1)[0] for it in module(torch.empty(1, 1, 8, 16)))
    return grid_positions((4, 8)) * torch.tensor([[256 // 4], [256 // 8]]), torch.complex(cos, sin)


# For the classes whose names start so, the longest match: the model's rotary module, and how to run it.
ROTARY = {
    "Bria": ("pos_embed", from_ids),
    "BriaFibo2": ("rope_embedder", from_a_lookup),
    "Chroma": ("pos_embed", from_ids),
    "CogVideoX": (None, cogvideox),
    "CogView4": ("rope", cogview4),
    "Flux": ("pos_embed", from_ids),
    "Helios": ("rope", helios),
    "HiDream": ("pe_embedder", from_batched_ids),
    "HunyuanImage": ("rope", from_latents_of_single_pixels),
    "HunyuanVideo": ("rope", from_latents),
    "HunyuanVideo15": ("rope", from_latents_of_single_pixels),
    "HunyuanVideoFramepack": ("rope", framepack),
    "JoyImageEdit": (None, joy_image),
    "JoyImageEditPlus": (None, joy_image_plus),
    "Kandinsky": ("visual_rope_embeddings", kandinsky),
    "Krea2": ("rotary_emb", from_ids),
    "LongCat": ("pos_embed", from_ids),
    "Lumina2": ("rope_embedder", lumina2),
    "Motif": ("rope", from_latents),
    "Nucleus": ("pos_embed", qwen_image),
    "Ovis": ("pos_embed", from_ids),
    "PAN2": ("rope", pan2),
    "PRX": ("pe_embedder", from_batched_ids),
    "QwenImage": ("pos_embed", qwen_image),
    "QwenImage21": ("pos_embed", qwen_image_21),
    "Wan": ("rope", from_latents),
    "ZImage": ("rope_embedder", from_a_lookup),
}


@pytest.fixture
def build(monkeypatch):
    """Builds a class with one block of each kind, whose layers take no memory."""

    def on_meta(initialise):
        return lambda self, *args, **options: initialise(self, *args, **options | {"device": "meta"})

    for layer in (torch.nn.Linear, torch.nn.Embedding, torch.nn.Conv2d, torch.nn.Conv3d):
        monkeypatch.setattr(layer, "__init__", on_meta(layer.__init__))

    def build(name, **options):
        if not hasattr(diffusers, name):
            pytest.skip(f"this diffusers has no {name}")
        parameters = inspect.signature(getattr(diffusers, name).__init__).parameters
        counts = [key for key in parameters if key.startswith(("num_", "n_")) and key.endswith(("layers", "blocks"))]
        return getattr(diffusers, name)(**dict.fromkeys(counts, 1) | NEEDS.get(name, {}) | options)

    return build


NEEDS = {
    "CogVideoXTransformer3DModel": {"use_rotary_positional_embeddings": True},
    "HiDreamImageTransformer2DModel": {"patch_size": 2, "caption_channels": [8, 8], "llama_layers": [0]},
    "WanVACETransformer3DModel": {"vace_layers": [0]},
}
SCALES_POSITIONS = ("PAN2Transformer3DModel", "Kandinsky6Transformer3DModel", "Kandinsky6SRTransformer3DModel")


def turns_of(table, positions):
    """cos + i sin of each pair, as a rotation by the table shows them."""
    ones = torch.zeros(positions.shape[1], 1, table.rotary_dim)
    first, second = (slice(0, None, 2), slice(1, None, 2))
    if table.style == "half":
        first, second = slice(table.rotary_dim // 2), slice(table.rotary_dim // 2, None)
    ones[..., first] = 1
    rotated = rd.rotary_embedding(ones, None, table, positions, backend="torch")[0][:, 0]
    return torch.complex(rotated[:, first], rotated[:, second])


def assert_has_the_models_angles(table, model):
    name = type(model).__name__
    attribute, run = ROTARY[max((it for it in ROTARY if name.startswith(it)), key=len)]
    positions, expected = run(model if attribute is None else getattr(model, attribute), max(table.axes) + 1)
    # The models' own angles are fp32.
    tolerance = 4 * torch.finfo(torch.float32).eps * max(1, positions.abs().max().item())
    expected = expected.reshape(positions.shape[1], -1).to(torch.complex64)
    torch.testing.assert_close(turns_of(table, positions), expected, rtol=0, atol=tolerance)


# Python 3.10 gets no diffusers after 0.41, which lacks the newest classes, and a lane may not skip.
@pytest.mark.parametrize("name", [it for it in FAMILIES if sys.version_info >= (3, 11) or hasattr(diffusers, it)])
def test_each_class_as_it_is_saved_and_from_its_defaults(name, build, tmp_path, recwarn):
    model = build(name)
    model.save_config(tmp_path)
    recwarn.clear()
    for config in (tmp_path, {"_class_name": name, **NEEDS.get(name, {})}):
        assert_has_the_models_angles(rd.RopeTable.from_config(config, stored=False), model)
    assert len([it for it in recwarn if it.category is RuntimeWarning]) == (name in SCALES_POSITIONS)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("FluxTransformer2DModel", {"axes_dims_rope": (8, 40, 80)}),
        ("Flux2Transformer2DModel", {"axes_dims_rope": (16, 16, 32, 64), "rope_theta": 300}),
        ("HunyuanVideoTransformer3DModel", {"rope_axes_dim": (32, 64, 32), "rope_theta": 50.0}),
        ("ZImageTransformer2DModel", {"axes_dims": [16, 56, 56], "rope_theta": 99.0}),
    ],
)
def test_a_model_built_in_code_with_its_own_values(name, options, build):
    model = build(name, **options)
    for config in (model.config, json.loads(model.to_json_string())):
        table = rd.RopeTable.from_config(config, max_positions=32)
        assert (table.cos.shape, table.style) == ((32, 64), "interleaved")
        assert_has_the_models_angles(table, model)


@pytest.mark.parametrize(
    ("name", "options"),
    [("FluxTransformer2DModel", {}), ("CogView4Transformer2DModel", {"use_real_unbind_dim": -2})],
)
def test_the_style_is_that_of_the_models_rotation(name, options, build):
    model = build(name)
    table = rd.RopeTable.from_config(json.loads(model.to_json_string()), max_positions=256)
    if options:
        positions, tables = cogview4(model.rope, 2)[0], model.rope(torch.empty(1, 1, 8, 16))
    else:
        positions = scattered(3)
        tables = model.pos_embed(positions.T)
    q = torch.randn(1, 2, positions.shape[1], table.rotary_dim)
    rotated, _ = rd.rotary_embedding(q, None, table, positions[:, None], layout="bhsd")
    expected = diffusers.models.embeddings.apply_rotary_emb(q, tables, **options)
    torch.testing.assert_close(rotated, expected, rtol=0, atol=2e-4)


def test_lengths_and_style():
    of = rd.RopeTable.from_config
    assert of({"_class_name": "ZImageTransformer2DModel", "axes_lens": [64, 300, 20]}).cos.shape == (300, 64)
    assert of({"_class_name": "WanTransformer3DModel"}).max_positions == 1024
    assert of({"_class_name": "WanTransformer3DModel"}, max_positions=9, stored=False).max_positions == 9
    assert (of(FLUX, stored=False).cos, of(FLUX, stored=False).max_positions) == (None, 2**31 - 1)
    assert of(FLUX | {"_class_name": "MyTransformer"}, max_positions=4, style="half").style == "half"
    with pytest.raises(ValueError, match="pass max_positions, or stored=False"):
        of(FLUX)


@pytest.mark.parametrize("name", REFUSED)
def test_other_angles_are_refused(name):
    with pytest.raises(ValueError, match=f"{name}', whose angles are not those of an axial table"):
        rd.RopeTable.from_config({"_class_name": name}, max_positions=4, style="half")


@pytest.mark.parametrize(
    "name", ["CogView4Transformer2DModel", "ErnieImageTransformer2DModel", "LTXVideoTransformer3DModel"]
)
def test_a_config_without_its_class_is_not_mistaken_for_a_ladder(name, build):
    with pytest.raises(ValueError, match=r"call RopeTable\.axial"):
        rd.RopeTable.from_config(build(name).config, max_positions=4)


@pytest.mark.parametrize(
    ("config", "error", "message"),
    [
        (FLUX | {"axes_dims_rope": [15, 57, 56]}, ValueError, "axes_dims_rope must give each axis an even count"),
        (FLUX | {"axes_dims_rope": []}, ValueError, "axes_dims_rope must give each axis"),
        (FLUX | {"axes_dims_rope": [16, "56"]}, TypeError, r"axes_dims_rope\[1\]"),
        (FLUX | {"axes_dims_rope": 128}, TypeError, "axes_dims_rope must be a list"),
        (FLUX | {"_class_name": "MyTransformer"}, ValueError, "pass style"),
        ({"_class_name": "Flux2Transformer2DModel", "rope_theta": -1}, ValueError, "rope_theta must be positive"),
        ({"_class_name": "CogVideoXTransformer3DModel"}, ValueError, "does not rotate"),
        ({"rope_dim_list": [16, 56, 56]}, ValueError, "there is no rope_theta"),
        ({"axes_dims": [4, 4], "axes_dim": [2, 6]}, ValueError, "both state the axes"),
        ({"axes_dims_rope": [4, 4], "vocab_size": 9}, ValueError, "not a model with one position for each token"),
    ],
)
def test_a_bad_config_names_its_key(config, error, message):
    with pytest.raises(error, match=message):
        rd.RopeTable.from_config(config, max_positions=4)


@pytest.mark.parametrize("keys", [{"rope_theta": 500}, {"rope_scaling": {"rope_type": "yarn"}}], ids=str)
def test_a_key_that_the_class_does_not_read(keys):
    with pytest.warns(RuntimeWarning, match=rf"config\.{next(iter(keys))} is ignored"):
        table = rd.RopeTable.from_config(FLUX | keys, max_positions=4)
    assert torch.equal(table.cos, rd.RopeTable.axial((16, 56, 56), 4).cos)


def test_a_file_as_windows_saves_it(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(FLUX, indent=2), encoding="utf-8-sig", newline="\r\n")
    assert torch.equal(rd.RopeTable.from_config(tmp_path, max_positions=4).sin, rd.RopeTable.axial((16, 56, 56), 4).sin)


def test_the_docs_list_each_class():
    page = (ROOT / "docs/models.md").read_text(encoding="utf-8")
    assert [name for name in (*FAMILIES, *REFUSED) if f"`{name}`" not in page] == []
