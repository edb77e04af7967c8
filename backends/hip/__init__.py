"""The `hip` backend: the `cuda` backend's sources, hipified and built on first use."""

import torch

from ..cuda.native import NativeBackend
from ..job import Job
from .toolchain import hipcc_toolchain

# HIP limits the threads along a grid's axis to 2^32, where CUDA limits the blocks. A row of the
# grid is a tile of at least 16 tokens, and of more once the tokens would need over 65535 rows.
_MAX_TILE_ELEMENTS = 2**30


class HipBackend(NativeBackend):
    def unavailable(self, device: torch.device) -> str | None:
        if device.type != "cuda" or torch.version.hip is None:
            return f"it needs an AMD GPU and a ROCm build of torch; this is torch {torch.__version__} on {device}"
        if not torch.cuda.is_available():
            return "PyTorch finds no AMD GPU"
        return super().unavailable(device)

    def declines(self, job: Job) -> str | None:
        tile_tokens = max(16, -(-job.batch * job.sequence // 65535))
        if tile_tokens * sum(segment.heads * segment.width for segment in job.segments) > _MAX_TILE_ELEMENTS:
            return "its tokens are too wide for one HIP launch"
        return super().declines(job)


backend = HipBackend(hipcc_toolchain)
