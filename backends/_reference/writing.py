"""Writes the reference's results to a segment's sinks."""

from collections.abc import Iterator

from torch import Tensor

from ..job import Segment, Sink
from .steps import Result


def destinations(segment: Segment, sink: Sink, result: Result) -> Iterator[tuple[Tensor, Tensor]]:
    """Each run of the result that the sink lacks, after the sink's view of the same channels."""
    channels, first = sink.operand.view(segment.width), 0
    holds_rest = segment.keeps_rest and not sink.by_slot
    for place, run in enumerate(result.runs):
        if run.shape[3] and (place == 1 or not holds_rest):
            yield channels.narrow(3, first, run.shape[3]), run
        first += run.shape[3]


def write_dense(segment: Segment, result: Result) -> None:
    if segment.output is not None:
        for channels, run in destinations(segment, segment.output, result):
            channels.copy_(run)
    if segment.norm_gradient is not None and result.parameter_sums is not None:
        segment.norm_gradient.parameter_sums.zero_()[0].copy_(result.parameter_sums)
