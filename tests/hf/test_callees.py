"""A rotation is reached through functions, methods and submodules, which mean what they did whatever changes."""

import copy
import functools
import weakref

import pytest
import torch
import transformers
from torch import nn

import rope_dispatch as rd

from . import attention_functions, code_bases
from .attention_functions import rotate
from .code_bases import Projected, attend, rotate_half
from .models import (
    ATTENTIONS,
    assert_same,
    assert_served,
    calls_in_a_forward,
    causal_lm,
    fused_calls,
    output_and_gradients,
    with_random_norms,
)
from .test_lifecycle import reloaded


class Layer(Projected):
    def tables(self, x):
        return self.cos[: x.shape[1], None], self.sin[: x.shape[1], None]

    def forward(self, x):
        q, k, v = self.heads(x)
        q, k = self.q_norm(q), self.k_norm(k)
        cos, sin = self.tables(x)
        q, k = self.turn(q, k, cos, sin)
        return attend(q, k, v)


class ByAMethod(Layer):
    def turn(self, q, k, cos, sin):
        return rotate(q, cos, sin), rotate(k, cos, sin)


class ByAStaticMethod(Layer):
    @staticmethod
    def turn(q, k, cos, sin):
        return q * cos + rotate_half(q) * sin, k * cos + rotate_half(k) * sin


class ByAMethodWithSettings(Layer):
    is_on = True

    def turn(self, q, k, cos, sin):
        if not self.is_on:
            return q, k
        return rotate(q, cos, sin), rotate(k, cos, sin)


class ByAMethodWithAHelper(Layer):
    def rotate_half(self, x):
        return rotate_half(x)

    def turn(self, q, k, cos, sin):
        return q * cos + self.rotate_half(q) * sin, k * cos + self.rotate_half(k) * sin


class WrittenOutWithAHelper(ByAMethodWithAHelper):
    def turn(self, q, k, cos, sin):
        cos, sin = self.tables(q)
        q = q * cos + self.rotate_half(q) * sin
        k = k * cos + self.rotate_half(k) * sin
        return q, k


def turn_both(q, k, cos, sin):
    return rotate(q, cos, sin), rotate(k, cos, sin)


class ByAnAttribute(Layer):
    def __init__(self):
        super().__init__()
        self.turn = turn_both


class Turner:
    is_on = True

    def __call__(self, q, k, cos, sin):
        return turn_both(q, k, cos, sin) if self.is_on else (q, k)


class ByAnObject(Layer):
    def __init__(self):
        super().__init__()
        self.rope = Turner()

    def turn(self, q, k, cos, sin):
        return self.rope(q, k, cos, sin)


class ByAnotherFile(Layer):
    def forward(self, x):
        q, k, v = self.heads(x)
        cos, sin = self.tables(x)
        q = attention_functions.rotate(self.q_norm(q), cos, sin)
        k = attention_functions.rotate(self.k_norm(k), cos, sin)
        return attend(q, k, v)


class ByAnInnerFunction(Layer):
    def forward(self, x):
        def apply_rope(heads, cos, sin):
            return heads * cos + rotate_half(heads) * sin

        q, k, v = self.heads(x)
        cos, sin = self.tables(x)
        q, k = apply_rope(self.q_norm(q), cos, sin), apply_rope(self.k_norm(k), cos, sin)
        return attend(q, k, v)


class ByAnImport(Layer):
    def forward(self, x):
        from .attention_functions import rotate as apply_rope

        q, k, v = self.heads(x)
        cos, sin = self.tables(x)
        q, k = apply_rope(self.q_norm(q), cos, sin), apply_rope(self.k_norm(k), cos, sin)
        return attend(q, k, v)


class WrittenOut(Layer):
    def forward(self, x):
        q, k, v = self.heads(x)
        q, k = self.q_norm(q), self.k_norm(k)
        cos, sin = self.tables(x)
        a, b = q.chunk(2, -1)
        q = q * cos + torch.cat([-b, a], -1) * sin
        a, b = k.chunk(2, -1)
        k = k * cos + torch.cat([-b, a], -1) * sin
        return attend(q, k, v)


class ByItsBase(ByAnotherFile):
    def forward(self, x):
        return 2 * super().forward(x + 1)


def whole_attention(layer, x):
    q, k, v = layer.heads(x)
    q, k = turn_both(layer.q_norm(q), layer.k_norm(k), *layer.tables(x))
    return attend(q, k, v)


class HandsItselfOver(Layer):
    def forward(self, x):
        return x + whole_attention(self, x)


def import_and_attend(q, k, v, tables):
    from .attention_functions import rotate as apply_rope

    q, k = apply_rope(q, *tables), apply_rope(k, *tables)
    try:
        from .no_such_file import fast
    except ImportError as error:
        fast = error.name and attend
    return fast(q, k, v)


class ImportsInACallee(Layer):
    def forward(self, x):
        q, k, v = self.heads(x)
        return import_and_attend(self.q_norm(q), self.k_norm(k), v, self.tables(x))


WAYS = [ByAMethod, ByAStaticMethod, ByAMethodWithSettings, ByAnAttribute, ByAnotherFile, ByAnInnerFunction, ByAnImport]
WAYS += [
    ByAnObject,
    WrittenOut,
    ByAMethodWithAHelper,
    WrittenOutWithAHelper,
    ImportsInACallee,
    ByItsBase,
    HandsItselfOver,
]


def inputs():
    return torch.randn(2, 7, 64)


@pytest.mark.parametrize("cls", WAYS)
def test_a_way_to_rotate(cls, routed):
    assert assert_served(with_random_norms(cls()), [inputs()], routed, 1, True).patched == [""]


class SlicesItsTablesInPlace(Layer):
    def forward(self, x):
        q, k, v = self.heads(x)
        q, length = self.q_norm(q), x.shape[1]
        return attend(q * self.cos[:length, None] + rotate_half(q) * self.sin[:length, None], k, v)


def test_factors_that_are_more_than_a_table(routed):
    assert_served(with_random_norms(SlicesItsTablesInPlace()), [inputs()], routed, 1, True)


def rotate_and_attend(q, k, v, *tables, scale=1.0, **options):
    q, k = turn_both(q, k, *tables)
    return attend(scale * q, k, v) + len(options)


class PassesStars(Layer):
    def forward(self, x, **options):
        return rotate_and_attend(*self.heads(x), *self.tables(x), scale=0.5, unused=None, **options)


class KeepsAStep(Layer):
    def forward(self, x):
        q, k, v = self.heads(x)
        cos, sin = self.tables(x)
        swapped = rotate_half(q)
        q = q * cos + swapped * sin
        k = k * cos + rotate_half(k) * sin
        return attend(q, k, v + swapped)


class ChangesItsHeadsMidway(Layer):
    def forward(self, x):
        q, k, v = self.heads(x)
        cos, sin = self.tables(x)
        swapped = rotate_half(q)
        q = v + 1
        q = q * cos + swapped * sin
        k = k * cos + rotate_half(k) * sin
        return attend(q, k, v)


def overwrite_and_turn(q, k, cos, sin, raw):
    raw.mul_(2)
    return turn_both(q, k, cos, sin)


class OverwritesTheNormsInput(Layer):
    @torch.no_grad()
    def forward(self, x):
        raw, k, v = self.heads(x)
        cos, sin = self.tables(x)
        q, k = overwrite_and_turn(self.q_norm(raw), self.k_norm(k), cos, sin, raw)
        return attend(q, k, v)


class CountsItsCalls(Layer):
    def forward(self, x):
        q, k, v = self.heads(x)
        cos, sin = self.tables(x)
        order = [1.0]
        return torch.add(x * order.pop(), in_order(q, k, v, cos, sin, order))


def in_order(q, k, v, cos, sin, order):
    order.append(3.0)
    q, k = turn_both(q, k, cos, sin)
    return attend(q, k, v)


@pytest.mark.parametrize(
    "cls", [PassesStars, KeepsAStep, ChangesItsHeadsMidway, OverwritesTheNormsInput, CountsItsCalls]
)
@torch.no_grad()
def test_code_around_the_rotation_keeps_its_meaning(cls, routed):
    model, x = with_random_norms(cls()), inputs()
    handle = rd.hf.patch(twin := copy.deepcopy(model))
    assert_same([twin(x)], [model(x)])
    assert (handle.patched, handle.fused, routed.call_count, fused_calls(routed)) == ([""], [], 1, 0)


class ViewsItsResults(Layer):
    def forward(self, x):
        q, k, _ = (heads.transpose(1, 2) for heads in self.heads(x))
        cos, sin = (table[None, None, : x.shape[1], :8] for table in (self.cos, self.sin))
        q, k = code_bases.apply_rotary_emb(q, cos, sin), code_bases.apply_rotary_emb(k, cos, sin)
        shape = -1, x.shape[1], 16
        return q.view(shape) * k.view(*shape)


def test_a_view_that_needs_the_strides_of_the_models_own_result(routed):
    assert_served(ViewsItsResults(), [inputs()], routed, 2, False)


def scores_by_view(q, k):
    return q.view(-1, *q.shape[2:]) @ k.view(-1, *k.shape[2:]).mT


def twice_q(q, k):
    return q * torch.ones(1).add(1).view(())  # it views another tensor, and the product has q's strides


class ScoresByView(nn.Module):
    def forward(self, q, k):
        return self._scores(q, k)

    def _scores(self, q, k):
        return scores_by_view(q, k)


class PassesItsResultsOn(nn.Module):
    def __init__(self, scores):
        super().__init__()
        self.scores = scores

    def forward(self, q, k, cos, sin):
        q, k = code_bases.apply_rotary_emb(q, cos, sin), code_bases.apply_rotary_emb(k, cos, sin)
        attend = self.scores
        return attend(q, k)


@pytest.mark.parametrize("scores", [scores_by_view, ScoresByView(), ScoresByView()._scores])
@torch.no_grad()
def test_a_callee_that_views_the_results_gets_the_models_own_strides(scores):
    given = *torch.randn(2, 2, 7, 4, 16).transpose(2, 3), *torch.randn(2, 1, 1, 7, 8)
    handle = rd.hf.patch(twin := PassesItsResultsOn(twice_q))
    for _ in range(4):  # enough for a replay
        assert twin(*given).stride() == given[0].stride()
    del twin.scores
    twin.scores = scores
    torch.testing.assert_close(twin(*given), PassesItsResultsOn(scores)(*given))
    assert handle.patched == [""]


class ReturnsItsResults(nn.Module):
    def forward(self, q, k, cos, sin):
        q, k = code_bases.apply_rotary_emb(q, cos, sin), code_bases.apply_rotary_emb(k, cos, sin)
        return q, k.to(q.dtype)


@torch.no_grad()
def test_results_that_are_returned_have_the_models_own_strides():
    given = *torch.randn(2, 2, 7, 4, 16).transpose(2, 3), *torch.randn(2, 1, 1, 7, 8)
    handle, expected = rd.hf.patch(twin := ReturnsItsResults()), ReturnsItsResults()(*given)
    for _ in range(4):  # enough for a replay
        torch.testing.assert_close(twin(*given), expected, check_stride=True)
    assert handle.patched == [""]


class Pair:
    def __init__(self, make, routed):
        self.model, self.x, self._routed = with_random_norms(make()), inputs(), routed
        self.twin = copy.deepcopy(self.model)
        self.handle = rd.hf.patch(self.twin)

    def __iter__(self):
        return iter((self.model, self.twin))

    def launches(self):
        """All of them, and those with norms."""
        self._routed.reset_mock()
        assert_same(*(output_and_gradients(it, self.x) for it in (self.twin, self.model)))
        return self._routed.call_count, fused_calls(self._routed)


def test_a_free_function_runs_on_its_live_globals(monkeypatch, routed):
    pair = Pair(code_bases.Flux, routed)
    monkeypatch.setattr(attention_functions, "attend", lambda q, k, v, mask: q * k + v)
    assert pair.launches() == (3, 3)
    monkeypatch.setattr(attention_functions, "apply_rope", lambda q, k, pe: (k, q))
    assert pair.launches() == (0, 0)
    assert list(pair.handle.skipped) == ["joint", "single"]


def mixed(q, k, v, pe, mask=None, options=None):
    return (q * k + v).transpose(1, 2).flatten(2)


@pytest.mark.parametrize(
    ("owner", "name", "value", "reason"),
    [
        (code_bases, "attention", mixed, "attention has been replaced by tests's mixed; patch again"),
        (code_bases.attention, "__code__", mixed.__code__, "attention has changed since it was probed; patch again"),
        (code_bases.attention, "__defaults__", (None, {"scale": 1.0}), "attention has changed"),
    ],
    ids=["function", "code", "defaults"],
)
def test_a_free_function_that_is_replaced(owner, name, value, reason, monkeypatch, routed):
    pair = Pair(code_bases.Flux, routed)
    with monkeypatch.context() as change:
        change.setattr(owner, name, value)
        assert (pair.handle.patched, list(pair.handle.skipped)) == ([], ["joint", "single"])
        assert pair.launches() == (0, 0)
        assert pair.handle.skipped["single"].startswith(reason)
    assert pair.launches() == (3, 3)


def halve(module, args, results):
    return tuple(result / 2 for result in results)


CHANGES = {
    "hook": lambda module: module.register_forward_hook(halve),
    "pre-hook": lambda module: module.register_forward_pre_hook(lambda _, args: (args[0] + 1, *args[1:])),
    "backward hook": lambda module: module.register_full_backward_hook(
        lambda _, of_inputs, __: of_inputs[1::-1] + of_inputs[2:]
    ),
    "forward": lambda module: setattr(module, "forward", lambda q, k, rest: (k, q)),
    "class": lambda module: setattr(
        module, "__class__", type("New", (type(module),), {"forward": lambda _, q, k, rest: (k, q)})
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_of_the_module_that_norms(change, routed):
    pair = Pair(code_bases.Flux, routed)
    for model in pair:
        CHANGES[change](model.single.norm)
    assert pair.launches() == (3, 2)
    assert (pair.handle.patched, pair.handle.fused) == (["joint", "single"], ["joint"])
    assert pair.handle.unfused["single"].startswith("norm has")


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_of_the_module_that_rotates(change, routed):
    pair = Pair(code_bases.Titan, routed)
    for model in pair:
        CHANGES[change](model.rope)
    assert pair.handle.skipped[""].startswith("rope has")
    assert pair.launches() == (0, 0)
    assert pair.handle.skipped[""].endswith("patch again")


def test_a_module_that_has_a_hook_is_patched_by_itself(routed):
    pair = Pair(code_bases.Titan, routed)
    for model in pair:
        model.rope.register_forward_hook(halve)
    assert rd.hf.patch(pair.twin).patched == ["rope"]
    assert pair.launches() == (1, 0)


def test_a_global_hook_sees_each_submodule(routed):
    pair, seen = Pair(code_bases.Titan, routed), []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        pair.launches()
    assert seen.count(pair.twin.rope) == 1
    assert "a hook on all modules" in pair.handle.skipped[""]


@pytest.mark.parametrize("on", ["class", "instance"])
def test_a_method_of_the_submodule_is_replaced(on, monkeypatch, routed):
    pair = Pair(code_bases.Titan, routed)

    def rows(self, query, positions):
        return self.cache[positions + 1, None] * query.mean()

    for model in pair:
        owner, value = (code_bases.Rope, rows) if on == "class" else (model.rope, functools.partial(rows, model.rope))
        monkeypatch.setattr(owner, "rows", value)
    assert pair.launches()[1] == 0
    assert pair.handle.fused == []


@pytest.mark.parametrize("cls", [ByAMethodWithAHelper, WrittenOutWithAHelper])
@pytest.mark.parametrize("name", ["rotate_half", "turn"])
@pytest.mark.parametrize("on", ["class", "instance"])
def test_a_method_of_the_module_is_replaced(cls, name, on, monkeypatch, routed):
    pair = Pair(cls, routed)
    assert pair.launches() == (1, 1)
    new = {"rotate_half": lambda self, x: x.flip(-1), "turn": lambda self, q, k, cos, sin: (k * cos, q)}[name]
    for model in pair:
        monkeypatch.setattr(*((cls, name, new) if on == "class" else (model, name, functools.partial(new, model))))
    assert pair.launches() == (0, 0)
    assert list(pair.handle.skipped) == [""]


@pytest.mark.parametrize("cls", [cls for cls in WAYS if cls is not ImportsInACallee])
def test_a_way_to_rotate_compiles(cls):
    model, x = with_random_norms(cls()), torch.randn(2, 20, 64)
    handle = rd.hf.patch(twin := copy.deepcopy(model))
    torch.compiler.reset()
    assert_same([torch.compile(twin, fullgraph=True, backend="eager")(x)], [model(x)])
    if torch.__version__ >= "2.13" or not handle.skipped:
        assert handle.fused == [""]
    else:  # an older Dynamo does not show a bound method or an inner function
        assert "cannot be probed while it is being compiled" in handle.skipped[""]


class Processor:
    def turn(self, attn, heads, rotary_emb):
        return attn.rope(heads) if rotary_emb else heads

    def __call__(self, attn, x, rotary_emb):
        q, k, v = attn.heads(x)
        return attend(self.turn(attn, attn.q_norm(q), rotary_emb), self.turn(attn, attn.k_norm(k), rotary_emb), v)


class WithAProcessor(code_bases.Tune):
    def __init__(self):
        super().__init__()
        self.processor = Processor()

    def forward(self, x):
        return self.processor(self, x, True)


def test_a_processor_rotates_by_a_method_and_a_submodule(routed):
    assert assert_served(with_random_norms(WithAProcessor()), [inputs()], routed, 2, True).patched == [""]


@pytest.mark.parametrize("make", [code_bases.Flux, code_bases.Titan])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, reloaded])
def test_a_copy_is_served(make, duplicate, routed):
    pair = Pair(make, routed)
    launches, pair.twin = pair.launches(), duplicate(pair.twin)
    assert pair.launches() == launches


@torch.no_grad()
def test_a_callees_tensors_are_freed_when_it_ends(monkeypatch):
    model, queries, alive = code_bases.Flux(), [], []
    rd.hf.patch(model)
    monkeypatch.setattr(attention_functions, "attend", lambda q, k, v, mask: queries.append(weakref.ref(q)) or v)
    model.single.out.register_forward_pre_hook(lambda *_: alive.append(queries[-1]() is not None))
    model(inputs())
    assert alive == [False]


def in_a_loop(q, k, cos, sin, times):
    for _ in range(times):
        return [2 * heads for heads in turn_both(q, k, cos, sin)]


class OutOfReach(Layer):
    def forward(self, x):
        q, k, v = self.heads(x)
        cos, sin = self.tables(x)
        q, k = in_a_loop(q, k, cos, sin, 1)
        return attend(q, k, v)


class ByAnArgument(Layer):
    def forward(self, x, rope):
        return rope.apply_rotary(x)


class CallsAnArgument(Layer):
    def forward(self, x, rope):
        return rope(x)


class HandsTheFunctionOn(Layer):
    def forward(self, x, pe):
        return torch.utils.checkpoint.checkpoint(code_bases.attention, x, x, x, pe)


class NearlyWrittenOut(Layer):
    def forward(self, x):
        q = self.heads(x)[0]
        cos, sin = self.tables(x)
        return q * cos + q.flip(-1) * sin


def rope(positions):
    return attention_functions.matrices(positions, 16)


class MakesAngles(nn.Module):
    def forward(self, positions):
        return rope(positions)


@pytest.mark.parametrize(
    ("cls", "reason"),
    [
        (
            OutOfReach,
            "inside in_a_loop, which returns from inside a loop or the like; call rope_dispatch.apply_cos_sin",
        ),
        (ByAnArgument, "by apply_rotary, which is known only when it runs; call rope_dispatch.apply_cos_sin"),
        (NearlyWrittenOut, "in a way that no probe could recognise; call rope_dispatch.apply_cos_sin"),
        (HandsTheFunctionOn, "in a way that no probe could recognise"),
        (MakesAngles, "it makes rotary angles"),
        (CallsAnArgument, "no code that applies them was recognised"),
    ],
)
def test_what_rotates_out_of_reach_is_reported(cls, reason):
    handle = rd.hf.patch(model := cls())
    assert (handle.patched, type(model)) == ([], cls)
    assert reason in handle.skipped[""]


def test_a_caller_without_source_is_reported():
    scope = {"attention": code_bases.attention}
    exec("def forward(self, q, pe): return attention(q, q, q, pe)", scope)
    (reason,) = rd.hf.patch(type("Typed", (nn.Module,), {"forward": scope["forward"]})()).skipped.values()
    assert "Typed.forward rotates, but cannot be read" in reason


def apply_rotation(points, matrix):
    return points @ matrix


class Noises(nn.Module):
    def forward(self, x, noise, time, matrix):
        cos, sin = time.cos(), time.sin()
        return apply_rotation(x * cos + noise * sin, matrix)


class HasSuchSettings(nn.Module):
    apply_rope = rotate_half = False

    def forward(self, x):
        return -x if self.apply_rope or self.rotate_half else x


def test_what_never_rotates_is_not_reported():
    handle = rd.hf.patch(nn.Sequential(Noises(), HasSuchSettings()))
    assert (handle.patched, handle.skipped) == ([], {})


def test_a_rotation_that_the_settings_turn_off():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    speech = transformers.Wav2Vec2BertModel(transformers.Wav2Vec2BertConfig(**sizes))
    (reason,) = rd.hf.patch(speech).skipped.values()
    assert "only if self.position_embeddings_type == 'rotary', which is false" in reason
    assert rd.hf.patch(nn.Sequential(speech, causal_lm())).skipped == {}
    handle = rd.hf.patch(model := causal_lm("llama4", no_rope_layers=[0, 0]))
    assert (handle.patched, list(handle.skipped)) == ([], ATTENTIONS)
    model.get_submodule(ATTENTIONS[0]).use_rope = True
    assert handle.patched == ATTENTIONS[:1]


def test_a_layer_without_rope_is_not_listed_until_it_rotates(routed):
    model = causal_lm("llama4", no_rope_layers=[1, 0])
    handle = rd.hf.patch(model)
    assert (handle.patched, handle.skipped) == (ATTENTIONS[:1], {})
    model.get_submodule(ATTENTIONS[1]).use_rope = True
    assert (handle.patched, calls_in_a_forward(model, routed)) == (ATTENTIONS, 2)


def test_a_processor_that_is_wrapped_before_the_patch_is_not_reported_as_empty(monkeypatch):
    processor = pytest.importorskip("diffusers.models.transformers.transformer_flux").FluxAttnProcessor
    from .diffusion_models import diffusion_model

    call = processor.__call__
    monkeypatch.setattr(processor, "__call__", lambda *args, **kwargs: call(*args, **kwargs))
    assert list(rd.hf.patch(diffusion_model("flux")[0]).skipped) == ["pos_embed"]
