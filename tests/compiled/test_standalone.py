"""Programs that run without rope_dispatch: ONNX models, and exported programs after `run_decompositions`."""

import random

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.utils import run_and_get_code

import rope_dispatch as rd
from rope_dispatch.compat import flash_attn, flashinfer, liger, vllm

from ..support.covering import only_in_full
from ..support.processes import run_python
from .exporters import EXPORTERS, TO_ONNX, Calling, decomposed, exported, onnx_by_tracing, our_ops, quiet

pytestmark = quiet
# dynamo=True starts from the decomposed program.
each_exporter = pytest.mark.parametrize("export", only_in_full(EXPORTERS, but=TO_ONNX))
ROWS, LONG, HEADS, WIDTH, ROTARY = 64, 2**31 - 1, 2, 16, 8
AXES = [0, 1, 2, 1]
QUICK_SEEDS = [0, 2, 5, 13, 14, 16, 18, 22]  # between them, these draw every choice

CHOICES = {
    "function": ["rotary_embedding"] * 3 + ["apply_cos_sin", "mla_rope"],
    "style": ["half", "interleaved", "interleaved_to_half"],
    "layout": ["thd", "bshd", "bhsd", "sbhd"],
    "dtype": [torch.float32, torch.float16],
    "table": ["stored", "computed", "learned"],
    "axes": [None, "mrope", "axial"],
    "positions": [None, 5, torch.int64, torch.int32, torch.int64, torch.float32],
    "rotary_offset": [0, 4, 8],
    "inverse": [False, True],
    "writes": [None, "inplace", "out"],
    "weight": ["no norm", None, [WIDTH], [HEADS, WIDTH], [HEADS * WIDTH]],
    "bias": [False, True],
    "centered": [False, True],
    "across_heads": [False, True],
    "after_rotation": [False, True],
}


def drawn(seed):
    generator = random.Random(seed)
    return {name: generator.choice(values) for name, values in CHOICES.items()}


def table_for(case):
    stored = case["table"] != "computed"
    options = {"max_positions": ROWS if stored else LONG, "style": case["style"], "stored": stored}
    if case["axes"] == "axial":
        return rd.RopeTable.axial([2, 4, 2], **options)
    table = rd.RopeTable.build(ROTARY, axes=case["axes"] and AXES, **options)
    if case["table"] == "learned":
        return rd.RopeTable(*map(torch.nn.Parameter, (table.cos, table.sin)), style=table.style, axes=table.axes)
    return table


def module_for(case):
    function, layout = case["function"], case["layout"]

    def forward(self, q, k, *rest):
        q, k, options = q * 2, k * 2, {"layout": layout, "inplace": case["writes"] == "inplace"}
        positions = rest[0] if rest else case["positions"]
        if function == "mla_rope":
            return rd.mla_rope(q, k, k.select(layout.index("h"), 0)[..., :ROTARY], self.table, positions, **options)
        options["rotary_offset"] = case["rotary_offset"]
        if case["weight"] != "no norm":
            kind = {name: case[name] for name in ("centered", "across_heads", "after_rotation")}
            options["q_norm"] = rd.HeadNorm(self.weight, 1e-3, 1.0, bias=self.bias, **kind)
            options["k_norm"] = rd.HeadNorm(self.weight)
        if case["writes"] == "out":
            options |= {"q_out": torch.empty_like(q), "k_out": torch.empty_like(k)}
        if function == "apply_cos_sin":
            results = rd.apply_cos_sin(q, k, *rest, style=case["style"], **options)
        else:
            results = rd.rotary_embedding(q, k, self.table, positions, inverse=case["inverse"], **options)
        return {None: results, "inplace": (q, k), "out": (options.get("q_out"), options.get("k_out"))}[case["writes"]]

    shape = case["weight"] if isinstance(case["weight"], list) else None
    weight = shape and torch.nn.Parameter(torch.randn(shape, dtype=case["dtype"]))
    bias = torch.nn.Parameter(torch.randn(shape or [WIDTH])) if case["bias"] else None
    module = Calling(forward, table=table_for(case), weight=weight, bias=bias)
    return module.requires_grad_(case["writes"] != "out")  # an output cannot record a gradient


def inputs_for(case, batch, sequence):
    """The inputs, and their dynamic dimensions."""
    layout, is_computed = case["layout"], case["table"] == "computed"
    sizes = {"b": batch, "s": sequence, "t": sequence, "h": HEADS, "d": WIDTH}
    inputs = [torch.randn([sizes[letter] for letter in layout], dtype=case["dtype"]) for _ in "qk"]
    dynamic = [[dim for dim, letter in enumerate(layout) if letter in "bst"]] * 2
    tokens = [sequence] if layout == "thd" else [batch, sequence]
    if case["function"] == "apply_cos_sin":
        angles = 6 * torch.rand(*tokens, ROTARY // 2)
        return [*inputs, angles.cos(), angles.sin()], dynamic + [range(len(tokens))] * 2
    if not isinstance(dtype := case["positions"], torch.dtype):
        return inputs, dynamic
    axes = [3] if case["axes"] else []
    positions = torch.randint(LONG if is_computed else ROWS, axes + tokens)
    positions[..., 0] = -1
    if dtype.is_floating_point:
        positions = (positions % 2**16 - 99) / 7 if is_computed else positions
    else:
        positions = positions.to(dtype)
    return [*inputs, positions], [*dynamic, range(len(axes), positions.ndim)]


@each_exporter
@pytest.mark.parametrize("seed", only_in_full(range(40), but=QUICK_SEEDS))
@pytest.mark.ci
def test_a_generated_call(export, seed):
    case = drawn(seed)
    module = module_for(case)
    program = export(module, *inputs_for(case, 3, 5))
    for sizes in ((3, 5), (2, 9), (1, 1)):
        inputs, _ = inputs_for(case, *sizes)
        torch.testing.assert_close(program(*inputs), list(module(*inputs)))


@each_exporter
def test_a_bad_position_makes_its_rotated_channels_nan(export):
    def forward(self, q, positions, floats):
        calls = (self.stored, positions), (self.computed, positions), (self.computed, floats)
        return [rd.rotary_embedding(q, None, *call)[0] for call in calls]

    tables = {name: rd.RopeTable.build(ROTARY, ROWS, stored=name == "stored") for name in ("stored", "computed")}
    module, q = Calling(forward, **tables), torch.randn(8, HEADS, WIDTH)
    positions = torch.tensor([-1, ROWS - 1, ROWS, -2, 2**32 + 1, 2**31 + 1, 1 - 2**32, -(2**63)])
    floats = torch.tensor([-1, 0.5, *[torch.nan, torch.inf, -torch.inf] * 2])
    valid = [it.masked_fill(torch.arange(8) > 1, 0) for it in (positions, floats)]
    expected = module(q, *valid)
    for rotated in expected:
        rotated[2:, :, :ROTARY] = torch.nan
    torch.testing.assert_close(export(module, [q, *valid])(q, positions, floats), expected, equal_nan=True)


def test_computed_angles_need_no_cos_which_older_onnx_runtimes_lack_in_float64():
    table = rd.RopeTable.build(ROTARY, LONG, stored=False)
    module = Calling(lambda self, q, positions: rd.rotary_embedding(q, None, self.table, positions)[0], table=table)
    program = torch.onnx.export(module, (torch.randn(3, HEADS, WIDTH), torch.arange(3)), dynamo=True, verbose=False)
    assert {node.op_type for node in program.model_proto.graph.node} & {"Sin", "Cos"} == {"Sin"}


@each_exporter
def test_ints_from_shapes_and_tokens_past_the_table(export):
    def forward(self, q, past):
        return rd.rotary_embedding(q, None, self.table, past.shape[0], layout="thd", rotary_offset=q.shape[2] - 8)[:1]

    module, q = Calling(forward, table=rd.RopeTable.build(ROTARY, ROWS)), torch.randn(4, HEADS, WIDTH)
    program = export(module, [q, torch.ones(3)], [[0], [0]])
    torch.testing.assert_close(program(q, torch.ones(20)), list(module(q, torch.ones(20))))
    (rotated,) = program(q, past := torch.ones(ROWS - 1))
    torch.testing.assert_close(rotated[:1], module(q[:1], past)[0])
    assert rotated[1:, :, -ROTARY:].isnan().all()


@each_exporter
@pytest.mark.ci
def test_writes_to_slices_and_later_views(export):
    def forward(self, qkv, positions):
        qkv = self.projection(qkv)
        q, k, v = qkv[:, :, :2], qkv[:, :, 2:4], qkv[:, :, 4:]
        rd.rotary_embedding(q, k, self.table, positions, inplace=True)
        v, _ = rd.rotary_embedding(v.transpose(1, 2), None, self.table, positions, layout="bhsd")
        return [q, k, v.transpose(1, 2).view(-1, 2 * WIDTH)]

    module = Calling(forward, table=rd.RopeTable.build(ROTARY, ROWS), projection=torch.nn.Linear(WIDTH, WIDTH))
    program = export(module, [torch.randn(2, 5, 6, WIDTH), torch.arange(5)], [[0, 1], [0]])
    inputs = torch.randn(3, 4, 6, WIDTH), torch.arange(4) + 9
    torch.testing.assert_close(program(*inputs), module(*inputs))


@each_exporter
def test_adapters(export):
    def forward(self, q, k, positions):
        cos, sin = self.table.cos, self.table.sin
        q, k = flashinfer.apply_llama31_rope_pos_ids(q, k, positions, rotary_dim=ROTARY, old_context_len=64)
        q = flash_attn.apply_rotary_emb(q[None], cos, sin, interleaved=True, seqlen_offsets=3)
        angles = (plane[positions].repeat(1, 4)[None] for plane in (cos, sin))
        return liger.liger_rotary_pos_emb(q.transpose(1, 2), k[None].transpose(1, 2), *angles)

    module = Calling(forward, table=rd.RopeTable.build(ROTARY, ROWS))
    program = export(module, packed_inputs(5), [[0]] * 3)
    inputs = packed_inputs(9)
    torch.testing.assert_close(program(*inputs), list(module(*inputs)))


def packed_inputs(tokens):
    return torch.randn(tokens, HEADS, WIDTH), torch.randn(tokens, HEADS, WIDTH), torch.randint(ROWS, [tokens])


@each_exporter
def test_reading_another_view_of_a_written_tensor_is_right_or_refused(export):
    def forward(self, q, k, positions):
        q, k = torch.cat([q, k], 1).flatten(1).chunk(2, 1)
        vllm.rotary_embedding(positions, q, k, WIDTH, self.cache, True)
        return [q, k]

    module, inputs = Calling(forward, cache=torch.randn(ROWS, ROTARY)), packed_inputs(5)
    if export is onnx_by_tracing:
        with pytest.raises(NotImplementedError, match="export with dynamo=True"):
            export(module, inputs)
    else:
        torch.testing.assert_close(export(module, inputs)(*inputs), module(*inputs))


CACHE_CALLS = {
    "append_kv": lambda k, pool, slots: rd.append_kv(k, k, rd.KVCache(pool[0], pool[1]), slots),
    "append_mla": lambda k, pool, slots: rd.append_mla(k[:, 0], None, rd.MLACache(pool[0, :, :, 0], None), slots),
    "gather": lambda k, pool, slots: rd.KVCache(pool[0], pool[1]).gather(slots),
    "move_tokens": lambda k, pool, slots: rd.move_tokens(rd.KVCache(pool[0], pool[1]), slots, slots + 8),
}


@pytest.mark.parametrize("export", TO_ONNX)
@pytest.mark.parametrize("op", CACHE_CALLS)
def test_onnx_refuses_a_cache_op(export, op):
    def forward(self, k, slots):
        CACHE_CALLS[op](k, self.pool, slots)
        return k * 2

    module = Calling(forward, pool=torch.nn.Buffer(torch.zeros(2, 4, 4, HEADS, WIDTH)))
    with pytest.raises(RuntimeError, match=f"{op} does not export to ONNX"):
        export(module, [torch.randn(5, HEADS, WIDTH), torch.arange(5)])


def test_the_ops_of_a_stored_backward_pass_decompose():
    def forward(self, q, k, positions):
        ops, rotation = torch.ops.rope_dispatch, (self.table.cos, self.table.sin, positions, 0, "half", "thd", 0, True)
        norm = {"q_weight": self.weight, "q_eps": 1e-6, "q_weight_offset": 0.0}
        of_q, _, sums, _ = ops.norm_backward(q, None, k, None, *rotation, None, **norm)
        return [of_q, sums, *ops.mla_rope_backward(q, k, q, *rotation, None)]

    module = Calling(forward, table=rd.RopeTable.build(ROTARY, ROWS), weight=torch.randn(WIDTH))
    inputs = packed_inputs(5)
    torch.testing.assert_close(decomposed(module, inputs)(*inputs), module(*inputs))


def all_rotations():
    def forward(self, q, k, positions):
        q, k = rd.rotary_embedding(q, k, self.table, positions, q_norm=rd.HeadNorm(self.weight))
        q, k = rd.apply_cos_sin(q, k, q[:, 0, :4].detach().cos(), q[:, 0, :4].detach().sin(), layout="thd")
        return list(rd.mla_rope(q, k, k[:, 0, :ROTARY], self.table, layout="thd"))

    return Calling(forward, table=rd.RopeTable.build(ROTARY, ROWS), weight=torch.nn.Parameter(torch.randn(WIDTH)))


ROTATIONS = {"rotary_embedding", "apply_cos_sin", "mla_rope"}


@pytest.mark.parametrize("strict", only_in_full([False, True], but=[False]))
def test_only_a_table_that_lists_our_ops_removes_them(strict):
    program = exported(all_rotations(), packed_inputs(5), [[0]] * 3, strict)
    table = torch.export.default_decompositions()
    del table[torch.ops.rope_dispatch.mla_rope.default]
    kept = [our_ops(program.run_decompositions(it)) for it in ({}, table, None)]
    assert (our_ops(program), kept) == (ROTATIONS, [ROTATIONS, {"mla_rope"}, set()])


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_the_compiler_keeps_our_ops(mode):
    def record(graph, inputs):
        kept.update(our_ops(graph))
        return graph

    kept, module = set(), all_rotations()
    exported(module, packed_inputs(5)).run_decompositions()
    backend = aot_autograd(fw_compiler=record, decompositions=select_decomp_table())
    with mode():
        torch.compile(module, backend=backend, fullgraph=True, dynamic=True)(*packed_inputs(5))
    assert kept >= ROTATIONS


def test_inductor_calls_our_ops():
    module, inputs = all_rotations(), packed_inputs(5)
    with torch.no_grad():
        outputs, (code,) = run_and_get_code(torch.compile(module, fullgraph=True), *inputs)
    torch.testing.assert_close(outputs, module(*inputs))
    assert all(f"torch.ops.rope_dispatch.{op}.default(" in code for op in ROTATIONS)


@pytest.mark.ci
def test_a_decomposed_program_runs_where_the_library_cannot_be_imported(tmp_path):
    module, inputs = all_rotations(), packed_inputs(9)
    torch.export.save(exported(module, packed_inputs(5), [[0]] * 3).run_decompositions(), tmp_path / "program.pt2")
    torch.save((list(inputs), module(*inputs)), tmp_path / "call.pt")
    program = f"""
        sys.modules["rope_dispatch"] = None
        inputs, expected = torch.load({str(tmp_path / "call.pt")!r})
        torch.testing.assert_close(torch.export.load({str(tmp_path / "program.pt2")!r}).module()(inputs), expected)
        print("same")
    """
    assert run_python(program, imports="import sys, torch").stdout == "same\n"
