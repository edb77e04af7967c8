"""What a job needs of a backend, by name. A backend lists the names that it serves, and declines the others.

| name | the job has |
|---|---|
| "Segment.norm" | that field of `job.py`, with a value other than its default |
| "float64 tensors" | a tensor of that dtype |
| "float16 caches", "float16 outputs" | a sink by slot, or a dense one, that converts to that dtype |
| "tensor subclasses", "lazily negated views" | a tensor whose memory does not simply hold its values |
| those of `_other_features` | something that no single field shows |
"""

import dataclasses
import functools
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from ._torch.internals import PLAIN_TENSORS
from .job import ComputedAngles, Job, fields_within

FP32_OR_NARROWER = torch.float16, torch.bfloat16, torch.float32
FP8 = torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2
CODES = *FP8, torch.int8, torch.float4_e2m1fn_x2
INDICES = torch.int32, torch.int64, torch.uint8


def features_of(job: Job) -> set[str]:
    features, dtypes = set(), set()
    for owner, name, value in fields_within(job):
        default = _defaults(owner).get(name, value)
        if value is not default and (default is None or value != default):
            features.add(f"{owner.__name__}.{name}")
        if isinstance(value, Tensor):
            dtypes.add(value.dtype)
            if type(value) not in PLAIN_TENSORS:
                features.add("tensor subclasses")
            if value.is_neg():
                features.add("lazily negated views")
    for segment in job.segments:
        for sink in segment.sinks:
            if (dtype := sink.operand.tensor.dtype) != job.dtype:
                features |= in_dtypes("caches" if sink.by_slot else "outputs", [dtype])
    return features | in_dtypes("tensors", dtypes) | set(_other_features(job))


def _other_features(job: Job) -> Iterator[str]:
    if len({segment.cache.operand.tensor.dtype for segment in job.segments if segment.cache is not None}) > 1:
        yield "caches of two dtypes"
    for segment in job.segments:
        if segment.norm is not None and segment.norm.weight is None:
            yield "norms without a weight"
        if segment.norm is not None and segment.norm.differs_by_head(segment.width):
            yield "norm weights for each head"
        if job.reads_cache and (segment.norm or segment.source.front or segment.source.sums_heads):
            yield "more than a rotation of what a cache holds"
        source = segment.source
        if not job.reads_cache and (source.by_slot or source.scale is not None or source.group_scales is not None):
            yield "scaled or paged sources without source slots"
    if job.rotation is not None and isinstance(job.rotation.angles, ComputedAngles):
        yield "computed angles"
    if job.rotation is not None and job.rotation.angles.differ_by_head:
        yield "angles for each head"


def in_dtypes(what: str, dtypes: Iterable[torch.dtype]) -> set[str]:
    return {f"{str(dtype).removeprefix('torch.')} {what}" for dtype in dtypes}


@functools.cache
def _defaults(cls: type) -> dict[str, object]:
    return {field.name: field.default for field in dataclasses.fields(cls) if field.default is not dataclasses.MISSING}


# Every backend serves these. Add a new feature to each backend's own list, once that backend has the code.
COMMON = frozenset(
    {
        "Job.rotation",
        "Job.slots",
        "Job.source_slots",
        "Norm.across_heads",
        "Norm.after_rotation",
        "Norm.bias",
        "Norm.centered",
        "Norm.frozen_bias",
        "Norm.frozen_weight",
        "Operand.first_channel",
        "Operand.page_table",
        "Operand.reserved_slot",
        "Operand.run_dim",
        "Rotation.axis_masks",
        "Rotation.hadamard",
        "Rotation.is_shift",
        "Segment.factor",
        "Segment.layers",
        "Segment.norm",
        "Segment.norm_gradient",
        "Segment.rotary_offset",
        "Sink.by_slot",
        "Sink.group_scales",
        "Sink.scale",
        "Source.by_slot",
        "Source.front",
        "Source.group_scales",
        "Source.scale",
        "Source.sums_heads",
        "StoredAngles.axes",
        "StoredAngles.by_channel",
        "angles for each head",
        "caches of two dtypes",
        "computed angles",
        "norm weights for each head",
        "norms without a weight",
    }
    | in_dtypes("tensors", (*FP32_OR_NARROWER, *CODES, torch.float8_e8m0fnu, *INDICES))
    | in_dtypes("caches", (*FP32_OR_NARROWER, *CODES))
    | in_dtypes("outputs", (*FP32_OR_NARROWER, *CODES))
)
