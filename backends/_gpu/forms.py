"""The two forms of the kernels: compiled for each kind of job at run time, or built once in a general form."""

import contextlib
import ctypes
import functools
import hashlib
from abc import ABC, abstractmethod
from pathlib import Path

import torch

from .._abi.index_jobs import KINDS
from .._abi.structs import SHARED_HEADERS, Struct, initializer
from .._build.build import Toolchain, load_extension
from .._build.cache_files import cache_folder, publish, read_published
from .._torch.threads import in_new_threads
from .driver import Driver, address_of
from .runtime_compiler import RuntimeCompiler

SOURCES = Path(__file__).parent / "csrc"
_DEVICE_HEADERS = SHARED_HEADERS + sorted([*SOURCES.glob("device/*.h"), *SOURCES.glob("device/*.cuh")])
INDEX_SOURCE = '#include "index_kernels.cuh"\n'
INDEX_KERNEL_NAMES = [f"rope_{kind.__name__.lower()}_kernel" for kind in KINDS]


class Form(ABC):
    name: str
    functions: Struct

    @abstractmethod
    def kernels(self, tilings: list[Struct]) -> list[int | None]:
        """A kernel for each tiling, as `functions` launch it."""

    @abstractmethod
    def index_kernels(self) -> list[int | None]:
        """A kernel for each of the `KINDS` of index job."""

    @abstractmethod
    def describe(self, status: int) -> str:
        """Why a launch failed."""


class SpecializedForm(Form):
    def __init__(self, driver: Driver, compiler: RuntimeCompiler) -> None:
        self._driver, self._compiler = driver, compiler
        self.name, self.functions = f"kernels compiled for each job by {compiler.name}", driver.functions()

    def kernels(self, tilings: list[Struct]) -> list[int | None]:
        images = in_new_threads(*(functools.partial(compiled, self._compiler, tiling) for tiling in tilings))
        return list(map(self._driver.load_kernel, images, map(kernel_name, tilings)))

    def index_kernels(self) -> list[int | None]:
        image = compiled_source(self._compiler, INDEX_SOURCE)
        return [self._driver.load_kernel(image, name) for name in INDEX_KERNEL_NAMES]

    def describe(self, status: int) -> str:
        return self._driver.describe(status)


def kernel_name(tiling: Struct) -> str:
    kernel = "norm_backward" if tiling.is_norm_backward else "reading" if tiling.reads_cache else "rope"
    return f"{kernel}_kernel_{tiling.chunk}"


def specialized_source(tiling: Struct) -> str:
    header, function = "kernel.cuh", f"serve<{tiling.chunk}>"
    if tiling.is_norm_backward:
        header, function = "norm_backward.cuh", f"(serve_norm_backward<{tiling.chunk}, {tiling.block_threads}>)"
    elif tiling.reads_cache:
        header, function = "reading.cuh", f"serve_reading<{tiling.chunk}>"
    kernel = f"ROPE_KERNEL({kernel_name(tiling)}, {tiling.block_threads}, {function}, {initializer(tiling)})"
    return f'#include "specialized.cuh"\n#include "{header}"\n{kernel}\n'


def compiled(compiler: RuntimeCompiler, tiling: Struct) -> bytes:
    return compiled_source(compiler, specialized_source(tiling))


def compiled_source(compiler: RuntimeCompiler, source: str) -> bytes:
    """Processes that race compile the same bytes, so there is no lock."""
    facts = source, _headers(), compiler.name, compiler.options, torch.version.cuda, torch.version.hip
    path = cache_folder() / "kernels" / hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
    if (image := read_published(path)) is None:
        image = compiler.compile(source, _headers())
        with contextlib.suppress(OSError):  # without a writable cache, each process compiles for itself
            path.parent.mkdir(parents=True, exist_ok=True)
            publish(path, image)
    return image


@functools.cache
def _headers() -> dict[str, str]:
    return {path.name: path.read_text(encoding="utf-8") for path in _DEVICE_HEADERS}


class GeneralForm(Form):
    def __init__(self, driver: Driver, toolchain: Toolchain) -> None:
        sources = [*_DEVICE_HEADERS, SOURCES / "device" / "general.cu", SOURCES / "host" / "general.cpp"]
        self._library = _general_library(toolchain, tuple(sources))
        self.name, self.functions = f"general kernels built by {toolchain.compiler}", driver.functions()
        self.functions.launch, self.functions.launch_with_pdl = address_of(self._library.rope_general_launch), None

    def kernels(self, tilings: list[Struct]) -> list[int | None]:
        return [self._library.rope_general_kernel(ctypes.byref(tiling)) for tiling in tilings]

    def index_kernels(self) -> list[int | None]:
        return [self._library.rope_general_index_kernel(place) for place in range(len(KINDS))]

    def describe(self, status: int) -> str:
        return str(self._library.rope_general_error(status).decode())


@functools.cache  # one build serves every GPU
def _general_library(toolchain: Toolchain, sources: tuple[Path, ...]) -> ctypes.CDLL:
    library = ctypes.CDLL(load_extension(toolchain, list(sources)).__file__)
    library.rope_general_kernel.restype = library.rope_general_index_kernel.restype = ctypes.c_void_p
    library.rope_general_error.restype = ctypes.c_char_p
    return library
