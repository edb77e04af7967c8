"""Every use of Triton beyond its kernel language. These names are private, and change between its releases."""

import atexit
import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import triton
from triton.compiler import ASTSource
from triton.runtime.cache import FileCacheManager

from .._support.cache_files import cache_folder, checksum
from .._support.compilers import environment, plain_compilers

# From the path of an argument through the nested tuples to a number that divides it.
Divisors = dict[tuple[int, ...], int]


def is_interpreted(kernel: object) -> bool:
    """Triton reads TRITON_INTERPRET when a kernel is defined."""
    return not isinstance(kernel, triton.JITFunction)


def current_target() -> Any:
    """The current GPU's `backend`, `arch` and `warp_size`."""
    with _our_settings():  # the driver compiles a module of its own
        return triton.runtime.driver.active.get_current_target()


def compile_for(
    target: Any,
    kernel: Any,
    signature: dict[str, Any],
    constants: dict[str, Any],
    divisors: Divisors,
    options: dict[str, Any],
) -> Any:
    attributes = {path: [["tt.divisibility", divisor]] for path, divisor in divisors.items()}
    with _our_settings():
        return triton.compile(ASTSource(kernel, signature, constants, attributes), target, options)


def load(compiled: Any) -> Callable[..., None]:
    """Loads a kernel on the current device. The result takes a count of programs, a raw stream, and the arguments.

    `compiled[grid]` would take longer than the launch itself to find all this again.
    """
    with _our_settings():
        run = compiled.run
    metadata = compiled.packed_metadata
    atexit.register(setattr, compiled, "module", None)  # or its destructor runs after Triton is gone, and complains

    def launch(count: int, stream: int, *arguments: object) -> None:
        # This closure must hold `compiled`: from Triton 3.8 on, dropping it unloads the kernel.
        run(count, 1, 1, stream, compiled.function, metadata, None, None, None, *arguments)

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


@contextlib.contextmanager
def _our_settings() -> Iterator[None]:
    with triton.knobs.cache.scope(), environment(plain_compilers()):
        if "TRITON_CACHE_DIR" not in os.environ:
            triton.knobs.cache.dir = str(cache_folder() / "triton")
        if triton.knobs.cache.manager_class is None:
            triton.knobs.cache.manager_class = _CheckedCache
        yield
