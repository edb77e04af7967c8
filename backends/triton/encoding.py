"""What a kernel is compiled to know of one tensor's format."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .._reference.codes import FORMATS, LARGEST_CODES, Format
from .._reference.shifts import CODE_LIMITS
from ..job import ABSENT, DITHERED, Sink, Source, channels_per_element, heads_per_scale
from . import ptx

VECTOR_BYTES = 16


@dataclass(frozen=True)
class Encoding:
    """How a source or a sink holds its values. The defaults are for one that is absent."""

    by_slot: bool = False
    element_bytes: int = 0
    alignment: int = 0
    per_element: int = 1  # channels
    run_elements: int = 0  # those that lie together in a 5-D cache
    is_quantized: bool = False
    is_int8: bool = False
    minifloat: Format | None = None
    largest_code: float = 0.0
    code_limit: float = 0.0
    is_dithered: bool = False  # by a shift
    dropped_bits: int = 0
    conversion: str = ""  # these two are from `ptx.py`, if the chip has instructions for the format
    decoding: str = ""
    takes_whole_heads: bool = False  # a sink that `scales.py` writes
    has_scale: bool = False
    heads_per_scale: int = 1
    has_group_scales: bool = False
    scale_bytes: int = 0
    has_e8m0_scales: bool = False
    of_scales: "Encoding | None" = None  # if they are e4m3
    power_of_two: bool = False

    @property
    def has_conversion(self) -> bool:
        return bool(self.conversion)

    @property
    def has_decoding(self) -> bool:
        return bool(self.decoding)

    @property
    def scale_load(self) -> str:
        return ptx.masked_load(self.scale_bytes)

    @property
    def scale_store(self) -> str:
        return ptx.masked_store(self.scale_bytes)

    @property
    def has_e4m3_scales(self) -> bool:
        return self.of_scales is not None


def alignment_bytes(data: Tensor) -> int:
    """A quantised tensor gets half as many bytes as the vector that was read."""
    return VECTOR_BYTES // 2 if data.element_size() == 1 else VECTOR_BYTES


def needs_whole_heads(end: Source | Sink) -> bool:
    is_packed = channels_per_element(end.operand.tensor.dtype) > 1
    return end.group_scales is not None or is_packed or end.operand.run_dim != ABSENT


def _of_e4m3(capability: int) -> Encoding:
    e4m3 = torch.float8_e4m3fn
    conversion, decoding = ptx.conversion(e4m3, capability), ptx.decoding(e4m3, capability)
    return Encoding(minifloat=FORMATS[e4m3], conversion=conversion, decoding=decoding)


def encoding_of(end: Source | Sink | None, capability: int, is_transformed: bool = False) -> Encoding:
    if end is None:
        return Encoding()
    tensor, scales = end.operand.tensor, end.group_scales
    scales_dtype = None if scales is None else scales.operand.tensor.dtype
    return Encoding(
        end.by_slot,
        tensor.element_size(),
        alignment_bytes(tensor),
        channels_per_element(tensor.dtype),
        run_elements=0 if end.operand.run_dim == ABSENT else tensor.shape[-1],
        is_quantized=tensor.dtype in LARGEST_CODES,
        is_int8=tensor.dtype == torch.int8,
        minifloat=FORMATS.get(tensor.dtype),
        largest_code=LARGEST_CODES.get(tensor.dtype, 0.0),
        code_limit=CODE_LIMITS.get(tensor.dtype, 0.0),
        is_dithered=tensor.dtype in DITHERED,
        dropped_bits=DITHERED.get(tensor.dtype, 0),
        conversion=ptx.conversion(tensor.dtype, capability),
        decoding=ptx.decoding(tensor.dtype, capability),
        takes_whole_heads=is_transformed or needs_whole_heads(end),
        has_scale=end.scale is not None,
        heads_per_scale=heads_per_scale(end),
        has_group_scales=scales is not None,
        scale_bytes=0 if scales_dtype is None else scales_dtype.itemsize,
        has_e8m0_scales=scales_dtype == torch.float8_e8m0fnu,
        of_scales=_of_e4m3(capability) if scales_dtype == torch.float8_e4m3fn else None,
        power_of_two=scales is not None and scales.power_of_two,
    )
