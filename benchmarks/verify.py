"""No contestant is timed before its result has been checked against float64."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .contestants import Entry, plain_append
from .training import Forward, TrainingJob
from .workloads import Layer, Step


def _compare(name: str, results: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    """Head by head, so that one wrong token cannot hide in an average."""
    for result, exact in zip(results, expected, strict=True):
        error = ((result.double() - exact).norm(dim=-1) / exact.norm(dim=-1)).max().item()
        if not error <= torch.finfo(result.dtype).eps:
            raise SystemExit(f"{name} gives a wrong result: relative error {error:.3g} in a {result.dtype} head")


def verify_serving(name: str, contestant: Callable[[Layer], Entry], step: Step, stores: bool) -> None:
    layer = Layer(step)
    q, k, v, k_cache, v_cache = (x.double() for x in (layer.q, layer.k, layer.v, layer.cache.k, layer.cache.v))
    flat_caches = k_cache.flatten(0, 1), v_cache.flatten(0, 1)
    plain_append(v, *flat_caches, step.slots, q, k, step.cos_sin.double(), step.positions, step.model.style)
    entry = contestant(layer)
    entry.run()
    if stores:
        _compare(name, entry.results or (layer.q, layer.cache.k, layer.cache.v), (q, k_cache, v_cache))
    else:
        _compare(name, (layer.q, layer.k), (q, k))


def verify_training(name: str, contestant: Callable[[], Forward], job: TrainingJob) -> bool:
    """Returns whether the contestant left its inputs and its incoming gradients as they were."""
    expected = job.step(job.reference, [x.double() for x in job.inputs], [x.double() for x in job.gradients])
    inputs, gradients = [x.clone() for x in job.inputs], [x.clone() for x in job.gradients]
    _compare(name, job.step(contestant(), inputs, gradients), expected)
    return all(map(torch.equal, inputs + gradients, job.inputs + job.gradients))
