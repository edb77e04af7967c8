"""Writes the reference's results to a segment's dense sink."""

from ..job import Job, Segment, Sink
from .codes import LARGEST_CODES
from .quantization import Stored, encoded
from .steps import Result


def write_dense(job: Job, segment: Segment, result: Result) -> None:
    output = segment.output
    if output is not None and output.operand.tensor.dtype in LARGEST_CODES:
        write_stored(output, encoded(result.runs, output))
    elif output is not None:
        channels, first = output.operand.view(segment.width), 0
        for place, run in enumerate(result.runs):
            if run.shape[3] and (place == 1 or not job.keeps_rest(segment)):
                channels.narrow(3, first, run.shape[3]).copy_(run)
            first += run.shape[3]
    for target, gradient in zip(segment.parameter_gradients, result.parameter_gradients, strict=True):
        target.copy_(gradient)


def write_stored(sink: Sink, stored: Stored) -> None:
    sink.operand.element_view().copy_(stored.elements)
    if sink.group_scales is not None and stored.scales is not None:
        sink.group_scales.operand.element_view().copy_(stored.scales)
