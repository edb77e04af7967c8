"""`torch.ops.rope_dispatch`, and the tracers other than Dynamo."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import rope_dispatch as rd

on_cpu_and_gpu = pytest.mark.places("cpu", "emulated", "gpu")
OPS = torch.ops.rope_dispatch
_ROTATION = (
    "Tensor cos, Tensor sin, Tensor? positions, SymInt first_position, str style, str layout, "
    "int rotary_offset, bool inverse, str? backend"
)
_AXES = "Tensor? axis_masks=None"
_NORMS = (
    "Tensor? q_weight=None, float? q_eps=None, float? q_weight_offset=None, "
    "Tensor? k_weight=None, float? k_eps=None, float? k_weight_offset=None"
)
_COMPUTED = "Tensor? turns=None, int? max_positions=None, float? attention_factor=None"
_ANY_ROTATION = _ROTATION.replace("Tensor cos, Tensor sin", "Tensor? cos, Tensor? sin")


def _plain(name):
    return f"Tensor? {name}_weight=None, float? {name}_eps=None, float? {name}_weight_offset=None"


def _kinds(*names):
    fields = (
        "Tensor? {0}_bias=None, bool? {0}_centered=None, bool? {0}_across_heads=None, bool? {0}_after_rotation=None"
    )
    return ", ".join(map(fields.format, names))


_EVERY_NORM = f"{_NORMS}, {_kinds('q', 'k')}"
_Q_FORMAT = "bool? omits_k=None, Tensor? q_scale=None, str? result_dtype=None"


def _dynamic(name, alias=""):
    prefix = f"cache_{name}"
    return f"Tensor{alias}? {prefix}_scales=None, float? {prefix}_min_scale=None, bool? {prefix}_power_of_two=None"


# Exported programs hold calls with these schemas. Add to this list; change nothing in it.
RELEASED_SCHEMAS = [
    f"rotary_embedding(Tensor q, Tensor? k, {_ROTATION}) -> (Tensor, Tensor)",
    f"apply_cos_sin(Tensor q, Tensor? k, {_ROTATION}) -> (Tensor, Tensor)",
    f"mla_rope(Tensor q, Tensor kv, Tensor k_pe, {_ROTATION}) -> (Tensor, Tensor)",
    f"mla_rope_backward(Tensor q, Tensor k, Tensor v, {_ROTATION}) -> (Tensor, Tensor, Tensor)",
    "append_kv(Tensor k, Tensor v, Tensor? q, Tensor(a!) cache_k, Tensor(b!)? cache_v, str cache_layout, "
    "str? cache_geometry, Tensor slots, Tensor? cos, Tensor? sin, Tensor? positions, str? style, str layout, "
    "int rotary_offset, str? backend) -> (Tensor, Tensor)",
    "find_slots(Tensor positions, Tensor? page_table, Tensor? rows, SymInt page_count, SymInt page_size, "
    "SymInt slot_count, SymInt? window) -> Tensor",
    "packed_positions(Tensor cu_seqlens, SymInt total_tokens, Tensor? offsets) -> (Tensor, Tensor)",
    "checked_rows(Tensor positions, SymInt rows) -> (Tensor, Tensor)",
    f"rotary_embedding(Tensor q, Tensor? k, {_ROTATION}, {_AXES}, {_NORMS}) -> (Tensor, Tensor)",
    f"apply_cos_sin(Tensor q, Tensor? k, {_ROTATION}, {_NORMS}) -> (Tensor, Tensor)",
    "saved_copy(Tensor tensor) -> Tensor",
    "outdated(Tensor tensor) -> Tensor",
    f"mla_rope(Tensor q, Tensor kv, Tensor k_pe, {_ROTATION}, {_AXES}) -> (Tensor, Tensor)",
    f"mla_rope_backward(Tensor q, Tensor k, Tensor v, {_ROTATION}, {_AXES}) -> (Tensor, Tensor, Tensor)",
    f"norm_backward(Tensor q, Tensor? k, Tensor q_gradient, Tensor? k_gradient, {_ROTATION}, {_AXES}, {_NORMS}) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    "append_kv(Tensor k, Tensor v, Tensor? q, Tensor(a!) cache_k, Tensor(b!)? cache_v, str cache_layout, "
    "str? cache_geometry, Tensor slots, Tensor? cos, Tensor? sin, Tensor? positions, str? style, str layout, "
    f"int rotary_offset, str? backend, {_AXES}, Tensor? k_scale=None, Tensor? v_scale=None, {_NORMS}) "
    "-> (Tensor, Tensor)",
    "append_mla(Tensor latent, Tensor k_pe, Tensor? q, Tensor(a!) cache_latent, Tensor(b!)? cache_rope, "
    "str? cache_geometry, Tensor? scale, Tensor slots, Tensor? cos, Tensor? sin, Tensor? axis_masks, "
    "Tensor? positions, str? style, str layout, str? backend) -> (Tensor, Tensor)",
    "append_kv(Tensor k, Tensor v, Tensor? q, Tensor(a!) cache_k, Tensor(b!)? cache_v, str cache_layout, "
    "str? cache_geometry, Tensor slots, Tensor? cos, Tensor? sin, Tensor? positions, str? style, str layout, "
    f"int rotary_offset, str? backend, {_AXES}, Tensor? k_scale=None, Tensor? v_scale=None, {_NORMS}, "
    "SymInt cache_fingerprint=0) -> (Tensor, Tensor)",
    "append_mla(Tensor latent, Tensor k_pe, Tensor? q, Tensor(a!) cache_latent, Tensor(b!)? cache_rope, "
    "str? cache_geometry, Tensor? scale, Tensor slots, Tensor? cos, Tensor? sin, Tensor? axis_masks, "
    "Tensor? positions, str? style, str layout, str? backend, SymInt cache_fingerprint=0) -> (Tensor, Tensor)",
    f"rotary_embedding(Tensor q, Tensor? k, {_ANY_ROTATION}, {_AXES}, {_EVERY_NORM}, {_COMPUTED}) -> (Tensor, Tensor)",
    f"apply_cos_sin(Tensor q, Tensor? k, {_ANY_ROTATION}, {_EVERY_NORM}) -> (Tensor, Tensor)",
    f"mla_rope(Tensor q, Tensor kv, Tensor k_pe, {_ANY_ROTATION}, {_AXES}, {_COMPUTED}) -> (Tensor, Tensor)",
    f"mla_rope_backward(Tensor q, Tensor k, Tensor v, {_ANY_ROTATION}, {_AXES}, {_COMPUTED}) "
    "-> (Tensor, Tensor, Tensor)",
    f"norm_backward(Tensor q, Tensor? k, Tensor q_gradient, Tensor? k_gradient, {_ANY_ROTATION}, {_AXES}, "
    f"{_EVERY_NORM}, {_COMPUTED}) -> (Tensor, Tensor, Tensor, Tensor)",
    "append_kv(Tensor k, Tensor v, Tensor? q, Tensor(a!)? cache_k, Tensor(b!)? cache_v, str? cache_layout, "
    "str? cache_geometry, Tensor? slots, Tensor? cos, Tensor? sin, Tensor? positions, str? style, str layout, "
    f"int rotary_offset, str? backend, {_AXES}, Tensor? k_scale=None, Tensor? v_scale=None, {_NORMS}, "
    f"SymInt cache_fingerprint=0, {_plain('v')}, {_kinds('q', 'k', 'v')}, {_COMPUTED}, bool? omits_k=None) "
    "-> (Tensor, Tensor)",
    "append_mla(Tensor latent, Tensor k_pe, Tensor? q, Tensor(a!)? cache_latent, Tensor(b!)? cache_rope, "
    "str? cache_geometry, Tensor? scale, Tensor? slots, Tensor? cos, Tensor? sin, Tensor? axis_masks, "
    "Tensor? positions, str? style, str layout, str? backend, SymInt cache_fingerprint=0, Tensor? q_nope=None, "
    f"{_plain('q')}, {_plain('latent')}, {_kinds('q', 'latent')}, {_COMPUTED}, bool? omits_k=None) -> (Tensor, Tensor)",
    "append_kv(Tensor k, Tensor? v, Tensor? q, Tensor(a!)? cache_k, Tensor(b!)? cache_v, str? cache_layout, "
    "str? cache_geometry, Tensor? slots, Tensor? cos, Tensor? sin, Tensor? positions, str? style, str layout, "
    f"int rotary_offset, str? backend, {_AXES}, Tensor? k_scale=None, Tensor? v_scale=None, {_NORMS}, "
    f"SymInt cache_fingerprint=0, {_plain('v')}, {_kinds('q', 'k', 'v')}, {_COMPUTED}, {_Q_FORMAT}, "
    f"{_dynamic('k', '(c!)')}, {_dynamic('v', '(d!)')}) -> (Tensor, Tensor)",
    "append_mla(Tensor latent, Tensor? k_pe, Tensor? q, Tensor(a!)? cache_latent, Tensor(b!)? cache_rope, "
    "str? cache_geometry, Tensor? scale, Tensor? slots, Tensor? cos, Tensor? sin, Tensor? axis_masks, "
    "Tensor? positions, str? style, str layout, str? backend, SymInt cache_fingerprint=0, Tensor? q_nope=None, "
    f"{_plain('q')}, {_plain('latent')}, {_kinds('q', 'latent')}, {_COMPUTED}, {_Q_FORMAT}, {_dynamic('k', '(c!)')}) "
    "-> (Tensor, Tensor)",
    "gather(Tensor slots, Tensor cache_k, Tensor? cache_v, str? cache_layout, str? cache_geometry, Tensor? cos, "
    "Tensor? sin, Tensor? positions, str? style, str layout, int rotary_offset, str? backend, str? result_dtype=None, "
    f"{_AXES}, {_COMPUTED}, Tensor? cache_k_scale=None, Tensor? cache_v_scale=None, {_dynamic('k')}, {_dynamic('v')}, "
    "SymInt cache_fingerprint=0) -> (Tensor, Tensor)",
    "move_tokens(Tensor(a!)[] buffers, int[] places, Tensor?[] scales, str geometries, SymInt[] fingerprints, "
    "str? layout, float? k_min_scale, float? v_min_scale, bool? k_power_of_two, bool? v_power_of_two, "
    "Tensor source, Tensor? destination, Tensor? shifts, SymInt? shift, int rotary_offset, "
    "Tensor? cos, Tensor? sin, str? style, Tensor? turns, int? max_positions, str? backend) -> ()",
    "find_slots(Tensor positions, Tensor? page_table, Tensor? rows, SymInt page_count, SymInt page_size, "
    "SymInt slot_count, SymInt? window, SymInt sinks=0) -> Tensor",
    f"norm_gradients(Tensor q, Tensor? k, Tensor q_gradient, Tensor? k_gradient, {_ANY_ROTATION}, {_AXES}, "
    f"{_EVERY_NORM}, {_COMPUTED}) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
]
_INTO = (
    "Tensor(w!)[] buffers, SymInt[] geometry, str targets, bool inplace, Tensor? q_out_scale, float? q_out_min_scale, "
    "bool? q_out_power_of_two, Tensor? k_out_scale, float? k_out_min_scale, bool? k_out_power_of_two"
)
WRITERS = "rotary_embedding", "apply_cos_sin", "mla_rope", "append_kv", "append_mla"


@pytest.mark.parametrize("released", RELEASED_SCHEMAS, ids=lambda schema: schema.partition("(")[0])
def test_released_schemas_still_fit(released):
    schema = getattr(OPS, released.partition("(")[0]).default._schema
    assert schema.is_backward_compatible_with(torch._C.parse_schema(f"rope_dispatch::{released}"))


@pytest.mark.parametrize("name", WRITERS)
def test_a_variant_that_writes_has_its_ops_parameters_behind_the_released_ones(name):
    plain, into = (getattr(OPS, it).default._schema for it in (name, f"{name}_into"))
    assert str(into).startswith(f"rope_dispatch::{name}_into({_INTO}, ")
    assert [argument.name for argument in into.arguments[10:]] == [argument.name for argument in plain.arguments]


def samples(target):
    """Arguments for every op, by its name."""

    def random(*shape):
        return torch.randn(shape, device=target.device)

    def heads_first(heads, width):
        return random(2, 5, heads, width).transpose(1, 2).requires_grad_()

    table, positions, slots = target.table(8), target.positions(2, 5), target.slots(2, 5, below=12)
    how = "interleaved_to_half", "bhsd", 16

    def rotation(inverse=False, positions=positions, first=0, planes=(table.cos, table.sin)):
        return *planes, positions, first, *how, inverse, target.backend

    q, k, kv = heads_first(4, 24), heads_first(2, 24), heads_first(2, 32)
    new = k.detach(), kv.detach()
    caches = random(3, 4, 2, 24), random(3, 4, 2, 32), "nhd", None
    pool = random(12 * 2 * 56), None, "nhd", "0/12,2,24/112,56,1/;24/12,2,32/112,56,1/"
    masks, by_axis = target.table(8, axes=[0, 1, 1, 0])._axis_masks, target.positions(2, 2, 5)
    norm, no_norm = (random(24).requires_grad_(), 1e-6, 1.0), (None, None, None)
    fixed_norm, mla_caches = (random(24), 1e-6, 0.0), (random(3, 4, 16), random(3, 4, 8), None, None)
    norm_gradients = [(q.detach(), None, random(2, 4, 5, 24), None, *rotation(True), None, *fixed_norm)]
    return {
        "rotary_embedding": [
            (q, k, *rotation()),
            (q, None, *rotation(True, None, 3)),
            (q, k, *rotation(positions=by_axis), masks, *no_norm, *norm),
            (q, None, *rotation(), None, *norm),
        ],
        "norm_backward": norm_gradients,
        "norm_gradients": norm_gradients,
        "append_mla": [
            (
                random(2, 5, 16),
                random(2, 5, 8),
                q.detach(),
                *mla_caches,
                slots,
                table.cos,
                table.sin,
                masks,
                by_axis,
                *how[:2],
                target.backend,
            ),
        ],
        "apply_cos_sin": [(q, k, *rotation(positions=None, planes=(random(2, 5, 4), random(2, 5, 4))))],
        "mla_rope": [(q, kv, random(2, 5, 8).requires_grad_(), *rotation())],
        "mla_rope_backward": [(q, k, heads_first(2, 16), *rotation(True))],
        "append_kv": [
            (*new, q.detach(), *caches, slots, table.cos, table.sin, positions, *how, target.backend),
            (*new, None, *pool, slots, None, None, None, None, "bhsd", 0, target.backend),
            (*new, q.detach(), *caches, slots, *[None] * 4, "bhsd", 0, target.backend, None, None, None, *fixed_norm),
        ],
        "find_slots": [(positions % 4, None, None, 3, 4, 12, None), (positions[0], slots % 3, None, 3, 4, 12, 7)],
        "gather": [(slots, *caches, table.cos, table.sin, positions, "half", "bshd", 8, target.backend, "float16")],
        "move_tokens": [
            (
                *(
                    [*caches[:2]],
                    [0, 1, -1, -1],
                    [None] * 2,
                    "-",
                    [0],
                    "nhd",
                    *[None] * 4,
                    slots[0],
                    slots[1],
                    None,
                    -3,
                ),
                *(8, table.cos, table.sin, "half", None, None, target.backend),
            )
        ],
        "packed_positions": [(target.tensor([0, 2, 5]), 7, target.tensor([3, 1]))],
        "saved_copy": [(q,)],
        "outdated": [(q.detach(),)],
        "checked_rows": [(positions.T, 64)],
    }


@on_cpu_and_gpu
@pytest.mark.parametrize("name", dict.fromkeys(schema.partition("(")[0] for schema in RELEASED_SCHEMAS))
def test_opcheck(target, name, request):
    # Tracing is the slow check, and its graphs are the same for every backend.
    is_repeat = (target.name, target.device) == ("cuda", "cpu") and not request.config.getoption("--full")
    checks = {"test_utils": ("test_schema", "test_autograd_registration", "test_faketensor")} if is_repeat else {}
    for arguments in samples(target)[name]:
        assert set(torch.library.opcheck(getattr(OPS, name).default, arguments, **checks).values()) == {"SUCCESS"}


@on_cpu_and_gpu
def test_opcheck_with_the_later_parameters(target):
    def random(*shape):
        return torch.randn(shape, device=target.device)

    table, q, k = target.table(8, stored=False), random(5, 4, 24), random(5, 2, 24)
    rotation = {"cos": None, "sin": None, "positions": random(5), "style": "half", "layout": "thd"}
    rotation |= {"backend": target.backend, "turns": table._turns, "max_positions": 64, "attention_factor": 1.5}
    norms = {"q_eps": 1e-6, "q_weight_offset": 0.0, "q_centered": True, "q_across_heads": True}
    k_norm = {"k_eps": 0.1, "k_weight_offset": 0.0, "k_after_rotation": True}
    rotary = rotation | norms | k_norm | {"first_position": 0, "rotary_offset": 8, "inverse": False}
    learned = [it.clone().requires_grad_() for it in (q, k)]
    no_cache = dict.fromkeys(["cache_geometry", "slots"]) | {"omits_k": True}
    in_place = {"rotary_offset": 0, "omits_k": None}
    factor, fused = {"q_factor": random(5), "hadamard": 8}, random(5, 6, 24)
    # q goes to int8 codes and their scales, and k is overwritten as the last two heads of a buffer.
    geometry = [0, 5, 4, 24, 96, 24, 1, 0, 5, 4, 2, 8, 2, 1, 96, 5, 2, 24, 144, 24, 1]
    buffers = [random(5, 4, 24).to(torch.int8), random(5, 4, 2), fused]
    into = buffers, geometry, "q_out/0/int8/3 q_scales/1/float32/3 k/2/float32/3", True, None, 0.1, False, *[None] * 3
    for op, arguments, options in [
        (OPS.rotary_embedding, learned, rotary | factor),
        (OPS.rotary_embedding_into, (*into, q, None), rotary | factor),
        (OPS.append_kv_into, (*into, None, k, q, None, None, None), rotation | no_cache | factor | in_place),
        (OPS.rotary_embedding, learned, rotary | {"q_bias": random(4, 24).requires_grad_()}),
        (OPS.norm_backward, (q, k, q * 2, k * 2), rotary | {"q_weight": random(24), "q_bias": random(96)}),
        (OPS.norm_gradients, (q, k, q * 2, k * 2), rotary | {"q_weight": random(24), "q_bias": random(96)}),
        (OPS.append_kv, (k, k, q, None, None, None), rotation | no_cache | k_norm | {"rotary_offset": 0}),
        (
            OPS.append_kv,
            (k, None, q, random(8, 2, 24).to(torch.int8), None, "nhd", None, target.slots(5, below=8)),
            rotation
            | {
                "rotary_offset": 0,
                "cache_k_scales": random(8, 2, 3),
                "cache_k_min_scale": 0.1,
                "cache_k_power_of_two": True,
            },
        ),
        (
            OPS.append_mla,
            (random(5, 16), random(5, 8), q, random(8, 16), random(8, 8), None, None, target.slots(5, below=8)),
            rotation | norms | {"axis_masks": None, "q_nope": q * 2, "latent_eps": 0.1, "latent_weight_offset": 0.0},
        ),
    ]:
        assert set(torch.library.opcheck(op.default, tuple(arguments), options).values()) == {"SUCCESS"}


def test_a_stored_backward_pass_gets_a_row_of_unrounded_sums_for_each_norm():
    q, k, q_gradient, k_gradient = (torch.randn(5, heads, 8).bfloat16() for heads in (4, 2, 4, 2))
    parameters = {"q_weight": torch.randn(8), "q_bias": torch.randn(32), "k_weight": torch.randn(8)}
    table, eps = (
        rd.RopeTable.build(8, 5),
        {"q_eps": 1e-6, "q_weight_offset": 0.0, "k_eps": 1e-6, "k_weight_offset": 0.0},
    )
    rotation = table.cos, table.sin, None, 0, "half", "thd", 0, True, None
    narrow = {name: parameter.bfloat16() for name, parameter in parameters.items()}
    *_, q_sums, k_sums = OPS.norm_backward(q, k, q_gradient, k_gradient, *rotation, **narrow, **eps)

    weights = [narrow["q_weight"].repeat(4), narrow["q_bias"], narrow["k_weight"]]
    weights = [weight.float().requires_grad_() for weight in weights]
    norms = {"q_norm": rd.HeadNorm(weights[0], bias=weights[1]), "k_norm": rd.HeadNorm(weights[2])}
    outputs = rd.rotary_embedding(q.float(), k.float(), table, layout="thd", **norms)
    expected = torch.autograd.grad(outputs, weights, (q_gradient.float(), k_gradient.float()))
    torch.testing.assert_close((q_sums, k_sums), (torch.cat(expected[:2])[None], expected[2][None]))


def test_every_registered_op_is_listed():
    registered = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("rope_dispatch::")}
    variants = [f"{name}_{suffix}" for name in WRITERS for suffix in ("into", "writing")]
    assert registered == {f"rope_dispatch::{schema.partition('(')[0]}" for schema in RELEASED_SCHEMAS + variants}


TRACERS = {
    "make_fx": lambda step, arguments: make_fx(step)(*arguments),
    "make_fx before dispatch": lambda step, arguments: make_fx(step, pre_dispatch=True)(*arguments),
    "make_fx on symbols": lambda step, arguments: make_fx(step, tracing_mode="symbolic")(*arguments),
}
if hasattr(torch.jit, "trace"):  # torch 2.16 has none
    TRACERS["jit.trace"] = lambda step, arguments: torch.jit.trace(step, arguments, check_trace=False)


@on_cpu_and_gpu
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("tracer", TRACERS)
def test_tracers_record_a_call_that_eager_mode_would_replay(target, tracer):
    def step(q, cos, sin, positions):
        return rd.rotary_embedding(q, None, rd.RopeTable(cos, sin), positions, backend=target.backend)[0]

    def arguments():
        return target.guarded([4, 2, 16]), target.guarded([64, 8]), target.guarded([64, 8]), target.positions(4)

    for _ in range(2):
        step(*arguments())
        traced, other = TRACERS[tracer](step, arguments()), arguments()
        assert torch.equal(traced(*other), step(*other))


@pytest.mark.parametrize("context", [FakeTensorMode, lambda: torch.device("meta")])
def test_tensors_without_values_get_their_shapes(context):
    with context():
        table, indices = rd.RopeTable(torch.empty(8, 4), torch.empty(8, 4)), torch.empty(5, dtype=torch.int64)
        q, kv, cache = torch.empty(5, 4, 24), torch.empty(5, 2, 32), rd.KVCache(*torch.empty(2, 3, 4, 2, 32))
        outputs = [
            *rd.mla_rope(q, kv, torch.empty(5, 8), table, indices),
            *rd.append_kv(kv, kv, cache, cache.slots(indices, rows=indices), table, indices, q=q),
            cache.gather(indices)[0],
        ]
        rd.move_tokens(cache, indices, table=table, shift=1)
    assert [list(output.shape[1:]) for output in outputs] == [[4, 24], [2, 24], [2, 16], [4, 24], [2, 32], [2, 32]]


@on_cpu_and_gpu
def test_a_tensor_subclass_gets_the_right_result(target):
    class Tagged(torch.Tensor):
        pass

    q, table = target.guarded([4, 2, 16]), target.table(16)
    rotated, _ = rd.rotary_embedding(q.as_subclass(Tagged), None, table, layout="thd", backend=f"{target.name},torch")
    assert type(rotated) is Tagged
    torch.testing.assert_close(rotated, rd.rotary_embedding(q, None, table, layout="thd")[0].as_subclass(Tagged))
