"""`RopeTable.from_config` gives a diffusion model the angles that its own rotary module makes."""

import inspect
import json
import re
import sys

import pytest
import torch

import rope_dispatch as rd
from rope_dispatch._config.models.diffusion_families import FAMILIES, REFUSED

from ..support.processes import ROOT
from ..support.tables import assert_same_table
from .checkpoint_configs import long_and_short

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


def of_halves(tables):
    return torch.complex(*(table.chunk(2, -1)[0].float() for table in tables))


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
    return from_latents(module, axes, (module.patch_size_t, module.patch_size, module.patch_size))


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


def kandinsky6(model, axes):
    steps = [torch.arange(it) for it in GRID]
    return grid_positions(GRID), of_matrices(model.visual_rope_embeddings(steps, model.config.scale_factor))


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


def easy_animate(module, axes):
    """EasyAnimate stretches its grid to 30 by 45."""
    return grid_positions((2, 30, 45)), of_doubled(module(torch.empty(1, 1, 2, 60, 90)))


def hunyuan_dit(model, axes):
    make = diffusers.models.embeddings.get_2d_rotary_pos_embed
    tables = make(model.inner_dim // model.num_heads, ((0, 0), (3, 4)), (3, 4), output_type="pt")
    return grid_positions((3, 4)).flip(0), of_doubled(tables)


def anyflow(module, axes):
    return grid_positions(GRID), module._forward_full_frame(*GRID, torch.device("cpu"))


def chronoedit(module, axes):
    return grid_positions((3, 3, 4)), of_doubled(module(torch.empty(1, 1, 3, 6, 8)))


def wan_animate_2(model, axes):
    ones = torch.tensor([1.0, 0.0]).repeat(1, 24, 1, 64)
    rotate, freqs = sys.modules[type(model).__module__].rope_apply, model._rope_freqs((0, 0, 0), torch.device("cpu"))
    return grid_positions(GRID), torch.view_as_complex(rotate(ones, torch.tensor([GRID]), freqs).view(24, -1, 2))


def ltx2_decoder(model, axes):
    module = next(module for name, module in model.named_modules() if name.endswith(".rope"))
    ones = torch.tensor([1.0, 0.0]).repeat(1, *GRID, 1, model.config.decoder_head_dim // 2)
    return grid_positions(GRID), torch.view_as_complex(module(ones).view(24, -1, 2))


def cosmos(module, axes):
    return grid_positions(GRID), of_halves(module(torch.empty(1, 1, 2, 6, 8)))


def glm_image(module, axes):
    return grid_positions((3, 4)), of_halves(module(torch.empty(1, 1, 6, 8)))


def halves_from(run):
    def from_positions(module, axes):
        positions = scattered(axes)
        return positions, of_halves(run(module, positions))

    return from_positions


def vit_decoder(model, axes):
    positions = torch.rand(axes, 7) * 2 - 1
    return positions, of_halves(model.decoder.rope(positions.T[None]))


def over_time(run):
    """For a model with one axis. `run` gives cos and sin, or the angles."""

    def from_steps(module, axes):
        result = run(module, 9)
        return torch.arange(9)[None], of_halves(result if isinstance(result, tuple) else (result.cos(), result.sin()))

    return from_steps


def ace_step(model, steps):
    make = diffusers.models.transformers.ace_step_transformer._ace_step_rotary_freqs
    return make(steps, model.config.head_dim, model.config.rope_theta, "cpu", torch.float32)


def stable_audio(model, steps):
    make = diffusers.models.embeddings.get_1d_rotary_pos_embed
    return make(model.config.attention_head_dim // 2, steps, use_real=True, repeat_interleave_real=False)


def same(model, steps):
    return next(module for name, module in model.named_modules() if name.endswith(".rope"))(steps, "cpu")


# For the classes whose names start so, the longest match: the model's rotary module, and how to run it.
ROTARY = {
    "AceStep": (None, over_time(ace_step)),
    "Anima": ("rotary_emb", over_time(lambda module, steps: module(torch.empty(0), torch.arange(steps)[None]))),
    "AnyFlow": ("rope", anyflow),
    "AutoencoderKL": (None, vit_decoder),
    "AutoencoderSAME": (None, over_time(same)),
    "Bria": ("pos_embed", from_ids),
    "BriaFibo2": ("rope_embedder", from_a_lookup),
    "Chroma": ("pos_embed", from_ids),
    "ChronoEdit": ("rope", chronoedit),
    "CogVideoX": (None, cogvideox),
    "CogView4": ("rope", cogview4),
    "ConsisID": (None, cogvideox),
    "Cosmos": ("rope", cosmos),
    "Cosmos3": ("rotary_emb", halves_from(lambda module, ids: module(ids[:, None], "cpu", torch.float32))),
    "EasyAnimate": ("rope_embedding", easy_animate),
    "Flux": ("pos_embed", from_ids),
    "GlmImage": ("rope", glm_image),
    "Helios": ("rope", helios),
    "HiDream": ("pe_embedder", from_batched_ids),
    "HunyuanDiT": (None, hunyuan_dit),
    "HunyuanImage": ("rope", from_latents_of_single_pixels),
    "HunyuanVideo": ("rope", from_latents),
    "HunyuanVideo15": ("rope", from_latents_of_single_pixels),
    "HunyuanVideoFramepack": ("rope", framepack),
    "Ideogram": ("rotary_emb", halves_from(lambda module, ids: module(ids.T[None]))),
    "JoyImageEdit": (None, joy_image),
    "JoyImageEditPlus": (None, joy_image_plus),
    "Kandinsky": ("visual_rope_embeddings", kandinsky),
    "Kandinsky6": (None, kandinsky6),
    "Krea2": ("rotary_emb", from_ids),
    "LTX2VideoDiffusionDecoder": (None, ltx2_decoder),
    "LongCat": ("pos_embed", from_ids),
    "LongCatAudio": ("rotary_embed", over_time(lambda module, steps: module(torch.empty(1, steps)))),
    "Lumina2": ("rope_embedder", lumina2),
    "MiniMaxH3": ("rope", halves_from(lambda module, ids: module(ids.T))),
    "MiniMaxMusic3": ("rotary_emb", over_time(lambda module, steps: module(steps, torch.device("cpu")))),
    "Motif": ("rope", from_latents),
    "Nucleus": ("pos_embed", qwen_image),
    "Ovis": ("pos_embed", from_ids),
    "PAN2": ("rope", pan2),
    "PRX": ("pe_embedder", from_batched_ids),
    "QwenImage": ("pos_embed", qwen_image),
    "QwenImage21": ("pos_embed", qwen_image_21),
    "SanaVideo": ("rope", from_latents),
    "SanaWM": ("rope", lambda module, axes: (grid_positions(GRID), module(GRID, "cpu"))),
    "SkyReels": ("rope", from_latents),
    "StableAudio": (None, over_time(stable_audio)),
    "StableAudio3": ("rotary_pos_emb", over_time(lambda module, steps: module(steps, "cpu"))),
    "Wan": ("rope", from_latents),
    "WanAnimate2": (None, wan_animate_2),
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
    "ConsisIDTransformer3DModel": {"use_rotary_positional_embeddings": True},
    "EasyAnimateTransformer3DModel": {"in_channels": 4, "out_channels": 4, "patch_size": 2},
    "HunyuanDiT2DControlNetModel": {"in_channels": 4, "patch_size": 2, "transformer_num_layers": 4},
    "HunyuanDiT2DModel": {"in_channels": 4, "patch_size": 2},
    "HiDreamImageTransformer2DModel": {"patch_size": 2, "caption_channels": [8, 8], "llama_layers": [0]},
    "WanVACETransformer3DModel": {"vace_layers": [0]},
}
NOT_EXPORTED = ("AceStepLyricEncoder", "AceStepTimbreEncoder", "VaceWanModel", "WanModel")


def turns_of(table, positions):
    """cos + i sin of each pair, as a rotation by the table shows them."""
    ones = torch.zeros(positions.shape[1], 1, table.rotary_dim)
    first, second = (slice(0, None, 2), slice(1, None, 2))
    if table.style == "half":
        first, second = slice(table.rotary_dim // 2), slice(table.rotary_dim // 2, None)
    ones[..., first] = 1
    positions = positions if table.axes else positions[0]
    rotated = rd.rotary_embedding(ones, None, table, positions, backend="torch")[0][:, 0]
    return torch.complex(rotated[:, first], rotated[:, second])


def assert_has_the_models_angles(table, model):
    name = type(model).__name__
    attribute, run = ROTARY[max((it for it in ROTARY if name.startswith(it)), key=len)]
    positions, expected = run(model if attribute is None else getattr(model, attribute), max(table.axes or [0]) + 1)
    # The models' own angles are fp32.
    largest_angle = positions.abs().max().item() * table.frequencies.max().item()
    tolerance = 4 * torch.finfo(torch.float32).eps * max(1, largest_angle)
    expected = expected.reshape(positions.shape[1], -1).to(torch.complex64)
    torch.testing.assert_close(turns_of(table, positions), expected, rtol=0, atol=tolerance)


# Python 3.10 gets no diffusers after 0.41, which lacks the newest classes, and a lane may not skip.
CLASSES = [
    name for name in FAMILIES if name not in NOT_EXPORTED and (sys.version_info >= (3, 11) or hasattr(diffusers, name))
]


@pytest.mark.parametrize("name", CLASSES)
def test_each_class_as_it_is_saved_and_from_its_defaults(name, build, tmp_path):
    model = build(name)
    model.save_config(tmp_path)
    for config in (tmp_path, {"_class_name": name, **NEEDS.get(name, {})}):
        assert_has_the_models_angles(rd.RopeTable.from_config(config, stored=False), model)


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


@pytest.mark.parametrize(
    ("name", "options"),
    [
        (name, options)
        for name, options in [
            ("BriaTransformer2DModel", {"axes_dims_rope": [0, 48, 48], "attention_head_dim": 96}),
            ("FluxTransformer2DModel", {"axes_dims_rope": [64, 64, 0]}),
            ("CosmosTransformer3DModel", {"rope_scale": (1.0, 4.0, 3.0), "attention_head_dim": 64}),
            ("Cosmos3OmniTransformer", {"rope_scaling": {"mrope_section": [32, 20, 12]}, "rope_theta": 300.0}),
            ("Ideogram4Transformer2DModel", {"mrope_section": (10, 40, 30), "rope_theta": 300}),
            ("Kandinsky6Transformer3DModel", {"scale_factor": (2.0, 3.0, 5.0)}),
            ("PAN2Transformer3DModel", {"rope_temporal_scale": 0.25}),
            ("LTX2VideoDiffusionDecoderModel", {"decoder_head_dim": 8}),
            ("MiniMaxH3Transformer3DModel", {"rope_freq_dim": 10, "rope_theta": 300.0}),
        ]
        if name in CLASSES
    ],
)
def test_a_saved_model_with_its_own_values(name, options, build):
    model = build(name, **options)
    table = rd.RopeTable.from_config({"_class_name": name, **options}, stored=False)
    if name.startswith("Flux"):  # no pair reads its last axis
        positions = scattered(3)
        torch.testing.assert_close(turns_of(table, positions), of_doubled(model.pos_embed(positions.T)))
    else:
        assert_has_the_models_angles(table, model)
        saved = rd.RopeTable.from_config(json.loads(model.to_json_string()), stored=False)
        assert_has_the_models_angles(saved, model)


@pytest.mark.parametrize(("width", "heads"), [(5120, 40), (1536, 12)])
def test_wans_own_format(width, heads):
    config = {"_class_name": "WanModel", "model_type": "t2v", "dim": width, "num_heads": heads, "freq_dim": 256}
    assert_same_table(rd.RopeTable.from_config(config), rd.RopeTable.axial([44, 42, 42], 1024))


@pytest.mark.parametrize("length", [9, 17])
def test_omnigen_has_longrope(length, build):
    lengths = {"max_position_embeddings": 64, "original_max_position_embeddings": 16}
    model = build("OmniGenTransformer2DModel", rope_scaling=long_and_short(48), pos_embed_max_size=2, **lengths)
    expected = of_halves(model.rope(torch.empty(0), torch.arange(length)[None]))
    for config in (model.config, json.loads(model.to_json_string())):
        table = rd.RopeTable.from_config(config, max_positions=length)
        torch.testing.assert_close(turns_of(table, torch.arange(length)[None]), expected)
        with pytest.raises(ValueError, match="pass max_positions=16"):
            rd.RopeTable.from_config(config)


def test_each_class_of_the_library_that_rotates_is_read_or_refused():
    """The containers of several models have no config."""
    rotating = set()
    for name in dir(diffusers.models):
        cls = getattr(diffusers.models, name)
        is_model = inspect.isclass(cls) and issubclass(cls, diffusers.ModelMixin) and "Multi" not in name
        if is_model and re.search(
            r"rotary_emb|Rotary|\brope\b|_rope\b", inspect.getsource(sys.modules[cls.__module__])
        ):
            rotating.add(name)
    assert len(rotating) > 40
    assert rotating - {*FAMILIES, *REFUSED, "OmniGenTransformer2DModel"} == set()


def table_or_none(config, style):
    try:
        return rd.RopeTable.from_config(config, max_positions=4, style=style)
    except ValueError:
        return None


@pytest.mark.parametrize("style", [None, "half"])
def test_a_config_without_its_class_gives_the_classs_table_or_none(style):
    classes = [getattr(diffusers.models, name) for name in dir(diffusers.models)]
    classes = [cls for cls in classes if inspect.isclass(cls) and issubclass(cls, diffusers.ConfigMixin)]
    assert len(classes) > 100
    for cls in classes:
        parameters = inspect.signature(cls.__init__).parameters.values()
        defaults = {it.name: it.default for it in parameters if it.default is not it.empty}
        named = table_or_none(defaults | {"_class_name": cls.__name__}, style)
        assert named is None or cls.__name__ in (*FAMILIES, "OmniGenTransformer2DModel")
        if (unnamed := table_or_none(defaults, style)) is not None:
            assert named is not None, cls.__name__
            assert_same_table(unnamed, named)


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


@pytest.mark.parametrize(
    "keys", [{"rope_theta": 500}, {"rope_scaling": {"rope_type": "yarn"}}, {"scale_factor": [1, 2, 2]}], ids=str
)
def test_a_key_that_the_class_does_not_read(keys):
    with pytest.raises(ValueError, match=rf"config\.{next(iter(keys))} may change the angles"):
        rd.RopeTable.from_config(FLUX | keys, max_positions=4)


def test_keys_that_are_off_or_agree_are_silent():
    keys = {"rope_theta": 1e4, "rope_scaling": None, "use_ntk": False, "rope_scale": [1, 1.0], "use_rope": True}
    assert_same_table(rd.RopeTable.from_config(FLUX | keys, max_positions=4), rd.RopeTable.axial((16, 56, 56), 4))


def test_a_file_as_windows_saves_it(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(FLUX, indent=2), encoding="utf-8-sig", newline="\r\n")
    assert torch.equal(rd.RopeTable.from_config(tmp_path, max_positions=4).sin, rd.RopeTable.axial((16, 56, 56), 4).sin)


def test_the_docs_list_each_class():
    page = (ROOT / "docs/known-models.md").read_text(encoding="utf-8")
    assert [name for name in (*FAMILIES, *REFUSED) if f"`{name}`" not in page] == []
