"""No contestant is timed before its result has been checked against float64."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .contestants import Entry, normalized, plain_append
from .training_jobs import Forward, TrainingJob
from .workloads import Layer, Step


def compare(name: str, results: Sequence[Tensor], expected: Sequence[Tensor], bound: float | None = None) -> None:
    """Head by head, so that one wrong token cannot hide in an average. The bound defaults to the dtype's epsilon."""
    for result, exact in zip(results, expected, strict=True):
        error = ((result.double() - exact).norm(dim=-1) / exact.norm(dim=-1)).max().item()
        if not error <= (bound or torch.finfo(result.dtype).eps):
            raise SystemExit(f"{name} gives a wrong result: relative error {error:.3g} in a {result.dtype} head")


def verify_serving(name: str, contestant: Callable[[Layer], Entry], step: Step) -> None:
    layer = Layer(step)
    q, k, v, k_cache, v_cache = (x.double() for x in (layer.q, layer.k, layer.v, layer.cache.k, layer.cache.v))
    entry = contestant(layer)
    results = entry.run()
    q_out = results[0].view(q.shape) if entry.returns_q else layer.q if entry.q is None else entry.q
    if entry.normed:
        q, k = (normalized(heads, norm.weight) for heads, norm in zip((q, k), layer.norms, strict=True))
    cos_sin, positions = step.cos_sin.double(), step.positions
    if entry.by_axis:  # as a table with one row for each token
        table, by_axis = step.by_axis
        cos_sin = cos_sin.gather(0, by_axis[2 * list(table.axes or ())].T)
        positions = torch.arange(step.tokens, device=positions.device)
    plain_append(
        v, k_cache.flatten(0, 1), v_cache.flatten(0, 1), step.slots, q, k, cos_sin, positions, step.model.style
    )
    compare(name, [q_out], [q])
    if entry.caches:
        compare(name, entry.caches, (k_cache / entry.cache_scale, v_cache / entry.cache_scale))
    else:
        compare(name, [layer.k], [k])


def verify_training(name: str, contestant: Callable[[], Forward], job: TrainingJob) -> bool:
    """Returns whether the contestant left its inputs and its incoming gradients as they were."""
    expected = job.step(job.reference, [x.double() for x in job.inputs], [x.double() for x in job.gradients])
    inputs, gradients = [x.clone() for x in job.inputs], [x.clone() for x in job.gradients]
    compare(name, job.step(contestant(), inputs, gradients), expected)
    return all(map(torch.equal, inputs + gradients, job.inputs + job.gradients))
