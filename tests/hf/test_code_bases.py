"""Whole models whose rotation is not a plain call in their attention's method, against their unpatched twins."""

import copy
import functools
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers

import rope_dispatch as rd

from . import code_bases
from .models import assert_same, assert_served, output_and_gradients, tokens, with_random_norms

# The modules that are patched, the launches of a forward pass, and whether they run the norms.
LOOK_ALIKES = {
    "flux": (code_bases.Flux, ["joint", "single"], 3, True),
    "nanochat": (code_bases.NanoChat, [""], 1, True),
    "torchtitan-qwen3": (code_bases.Titan, [""], 1, True),
    "torchtitan-complex": (functools.partial(code_bases.Titan, code_bases.ComplexRope), [""], 1, True),
    "torchtitan-llama3": (functools.partial(code_bases.Titan, code_bases.ComplexRope, False), [""], 1, False),
    "torchtune": (code_bases.Tune, [""], 2, True),
    "litgpt": (code_bases.Lit, [""], 1, True),
    "eva": (code_bases.Eva, [""], 1, True),
    "remote": (code_bases.Remote, [""], 1, True),
    "remote-latent": (code_bases.RemoteLatent, [""], 1, False),
    "kimi": (code_bases.KimiLayer, [""], 1, False),
}


@pytest.mark.targets("cpu-cpu", "cuda-gpu", "triton-gpu", "hip-gpu")
@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_look_alike(target, name, routed):
    make, patched, launches, is_fused = LOOK_ALIKES[name]
    model, x = with_random_norms(make()).to(target.device), torch.randn(2, 7, 64, device=target.device)
    with rd.use_backend(target.backend):
        assert assert_served(model, [x], routed, launches, is_fused).patched == patched


@pytest.mark.parametrize("name", ["flux", "nanochat", "torchtune", "eva"])
def test_autocast_keeps_the_dtype_and_the_accuracy(name):
    model, x = with_random_norms(LOOK_ALIKES[name][0]()), torch.randn(4, 16, 64)
    handle, exact = rd.hf.patch(twin := copy.deepcopy(model)), model(x)
    with torch.autocast("cpu", torch.bfloat16):
        found, usual = twin(x), model(x)
    assert found.dtype == usual.dtype
    assert (found - exact).norm() < 1.5 * (usual - exact).norm()
    assert handle.fused == handle.patched != []


@pytest.mark.parametrize("name", ["flux", "nanochat", "torchtitan-complex", "torchtune", "eva", "litgpt"])
@pytest.mark.ci
def test_a_patched_model_compiles_whole_and_exports(name):
    model, x = with_random_norms(LOOK_ALIKES[name][0]()), torch.randn(2, 24, 64)
    rd.hf.patch(twin := copy.deepcopy(model))
    torch.compiler.reset()
    assert_same([torch.compile(twin, fullgraph=True, backend="eager")(x)], [model(x)])
    program = torch.export.export(twin, (x,))
    assert_same([program.module()(x)], [model(x)])
    assert "rope_dispatch" not in " ".join(str(node.target) for node in program.graph.nodes)


_TORCHVISION = "", ".datasets", ".models.feature_extraction", ".ops.misc", ".transforms", ".transforms.functional"


@pytest.fixture
def code_base(monkeypatch):
    """Imports a package that `ci/install` keeps apart, since its pins conflict with those of transformers."""

    def imported(name):
        with monkeypatch.context() as patch:
            patch.syspath_prepend(Path(sys.prefix, "code-bases"))
            # timm's models need none of torchvision, which imports only beside the very torch that it was built for.
            for module in _TORCHVISION if name == "timm" else ():
                patch.setitem(sys.modules, f"torchvision{module}", mock.MagicMock(FrozenBatchNorm2d=object))
            return pytest.importorskip(name)

    yield imported
    sys.modules.pop("timm", None)  # or transformers would take it for installed


@pytest.mark.parametrize(
    "options",
    [{}, {"norm_qk": True}, {"norm_qk": True, "rotary_percentage": 0.5}, {"norm_qk": True, "norm_qk_type": "olmo2"}],
    ids=["llama", "qwen3", "partial", "olmo2"],
)
def test_litgpt(options, code_base, routed):
    litgpt = code_base("litgpt")
    sizes = {"block_size": 16, "padded_vocab_size": 96, "n_layer": 2, "n_head": 4, "n_query_groups": 2, "n_embd": 64}
    config = litgpt.Config(**sizes | {"rotary_percentage": 1.0, "norm_class_name": "RMSNorm"} | options)
    model, ids = with_random_norms(litgpt.GPT(config)), tokens()
    assert len(assert_served(model, [ids], routed, 2 if options else 4, bool(options)).patched) == 2

    whole = model(ids)
    handle = rd.hf.patch(model)
    model.set_kv_cache(len(ids))
    with torch.no_grad():
        steps = [model(ids[:, span], span) for span in torch.arange(7).split([4, 1, 1, 1])]
    assert_same([torch.cat(steps, 1)], [whole])
    assert len(handle.patched) == 2


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("eva02_tiny_patch14_224", {}),
        ("eva02_tiny_patch14_224", {"qk_norm": True, "attn_type": "rope"}),
        ("vit_small_patch16_dinov3", {"init_values": None}),
    ],
    ids=["eva02", "eva02-normed", "dinov3"],
)
def test_timm(name, options, code_base, routed):
    sizes = {"img_size": 32, "patch_size": 8, "embed_dim": 64, "depth": 2, "num_heads": 2}
    model = with_random_norms(code_base("timm").create_model(name, **sizes, **options))
    has_norms = "qk_norm" in options
    handle = assert_served(model, [torch.randn(2, 3, 32, 32)], routed, 2 if has_norms else 4, has_norms)
    assert handle.patched == ["blocks.0.attn", "blocks.1.attn"]


@pytest.mark.parametrize("rotary_value", [False, True])
def test_roformer_rotates_in_a_static_method_and_may_rotate_its_values_too(rotary_value, routed):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2}
    config = transformers.RoFormerConfig(vocab_size=96, initializer_range=0.15, rotary_value=rotary_value, **sizes)
    model, ids = transformers.RoFormerModel(config).eval(), tokens()
    if not rotary_value:
        assert len(assert_served(model, [ids], routed, 2, False).patched) == 2
        return
    handle = rd.hf.patch(twin := copy.deepcopy(model))
    expected = dict(handle.skipped)
    assert_same(output_and_gradients(twin, ids), output_and_gradients(model, ids))
    assert (handle.patched, handle.skipped, len(expected), routed.call_count) == ([], expected, 2, 0)


def test_gemma_4s_vision_tower_rotates_each_axis_in_a_free_function(routed):
    gemma = pytest.importorskip("transformers.models.gemma4.modeling_gemma4")
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
    config = transformers.Gemma4VisionConfig(attn_implementation="eager", **sizes)
    inputs = [torch.randn(2, 7, 32), tuple(torch.randn(2, 2, 7, 16)), None, torch.randint(9, (2, 7, 2))]
    assert_served(with_random_norms(gemma.Gemma4VisionAttention(config, 0)), inputs, routed, 4, False)


def diffusers_class(path):
    file, _, name = path.rpartition(".")
    if (cls := getattr(pytest.importorskip(f"diffusers.models.{file}"), name, None)) is None:
        pytest.skip(f"this release of diffusers has no {name}")
    return cls


def tables(*shape):
    return list(torch.randn(2, *shape))


_X = functools.partial(torch.randn, 2, 7, 32)
_WRITTEN_OUT = (32, 2, 16), lambda: [_X(), tables(2, 7, 1, 12)], 1, True
_IDEOGRAM = (32, 2), lambda: [_X(), None, tables(2, 7, 16)], 1, True
# An attention module's arguments, its inputs, the launches, and whether they run the norms.
DIFFUSERS = {
    "autoencoders.autoencoder_kl_minimax_h3.MiniMaxH3VideoAttention": _WRITTEN_OUT,
    "autoencoders.autoencoder_same.SAMEAttention": ((128, 64), lambda: [torch.randn(2, 7, 128)], 2, False),
    "transformers.transformer_ideogram4.Ideogram4Attention": _IDEOGRAM,
    "transformers.transformer_cosmos3.Cosmos3PackedMoTAttention": (
        (32, 16, 4, 2, False, 1e-6),
        lambda: [torch.randn(5, 32), torch.randn(7, 32), tables(5, 16) + tables(7, 16)],
        3,
        False,
    ),
    "condition_embedders.condition_embedder_anima.AnimaTextConditioner": (
        (32, 32, 32, 1, 2, 1.0, 96, True, False, 8),
        lambda: [_X(), tokens(length=5)],
        3,
        True,
    ),
}
if sys.version_info >= (3, 11):  # Python 3.10 gets no diffusers after 0.41, which lacks these
    DIFFUSERS |= {
        "autoencoders.autoencoder_kl_minimax_h3_image.MiniMaxH3ImageAttention": _WRITTEN_OUT,
        "autoencoders.autoencoder_kl_p_image_oss.PImageOSSAttention": _WRITTEN_OUT,
        "transformers.transformer_ideogram4_6.Ideogram46Attention": _IDEOGRAM,
    }


@pytest.mark.parametrize("path", DIFFUSERS, ids=lambda path: path.rpartition(".")[2])
def test_diffusers(path, routed):
    arguments, inputs, launches, is_fused = DIFFUSERS[path]
    assert_served(with_random_norms(diffusers_class(path)(*arguments)), inputs(), routed, launches, is_fused)


def test_qwen_image_21_projects_and_rotates_in_a_free_function(routed):
    model = diffusers_class("transformers.transformer_qwenimage21.QwenImage21Attention")(32, 2, 16)
    table = torch.randn(7, 8, dtype=torch.complex64)
    assert_served(with_random_norms(model), [_X()], routed, 1, True, rotary_emb=table)
