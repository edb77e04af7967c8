"""Each kind of norm with its rotation, against the memory floor."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import rope_dispatch as rd

from .. import timing
from ..bench import Bench
from ..contestants import OURS, rotated
from ..training_jobs import Forward, TrainingJob
from ..verify import verify_training
from ..workloads import NORM_EPS, random_bfloat16

BATCH, SEQUENCE = 4, 4096
SHAPES = {"32/8 heads of 128": (32, 8, 128), "16/16 of 128": (16, 16, 128), "30/30 of 64": (30, 30, 64)}
WAN_GRID, WAN_WIDTHS = (21, 30, 52), (44, 42, 42)


class NormKind(NamedTuple):
    parameters: int = 1  # 0 for no weight, and 2 for a bias too
    by_head: bool = False
    centered: bool = False
    across_heads: bool = False
    after_rotation: bool = False

    def new_parameters(self, heads: int, width: int) -> list[Tensor]:
        shape = (heads, width) if self.by_head else (width,)
        return [1 + random_bfloat16(*shape) / 8 for _ in range(self.parameters)]

    def ours(self, weight: Tensor | None = None, bias: Tensor | None = None) -> rd.HeadNorm:
        flags = {"centered": self.centered, "across_heads": self.across_heads, "after_rotation": self.after_rotation}
        return rd.HeadNorm(weight, NORM_EPS, bias=bias, **flags)

    def plain(self, x: Tensor, weight: Tensor | float = 1, bias: Tensor | float = 0) -> Tensor:
        dims = (-2, -1) if self.across_heads else (-1,)
        x = x - x.mean(dims, keepdim=True) if self.centered else x
        return x * (x.square().mean(dims, keepdim=True) + NORM_EPS).rsqrt() * weight + bias


ACROSS_HEADS = NormKind(by_head=True, across_heads=True)
KINDS = {
    "RMSNorm": NormKind(),
    "no weight": NormKind(parameters=0),
    "after the rotation": NormKind(after_rotation=True),
    "LayerNorm with a bias": NormKind(parameters=2, centered=True),
    "LayerNorm, weights for each head": NormKind(by_head=True, centered=True),
    "RMSNorm across heads": ACROSS_HEADS,
}


def _q_and_k(
    backend: str, kind: NormKind, heads: Sequence[Tensor], table: rd.RopeTable, positions: Tensor | None, backward: bool
) -> TrainingJob:
    assert table.frequencies is not None
    by_pair = (
        torch.arange(heads[0].shape[1], device="cuda")[:, None]
        if positions is None
        else positions[list(table.axes or ()), 0].T
    )
    angles, count = (by_pair * table.frequencies)[:, None], kind.parameters

    def reference(q: Tensor, k: Tensor, *parameters: Tensor) -> Sequence[Tensor]:
        def one(x: Tensor, own: Sequence[Tensor]) -> Tensor:
            rotate = functools.partial(rotated, cos=angles.cos(), sin=angles.sin(), style=table.style)
            return kind.plain(rotate(x), *own) if kind.after_rotation else rotate(kind.plain(x, *own))

        return one(q, parameters[:count]), one(k, parameters[count:])

    def ours(q: Tensor, k: Tensor, *parameters: Tensor) -> Sequence[Tensor]:
        q_norm, k_norm = kind.ours(*parameters[:count]), kind.ours(*parameters[count:])
        return rd.rotary_embedding(q, k, table, positions, layout="bshd", q_norm=q_norm, k_norm=k_norm, backend=backend)

    inputs = [*heads, *(parameter for x in heads for parameter in kind.new_parameters(*x.shape[2:]))]
    gradients = [torch.randn_like(x) for x in heads] if backward else []
    table_bytes = 0 if table.cos is None else 2 * table.cos.nbytes
    bytes_moved = (5 if backward else 2) * sum(x.nbytes for x in heads) + (1 + backward) * table_bytes
    return TrainingJob(inputs, gradients, reference, {OURS: lambda: ours}, bytes_moved)


def _stored(backend: str, op: str) -> TrainingJob:
    """A store of v or of the latent through its norm. The slots are in order, so that the cache is the result."""
    tokens, kind = BATCH * SEQUENCE, NormKind()
    slots = torch.arange(tokens, device="cuda")
    normed, other = (random_bfloat16(tokens, *shape) for shape in ([(8, 128)] * 2 if op == "v" else [(512,), (64,)]))
    cached, other_cached = torch.empty_like(normed), torch.empty_like(other)

    def ours(x: Tensor, weight: Tensor) -> Sequence[Tensor]:
        if op == "v":
            rd.append_kv(other, x, rd.KVCache(other_cached, cached), slots, v_norm=kind.ours(weight), backend=backend)
        else:
            cache = rd.MLACache(cached, other_cached)
            rd.append_mla(x, other, cache, slots, latent_norm=kind.ours(weight), backend=backend)
        return [cached]

    inputs = [normed, *kind.new_parameters(1, normed.shape[-1])]
    reference: Forward = lambda *tensors: [kind.plain(*tensors)]  # noqa: E731
    return TrainingJob(inputs, [], reference, {OURS: lambda: ours}, 2 * (normed.nbytes + other.nbytes))


def _over_floor(bench: Bench, job: TrainingJob) -> tuple[float, float]:
    """Our kernels' µs, and their ratio to the floor."""
    verify_training(OURS, job.contestants[OURS], job)
    time = timing.kernel_microseconds(functools.partial(job.step, job.contestants[OURS](), job.inputs, job.gradients))
    return time, time * bench.bandwidth / job.bytes_moved


def norms(bench: Bench) -> None:
    for work, backward, limit in (("forward", False, 1.12), ("forward + backward", True, 1.25)):
        columns: dict[str, dict[str, float]] = {}
        for shape, (*counts, width) in SHAPES.items():
            heads = [random_bfloat16(BATCH, SEQUENCE, count, width) for count in counts]
            table = rd.RopeTable.build(width, SEQUENCE, device="cuda")
            jobs = {name: _q_and_k(bench.backend, kind, heads, table, None, backward) for name, kind in KINDS.items()}
            columns[shape] = {name: _over_floor(bench, job)[1] for name, job in jobs.items()}
        if not backward:
            stores = {f"{op}, into the cache": _stored(bench.backend, op) for op in ("v", "latent")}
            columns["the store alone"] = {name: _over_floor(bench, job)[1] for name, job in stores.items()}
        bench.report.table(f"norm + rotation, {work}, over the floor", columns)
        ratios = [ratio for column in columns.values() for ratio in column.values()]
        bench.report.worst(f"each norm, {work}, over the floor", ratios, limit)


def video_norm(bench: Bench) -> None:
    """Wan's step: a norm across heads, and an axial rotation."""
    positions = torch.cartesian_prod(*(torch.arange(size, device="cuda") for size in WAN_GRID)).T[:, None].contiguous()
    columns: dict[str, dict[str, float]] = {}
    for count in (12, 40):
        heads = [random_bfloat16(1, positions.shape[-1], count, sum(WAN_WIDTHS)) for _ in "qk"]
        for angles in ("stored", "computed"):
            table = rd.RopeTable.axial(WAN_WIDTHS, max(WAN_GRID), stored=angles == "stored", device="cuda")
            time, ratio = _over_floor(bench, _q_and_k(bench.backend, ACROSS_HEADS, heads, table, positions, False))
            row = f"{count} heads, {angles} angles"
            columns.setdefault("kernel µs", {})[row], columns.setdefault("over the floor", {})[row] = time, ratio
            bench.report.target(f"norm across heads + axial rotation, {row}, over the floor", ratio, 1.12)
    bench.report.table(f"Wan's q and k, {positions.shape[-1]} tokens", columns)
