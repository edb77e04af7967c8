"""Single calls of a patched module: the forms that they take, and what is kept from one to the next."""

import io
import weakref

import pytest
import torch
from torch.autograd import forward_ad
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

import rope_dispatch as rd

from .models import causal_lm, patched_twin, tokens


class Caller(torch.nn.Module):
    def forward(self, *args, **kwargs):
        return apply_rotary_pos_emb(*args, **kwargs)


@pytest.fixture
def caller(routed):
    module = Caller()
    assert rd.hf.patch(module).patched == [""]
    routed.reset_mock()
    return module


def arguments(q=(2, 4, 5, 16), k=(2, 2, 5, 16), table=(2, 5, 8)):
    return [torch.randn(q), torch.randn(k), *(torch.randn(*table[:-1], 2 * table[-1]) for _ in "cs")]


@pytest.mark.parametrize("records", [True, False])
@pytest.mark.parametrize(
    ("shapes", "options", "is_routed"),
    [
        ({}, {}, True),
        ({"table": (1, 5, 8)}, {"unsqueeze_dim": 1}, True),
        ({"table": (5, 8)}, {"unsqueeze_dim": 0}, True),
        ({"q": (2, 5, 4, 16), "k": (2, 5, 2, 16)}, {"unsqueeze_dim": 2}, True),
        ({"q": (5, 4, 16), "k": (5, 2, 16), "table": (5, 8)}, {}, True),
        ({"table": (2, 1, 8)}, {}, False),
        ({"q": (1, 4, 5, 16)}, {}, False),
        ({"k": (1, 2, 5, 16)}, {}, False),
    ],
)
def test_shapes_that_broadcast(caller, routed, shapes, options, is_routed, records):
    given = arguments(**shapes)
    with torch.set_grad_enabled(records):
        torch.testing.assert_close(caller(*given, **options), apply_rotary_pos_emb(*given, **options))
    assert routed.called == is_routed


def test_arguments_by_name(caller, routed):
    q, k, cos, sin = arguments()
    torch.testing.assert_close(caller(q, sin=sin, cos=cos, k=k), apply_rotary_pos_emb(q, k, cos, sin))
    assert routed.called


def test_a_bad_call_fails_as_it_did(caller):
    with pytest.raises(RuntimeError, match="must match the size"):
        caller(*arguments(table=(2, 5, 4)))
    with pytest.raises(TypeError, match="unexpected keyword"):
        caller(*arguments(), scale=2)
    with pytest.raises(TypeError, match="multiple values"):
        caller(*arguments(), q=torch.ones(1))


def test_an_absent_backend_is_not_hidden(caller):
    with rd.use_backend("hip"), pytest.raises(rd.BackendUnavailableError):
        caller(*arguments())


@pytest.mark.parametrize(("table_dtype", "is_routed"), [(torch.float32, True), (torch.bfloat16, False)])
def test_q_and_k_of_different_dtypes(caller, routed, table_dtype, is_routed):
    q, k, cos, sin = arguments()
    given = q, k.bfloat16(), cos.to(table_dtype), sin.to(table_dtype)
    torch.testing.assert_close(caller(*given), apply_rotary_pos_emb(*given))
    assert routed.called == is_routed


def apply_rotary_to_either(q, k=None, cos=None, sin=None):
    return apply_rotary_pos_emb(q, q, cos, sin)[0] if k is None else apply_rotary_pos_emb(q, k, cos, sin)


class SometimesWithoutKeys(torch.nn.Module):
    def forward(self, q, k, cos, sin):
        return apply_rotary_to_either(q, k, cos, sin)


@torch.no_grad()
def test_one_call_site_replays_no_result_in_another_form(routed):
    module, (q, k, cos, sin) = SometimesWithoutKeys(), arguments()
    assert rd.hf.patch(module).patched == [""]
    routed.reset_mock()
    for keys in [k] * 3 + [None] * 3 + [k, None]:
        torch.testing.assert_close(module(q, keys, cos, sin), apply_rotary_to_either(q, keys, cos, sin))
    assert routed.call_count == 8


def test_derivatives_of_the_tables(caller):
    q, k, cos, sin = arguments()
    tangent = torch.randn(2, 5, 8).tile(2)

    def derivatives(rotate):
        learned = cos.clone().requires_grad_()
        with torch.no_grad(), forward_ad.dual_level():
            forward = forward_ad.unpack_dual(rotate(q, k, forward_ad.make_dual(cos, tangent), sin)[0]).tangent
        return forward, torch.autograd.grad(rotate(q, k, learned, sin)[0].sum(), learned)

    torch.testing.assert_close(derivatives(caller), derivatives(apply_rotary_pos_emb))


@torch.no_grad()
def test_a_reused_cos_gives_fresh_results(caller):
    q, k, cos, sin = arguments(table=(1, 5, 8))
    caller(q, k, cos, sin)
    cos.mul_(0.5)
    for given in [(q, k, cos, sin), (q, k, cos, -sin), (q.bfloat16(), k.bfloat16(), cos, sin), (q, k[:1], cos, sin)]:
        torch.testing.assert_close(caller(*given), apply_rotary_pos_emb(*given))


@torch.no_grad()
def test_a_used_cos_can_be_saved_and_used_again(caller):
    q, k, cos, sin = arguments()
    expected = caller(q, k, cos, sin)
    for _ in range(2):
        file = io.BytesIO()
        torch.save(cos, file)
        cos = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        torch.testing.assert_close(caller(q, k, cos, sin), expected)


@pytest.mark.targets("cpu-cpu", "torch-deferred")
@pytest.mark.parametrize("family", ["llama", "gpt_oss", "llama4"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_no_table_outlives_its_step(target, family, mode):
    model, storages = patched_twin(causal_lm(family)), []

    def watch(module, args, tables):
        storages.extend(weakref.ref(it.untyped_storage()) for it in (tables if family != "llama4" else [tables]))

    model.model.rotary_emb.register_forward_hook(watch)
    with mode(), rd.use_backend(target.backend):
        model(tokens())
    assert {reference() for reference in storages} == {None}
