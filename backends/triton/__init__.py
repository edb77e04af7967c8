"""The `triton` backend, for NVIDIA and AMD GPUs. It needs no CUDA or ROCm toolkit."""

import functools
from typing import TYPE_CHECKING

import torch
from torch.torch_version import TorchVersion

from .. import features
from .._abi import layers
from .._abi.places import Places
from .._build.starts import Starts
from .._replay.plans import remember
from .._replay.python import replayer_of
from ..base import Backend, CallKey, Prepared, Replayer
from ..faults import KernelFlags
from ..index_jobs import IndexLauncher
from ..job import Job
from .replay import in_python, launch_parts, load_extension
from .tiling import program_count, token_block_size, whole_head_columns

if TYPE_CHECKING:
    from .launcher import TritonLauncher

_OLDEST_TRITON = "3.5"
# The kernel counts in 32 bits, and one program holds all of a head's rotating channels.
_MAX_COUNT = 2**31 - 1
_MAX_TOKENS = 2**29  # tiles run past the last token
_MAX_HEADS = 2**15
_MAX_ROTARY_DIM = 2**13
_MAX_NORM_WIDTH = 2**14  # its backward pass holds a whole head, as `heads.py` does
_MAX_TOKEN_BLOCK = 2**16  # a norm across heads holds a whole token
_MAX_ELEMENTS = 2**34  # keeps the grid within AMD's 2^32 threads


class TritonBackend(Backend):
    serves = features.COMMON

    def __init__(self) -> None:
        self._starts = Starts(self._start, (Exception,))  # a broken Triton fails in many ways
        self._launchers = self._starts.started
        self._index_launchers: dict[torch.device, IndexLauncher] = {}

    def unavailable(self, device: torch.device) -> str | None:
        if device.type == "cuda" and not torch.cuda.is_available():
            return "PyTorch finds no GPU"
        return self._starts.failure(device)

    def _start(self, device: torch.device) -> "TritonLauncher":
        try:
            import triton
        except ImportError as error:
            raise RuntimeError(f"Triton cannot be imported ({error}); pip install triton") from error
        if TorchVersion(triton.__version__) < _OLDEST_TRITON:
            raise RuntimeError(f"it needs Triton {_OLDEST_TRITON} or later, and this is {triton.__version__}")
        from . import launcher

        if device.type != "cuda" and not (launcher.INTERPRETED and device.type == "cpu"):
            raise RuntimeError(f"it needs an NVIDIA or AMD GPU, or TRITON_INTERPRET=1, and the device is {device}")
        try:
            started = launcher.TritonLauncher(device, self.flags.memory)
        except Exception as error:  # no C compiler, no driver, or a release whose launcher has changed
            raise RuntimeError(f"Triton {triton.__version__} cannot launch a kernel here: {error!r}") from error
        if not launcher.INTERPRETED:
            load_extension()  # here, so that `warmup` builds it
        return started

    @functools.cached_property
    def flags(self) -> KernelFlags:
        with torch.inference_mode(False):
            pins = torch.cuda.is_available()  # the interpreter may have no GPU
            words = torch.zeros(len(KernelFlags.FAULTS), dtype=torch.int32, device="cpu", pin_memory=pins)
        return KernelFlags(words.data_ptr(), self._launchers, words)

    def exceeded_limit(self, job: Job) -> str | None:
        if reason := _too_large(job):
            return reason
        from .launcher import VariantError

        try:
            if job.segments:
                self._launchers[job.device].load(job)
        except VariantError as error:
            return str(error)
        return None

    def run(self, job: Job) -> None:
        tiling, arguments, launch = self._launchers[job.device].load(job)
        if (table := layers.table_of(job)) is not None:
            arguments = arguments._replace(slots=arguments.slots._replace(layers=table))
        with torch.cuda.device(job.device if job.device.type == "cuda" else -1):
            launch(program_count(tiling, arguments), *arguments)
        torch.autograd.graph.increment_version(job.written())

    def remember(self, call: CallKey, prepared: Prepared) -> Replayer | None:
        from .launcher import INTERPRETED

        if INTERPRETED:  # it takes tensors, not addresses
            return None
        extension = load_extension()

        def parts(job: Job, places: Places) -> object:
            tiling, _, launch = self._launchers[job.device].load(job)
            made = launch_parts(job, places, tiling, launch, self.flags)
            return in_python(job.device, *made) if extension is None else made

        return remember(extension or replayer_of(self), call, prepared, parts)

    def index_launcher(self, device: torch.device) -> IndexLauncher:
        if device not in self._index_launchers:
            from .index_launcher import TritonIndexLauncher

            self._index_launchers.setdefault(device, TritonIndexLauncher(device))
        return self._index_launchers[device]


def _too_large(job: Job) -> str | None:
    tokens = job.batch * job.sequence
    if tokens > _MAX_TOKENS or max(job.slot_count, 0 if job.rotation is None else job.rotation.rows) > _MAX_COUNT:
        return "it takes at most 2^29 tokens, and fewer than 2^31 slots and table rows"
    if job.rotation is not None and job.rotation.width > _MAX_ROTARY_DIM:
        return f"it rotates at most {_MAX_ROTARY_DIM} channels"
    if any(segment.norm is not None and segment.width > _MAX_NORM_WIDTH for segment in job.segments):
        return f"it normalises heads of at most {_MAX_NORM_WIDTH} channels"
    if any(token_block_size(segment) > _MAX_TOKEN_BLOCK for segment in job.segments):
        return f"it normalises at most {_MAX_TOKEN_BLOCK} channels across heads, counting both in powers of two"
    if any(whole_head_columns(job, segment) > _MAX_NORM_WIDTH for segment in job.segments):
        return f"it reads a cache, or stores this format, for heads of at most {_MAX_NORM_WIDTH} channels"
    if any(segment.heads > _MAX_HEADS for segment in job.segments):
        return f"it takes at most {_MAX_HEADS} heads"
    if tokens * sum(segment.heads * segment.width for segment in job.segments) > _MAX_ELEMENTS:
        return "it takes at most 2^34 elements in one call"
    return None


backend = TritonBackend()
