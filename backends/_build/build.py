"""Builds an extension once for each set of sources, flags and compilers, and loads it.

A library is built in a private folder, and then published. The lock only saves ranks from repeating each other's work.
"""

import contextlib
import ctypes
import hashlib
import importlib.util
import os
import shutil
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import torch

from .cache_files import cache_folder, publish, read_published
from .compilers import compiler_in, overriding, plain_compilers
from .plain_paths import check_room, is_plain, plain_alias, temporary_folder

LOCK_PATIENCE_SECONDS = 180.0
_SUFFIX = ".pyd" if os.name == "nt" else ".so"
# The folders that `load_inline` writes into ninja's file, as globals of its module.
_TORCH_FOLDERS = "_TORCH_PATH", "TORCH_LIB_PATH", "CUDA_HOME", "CUDNN_HOME", "ROCM_HOME", "HIP_HOME"


class BuildError(RuntimeError):
    """The kernels cannot be built or loaded here. The message is the reason shown to users."""


class Toolchain(NamedTuple):
    label: str  # for the line that announces a build
    compiler: Path
    flags: tuple[str, ...]  # for the device compiler
    environment: tuple[tuple[str, str], ...] = ()  # set during the build
    runtime: str | None = None  # the library that `load_inline` links with -l, such as "cudart"
    host_flags: tuple[str, ...] = ("-O2",)


def host_toolchain(label: str) -> Toolchain:
    if (compiler := _host_compiler()) is None:
        raise BuildError("there is no C++ compiler; install one, or set CXX to it")
    return Toolchain(label, Path(compiler), ())


def _host_compiler() -> str | None:
    return compiler_in("CXX", "c++")


def load_extension(toolchain: Toolchain, sources: list[Path]) -> ModuleType:
    """`sources` are one .cpp file, at most one .cu file, and their headers."""
    try:
        name = f"rope_dispatch_{_fingerprint(toolchain, sources)}"
        library = cache_folder() / name / f"{name}{_SUFFIX}"
        _load_versioned_runtime(toolchain)
        extension = _import(library) or _build_once(toolchain, sources, library)
    except Exception as error:  # load_inline reports a broken toolchain in many ways
        # The command lines are far longer than the compiler's complaint, and would bury it.
        log = "\n".join(line for line in str(error).splitlines() if "-DTORCH_EXTENSION_NAME" not in line)
        if "cannot find -lcudart" in log:
            log += (
                f"\nThere is no CUDA runtime in {toolchain.compiler.parents[1]}. Install it there, or if that nvcc "
                "is a wrapper outside its toolkit, set CUDA_HOME to the toolkit."
            )
        raise BuildError(f"building the {toolchain.label} with {toolchain.compiler} failed: {log}") from error
    return extension


def _fingerprint(toolchain: Toolchain, sources: list[Path]) -> str:
    facts: list[object] = [toolchain.flags, toolchain.host_flags, toolchain.environment]
    facts += [torch.__version__, torch.version.git_version]
    facts += [sysconfig.get_config_var("EXT_SUFFIX"), os.environ.get("CC"), os.environ.get("CXX")]
    for compiler in (toolchain.compiler, _host_compiler()):
        if compiler is not None:
            status = os.stat(compiler)
            facts += [os.path.realpath(compiler), status.st_size, int(status.st_mtime)]
    facts += [(path.name, path.read_bytes()) for path in sources]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def _import(library: Path) -> ModuleType | None:
    """The extension, or None if the library is missing or damaged."""
    if read_published(library) is None:
        return None
    path = plain_alias(library) if "$" in str(library) else library  # the loader expands $LIB and $ORIGIN
    spec = importlib.util.spec_from_file_location(library.stem, path)
    if spec is None or spec.loader is None:
        return None
    try:
        extension = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(extension)
    except ImportError:
        return None
    return extension


def _build_once(toolchain: Toolchain, sources: list[Path], library: Path) -> ModuleType:
    folder = library.parent
    try:
        folder.mkdir(parents=True, exist_ok=True)
        check_room(folder)
    except OSError as error:
        _announce(f"compiling the {toolchain.label} {_for_this_process(error)}")
        return _build(toolchain, sources, library, temporary_folder())[0]

    with _build_lock(folder / "lock") as locked:
        if extension := _import(library):
            return extension
        if locked:
            _remove_abandoned_builds(folder)
        _announce(f"compiling the {toolchain.label} into {folder.parent} (first use only)")
        place = folder.resolve()
        extension, contents = _build(toolchain, sources, library, place if is_plain(place) else temporary_folder())
        try:
            publish(library, contents)
        except OSError as error:
            _announce(f"compiled the {toolchain.label} {_for_this_process(error)}")
        return extension


def _build(toolchain: Toolchain, sources: list[Path], library: Path, place: Path) -> tuple[ModuleType, bytes]:
    """The loaded extension and its file's contents, from a private folder in `place`."""

    def attempt(parent: Path) -> tuple[ModuleType, bytes]:
        with tempfile.TemporaryDirectory(prefix="build-", dir=parent, ignore_cleanup_errors=True) as scratch:
            extension = _compile(toolchain, sources, library.stem, Path(scratch))
            return extension, Path(scratch, library.name).read_bytes()

    try:
        return attempt(place)
    except Exception:  # a disk that filled up, or a compiler that a signal ended, looks like any other failure
        return attempt(temporary_folder())


def _announce(news: str) -> None:
    print(f"rope_dispatch: {news}", file=sys.stderr, flush=True)


def _for_this_process(error: OSError) -> str:
    return f"for this process alone ({error}); set ROPE_DISPATCH_CACHE_DIR to keep them"


def _remove_abandoned_builds(folder: Path) -> None:
    # A recent folder may belong to a process that lost patience, or to a host that the lock misses.
    for scratch in folder.glob("build-*"):
        with contextlib.suppress(OSError):
            if time.time() - scratch.stat().st_mtime > 3600:
                shutil.rmtree(scratch)


@contextlib.contextmanager
def _build_lock(path: Path) -> Iterator[bool]:
    """Try for a lock that the system drops when its holder dies. Yields whether it was got.

    Where there is no such lock, the build goes on without one. `filelock` would lock by making a file, which
    outlives a killed build, and its releases up to 3.28 have no option against that.
    """
    with contextlib.ExitStack() as stack:
        locked = False
        with contextlib.suppress(ImportError, OSError):  # not every system or file system has locks
            import fcntl

            file = stack.enter_context(path.open("a"))
            deadline = time.monotonic() + LOCK_PATIENCE_SECONDS
            while not locked and time.monotonic() < deadline:
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    stack.callback(fcntl.flock, file, fcntl.LOCK_UN)  # a child forked meanwhile has the file open too
                    locked = True
                except BlockingIOError:
                    time.sleep(0.05)
        yield locked


def _path_with_ninja() -> dict[str, str]:
    """`load_inline` looks for ninja on PATH, which lacks it when the environment is not activated."""
    if shutil.which("ninja"):
        return {}
    import ninja

    return {"PATH": os.pathsep.join([os.environ.get("PATH", os.defpath), plain_alias(ninja.BIN_DIR)])}


def _versioned_runtime(toolchain: Toolchain) -> Path | None:
    """Toolkits from PyPI have only one such as libcudart.so.13, which neither -l nor the loader finds."""
    if toolchain.runtime is None:
        return None
    runtime = min(toolchain.compiler.parents[1].glob(f"lib*/lib{toolchain.runtime}.so*"), default=None)
    return None if runtime is None or runtime.suffix == ".so" else runtime.absolute()


def _load_versioned_runtime(toolchain: Toolchain) -> None:
    """An rpath would do this too, but cannot name a folder with a colon."""
    if (runtime := _versioned_runtime(toolchain)) is not None:
        try:
            ctypes.CDLL(runtime.name)  # torch's own, if it has this release
        except OSError:
            ctypes.CDLL(plain_alias(runtime))


def _runtime_flags(toolchain: Toolchain, scratch: Path) -> list[str]:
    if (runtime := _versioned_runtime(toolchain)) is None:
        return []
    (scratch / f"lib{toolchain.runtime}.so").symlink_to(runtime)
    return ["-L."]  # ninja runs in `scratch`


def _compile(toolchain: Toolchain, sources: list[Path], name: str, scratch: Path) -> ModuleType:
    from torch.utils import cpp_extension

    # Headers go beside the generated sources, since ROCm's hipify rewrites them where they lie.
    for path in sources:
        if path.suffix in (".h", ".cuh"):
            shutil.copyfile(path, scratch / path.name)
    # After an attempt that failed or was interrupted, `load_inline` would give the module another name.
    cpp_extension.JIT_EXTENSION_VERSIONER.entries.pop(name, None)
    variables = dict(toolchain.environment) | _path_with_ninja() | plain_compilers()
    settings = vars(cpp_extension)
    folders = {folder: plain_alias(settings[folder]) for folder in _TORCH_FOLDERS if settings.get(folder)}
    with overriding(os.environ, variables | {"TMPDIR": str(temporary_folder())}), overriding(settings, folders):
        extension: ModuleType = cpp_extension.load_inline(
            name,
            cpp_sources=[path.read_text(encoding="utf-8") for path in sources if path.suffix == ".cpp"],
            cuda_sources=[path.read_text(encoding="utf-8") for path in sources if path.suffix == ".cu"],
            extra_cflags=list(toolchain.host_flags),
            extra_cuda_cflags=list(toolchain.flags),
            extra_ldflags=_runtime_flags(toolchain, scratch),
            build_directory=str(scratch),
            no_implicit_headers=True,
        )
    return extension
