"""torch's own norm modules as arguments."""

import pytest
import torch
from torch import nn

import rope_dispatch as rd

TABLE, POSITIONS = rd.RopeTable.build(8, 8), torch.arange(3)
MODULES = {
    "RMSNorm": lambda: nn.RMSNorm(16, eps=0.1),
    "no eps": lambda: nn.RMSNorm(16),
    "no weight": lambda: nn.RMSNorm(16, elementwise_affine=False),
    "LayerNorm": lambda: nn.LayerNorm(16),
    "no bias": lambda: nn.LayerNorm(16, bias=False),
    "all heads, flat": lambda: nn.RMSNorm(32),
    "all heads": lambda: nn.LayerNorm([2, 16]),
    "all heads, no weight": lambda: nn.LayerNorm(32, elementwise_affine=False),
}


def normed_by(module, heads):
    return module(heads.flatten(1) if module.normalized_shape == (32,) else heads).view(heads.shape)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", MODULES)
def test_a_module_gives_its_own_result_and_gradients(name, dtype):
    module, q = MODULES[name]().to(dtype), (torch.randn(3, 2, 16) * 3e-4).to(dtype).requires_grad_()  # so eps counts
    for parameter in module.parameters():
        nn.init.normal_(parameter)
    actual, _ = rd.rotary_embedding(q, None, TABLE, POSITIONS, q_norm=module)
    expected, _ = rd.rotary_embedding(normed_by(module, q), None, TABLE, POSITIONS)
    torch.testing.assert_close(actual, expected, **{"rtol": 0.02, "atol": 0.03} if dtype == torch.bfloat16 else {})
    if dtype == torch.float64:
        incoming, inputs = torch.randn_like(q), [q, *module.parameters()]
        torch.testing.assert_close(*(torch.autograd.grad(it, inputs, incoming) for it in (actual, expected)))


@torch.no_grad()
def test_each_call_reads_the_parameters_and_eps():
    module, k = nn.RMSNorm(16), torch.randn(3, 2, 16)
    cache = rd.KVCache(*torch.zeros(2, 3, 2, 16))
    for weight, eps in ((1, None), (2, None), (2, 0.5)):
        module.weight, module.eps = nn.Parameter(torch.full((16,), float(weight))), eps
        rd.append_kv(k, k, cache, POSITIONS, k_norm=module, v_norm=module)
        torch.testing.assert_close((cache.k, cache.v), (module(k),) * 2)


@torch.no_grad()
def test_mlas_norms_cover_the_joined_head_and_the_latent():
    (q, nope), latent, k_pe = torch.randn(2, 3, 2, 8), torch.randn(3, 16), torch.randn(3, 8)
    cache, module = rd.MLACache(torch.zeros(3, 16), torch.zeros(3, 8)), nn.LayerNorm(16)
    result, _ = rd.append_mla(latent, k_pe, cache, POSITIONS, q=q, q_nope=nope, q_norm=module, latent_norm=module)
    torch.testing.assert_close((result, cache.latent), (module(torch.cat([nope, q], dim=2)), module(latent)))


class Gemma(nn.RMSNorm):
    pass


def changed(change):
    change(module := nn.RMSNorm(16))
    return module


@pytest.mark.parametrize(
    ("module", "error", "message"),
    [
        (Gemma(16), TypeError, "q_norm is a Gemma, and a subclass"),
        (changed(nn.utils.parametrizations.weight_norm), TypeError, "a subclass"),
        (changed(lambda it: it.register_forward_hook(print)), ValueError, "q_norm has hooks"),
        (changed(lambda it: it.register_forward_pre_hook(print)), ValueError, "q_norm has hooks"),
        (changed(lambda it: it.register_full_backward_hook(print)), ValueError, "q_norm has hooks"),
        (changed(lambda it: setattr(it, "forward", print)), ValueError, "a replaced forward"),
        (nn.RMSNorm(8), ValueError, "q_norm.weight must have shape"),
        (nn.RMSNorm(8, elementwise_affine=False), ValueError, "one of q's 2 heads of 16 or all of them.* 8 channels"),
        (nn.GroupNorm(2, 16), TypeError, "q_norm must be a HeadNorm, a torch.nn.RMSNorm.*got GroupNorm"),
    ],
)
def test_what_the_kernel_could_not_match_is_refused(module, error, message):
    with pytest.raises(error, match=message):
        rd.rotary_embedding(torch.randn(3, 2, 16), None, TABLE, POSITIONS, q_norm=module)
