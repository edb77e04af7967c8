"""Writes the reference's results to a segment's dense sink."""

from collections.abc import Sequence

from torch import Tensor

from ..job import Job, Segment, Sink
from .codes import LARGEST_CODES
from .quantization import Stored, encoded
from .steps import Result


def write_dense(job: Job, segment: Segment, result: Result, placed: Sequence[Tensor | None] = ()) -> list[Tensor]:
    """Returns the runs for the segment's cache. A run that is among `placed` lies in the output already."""
    output, runs = segment.output, result.runs
    if output is not None and output.operand.tensor.dtype in LARGEST_CODES:
        write_stored(output, encoded(runs, output))
    elif output is not None:
        channels, first = output.operand.view(segment.width), 0
        for place, run in enumerate(runs):
            width = run.shape[3]
            if width and (place == 1 or not job.keeps_rest(segment)) and not any(run is own for own in placed):
                (channels if width == segment.width else channels.narrow(3, first, width)).copy_(run)
            first += width
        is_ready = any(run.shape[3] == segment.width and run.dtype == channels.dtype for run in runs)
        if not is_ready and (cache := segment.cache) is not None and cache.operand.tensor.dtype == channels.dtype:
            runs = [channels]  # the output has joined and rounded them
    for target, gradient in zip(segment.parameter_gradients, result.parameter_gradients, strict=True):
        target.copy_(gradient)
    return runs


def write_stored(sink: Sink, stored: Stored) -> None:
    sink.operand.element_view().copy_(stored.elements)
    if sink.group_scales is not None and stored.scales is not None:
        sink.group_scales.operand.element_view().copy_(stored.scales)
