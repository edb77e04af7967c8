"""Puts a job into the two structs of `job.h`."""

import ctypes

import torch
from torch import Tensor

from ..job import ABSENT, ROWS, ComputedAngles, Job, Norm, Operand, Rotation, Segment, Sink, parameter_strides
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
        _set_rotation(kind, rotation)
        kind.needs_fp32_angles = kind.computes_angles and any(it.dtype == torch.float32 for it in job.written())

    # A segment without a cache or a parameter takes another's dtype. A dtype that all segments share is a constant.
    cache_dtype = job.dtype if job.cache is None else job.cache.tensor.dtype
    parameter_dtype = next((it.dtype for seg in job.segments if seg.norm for it in seg.norm.parameters), job.dtype)
    for shape in kind.segments:
        shape.heads_per_team = 1
    for shape, segment in zip(kind.segments, job.segments, strict=False):
        shape.heads, shape.width, shape.is_in_place = segment.heads, segment.width, segment.in_place
        shape.front_width = segment.source.front_width
        shape.summed_heads = segment.source.operand.size(2) if segment.source.sums_heads else 0
        if segment.norm is not None and segment.norm.across_heads:
            shape.heads_per_team = segment.heads
        if rotation is not None and segment.rotary_offset is not None:
            shape.rotary_offset, shape.rotary_width = segment.rotary_offset, rotation.width
        shape.norm.weight_dtype = shape.norm.bias_dtype = _CODES[parameter_dtype]
        if segment.norm is not None:
            _set_norm(shape.norm, segment.norm, segment.width)
        _set_format(shape.output, segment.output, job.dtype)
        _set_format(shape.cache, segment.cache, cache_dtype)
    return kind


def _set_rotation(kind: Struct, rotation: Rotation) -> None:
    angles = rotation.angles
    kind.pairs, kind.has_angles_by_head, kind.negates_sin = angles.pairs, angles.differ_by_head, rotation.negates_sin
    kind.reads_interleaved, kind.writes_interleaved = rotation.reads_interleaved, rotation.writes_interleaved
    kind.position_axes = 1 if rotation.axis_masks is None else len(rotation.axis_masks)
    if isinstance(rotation.positions, Operand):
        kind.position_bytes = rotation.positions.tensor.element_size()
    if isinstance(angles, ComputedAngles):
        kind.computes_angles, kind.has_float_positions = True, rotation.has_float_positions
        kind.has_amplitude = angles.amplitude != 1
    else:
        kind.table_dtype = _CODES[angles.cos.dtype]


def _set_norm(norm_kind: Struct, norm: Norm, width: int) -> None:
    norm_kind.exists, norm_kind.differs_by_head = True, norm.differs_by_head(width)
    norm_kind.centered, norm_kind.after_rotation = norm.centered, norm.after_rotation
    if norm.weight is not None:
        norm_kind.has_weight, norm_kind.weight_dtype = True, _CODES[norm.weight.dtype]
    if norm.bias is not None:
        norm_kind.has_bias, norm_kind.bias_dtype = True, _CODES[norm.bias.dtype]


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
            if isinstance(angles := rotation.angles, ComputedAngles):
                for row, plane in enumerate((struct.cos, struct.sin)):
                    self._set_channels(plane, Operand(angles.turns, ROWS))
                    plane.data = row * plane.inner
                struct.amplitude = angles.amplitude
            else:
                self._set_channels(struct.cos, angles.operands[0])
                self._set_channels(struct.sin, angles.operands[1])
            if isinstance(rotation.positions, Operand):
                self._set_indices(struct.positions, rotation.positions)
            else:
                struct.first_position = rotation.positions
            if rotation.axis_masks is not None:
                self._set_channels(struct.axis_masks, Operand(rotation.axis_masks, ROWS))
        for segment_struct, segment in zip(struct.segments, job.segments, strict=False):
            self._set_segment(segment_struct, segment, struct.tokens)

    def _set_segment(self, struct: Struct, segment: Segment, tokens: int) -> None:
        self._set_channels(struct.source, segment.source.operand)
        if segment.source.front is not None:
            self._set_channels(struct.second_input, segment.source.front)
        for sink in segment.sinks:
            sink_struct = struct.cache if sink.by_slot else struct.output
            self._set_channels(sink_struct.operand, sink.operand)
            if sink.scale is not None:
                self._set_vector(sink_struct.scale, sink.scale)
        if (norm := segment.norm) is not None:
            for parameter_struct, parameter in ((struct.weight, norm.weight), (struct.bias, norm.bias)):
                if parameter is not None:
                    self._set_parameter(parameter_struct, parameter, segment.width)
            struct.eps, struct.weight_offset = norm.eps, norm.weight_offset
        if (gradient := segment.norm_gradient) is not None:
            self._set_channels(struct.second_input, gradient.input)
            self._set_vector(struct.parameter_sums, gradient.parameter_sums)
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

    def _set_parameter(self, struct: Struct, tensor: Tensor, width: int) -> None:
        struct.head, struct.channel = (stride * tensor.element_size() for stride in parameter_strides(tensor, width))
        self._point(struct, tensor)
        self._fit_chunk(tensor, tensor.data_ptr() | struct.head)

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
