"""A norm that has new code, a hook or a wrapper is fused where nothing could tell, and the handle says why not."""

import copy
import functools
from types import MethodType
from unittest import mock

import accelerate
import peft
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts
from transformers.models.qwen3 import modeling_qwen3

import rope_dispatch as rd
from rope_dispatch.hf._common.findings import UnprovenError
from rope_dispatch.hf._probes import norm_proofs

from .models import ATTENTIONS, LAYERS, assert_same, causal_lm, fused_calls, output_and_gradients, tokens
from .test_lifecycle import reloaded
from .test_norms import check

each_order = pytest.mark.parametrize("patches_first", [False, True])
KERNEL = {"devices": ("cpu", "cuda")}


class Kernel(torch.autograd.Function):
    """Like a library's kernel, it runs only on some devices, and writes its gradient over the incoming one."""

    @staticmethod
    def forward(context, x, weight, eps, offset):
        if x.device.type not in KERNEL["devices"]:
            raise ValueError("a pointer cannot be accessed")
        scale = (x.float().square().mean(-1, keepdim=True) + eps).rsqrt()
        context.save_for_backward(x * scale, scale, weight.float() + offset)
        context.dtype = weight.dtype
        return (x * scale * (weight.float() + offset)).to(x.dtype)

    @staticmethod
    def backward(context, incoming):
        unit, scale, factor = context.saved_tensors
        of_weight, scaled = (incoming * unit).flatten(0, -2).sum(0), incoming * factor
        incoming.copy_(scale * (scaled - unit * (scaled * unit).mean(-1, keepdim=True)))
        return incoming, of_weight.to(context.dtype), None, None


class KernelNorm(nn.Module):
    def __init__(self, width, eps):
        super().__init__()
        self.weight, self.offset, self.variance_epsilon = nn.Parameter(torch.ones(width)), 0.0, eps

    def forward(self, x):
        return Kernel.apply(x, self.weight, self.variance_epsilon, self.offset)


def norms_of(model):
    return [module for name, module in model.named_modules() if name.endswith(("q_norm", "k_norm"))]


def bind(model, forward=KernelNorm.forward):
    """The offset differs from the class's, so the norm that was probed first would give other results."""
    for norm in norms_of(model):
        norm.offset, norm.forward = 1.0, MethodType(forward, norm)
        norm.describe = MethodType(lambda self, norm=norm: "a method that differs in each layer", norm)


def swap(model):
    for norm in norms_of(model):
        norm.__class__, norm.offset = KernelNorm, 1.0


def changed_pair(change, patches_first=True, family="qwen3"):
    """A model, its patched twin, and the twin's handle."""
    model = causal_lm(family)
    twin = copy.deepcopy(model)
    handle = rd.hf.patch(twin) if patches_first else None
    for one in (model, twin):
        torch.manual_seed(1)
        change(one)
    return model, twin, handle or rd.hf.patch(twin)


def check_fused(model, twin, handle, routed):
    """The handle agrees before the first call and after it."""
    for _ in range(2):
        assert (len(handle.fused), handle.unfused) == (LAYERS, {})
        check(twin, model, routed, LAYERS)
    assert all(call.kwargs["k_norm"] is not None for call in routed.call_args_list)


@pytest.fixture
def probes(monkeypatch):
    spy = mock.Mock(wraps=norm_proofs.probe_norm)
    monkeypatch.setattr(norm_proofs, "probe_norm", spy)
    return spy


@each_order
@pytest.mark.parametrize("change", [bind, swap])
def test_new_code_is_probed_once(change, patches_first, routed, probes):
    check_fused(*changed_pair(change, patches_first), routed)
    assert probes.call_count == (change is bind or patches_first)


def test_new_code_after_the_rotation(routed):
    def change(model):
        for layer in model.model.layers:
            for norm in (layer.self_attn.query_layernorm, layer.self_attn.key_layernorm):
                norm.__class__, norm.offset = KernelNorm, 1.0

    check_fused(*changed_pair(change, family="hunyuan"), routed)


@pytest.mark.parametrize("change", [bind, swap])
def test_a_kernel_that_cannot_run_at_the_patch(change, routed):
    with mock.patch.dict(KERNEL, devices=()):
        model, twin, handle = changed_pair(change, patches_first=False)
        assert handle.fused == [] and "raised ValueError on cpu" in handle.unfused[ATTENTIONS[0]]
        copied = copy.deepcopy(twin) if change is bind else reloaded(twin)
    check_fused(model, twin, handle, routed)
    check(copied, model, routed, LAYERS)


@pytest.mark.parametrize("has_weight", [False, True])
def test_a_probe_on_a_device_gives_a_kernel_only_its_calls_width(has_weight, monkeypatch):
    norm, spy = nn.LayerNorm(16, elementwise_affine=has_weight), mock.Mock(wraps=torch.layer_norm)
    monkeypatch.setattr(torch, "layer_norm", spy)
    assert norm_proofs.probe_norm(norm, {}, set(), torch.device("cpu"), width=16).shape == (16,)
    assert {call.args[0].shape[-1] for call in spy.call_args_list} == {16}
    with pytest.raises(UnprovenError):
        norm_proofs.probe_norm(norm, {}, set(), torch.device("cpu"), width=32)


@pytest.mark.targets("cuda-gpu", "hip-gpu")
@pytest.mark.parametrize("change", [bind, swap])
def test_a_kernel_is_proven_on_its_device_and_outside_a_capture(target, change, routed, monkeypatch):
    def attend(one):
        return one.model.layers[0].self_attn(x, tables, None)[0]

    monkeypatch.setitem(KERNEL, "devices", ("cuda",))
    model, twin, handle = changed_pair(lambda one: None)
    x = torch.randn(2, 5, 64, device=target.device)
    tables = model.to(target.device).model.rotary_emb(x, tokens(1, 5, target.device))
    with rd.use_backend(target.backend), torch.no_grad():
        with twin.to(target.device).model.layers[0].self_attn.q_norm.register_forward_hook(lambda *args: None):
            attend(twin)  # loads the kernel that has no norm
        change(model), change(twin)
        expected = attend(model)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            found = attend(twin)
    graph.replay()
    assert_same([found], [expected])
    assert "capture" in handle.unfused[ATTENTIONS[0]]
    ids = tokens(device=target.device)
    routed.reset_mock()
    with rd.use_backend(target.backend):
        assert_same(output_and_gradients(twin, ids), output_and_gradients(model, ids))
    assert (fused_calls(routed), handle.fused) == (LAYERS, ATTENTIONS)


def _save_products(context, op, *args, **kwargs):
    return CheckpointPolicy.MUST_SAVE if op is torch.ops.aten.mm.default else CheckpointPolicy.PREFER_RECOMPUTE


CHECKPOINTS = {
    "reentrant": {"use_reentrant": True},
    "plain": {"use_reentrant": False},
    "selective": {
        "use_reentrant": False,
        "context_fn": functools.partial(create_selective_checkpoint_contexts, _save_products),
    },
}


@pytest.mark.parametrize("options", CHECKPOINTS)
def test_a_probe_inside_a_checkpoint(options, routed):
    model, twin, _ = changed_pair(bind)
    twin.train().gradient_checkpointing_enable(CHECKPOINTS[options])
    ids = tokens()
    assert_same(*(output_and_gradients(one, ids, use_cache=False) for one in (twin, model)))
    assert fused_calls(routed) == 2 * LAYERS


def test_a_checkpoint_after_proven_code_is_wrapped(routed, monkeypatch):
    model, twin, handle = changed_pair(swap)
    check_fused(model, twin, handle, routed)
    forward, ids = KernelNorm.forward, tokens()
    monkeypatch.setattr(KernelNorm, "forward", lambda self, x: forward(self, x).tanh())
    twin.train().gradient_checkpointing_enable(CHECKPOINTS["plain"])
    assert_same(*(output_and_gradients(one, ids, use_cache=False) for one in (twin, model)))


def test_a_buffer_that_proven_code_gains():
    model, twin, handle = changed_pair(lambda one: bind(one, _read_another_object))
    assert handle.fused == ATTENTIONS
    for norm in (*norms_of(model), *norms_of(twin)):
        norm.register_buffer("offsets", torch.ones(1))
    assert_same([twin(ids := tokens()).logits], [model(ids).logits])
    assert "holds offsets" in handle.unfused[ATTENTIONS[0]]


def _count_on_the_module(self, x):
    self.calls = getattr(self, "calls", 0) + 1
    return Kernel.apply(x, self.weight, self.variance_epsilon, self.offset)


def _read_another_object(self, x):
    return Kernel.apply(x, self.weight, self.variance_epsilon, getattr(self, "offsets", [0.0])[0])


def _bind_with_offsets(model):
    bind(model, _read_another_object)
    for norm in norms_of(model):
        norm.offsets = [2.0]


def _first(step):
    return lambda model: step(model.model.layers[0].self_attn)


def halve(module, args, result):
    return result / 2


class Tagged(nn.Parameter):
    pass


REASONS = {
    "forward hook, tests's halve": _first(lambda it: it.k_norm.register_forward_hook(halve)),
    "backward pre-hook": _first(lambda it: it.k_norm.register_full_backward_pre_hook(lambda *args: None)),
    "offloaded or placed by accelerate": _first(lambda it: accelerate.cpu_offload(it.k_norm, "cpu")),
    "wrapped by torch's Sequential": _first(lambda it: setattr(it, "q_norm", nn.Sequential(it.q_norm, nn.Tanh()))),
    "torch's Softplus, which no probe": _first(lambda it: setattr(it, "k_norm", nn.Softplus())),
    "weight is tests's Tagged": _first(lambda it: setattr(it.q_norm, "weight", Tagged(it.q_norm.weight.detach()))),
    "side effects": lambda model: bind(model, _count_on_the_module),
    "reads its attribute offsets": _bind_with_offsets,
}


@each_order
@pytest.mark.parametrize("cause", REASONS)
def test_a_reason_names_its_cause(cause, patches_first):
    model, twin, handle = changed_pair(REASONS[cause], patches_first)
    for mode in (torch.enable_grad, *[torch.no_grad] * 4):  # the last calls may be replays
        assert cause in handle.unfused[ATTENTIONS[0]] and ATTENTIONS[0] not in handle.fused
        with mode():
            assert_same([twin(ids := tokens()).logits], [model(ids).logits])


def test_reasons_that_hold_for_all_norms():
    _, _, handle = changed_pair(lambda model: setattr(model.config, "clip_qkv", 0.5), family="olmoe")
    assert "config.clip_qkv" in handle.unfused[ATTENTIONS[0]]
    with nn.modules.module.register_module_forward_hook(halve):
        assert "all modules, tests's halve" in handle.unfused[ATTENTIONS[0]]


@pytest.mark.parametrize("place", ["class", "instance", "closure"])
def test_a_wrapper_of_forward_runs_once_for_each_call(place, routed, monkeypatch):
    def counted(self, x):
        calls.append(x.shape[-1])
        return forward(self, x)

    forward, calls, model = modeling_qwen3.Qwen3RMSNorm.forward, [], causal_lm("qwen3")
    handle = rd.hf.patch(model)
    if place == "class":
        monkeypatch.setattr(modeling_qwen3.Qwen3RMSNorm, "forward", counted)
    for norm in norms_of(model) if place != "class" else ():
        norm.forward = MethodType(counted, norm) if place == "instance" else functools.partial(counted, norm)
    model(tokens())
    assert calls.count(16) == 2 * LAYERS and "tests's counted" in handle.unfused[ATTENTIONS[0]]
    assert rd.hf.patch(model).fused == []


@each_order
def test_pre_hooks_run_once_for_each_call(patches_first, routed):
    def hook(model):
        for norm in norms_of(model):
            norm.register_forward_pre_hook(lambda module, args: calls.append(module))
            norm.register_forward_pre_hook(lambda module, args: args[0] + 1)
            norm.register_forward_pre_hook(lambda module, args, kwargs: ((args[0].sin(),), kwargs), with_kwargs=True)

    calls = []
    model, twin, handle = changed_pair(hook, patches_first)
    check_fused(model, twin, handle, routed)
    calls.clear()
    with torch.no_grad():
        for _ in range(4):
            twin(tokens())
    assert calls == 4 * norms_of(twin)


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.filterwarnings("ignore:Full backward hook is firing")
def test_a_backward_hook_that_ignores_the_results_gradient(is_frozen, routed):
    def scale(module, of_inputs, of_results):
        if module.weight.grad is not None:
            module.weight.grad *= 3
        return None if of_inputs[0] is None else (2 * of_inputs[0],)

    def hook(model):
        model.requires_grad_(not is_frozen)
        for norm in norms_of(model):
            norm.requires_grad_().register_full_backward_hook(scale)

    model, twin, handle = changed_pair(hook)
    check(twin, model, routed, LAYERS - is_frozen)
    assert handle.fused == ATTENTIONS[is_frozen:]


@each_order
def test_modules_to_save(patches_first, routed):
    def adapt(model):
        options = {"r": 2, "target_modules": ["q_proj"], "modules_to_save": ["q_norm", "k_norm"]}
        adapted.append(peft.get_peft_model(model, peft.LoraConfig(**options, init_lora_weights=False)))
        adapted[-1].add_adapter("other", peft.LoraConfig(**options, init_lora_weights=False))
        for name, weight in model.named_parameters():
            if "modules_to_save" in name:
                weight.detach().normal_()

    adapted, outputs, ids = [], [], tokens()
    _, _, handle = changed_pair(adapt, patches_first)
    for adapter in ("default", "other"):
        for one in adapted:
            one.set_adapter(adapter)
        check_fused(*adapted, handle, routed)
        outputs.append(adapted[1](ids).logits)
    with adapted[0].disable_adapter(), adapted[1].disable_adapter(), torch.no_grad():
        for _ in range(3):
            routed.reset_mock()
            assert_same(*([one(ids).logits] for one in adapted))
            assert (fused_calls(routed), handle.fused) == (LAYERS, ATTENTIONS)
    assert not torch.allclose(*outputs)
    check(reloaded(adapted[1]), adapted[0], routed, LAYERS)


class Wrapper(nn.Module):
    """Its `forward` only passes the result on, but the function that it is given may not."""

    def __init__(self, norm, call):
        super().__init__()
        self.norm, self.call, self.calls = norm, call, 0

    def forward(self, x):
        self.calls += 1
        return self.call(self.norm, x)


def _by_a_variable(norm, x):
    result = norm(x + 1)
    return result


def _without_gradients(norm, x):
    with torch.no_grad():
        return norm(x)


def _kept(norm, x):
    norm.seen = [result := norm(x)]
    return result


def _written_afterwards(norm, x):
    try:
        return norm(copied := x.detach().clone())
    finally:
        copied.data.add_(1)


CALLS = {
    "directly": (lambda norm, x: norm(x), True),
    "by a variable": (_by_a_variable, True),
    "by keyword": (lambda norm, x: norm(hidden_states=x), False),
    "and scales": (lambda norm, x: norm(x) * 2, False),
    "twice": (lambda norm, x: norm(norm(x)), False),
    "through map": (lambda norm, x: sum(map(norm, [x, x + 1])), False),
    "without gradients": (_without_gradients, False),
    "and keeps it": (_kept, False),
    "and writes afterwards": (_written_afterwards, False),
    "not at all": (lambda norm, x: x, False),
}


@pytest.mark.parametrize("way", CALLS)
def test_a_wrapper_that_calls_the_norm(way, routed):
    call, is_fused = CALLS[way]
    model, twin, handle = changed_pair(_first(lambda it: setattr(it, "q_norm", Wrapper(it.q_norm, call))))
    check(twin, model, routed, LAYERS - 1 + is_fused)
    assert handle.fused == ATTENTIONS[not is_fused :]
    theirs, ours = (one.model.layers[0].self_attn.q_norm for one in (model, twin))
    assert ours.calls == 1 and vars(ours.norm).keys() == vars(theirs.norm).keys()


def _clipped_unless_in_fp32(self, x):
    result = Kernel.apply(x, self.weight, self.variance_epsilon, self.offset)
    return result if x.dtype is torch.float32 else result.clamp(-1, 1)


def test_a_norm_that_is_proven_only_in_fp32(routed):
    model, twin, handle = changed_pair(lambda one: bind(one, _clipped_unless_in_fp32))
    check_fused(model, twin, handle, routed)
    routed.reset_mock()
    with torch.autocast("cpu", torch.bfloat16):
        twin(tokens())
    assert fused_calls(routed) == 0 and "input is in torch.bfloat16" in handle.unfused[ATTENTIONS[0]]
    assert "weight is in torch.bfloat16" in rd.hf.patch(twin.bfloat16()).unfused[ATTENTIONS[0]]
