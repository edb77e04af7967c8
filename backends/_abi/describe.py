"""Puts a job into the two structs of `job.h`."""

import ctypes
from collections.abc import Sequence

import torch
from torch import Tensor

from ..job import (
    ABSENT,
    DITHERED,
    ROWS,
    ComputedAngles,
    Job,
    Norm,
    NormGradient,
    Operand,
    Rotation,
    Segment,
    Sink,
    Source,
    channels_per_element,
    heads_per_scale,
    parameter_strides,
)
from .places import Places
from .structs import CONSTANTS, DTYPES, Kind, Struct, UnboundJob

_VECTOR_BYTES = CONSTANTS["kVectorBytes"]
_MAX_COUNT, _MAX_WIDTH = 2**31 - 1, 2**24
_CODES = {
    torch.float32: DTYPES["kFloat32"],
    torch.float16: DTYPES["kFloat16"],
    torch.bfloat16: DTYPES["kBFloat16"],
    torch.float8_e4m3fn: DTYPES["kE4M3"],
    torch.float8_e4m3fnuz: DTYPES["kE4M3Fnuz"],
    torch.float8_e5m2: DTYPES["kE5M2"],
    torch.int8: DTYPES["kInt8"],
    torch.float4_e2m1fn_x2: DTYPES["kE2M1"],
    torch.float8_e8m0fnu: DTYPES["kE8M0"],
}
ELEMENT_BYTES = {code: dtype.itemsize for dtype, code in _CODES.items()}


def exceeded_count(job: Job) -> str | None:
    """The kernels count in 32 bits, and turn those counts into 64-bit offsets."""
    tokens = job.batch * job.sequence * (2 if job.is_norm_backward else 1)  # its groups run past the last token
    if max(tokens, job.slot_count, 0 if job.rotation is None else job.rotation.rows) > _MAX_COUNT:
        return "the tokens, the slots or the table's rows number 2^31 or more"
    lists = () if (table := job.page_table) is None else (table.pages, table.starts)
    if any(tensor.stride(0) * tensor.element_size() > _MAX_COUNT for tensor in lists):
        return "the entries of a page table's list lie 2 GiB or more apart"
    for segment in job.segments:
        if max(segment.heads, segment.source.operand.size(2), _joint_width(segment)) > _MAX_WIDTH:
            return f"it takes at most {_MAX_WIDTH} channels in one token"
    return None


def _joint_width(segment: Segment) -> int:
    """The channels that are counted from one origin: a head's, or all those that a norm's sums cover."""
    return segment.width * (1 if segment.norm is None else segment.norm.summed_rows(segment.heads, segment.width))


def kind_of(job: Job) -> Struct:
    """What the job's kernels are compiled for. Nothing in it follows the token count, an address or a stride."""
    kind, rotation = Kind(), job.rotation
    kind.dtype, kind.is_norm_backward, kind.segment_count = _CODES[job.dtype], job.is_norm_backward, len(job.segments)
    kind.has_batch = job.has_batch
    if job.source_slots is not None:
        kind.reads_cache, kind.source_slot_bytes = True, job.source_slots.tensor.element_size()
    kind.slot_bytes = 0 if job.slots is None else job.slots.tensor.element_size()
    kind.reserved_slot = -1 if job.slots is None or job.slots.reserved_slot is None else job.slots.reserved_slot
    if (table := job.page_table) is not None:
        kind.request_bytes = table.requests.tensor.element_size()
        kind.page_bytes, kind.start_bytes = table.pages.element_size(), table.starts.element_size()
    if rotation is not None:
        _set_rotation(kind, rotation)

    # A segment without a parameter takes another's dtype. A member that all segments share is a constant.
    parameters = [tensor for segment in job.segments if segment.norm for tensor in segment.norm.parameters]
    parameter_dtype = parameters[0].dtype if parameters else job.dtype
    for shape in kind.segments:
        shape.heads_per_team = shape.output.heads_per_scale = shape.cache.heads_per_scale = 1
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
        shape.keeps_rest, shape.has_hadamard = job.keeps_rest(segment), job.transforms(segment)
        shape.has_factor = segment.factor is not None
        has_group_scales = any(sink.group_scales for sink in segment.sinks)
        shape.finds_scales = has_group_scales and not (job.reads_cache and segment.is_copy)
        shape.dithers = kind.is_shift and shape.rotary_width > 0 and segment.sinks[0].operand.tensor.dtype in DITHERED

    shapes, segments = kind.segments[: kind.segment_count], job.segments
    _set_formats([shape.output for shape in shapes], [job.sinks_of(segment)[0] for segment in segments], job.dtype)
    _set_formats([shape.cache for shape in shapes], [job.sinks_of(segment)[1] for segment in segments], job.dtype)
    if job.reads_cache:
        _set_formats([shape.source for shape in shapes], [segment.source for segment in segments], job.dtype)
    for shape in shapes:
        is_output = shape.output.has_group_scales or not shape.cache.group_width
        shape.group_width = shape.output.group_width if is_output else shape.cache.group_width
    return kind


def _set_rotation(kind: Struct, rotation: Rotation) -> None:
    angles = rotation.angles
    kind.pairs, kind.has_angles_by_head, kind.negates_sin = angles.pairs, angles.differ_by_head, rotation.negates_sin
    kind.reads_interleaved, kind.writes_interleaved = rotation.reads_interleaved, rotation.writes_interleaved
    kind.is_shift, kind.has_angles_by_channel = rotation.is_shift, rotation.is_by_channel
    kind.hadamard, kind.hadamard_first = rotation.hadamard, rotation.hadamard_first
    kind.hadamard_last = rotation.hadamard_last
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
    norm_kind.sums_weight, norm_kind.sums_bias = (parameter is not None for parameter in norm.learned)
    if norm.weight is not None:
        norm_kind.has_weight, norm_kind.weight_dtype = True, _CODES[norm.weight.dtype]
    if norm.bias is not None:
        norm_kind.has_bias, norm_kind.bias_dtype = True, _CODES[norm.bias.dtype]


def _set_formats(formats: list[Struct], ends: Sequence[Source | Sink | None], absent_dtype: torch.dtype) -> None:
    """What a segment lacks, it takes from another, so that the member is a constant."""
    present = [end for end in ends if end is not None]
    grouped = next((end for end in present if end.group_scales is not None), None)
    run_width = next((end.operand.run_width for end in present if end.operand.run_dim != ABSENT), 0)
    for form, end in zip(formats, ends, strict=True):
        like = end or next(iter(present), None)
        form.dtype = _CODES[absent_dtype if like is None else like.operand.tensor.dtype]
        form.is_by_slot, form.run_width, form.heads_per_scale = like is not None and like.by_slot, run_width, 1
        like = end if end is not None and end.group_scales is not None else grouped
        form.has_one_group = like is None or like.group_scales is None or like.group_scales.groups == 1
        if like is not None and (scales := like.group_scales) is not None:
            form.scales_dtype, form.power_of_two = _CODES[scales.operand.tensor.dtype], scales.power_of_two
            form.group_width = like.operand.width // scales.groups
        if end is not None:
            form.has_scale, form.has_group_scales = end.scale is not None, end.group_scales is not None
            form.has_runs, form.units = end.operand.run_dim != ABSENT, 1  # tiling.py counts the units
            form.heads_per_scale = heads_per_scale(end)


class Description:
    """Makes the job's `UnboundJob`, and finds how its tensors are aligned."""

    def __init__(self, job: Job) -> None:
        self._unbound: Struct = UnboundJob()
        self._page_table = job.page_table
        self._pointers: list[tuple[Struct, Tensor]] = []  # each struct with a pointer, and the tensor that it is within
        self.widest_chunk = _VECTOR_BYTES  # the most channels that every tensor can move in one aligned access
        struct, rotation = self._unbound.job, job.rotation
        struct.tokens = job.batch * job.sequence
        _set_divisor(struct.sequence_length, job.sequence)
        if job.cache is not None:
            for slots_struct, slots in ((struct.slots, job.slots), (struct.source_slots, job.source_slots)):
                if slots is not None:
                    self._set_indices(slots_struct, slots)
            struct.slot_count = job.slot_count
            _set_divisor(struct.page_size, job.cache.size(1))
        if (table := job.page_table) is not None:
            self._set_indices(struct.page_table.requests, table.requests)
            for listed, tensor in ((struct.page_table.pages, table.pages), (struct.page_table.starts, table.starts)):
                listed.stride, listed.length = tensor.stride(0) * tensor.element_size(), min(len(tensor), _MAX_COUNT)
                self._point(listed, tensor)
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
        for segment_struct, codings, segment in zip(struct.segments, struct.codings, job.segments, strict=False):
            self._set_segment(segment_struct, segment, struct.tokens, job.sinks_of(segment)[1])
            self._set_codings(codings, segment.source, *job.sinks_of(segment))
            if segment.factor is not None:
                self._set_indices(struct.factor, segment.factor)
        for gradients, segment in zip(struct.gradients, job.segments, strict=False):
            if segment.norm_gradient is not None:
                self._set_gradients(gradients, segment.norm_gradient)
        if job.is_move:
            struct.layers.stride = len(job.segments) * 3 * torch.int64.itemsize

    def unbound(self, places: Places) -> Struct:
        """Call it once."""
        unbound = self._unbound
        arguments = [(struct, *places[tensor]) for struct, tensor in self._pointers]
        if unbound.job.layers.stride:
            arguments.append((unbound.job.layers, places.layer_table, 0))
        unbound.relocation_count = len(arguments)
        for index, (struct, argument, offset) in enumerate(arguments):
            struct.data = (struct.data or 0) + offset
            pointer = ctypes.addressof(struct) + type(struct).data.offset
            unbound.relocations[index] = pointer - ctypes.addressof(unbound.job), argument
        if (table := self._page_table) is not None:
            unbound.has_page_table = True
            unbound.pages_place, unbound.starts_place = places[table.pages].argument, places[table.starts].argument
        return unbound

    def _set_codings(self, struct: Struct, source: Source, output: Sink | None, cache: Sink | None) -> None:
        for coding, end in ((struct.source, source), (struct.output, output), (struct.cache, cache)):
            if end is not None and (scales := end.group_scales) is not None:
                self._set_strides(coding.group_scales, scales.operand)
                struct.min_scale = scales.min_scale
            if end is not None and (operand := end.operand).run_dim != ABSENT:
                coding.run = operand.tensor.stride(operand.run_dim) * operand.tensor.element_size()
                self._fit_chunk(operand.tensor, coding.run)
        if source.scale is not None:
            self._set_vector(struct.source_scale, source.scale)

    def _set_segment(self, struct: Struct, segment: Segment, tokens: int, cache: Sink | None) -> None:
        self._set_channels(struct.source, segment.source.operand)
        if segment.source.front is not None:
            self._set_channels(struct.second_input, segment.source.front)
        for codes, _, _ in segment.layers or ():
            self._fit_chunk(codes, codes.data_ptr())
        for sink in segment.sinks:
            sink_struct = struct.cache if sink is cache else struct.output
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
            struct.groups, struct.tokens_per_group = gradient.groups, -(-tokens // gradient.groups)
            if gradient.partial_sums is not None:
                self._set_vector(struct.partial_sums, gradient.partial_sums)

    def _set_gradients(self, struct: Struct, gradient: NormGradient) -> None:
        for own, tensor in ((struct.of_weight, gradient.of_weight), (struct.of_bias, gradient.of_bias)):
            if tensor is not None:
                own.length = tensor.numel()
                self._point(own, tensor)

    def _set_indices(self, struct: Struct, operand: Operand) -> None:
        itemsize = operand.tensor.element_size()
        struct.outer, struct.inner, struct.head = (operand.stride(axis) * itemsize for axis in range(3))
        self._point(struct, operand.tensor)

    def _set_strides(self, struct: Struct, operand: Operand) -> None:
        self._set_indices(struct, operand)
        struct.channel = operand.tensor.stride(-1) * operand.tensor.element_size()

    def _set_channels(self, struct: Struct, operand: Operand) -> None:
        self._set_strides(struct, operand)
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
        self._pointers.append((struct, tensor))

    def _fit_chunk(self, tensor: Tensor, byte_offsets: int) -> None:
        """`byte_offsets` is the bitwise or of the tensor's address and of its strides between runs of channels."""
        if tensor.stride(-1) != 1:
            self.widest_chunk = 1
        elif byte_offsets % _VECTOR_BYTES:
            alignment = byte_offsets & -byte_offsets
            channels = alignment * channels_per_element(tensor.dtype) // tensor.element_size()
            self.widest_chunk = min(self.widest_chunk, max(1, channels))


def _set_divisor(struct: Struct, value: int) -> None:
    shift = (value - 1).bit_length()
    struct.value, struct.multiplier, struct.shift = value, (((1 << shift) - value) << 32) // value + 1, shift
