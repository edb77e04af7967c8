"""Puts a job into the two structs of `job.h`."""

import ctypes

import torch
from torch import Tensor

from ..job import ABSENT, Job, Operand, Segment, Sink
from .structs import CONSTANTS, DTYPES, Kind, Launch, Struct

_VECTOR_BYTES = CONSTANTS["kVectorBytes"]
_CODES = {
    torch.float32: DTYPES["kFloat32"],
    torch.float16: DTYPES["kFloat16"],
    torch.bfloat16: DTYPES["kBFloat16"],
    torch.float8_e4m3fn: DTYPES["kE4M3"],
    torch.float8_e4m3fnuz: DTYPES["kE4M3Fnuz"],
    torch.float8_e5m2: DTYPES["kE5M2"],
}
ELEMENT_BYTES = {code: dtype.itemsize for dtype, code in _CODES.items()}


def kind_of(job: Job) -> Struct:
    """What the job's kernels are compiled for. Nothing in it follows the token count, an address or a stride."""
    kind, rotation = Kind(), job.rotation
    kind.dtype, kind.is_norm_backward, kind.segment_count = _CODES[job.dtype], job.is_norm_backward, len(job.segments)
    kind.has_batch = job.segments[0].source.operand.axes[0] != ABSENT
    kind.slot_bytes = 0 if job.slots is None else job.slots.tensor.element_size()
    if rotation is not None:
        kind.table_dtype, kind.negates_sin = _CODES[rotation.angles.cos.dtype], rotation.negates_sin
        kind.reads_interleaved, kind.writes_interleaved = rotation.reads_interleaved, rotation.writes_interleaved
        kind.position_axes = 1 if rotation.axis_masks is None else len(rotation.axis_masks)
        if isinstance(rotation.positions, Operand):
            kind.position_bytes = rotation.positions.tensor.element_size()

    # A segment without a cache or a norm takes another's dtype. A dtype that all segments share is a constant.
    cache_dtype = job.dtype if job.cache is None else job.cache.tensor.dtype
    weight_dtype = next((it.norm.weight.dtype for it in job.segments if it.norm is not None), job.dtype)
    for shape, segment in zip(kind.segments, job.segments, strict=False):
        shape.heads, shape.width, shape.is_in_place = segment.heads, segment.width, segment.in_place
        shape.summed_heads = segment.source.operand.size(2) if segment.source.sums_heads else 0
        if rotation is not None and segment.rotary_offset is not None:
            shape.rotary_offset, shape.rotary_width = segment.rotary_offset, rotation.width
        shape.has_norm = segment.norm is not None
        shape.weight_dtype = _CODES[weight_dtype if segment.norm is None else segment.norm.weight.dtype]
        _set_format(shape.output, segment.output, job.dtype)
        _set_format(shape.cache, segment.cache, cache_dtype)
    return kind


def _set_format(sink_kind: Struct, sink: Sink | None, absent_dtype: torch.dtype) -> None:
    sink_kind.dtype = _CODES[absent_dtype if sink is None else sink.operand.tensor.dtype]
    sink_kind.has_scale = sink is not None and sink.scale is not None
    sink_kind.units = sink is not None  # plan.py counts them


class Description:
    """A `Launch` that holds the job, but has no kernels and no relocations yet."""

    def __init__(self, job: Job) -> None:
        self.launch: Struct = Launch()
        self.pointers: list[tuple[int, Tensor]] = []  # each one's offset in the job, and the tensor that it is within
        self.widest_chunk = _VECTOR_BYTES  # the most channels that every tensor can move in one aligned access
        struct, rotation = self.launch.job, job.rotation
        struct.tokens = job.batch * job.sequence
        _set_divisor(struct.sequence_length, job.sequence)
        if job.slots is not None and job.cache is not None:
            self._set_indices(struct.slots, job.slots)
            struct.slot_count = job.slot_count
            _set_divisor(struct.page_size, job.cache.size(1))
        if rotation is not None:
            struct.table_rows = rotation.rows
            self._set_channels(struct.cos, rotation.angles.operands[0])
            self._set_channels(struct.sin, rotation.angles.operands[1])
            if isinstance(rotation.positions, Operand):
                self._set_indices(struct.positions, rotation.positions)
            else:
                struct.first_position = rotation.positions
            if rotation.axis_masks is not None:
                self._set_channels(struct.axis_masks, Operand(rotation.axis_masks, (ABSENT, 0, ABSENT)))
        for segment_struct, segment in zip(struct.segments, job.segments, strict=False):
            self._set_segment(segment_struct, segment, struct.tokens)

    def _set_segment(self, struct: Struct, segment: Segment, tokens: int) -> None:
        self._set_channels(struct.source, segment.source.operand)
        for sink in segment.sinks:
            sink_struct = struct.cache if sink.by_slot else struct.output
            self._set_channels(sink_struct.operand, sink.operand)
            if sink.scale is not None:
                self._set_vector(sink_struct.scale, sink.scale)
        if (norm := segment.norm) is not None:
            self._set_vector(struct.weight, norm.weight)
            self._fit_chunk(norm.weight, norm.weight.data_ptr())
            struct.eps, struct.weight_offset = norm.eps, norm.weight_offset
        if (gradient := segment.norm_gradient) is not None:
            self._set_channels(struct.norm_input, gradient.input)
            self._set_vector(struct.weight_sums, gradient.parameter_sums)
            struct.groups = len(gradient.parameter_sums)
            struct.tokens_per_group = -(-tokens // struct.groups)

    def _set_indices(self, struct: Struct, operand: Operand) -> None:
        itemsize = operand.tensor.element_size()
        struct.outer, struct.inner, struct.head = (operand.stride(axis) * itemsize for axis in range(3))
        self._point(struct, operand.tensor)

    def _set_channels(self, struct: Struct, operand: Operand) -> None:
        self._set_indices(struct, operand)
        struct.channel = operand.tensor.stride(-1) * operand.tensor.element_size()
        struct.data = first_byte = operand.first_channel * struct.channel
        start = operand.tensor.data_ptr() + first_byte
        self._fit_chunk(operand.tensor, start | struct.outer | struct.inner | struct.head)

    def _set_vector(self, struct: Struct, tensor: Tensor) -> None:
        struct.stride = tensor.stride(0) * tensor.element_size() if tensor.numel() > 1 else 0
        self._point(struct, tensor)

    def _point(self, struct: Struct, tensor: Tensor) -> None:
        offset = ctypes.addressof(struct) + type(struct).data.offset - ctypes.addressof(self.launch.job)
        self.pointers.append((offset, tensor))

    def _fit_chunk(self, tensor: Tensor, byte_offsets: int) -> None:
        """`byte_offsets` is the bitwise or of the tensor's address and of its strides between runs of channels."""
        if tensor.stride(-1) != 1:
            self.widest_chunk = 1
        elif byte_offsets % _VECTOR_BYTES:
            alignment = byte_offsets & -byte_offsets
            self.widest_chunk = min(self.widest_chunk, max(1, alignment // tensor.element_size()))


def _set_divisor(struct: Struct, value: int) -> None:
    shift = (value - 1).bit_length()
    struct.value, struct.multiplier, struct.shift = value, (((1 << shift) - value) << 32) // value + 1, shift
