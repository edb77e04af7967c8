"""A patched model computes what its unpatched twin does, whatever is done to the two of them, and when."""

import contextlib
import copy
import functools
import io
import itertools
import threading
import types

import pytest
import torch
from transformers.models.phi import modeling_phi
from transformers.models.qwen3 import modeling_qwen3

import rope_dispatch as rd
from rope_dispatch.backends._torch import devices
from rope_dispatch.hf._run.versions import Version

from ..compiled.conftest import _fresh_compiler  # noqa: F401
from ..support.covering import only_in_full
from .changes import CHANGES, SWITCHES, Parts, own_class, scaled
from .models import LAYERS, assert_same, causal_lm, fused_calls, patched_twin, tokens

on_host_and_device = pytest.mark.targets("cpu-cpu", "torch-deferred", "cuda-gpu", "hip-gpu")
CASES = [(family, name) for family, changes in CHANGES.items() for name in changes]


class Pair:
    """A model, and its patched twin."""

    def __init__(self, family, device="cpu"):
        if family == "flux":
            from .diffusion_models import diffusion_model

            self.stock, self.inputs = diffusion_model(family, device)
        else:
            self.stock = causal_lm(family, attn_implementation="eager").to(device)
            self.inputs = {"input_ids": tokens(device=device), "use_cache": False}
        self.twin, self.handle = copy.deepcopy(self.stock), None

    def change(self, change, patch):
        change([Parts(self.twin), Parts(self.stock)], patch)

    def results(self, model):
        with torch.inference_mode():
            inferred = model(**self.inputs)[0]
        output = model(**self.inputs)[0]
        gradients = torch.autograd.grad(output.sin().sum(), list(model.parameters()), materialize_grads=True)
        return inferred, output.detach(), torch.cat([gradient.flatten() for gradient in gradients])

    def check(self, routed=None):
        """Returns the output, and how many fused calls it took."""
        if routed is not None:
            routed.reset_mock()
        expected = self.results(self.stock)
        assert_same(self.results(self.twin), expected)
        return expected[1], routed and fused_calls(routed)

    def check_handle(self, routed):
        """What it says of each attention module is what that module's last call launched. True if it names them all."""
        attentions = {name: it for name, it in self.twin.named_modules() if name.endswith((".attn", ".self_attn"))}
        starts, calls = [], routed.call_args_list
        for mode in (torch.enable_grad, torch.inference_mode):
            starts.clear()
            with mode(), contextlib.ExitStack() as hooks:
                for module in attentions.values():
                    hooks.enter_context(module.register_forward_pre_hook(lambda *_: starts.append(len(calls))))
                self.twin(**self.inputs)
            runs = zip(attentions, itertools.pairwise([*starts, len(calls)]), strict=True)
            launches = {name: calls[start:stop] for name, (start, stop) in runs if stop > start}
            fused = [name for name, own in launches.items() if all(map(has_all_norms, own))]
            assert (self.handle.patched, self.handle.fused) == (list(launches), fused)
            assert self.handle.unfused.keys() == launches.keys() - fused
            assert self.handle.skipped.keys().isdisjoint(launches)
        return len(launches) + len(self.handle.skipped) == len(attentions)


def has_all_norms(launch):
    return launch.kwargs["q_norm"] is not None and (launch.args[1] is None or launch.kwargs["k_norm"] is not None)


@functools.cache
def patched_pair(family, device):
    """Each test restores it."""
    pair = Pair(family, device)
    pair.handle = rd.hf.patch(pair.twin)
    assert pair.handle.fused
    return pair


@on_host_and_device
@pytest.mark.parametrize(("family", "name"), CASES)
def test_a_change_after_the_patch(target, family, name, routed):
    pair = patched_pair(family, target.device)
    with rd.use_backend(target.backend):
        before, calls = pair.check(routed)
        with pytest.MonkeyPatch.context() as patch:
            pair.change(CHANGES[family][name], patch)
            assert not torch.allclose(pair.check()[0], before, rtol=0, atol=1e-3)
            assert pair.check_handle(routed)
        assert calls > 0 and pair.check(routed)[1] == calls
        assert pair.check_handle(routed)


@pytest.mark.slow
@pytest.mark.targets("torch-deferred")
@pytest.mark.parametrize("case", only_in_full(CASES, but=CASES[::11]), ids="-".join)
def test_a_change_before_the_patch(target, case, routed):
    family, name = case
    pair = Pair(family)
    with rd.use_backend(target.backend):
        with pytest.MonkeyPatch.context() as patch:
            pair.change(CHANGES[family][name], patch)
            pair.handle = rd.hf.patch(pair.twin)
            pair.check()
            pair.check_handle(routed)
        pair.check()
        pair.check_handle(routed)
        assert rd.hf.patch(pair.twin).skipped == {}
        assert pair.check(routed)[1] == patched_pair(family, "cpu").check(routed)[1]


COMPILED_CASES = [
    (family, name, keep_dtype)
    for family in ("qwen3", "flux")
    for name in ("method, on the class", "method, through type()", "rotation, in the file", "tables, on the class")
    for keep_dtype in (False, True)
]


@pytest.mark.slow
@pytest.mark.parametrize("case", only_in_full(COMPILED_CASES, but=COMPILED_CASES[::9]), ids=str)
@torch.no_grad()
@pytest.mark.ci
def test_compiled_code_sees_a_change_and_its_undo(case):
    family, name, keep_dtype = case
    pair = Pair(family)
    rd.hf.patch(pair.twin, keep_dtype=keep_dtype)
    twin, stock = (torch.compile(model, backend="eager", fullgraph=True) for model in (pair.twin, pair.stock))
    with pytest.MonkeyPatch.context() as patch:
        pair.change(CHANGES[family][name], patch)
        assert_same([twin(**pair.inputs)[0]], [pair.stock(**pair.inputs)[0]])
        stock(**pair.inputs)
    assert_same([twin(**pair.inputs)[0]], [stock(**pair.inputs)[0]])


@pytest.mark.parametrize(
    ("family", "name"),
    [("qwen3", "rotation, its helper"), ("gemma3", "norm, its helper on the class"), ("flux", "norm, on the class")],
)
def test_a_pickle_is_probed_again(family, name, monkeypatch):
    pair, file = copy.copy(patched_pair(family, "cpu")), io.BytesIO()
    torch.save(pair.twin, file)
    pair.change(CHANGES[family][name], monkeypatch)
    pair.twin = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    pair.check()


def test_a_second_patch_serves_the_new_code(routed, monkeypatch):
    pair, rotate_half = Pair("qwen3"), modeling_qwen3.rotate_half
    rd.hf.patch(pair.twin)
    attention = Parts(pair.twin).attention
    forward = attention.forward
    attention.forward = lambda *args, **kwargs: forward(*args, **kwargs)
    monkeypatch.setattr(modeling_qwen3, "rotate_half", lambda x: -rotate_half(x))
    assert pair.check(routed)[1] == 2 * LAYERS
    assert len(rd.hf.patch(pair.twin).fused) == LAYERS
    assert pair.check(routed)[1] == 2 * LAYERS


def test_a_file_that_gets_another_torch(monkeypatch):
    def cat(parts, dim):
        joins_a_head = parts[0].shape[-1] == 8  # and not the halves of its rotated channels
        return scaled(torch.cat(parts, dim)) if joins_a_head else torch.cat(parts, dim)

    pair, other, file = Pair("phi"), types.ModuleType("torch"), io.BytesIO()
    vars(other).update(vars(torch), cat=cat)
    rd.hf.patch(pair.twin)
    torch.save(pair.twin, file)
    monkeypatch.setattr(modeling_phi, "torch", other)
    pair.check()
    pair.twin = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    pair.check()


@pytest.mark.parametrize("place", SWITCHES)
def test_a_switch_that_the_rotation_reads(place, routed, monkeypatch):
    is_on, turn_on = SWITCHES[place]()
    rotate_half = modeling_qwen3.rotate_half
    monkeypatch.setattr(modeling_qwen3, "rotate_half", lambda x: -rotate_half(x) if is_on() else rotate_half(x))
    pair = Pair("qwen3")
    rd.hf.patch(pair.twin)
    assert pair.check(routed)[1] == 2 * LAYERS
    turn_on(monkeypatch)
    assert pair.check(routed)[1] == 2 * LAYERS


def test_a_dispatchers_other_ops_cause_no_probe(routed, monkeypatch):
    calls_of_other_op = []
    registry = {"rope": modeling_qwen3.rotate_half, "other": lambda: calls_of_other_op.append(None)}
    monkeypatch.setattr(modeling_qwen3, "rotate_half", lambda x: registry["rope"](x))
    pair = Pair("qwen3")
    rd.hf.patch(pair.twin)
    assert pair.check(routed)[1] == 2 * LAYERS
    registry["other"]()
    monkeypatch.setenv("UNREAD", "1")
    monkeypatch.setattr(Version, "probed", None)
    assert pair.check(routed)[1] == 2 * LAYERS


def test_a_replaced_processor_gets_the_arguments_that_it_names(monkeypatch):
    pair = copy.copy(patched_pair("flux", "cpu"))
    cls = own_class(Parts(pair.twin).caller)
    call = cls.__call__
    monkeypatch.setattr(cls, "__call__", lambda *args, scales=False: (scaled if scales else tuple)(call(*args)))
    monkeypatch.setattr(pair, "inputs", pair.inputs | {"joint_attention_kwargs": {"scales": True}})
    pair.check()


def test_a_patched_class_equals_the_models_own():
    attention = Parts(patched_pair("qwen3", "cpu").twin).attention
    assert attention.__class__ == modeling_qwen3.Qwen3Attention == type(attention)  # noqa: E721


WRITES = {
    "data =": lambda table, new: setattr(table, "data", new),
    "data.copy_": lambda table, new: table.data.copy_(new),
    "copy_": lambda table, new: table.copy_(new),
}


@on_host_and_device
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("is_rotation", [True, False])
@pytest.mark.parametrize("family", ["qwen3", "flux"])
def test_tables_that_are_used_again_with_new_values(target, family, is_rotation, write, mode):
    def attend(model, place):
        if family == "flux":
            attention = [model.single_transformer_blocks, model.transformer_blocks][place][0].attn
            return attention(*([x] if place == 0 else [x[:, 2:], x[:, :2]]), image_rotary_emb=tables)[0]
        return model.model.layers[0].self_attn(x, tables, None)[0]

    def tables_from(first):
        positions, rotary = torch.arange(first, first + 5, device=target.device), Parts(pair.twin).rotary
        return rotary(positions[:, None].expand(-1, 3)) if family == "flux" else rotary(x, positions[None])

    pair = patched_pair(family, target.device)
    with mode(), rd.use_backend(target.backend):
        x = torch.randn(2, 5, 32 if family == "flux" else 64, device=target.device)
        tables = tables_from(0)
        for step, place in enumerate((0, 0, 1), start=1):
            assert_same([attend(pair.twin, place)], [attend(pair.stock, place)])
            for table, new in zip(tables, tables_from(7 * step), strict=True):
                WRITES[write](table, new if is_rotation else scaled(new))


@on_host_and_device
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("family", ["qwen3", "flux"])
def test_tables_that_are_written_unseen_between_two_layers(target, family, mode, routed):
    def write(module, args, kwargs):
        for table in kwargs["image_rotary_emb" if family == "flux" else "position_embeddings"]:
            table.data.copy_(scaled(table))

    pair = patched_pair(family, target.device)
    with mode(), rd.use_backend(target.backend), contextlib.ExitStack() as hooks:
        before = [pair.twin(**pair.inputs)[0] for _ in range(3)][-1]
        for model in (pair.twin, pair.stock):
            last = model.single_transformer_blocks[0] if family == "flux" else model.model.layers[-1]
            hooks.enter_context(last.register_forward_pre_hook(write, with_kwargs=True))
        routed.reset_mock()
        found = pair.twin(**pair.inputs)[0]
        assert_same([found], [pair.stock(**pair.inputs)[0]])
    assert not torch.allclose(found, before, rtol=0, atol=1e-3)
    assert fused_calls(routed) == (3 if family == "flux" else LAYERS)


@pytest.mark.targets("torch-deferred", "cuda-gpu", "hip-gpu")
@pytest.mark.parametrize("family", ["llama", "gemma3", "cohere"])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_an_accelerator_never_reads_the_models_own_tables(target, family, mode, routed, monkeypatch):
    twin, file = patched_twin(causal_lm(family)).to(target.device).train(), io.BytesIO()
    torch.save(twin, file)
    models = twin, copy.deepcopy(twin), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    monkeypatch.setattr(devices, "read", lambda values: pytest.fail("the host waited"))
    for model in models:
        model.gradient_checkpointing_enable({"use_reentrant": False})
        routed.reset_mock()
        with mode(), rd.use_backend(target.backend):
            logits = model(tokens(device=target.device), use_cache=False).logits
            if logits.requires_grad:
                logits.sum().backward()
        assert routed.call_count == LAYERS * (1 + logits.requires_grad)


@pytest.mark.targets("cuda-gpu", "hip-gpu")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_captured_layer_is_fused(target, mode, routed):
    def attend(model):
        parts = Parts(model)
        with mode(), rd.use_backend(target.backend):
            return parts.attention(x, parts.rotary(x, positions), None)[0]

    pair, graph = patched_pair("qwen3", target.device), torch.cuda.CUDAGraph()
    x, positions = torch.randn(2, 5, 64, device=target.device), torch.arange(5, device=target.device)[None]
    attend(pair.twin)
    routed.reset_mock()
    with torch.cuda.graph(graph):
        output = attend(pair.twin)
    positions *= 3
    graph.replay()
    assert fused_calls(routed) == 1
    assert_same([output], [attend(pair.stock)])


def noisy_rotation(q, k, cos, sin):
    return q + torch.rand_like(q), torch.nn.functional.dropout(k)


@pytest.mark.parametrize("is_noisy", [False, True])
def test_probes_leave_another_threads_random_numbers_alone(is_noisy, monkeypatch):
    if is_noisy:
        monkeypatch.setattr(modeling_qwen3, "apply_rotary_pos_emb", noisy_rotation)
    model, handles, draws = causal_lm("qwen3"), [], []
    thread = threading.Thread(target=lambda: handles.append(rd.hf.patch(model)))
    torch.manual_seed(123)
    thread.start()
    while thread.is_alive():
        draws.append(torch.rand(1).item())
        thread.join(0.001)
    torch.manual_seed(123)
    assert draws == [torch.rand(1).item() for _ in draws]
    assert len(handles[0].fused) == (0 if is_noisy else LAYERS)
