"""Every use of Triton beyond its kernel language. These names are private, and change between its releases."""

import atexit
import contextlib
import copy
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import triton
from triton.compiler import ASTSource
from triton.runtime.cache import FileCacheManager

from .._build.cache_files import cache_folder, checksum
from .._build.compilers import overriding, plain_compilers
from .._build.plain_paths import temporary_folder

Result = TypeVar("Result")
# From the path of an argument through the nested tuples to a number that divides it.
Divisors = dict[tuple[int, ...], int]


def is_interpreted(kernel: object) -> bool:
    """Triton reads TRITON_INTERPRET when a kernel is defined."""
    return not isinstance(kernel, triton.JITFunction)


def current_target() -> Any:
    """The current GPU's `backend`, `arch` and `warp_size`."""
    return _with_a_cache(lambda: triton.runtime.driver.active.get_current_target())  # the driver compiles a module


def compile_for(
    target: Any,
    kernel: Any,
    signature: dict[str, Any],
    constants: dict[str, Any],
    divisors: Divisors,
    options: dict[str, Any],
) -> Any:
    attributes = {path: [["tt.divisibility", divisor]] for path, divisor in divisors.items()}
    return _with_a_cache(lambda: triton.compile(ASTSource(kernel, signature, constants, attributes), target, options))


def load(compiled: Any) -> Callable[..., None]:
    """Loads a kernel on the current device. The result takes a count of programs, a raw stream, and the arguments.

    `compiled[grid]` would take longer than the launch itself to find all this again.
    """

    def loaded_copy() -> tuple[Any, Any]:
        fresh = copy.copy(compiled)  # a kernel that failed to load would pass for loaded at the next attempt
        return fresh, fresh.run

    loaded, run = _with_a_cache(loaded_copy)
    metadata = loaded.packed_metadata
    atexit.register(setattr, loaded, "module", None)  # or its destructor runs after Triton is gone, and complains

    def launch(count: int, stream: int, *arguments: object) -> None:
        # This closure must hold `loaded`: from Triton 3.8 on, dropping it unloads the kernel.
        run(count, 1, 1, stream, loaded.function, metadata, None, None, None, *arguments)

    return launch


class _CheckedCache(FileCacheManager):  # type: ignore[misc]
    """Treats a damaged file as missing. Triton would load it, and a truncated library kills the process."""

    def put(self, data: object, filename: str, binary: bool = True) -> str:
        path: str = super().put(data, filename, binary)
        super().put(checksum(Path(path).read_bytes()), f"{filename}.crc")
        return path

    def has_file(self, filename: str) -> bool:
        return _is_whole(self._make_path(filename))

    def get_group(self, filename: str) -> dict[str, str] | None:
        group: dict[str, str] | None = super().get_group(filename)
        return group if group and all(map(_is_whole, group.values())) else None


def _is_whole(path: str) -> bool:
    try:
        return checksum(Path(path).read_bytes()) == Path(f"{path}.crc").read_bytes()
    except OSError:
        return False


def _with_a_cache(build: Callable[[], Result]) -> Result:
    """Triton cannot build without a cache. If ours is unwritable or full, it gets one for this build alone."""
    try:
        with _our_settings(os.environ.get("TRITON_CACHE_DIR") or str(cache_folder() / "triton")):
            return build()
    except Exception:  # a full disk, or a compiler that a signal ended, is reported in many ways
        with tempfile.TemporaryDirectory(dir=temporary_folder()) as scratch, _our_settings(scratch):
            return build()


@contextlib.contextmanager
def _our_settings(cache: str) -> Iterator[None]:
    with triton.knobs.cache.scope(), overriding(os.environ, plain_compilers()):
        triton.knobs.cache.dir = cache
        if triton.knobs.cache.manager_class is None:
            triton.knobs.cache.manager_class = _CheckedCache
        yield
