"""What each of two gloo ranks runs for test_sharded.py."""

import datetime
import itertools
import os
import sys
import traceback

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.placement_types import _StridedShard

import rope_dispatch as rd

from ..support.harness import shape_in

BATCH, SEQUENCE = 3, 7  # neither divides evenly
IS_FULL = os.environ.get("TEST_FULL", "1") == "1"
COMPILER = "inductor" if IS_FULL else "aot_eager"


def random(*shape):
    return torch.randn(shape, dtype=torch.float64)


def placement(axis, letters):
    axis = "t" if axis == "s" and "t" in letters else axis
    return Shard(letters.index(axis)) if axis in letters else Replicate()


def compare(mesh, function, tensors, placements, sharded_function=None, all_reduces=0):
    """Forward and backward, against the whole tensors. A placement of None leaves a tensor plain."""
    whole = [tensor.clone().requires_grad_() for tensor in tensors]
    parts = [
        (tensor.clone() if where is None else distribute_tensor(tensor, mesh, where)).requires_grad_()
        for tensor, where in zip(tensors, placements, strict=True)
    ]
    expected = function(*whole)
    if sharded_function is None:
        with CommDebugMode() as communication:
            function(*parts)
        assert communication.get_total_counts() == all_reduces
        assert all("all_reduce" in str(op) for op, count in communication.get_comm_counts().items() if count)
    outputs = (sharded_function or function)(*parts)
    assert outputs[0].placements == parts[0].placements
    torch.testing.assert_close([output.full_tensor() for output in outputs], list(expected))

    gradients = [torch.randn_like(output) for output in expected]
    spread = [distribute_tensor(it, mesh, output.placements) for it, output in zip(gradients, outputs, strict=True)]
    results = [
        it.full_tensor() if isinstance(it, DTensor) else it for it in torch.autograd.grad(outputs, parts, spread)
    ]
    torch.testing.assert_close(results, list(torch.autograd.grad(expected, whole, gradients)))


def operands(layout, axes, with_k_pe=False):
    """q, kv and maybe k_pe, with their placements; `axes` has the axis that each mesh dimension splits."""
    heads = [(layout, 6, 12), (layout, 3, 16), (layout.replace("h", ""), 1, 8)][: 2 + with_k_pe]
    tensors = [random(*shape_in(letters, BATCH, SEQUENCE, *head)) for letters, *head in heads]
    return tensors, [[placement(axis, letters) for axis in axes] for letters, *_ in heads]


def token_shapes(layout):
    return [[BATCH * SEQUENCE]] if layout == "thd" else [[BATCH, SEQUENCE], [1, SEQUENCE], [SEQUENCE]]


def check_op(mesh, op, axes):
    table = rd.RopeTable.build(8, 32, style="interleaved_to_half")
    for turn, (layout, inplace) in enumerate(itertools.product(["thd", "bhsd", "sbhd"], [False, True])):
        options = {"layout": layout, "inplace": inplace}
        forms = [None, 4, *(torch.randint(32, shape) for shape in token_shapes(layout))]
        # Short of the whole product, a layout runs each form of positions either in place or not.
        for where in forms if IS_FULL else forms[(turn + turn // 2) % 2 :: 2]:

            def function(q, k, *k_pe, where=where, options=options):
                if op == "mla_rope":
                    return rd.mla_rope(q * 1, k, *k_pe, table, where, **options)
                if op == "apply_cos_sin":
                    return rd.apply_cos_sin(q * 1, k * 1, table.cos[where], table.sin[where], **options)
                return rd.rotary_embedding(q * 1, k * 1, table, where, rotary_offset=2, **options)

            if op != "apply_cos_sin" or isinstance(where, torch.Tensor):
                compare(mesh, function, *operands(layout, axes, op == "mla_rope"))


def learned_angles(mesh):
    for axis in "bshr":
        tensors, placements = operands("bshd", axis, with_k_pe=True)
        positions = torch.randint(9, (BATCH, SEQUENCE))

        def with_table(q, kv, k_pe, cos, sin, positions=positions):
            return rd.mla_rope(q, kv, k_pe, rd.RopeTable(cos, sin), positions)

        compare(mesh, with_table, [*tensors, random(9, 4), random(9, 4)], [*placements, None, None])
        for shape in token_shapes("bshd"):
            angles = random(*shape, 4), random(*shape, 4)
            compare(
                mesh,
                lambda *it: rd.apply_cos_sin(*it, layout="bshd"),
                [*tensors[:2], *angles],
                [*placements[:2], None, None],
            )


def norms_and_position_axes(mesh):
    table, positions = rd.RopeTable.build(8, 32, axes=[0, 1, 2, 1]), torch.randint(32, (3, BATCH, SEQUENCE))
    for axis, inplace, where in itertools.product("bshr", [False, True], [None, [Replicate()]]):
        tensors, placements = operands("bshd", axis)

        def function(q, k, q_weight, k_weight, inplace=inplace):
            norms = {"q_norm": rd.HeadNorm(q_weight), "k_norm": rd.HeadNorm(k_weight, 0.1, 1.0)}
            return rd.rotary_embedding(q * 1, k * 1, table, positions, inplace=inplace, **norms)

        compare(mesh, function, [*tensors, random(12), random(16)], [*placements, where, where])
    torch.compiler.reset()
    tensors, placements = operands("bshd", "s")
    fast = torch.compile(function, fullgraph=True, backend=COMPILER)
    compare(mesh, function, [*tensors, random(12), random(16)], [*placements, where, where], fast)


def other_norms_and_angles(mesh):
    table, positions = rd.RopeTable.axial([4, 4], 32, stored=False), torch.randn(2, BATCH, SEQUENCE)
    for axis, where in itertools.product("bshr", [None, [Replicate()], [Shard(0)]]):
        tensors, placements = operands("bshd", axis)

        def function(q, k, weight, bias, across_heads=axis != "h"):
            q_norm = rd.HeadNorm(weight, bias=bias, centered=True, across_heads=across_heads)
            return rd.rotary_embedding(
                q, k, table, positions, q_norm=q_norm, k_norm=rd.HeadNorm(None, after_rotation=True)
            )

        if where != [Shard(0)]:
            compare(mesh, function, [*tensors, random(72), random(12)], [*placements, where, where])
        elif axis == "h":
            compare(mesh, function, [*tensors, random(6, 12), random(72)], [*placements, where, where])
    for axis, batch in itertools.product("bsh", [1, BATCH]):
        (q, _), (where, _) = operands("bhsd", axis)
        angles = [random(batch, 6, SEQUENCE, 4) for _ in range(2)]
        compare(
            mesh, lambda q, *it: rd.apply_cos_sin(q, None, *it, layout="bhsd")[:1], [q, *angles], [where, None, None]
        )


def norms_across_sharded_heads(mesh):
    table, positions = rd.RopeTable.build(8, 32), torch.randint(32, (SEQUENCE,))
    forms = itertools.product([False, True], [(False, False), (True, True), (False, True)], ["bshd", "bhsd"])
    for turn, (centered, late, layout) in enumerate(forms):

        def function(q, k, q_weight, k_weight, bias, centered=centered, late=late, layout=layout, turn=turn):
            q_norm = rd.HeadNorm(q_weight, bias=bias, centered=centered, across_heads=True, after_rotation=late[0])
            k_norm = rd.HeadNorm(k_weight, 0.1, 1.0, across_heads=True, after_rotation=late[1])
            options = {"layout": layout, "inplace": turn % 3 == 0, "q_norm": q_norm, "k_norm": k_norm}
            if turn % 4 < 2:
                return rd.rotary_embedding(q + 1, k * 1, table, positions, **options)
            return rd.apply_cos_sin(q + 1, k * 1, 2 * table.cos[positions], table.sin[positions], **options)

        (tensors, placements), where = operands(layout, "h"), [None, [Replicate()]][turn % 2]
        arguments = [*tensors, random(72), random(3, 16), random(12)], [*placements, where, where, where]
        compare(mesh, function, *arguments, all_reduces=1)
    torch.compiler.reset()
    compare(mesh, function, *arguments, torch.compile(function, fullgraph=True, backend=COMPILER))

    def weightless(q, k):
        norm = rd.HeadNorm(None, centered=True, across_heads=True)
        return rd.rotary_embedding(q, k, table, 2, layout="thd" if q.ndim == 3 else "bshd", q_norm=norm, k_norm=norm)

    compare(mesh, weightless, [random(5, 1, 8), random(5, 3, 8)], [[Shard(1)], [Replicate()]], all_reduces=1)
    for ranks, all_reduces in (([[0], [1]], 1), ([[0, 1]], None)):  # a dimension of one rank may need no collective
        arguments = DeviceMesh("cpu", ranks), weightless, *operands("bshd", "hs")
        compare(*arguments, None if all_reduces else weightless, all_reduces)


def norms_across_sharded_heads_in_low_precision(mesh):
    """The mean is far larger than the spread, and the result is written to a given tensor."""
    table, norm = rd.RopeTable.build(8, 32), rd.HeadNorm(None, centered=True, across_heads=True)
    for dtype, mean, tolerance in ((torch.float32, 1000, 5e-4), (torch.bfloat16, 10, 2**-6)):
        q = (mean + random(2, 5, 3, 8)).to(dtype)
        part = distribute_tensor(q, mesh, [Shard(2)])
        out, options = torch.zeros_like(part), {"layout": "bshd", "q_norm": norm}
        assert rd.explain(rd.rotary_embedding, part, None, table, **options).backend == "cpu"
        assert rd.rotary_embedding(part, None, table, q_out=out, **options)[0] is out
        expected = rd.rotary_embedding(q.double(), None, table, **options)[0]
        torch.testing.assert_close(out.full_tensor().double(), expected, rtol=0, atol=tolerance)


def given_outputs(mesh):
    table, (tensors, placements) = rd.RopeTable.build(8, 32), operands("bshd", "s")
    expected = rd.rotary_embedding(*tensors, table, layout="bshd")
    for k_is_learned in (False, True):
        q, k = (distribute_tensor(it.clone(), mesh, where) for it, where in zip(tensors, placements, strict=True))
        out = torch.zeros_like(q)
        results = rd.rotary_embedding(
            q, k.requires_grad_(k_is_learned) * 1, table, layout="bshd", q_out=out, inplace=True
        )
        assert results[0] is out
        torch.testing.assert_close([it.full_tensor() for it in (q, *results)], [tensors[0], *expected])


def factors_and_hadamard_tables(mesh):
    table, factor = rd.RopeTable.build(8, 32).with_hadamard(4), torch.randn(BATCH, SEQUENCE)
    for axis, layout, inverse in zip("bshh", ["bshd", "bhsd", "sbhd", "bhsd"], [False, True] * 2, strict=True):

        def function(q, k, layout=layout, inverse=inverse):
            q_norm = rd.HeadNorm(None, across_heads=True, after_rotation=inverse)
            k_norm = torch.nn.LayerNorm(16, elementwise_affine=False)
            options = {"layout": layout, "inverse": inverse, "q_norm": q_norm, "k_norm": k_norm}
            return rd.rotary_embedding(q, k, table, q_factor=factor, **options)

        compare(mesh, function, *operands(layout, axis), all_reduces=int(axis == "h"))


def quantised_outputs(mesh):
    table, by_head = rd.RopeTable.build(8, 32), torch.tensor([0.02, 0.03, 0.04])

    def step(q, k, q_out, k_out, scales, across_heads):
        options = {"q_scale": by_head, "k_scale": rd.DynamicScales(scales), "layout": "bshd"}
        norm = rd.HeadNorm(None, across_heads=across_heads)
        rd.rotary_embedding(q, k, table, q_out=q_out, k_out=k_out, q_norm=norm, **options)

    fast = torch.compile(step, fullgraph=True, backend=COMPILER, dynamic=False)
    for axis, across_heads, function in (("s", True, step), ("h", False, step), ("h", True, step), ("h", False, fast)):
        heads, (where, _) = operands("bshd", axis)
        whole = [*heads, *(torch.zeros_like(it, dtype=torch.int8) for it in heads), torch.zeros(BATCH, SEQUENCE, 3, 2)]
        parts = [distribute_tensor(tensor.clone(), mesh, where) for tensor in whole]
        step(*whole, across_heads)
        function(*parts, across_heads)
        torch.testing.assert_close([part.full_tensor() for part in parts], whole)
    with pytest.raises(ValueError, match=r"k_scale\.scales must be a DTensor that is sharded as k_out is"):
        step(*parts[:4], whole[4], False)


def replicated_k_beside_sharded_q(mesh):
    table = rd.RopeTable.build(8, 32)
    tensors, _ = operands("bshd", "h")
    compare(mesh, lambda q, k: rd.rotary_embedding(q, k, table, layout="bshd"), tensors, [[Shard(2)], [Replicate()]])


def in_place_for_inference_with_sharded_positions(mesh):
    table, q, positions = rd.RopeTable.build(8, 32), random(2, 1, 4, 8), torch.tensor([[3], [9]])
    for where in (Shard(1), Replicate()):  # with one token, rank 1 has none
        part = distribute_tensor(q.clone(), mesh, [Shard(1)])
        arguments, version = (part, None, table, distribute_tensor(positions, mesh, [where])), part._version
        assert rd.explain(rd.rotary_embedding, *arguments).backend == (
            "torch" if part.to_local().numel() else "cpu"  # which declines fp64 only if there is work to do
        )
        assert rd.rotary_embedding(*arguments, inplace=True) == (part, None)
        assert part._version > version
        torch.testing.assert_close(part.full_tensor(), rd.rotary_embedding(q, None, table, positions)[0])


def compiled(mesh):
    table = rd.RopeTable.build(8, 32)

    def step(q, kv, k_pe):
        q, _ = rd.rotary_embedding(q, None, table, 2, layout="bshd")
        q, k, v = rd.mla_rope(q, kv, k_pe, table, layout="bshd")
        return q, k, v * 2

    for axis in "hs" if IS_FULL else "s":
        torch.compiler.reset()
        compare(
            mesh, step, *operands("bshd", axis, with_k_pe=True), torch.compile(step, fullgraph=True, backend=COMPILER)
        )


def refusals(mesh):
    table, q = rd.RopeTable.build(8, 6), random(2, 6, 4, 8)

    def on(where, tensor=q):
        return (
            DTensor.from_local(tensor, mesh, [where])
            if where.is_partial()
            else distribute_tensor(tensor, mesh, [where])
        )

    def rotate(q, k=None, positions=None, **options):
        return rd.rotary_embedding(q, k, table, positions, layout="bshd", **options)

    cache, slots = rd.KVCache(random(12, 4, 8), random(12, 4, 8)), torch.arange(12).view(2, 6)
    for call, error, message in [
        (lambda: rotate(on(Shard(3))), ValueError, "q must be replicated, or sharded on batch, sequence or heads"),
        (lambda: rotate(DTensor.from_local(q, mesh, [_StridedShard(1, split_factor=2)])), ValueError, "q must be rep"),
        (lambda: rotate(on(Partial())), ValueError, "q must be replicated"),
        (lambda: rotate(on(Shard(1)), on(Shard(2))), ValueError, "k must be sharded on batch and sequence as q is"),
        (lambda: rotate(on(Shard(1)), q), TypeError, "k must be a DTensor"),
        (lambda: rotate(q, None, on(Replicate(), slots % 6)), TypeError, "q must be a DTensor"),
        (lambda: rotate(on(Shard(1)), None, on(Shard(0), slots % 6)), ValueError, "positions must be replicated, or"),
        (lambda: rotate(on(Shard(1)), None, 1), IndexError, "positions run from 1 to 6"),
        (lambda: rotate(on(Shard(1)), None, torch.arange(3)), ValueError, r"positions must have shape \[2, 6\]"),
        (lambda: rotate(on(Shard(1)).requires_grad_(), inplace=True), RuntimeError, "q is a leaf"),
        (lambda: rd.append_kv(on(Shard(2)), on(Shard(2)), cache, slots), TypeError, "append_kv takes no DTensor"),
        (
            lambda: rd.rotary_embedding(
                on(Shard(1)), None, table, layout="bshd", q_norm=rd.HeadNorm(on(Shard(0), q[0, 0, 0]))
            ),
            ValueError,
            "q_norm.weight must be plain or replicated",
        ),
        (lambda: rotate(on(Shard(2)), q_out=on(Replicate())), ValueError, "q_out must be sharded as its input is"),
        (lambda: rd.KVCache(on(Shard(2)), on(Shard(2))), TypeError, "cache.k must be a plain tensor"),
        (lambda: rd.RopeTable(on(Replicate(), table.cos), table.sin), TypeError, "cos must be a plain tensor"),
    ]:
        with pytest.raises(error, match=message):
            call()


def _op_case(op, axes):
    def case(mesh):
        check_op(mesh if len(axes) == 1 else DeviceMesh("cpu", [[0], [1]] if axes[0] == "h" else [[0, 1]]), op, axes)

    return case


CASES = {
    f"{op}-{axes}": _op_case(op, axes)
    for op in ("rotary_embedding", "apply_cos_sin", "mla_rope")
    for axes in ("r", "b", "s", "h", "hs", "bs")
}
CASES |= {
    case.__name__: case
    for case in (
        learned_angles,
        norms_and_position_axes,
        other_norms_and_angles,
        norms_across_sharded_heads,
        norms_across_sharded_heads_in_low_precision,
        given_outputs,
        factors_and_hadamard_tables,
        quantised_outputs,
        replicated_k_beside_sharded_q,
        in_place_for_inference_with_sharded_positions,
        compiled,
        refusals,
    )
}


def main(rank, rendezvous):
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=2, timeout=timeout)
    mesh = DeviceMesh("cpu", [0, 1])
    for name, case in CASES.items():
        torch.manual_seed(0)
        try:
            case(mesh)
            print("passed", name, flush=True)
        except (Exception, pytest.fail.Exception):
            print(name, traceback.format_exc(), file=sys.stderr, flush=True)
            break  # the other rank may be waiting in a collective
    dist.destroy_process_group()
