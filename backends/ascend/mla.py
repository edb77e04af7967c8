"""The vendor's one op for MLA's latent and k_pe: it normalises the first, rotates the second, and stores both."""

import torch
from torch import Tensor

from .._reference.steps import Result
from .._reference.writing import write_dense
from ..job import Job, Segment
from .operands import Operands
from .vendor import Chip, VendorOp, concatenated

LATENT_WIDTH, ROPE_WIDTH = 512, 64


class NormRopeCache(VendorOp):
    """It overwrites both caches, though its schema does not say so."""

    name = "npu_kv_rmsnorm_rope_cache"
    chips = (Chip.A2_OR_A3,)

    def segments_of(self, job: Job) -> tuple[Segment, Segment] | None:
        """The latent's and k_pe's, if the op takes them. Call it for a job that `npu_interleave_rope` rotates."""
        by_width = {segment.width: segment for segment in job.segments if segment.cache is not None}
        if self.absence(job.dtype) or by_width.keys() != {LATENT_WIDTH, ROPE_WIDTH}:
            return None
        latent, k_pe = by_width[LATENT_WIDTH], by_width[ROPE_WIDTH]
        norm, caches = latent.norm, _caches(latent, k_pe)
        if norm is None or norm.weight is None or norm.weight.dtype != job.dtype or norm.weight_offset:
            return None
        fits = (
            norm.bias is None
            and not norm.centered
            and (latent.heads, latent.rotary_offset, latent.output) == (1, None, None)
            and (k_pe.heads, k_pe.rotary_offset, k_pe.norm) == (1, 0, None)
            and all(cache.ndim == 4 and cache.is_contiguous() and cache.shape[1] % 16 == 0 for cache in caches)
            and job.batch * job.sequence <= job.slot_count
        )
        return (latent, k_pe) if fits else None

    def write(self, operands: Operands, latent: Segment, k_pe: Segment, slots: Tensor) -> None:
        job, norm = operands.job, latent.norm
        assert norm is not None and norm.weight is not None
        parts = [segment.source.operand.view(segment.width) for segment in (latent, k_pe)]
        # The tokens are one sequence, since the op wants a page for each sequence.
        kv = concatenated(parts, 3, job.dtype).view(1, 1, len(slots), -1)
        cos, sin = operands.full_width(job.dtype).view(2, 1, 1, -1, ROPE_WIDTH)
        arguments = kv, norm.weight.flatten().contiguous(), cos, sin, slots.to(torch.int64), *_caches(k_pe, latent)
        options = {"epsilon": norm.eps, "cache_mode": "PA", "is_output_kv": k_pe.output is not None}
        rotated = self.vendor.ops.npu_kv_rmsnorm_rope_cache(*arguments, **options)[2].view(parts[1].shape)
        write_dense(job, k_pe, Result([rotated[..., :0], rotated, rotated[..., :0]]))


def _caches(*segments: Segment) -> list[Tensor]:
    return [segment.cache.operand.element_view() for segment in segments if segment.cache is not None]
