"""Builds an extension once for each set of sources and flags, and loads it.

A library is built in a private folder, and then published. The lock only saves ranks from repeating each other's work.
"""

import contextlib
import ctypes
import hashlib
import importlib.util
import os
import platform
import re
import shutil
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import NamedTuple, TypeVar

import torch

from .cache_files import cache_folder, library_named, publish, read_published
from .compilers import host_compiler, overriding, plain_compilers
from .plain_paths import check_room, is_plain, plain_alias, temporary_folder

LOCK_PATIENCE_SECONDS = 180.0
# The folders that `load_inline` writes into ninja's file, as globals of its module.
_TORCH_FOLDERS = "_TORCH_PATH", "TORCH_LIB_PATH", "CUDA_HOME", "CUDNN_HOME", "ROCM_HOME", "HIP_HOME"

Loaded = TypeVar("Loaded")


class BuildError(RuntimeError):
    """The kernels cannot be built or loaded here. The message is the reason shown to users."""


class NoCompilerError(BuildError):
    """The cache lacks the library, and there is no C++ compiler to build it."""


class Toolchain(NamedTuple):
    label: str  # for the lines that announce a build
    compiler: Path | None  # the device compiler
    flags: tuple[str, ...]  # for the device compiler
    environment: tuple[tuple[str, str], ...] = ()  # set during the build
    runtime: str | None = None  # the library that `load_inline` links with -l, such as "cudart"
    host_flags: tuple[str, ...] = ("-O2",)  # MSVC takes this spelling too
    duration: str = "a minute or two"


def host_toolchain(label: str) -> Toolchain:
    return Toolchain(label, None, (), duration="about 5 s")


def load_extension(toolchain: Toolchain, sources: list[Path]) -> ModuleType:
    """`sources` are one .cpp file, at most one .cu file, and their headers."""
    _load_versioned_runtime(toolchain)
    return _cached_or_built(toolchain, sources, _import)


def build_variants(toolchains: list[Toolchain], sources: list[Path]) -> list[Path]:
    """Loads only the first library, since loading runs code, and this processor may lack the others' instructions."""
    first, *others = (_library_of(toolchain, sources) for toolchain in toolchains)
    found = read_published(first)
    load_extension(toolchains[0], sources)
    if found not in (None, read_published(first)):  # it needed something that this system lacks, and so do they
        for library in others:
            library.unlink(missing_ok=True)
    for toolchain in toolchains[1:]:
        _cached_or_built(toolchain, sources, lambda library: None)
    return [first, *others]


def _cached_or_built(toolchain: Toolchain, sources: list[Path], load: Callable[[Path], Loaded]) -> Loaded:
    library, flaw = _library_of(toolchain, sources), None
    try:
        return load(_whole(library))
    except ImportError as error:
        if os.path.exists(library):
            flaw = f"the cached {toolchain.label} cannot be loaded ({error})"
    if (compiler := host_compiler()) is None:
        advice = "there is no C++ compiler; install one, set CXX, or copy a cache from `python -m rope_dispatch build`"
        if flaw:
            raise BuildError(f"{flaw}, and {advice}")
        raise NoCompilerError(f"{cache_folder()} has no {toolchain.label} for this torch and Python, and {advice}")
    if flaw:
        _announce(flaw)
    try:
        return _build_once(toolchain, sources, library, load)
    except Exception as error:  # load_inline reports a broken toolchain in many ways
        # The command lines are far longer than the compiler's complaint, and would bury it.
        log = "\n".join(line for line in str(error).splitlines() if "-DTORCH_EXTENSION_NAME" not in line)
        if toolchain.compiler and "cannot find -lcudart" in log:
            log += (
                f"\nThere is no CUDA runtime in {toolchain.compiler.parents[1]}. Install it there, or if that nvcc "
                "is a wrapper outside its toolkit, set CUDA_HOME to the toolkit."
            )
        program = toolchain.compiler or compiler
        raise BuildError(f"building the {toolchain.label} with {program} failed: {log}") from error


def _library_of(toolchain: Toolchain, sources: list[Path]) -> Path:
    """The name of host code depends on no path and no compiler, so that another machine finds it."""
    facts: list[object] = [toolchain.flags, toolchain.host_flags, toolchain.environment]
    facts += [torch.__version__, torch.version.git_version, torch.version.cuda, torch.version.hip]
    facts += [torch.compiled_with_cxx11_abi(), sysconfig.get_config_var("EXT_SUFFIX"), platform.machine()]
    if toolchain.compiler is not None:
        status = toolchain.compiler.stat()
        facts += [os.path.realpath(toolchain.compiler), status.st_size, int(status.st_mtime)]
    facts += [(path.name, path.read_bytes()) for path in sources]
    return library_named(f"rope_dispatch_{hashlib.sha256(repr(facts).encode()).hexdigest()[:16]}")


def _whole(library: Path) -> Path:
    if read_published(library) is None:
        raise ImportError(f"{library} is damaged, or this user may not read it")
    return library


def _import(library: Path) -> ModuleType:
    # The loader expands $LIB and $ORIGIN, and Python 3.13 refuses a path with bytes that are not UTF-8.
    path = plain_alias(library) if re.search(r"[$\udc80-\udcff]", str(library)) else library
    spec = importlib.util.spec_from_file_location(library.stem, path)
    if spec is None or spec.loader is None:
        raise ImportError(f"Python has no loader for {library}")
    extension = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(extension)
    return extension


def _build_once(toolchain: Toolchain, sources: list[Path], library: Path, load: Callable[[Path], Loaded]) -> Loaded:
    def attempt(parent: Path) -> tuple[Loaded, bytes]:
        with tempfile.TemporaryDirectory(prefix="build-", dir=parent, ignore_cleanup_errors=True) as scratch:
            _compile(toolchain, sources, built := Path(scratch, library.name))
            return load(built), built.read_bytes()

    def build(place: Path, purpose: str) -> tuple[Loaded, bytes]:
        _announce(f"compiling the {toolchain.label}, which takes {toolchain.duration}, {purpose}")
        start = time.monotonic()
        try:
            result = attempt(place)
        except Exception:  # a disk that filled up, or a compiler that a signal ended, looks like any other failure
            result = attempt(temporary_folder())
        _announce(f"finished the {toolchain.label} in {time.monotonic() - start:.0f} s")
        return result

    folder = library.parent
    try:
        folder.mkdir(parents=True, exist_ok=True)
        check_room(folder)
    except OSError as error:
        return build(temporary_folder(), _for_this_process(error))[0]

    with _build_lock(folder / "lock") as locked:
        with contextlib.suppress(ImportError):
            return load(_whole(library))
        if locked:
            _remove_abandoned_builds(folder)
        place = folder.resolve()
        loaded, contents = build(place if is_plain(place) else temporary_folder(), f"to keep in {folder.parent}")
        try:
            publish(library, contents)
        except OSError as error:
            _announce(f"compiled the {toolchain.label} {_for_this_process(error)}")
        return loaded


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
    if toolchain.compiler is None or toolchain.runtime is None:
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


def _compile(toolchain: Toolchain, sources: list[Path], library: Path) -> None:
    from torch.utils import cpp_extension

    name, scratch, load_library = library.stem, library.parent, torch.ops.load_library
    # Headers go beside the generated sources, since ROCm's hipify rewrites them where they lie.
    for path in sources:
        if path.suffix in (".h", ".cuh"):
            shutil.copyfile(path, scratch / path.name)
    # After an attempt that failed or was interrupted, `load_inline` would give the module another name.
    cpp_extension.JIT_EXTENSION_VERSIONER.entries.pop(name, None)
    variables = dict(toolchain.environment) | _path_with_ninja() | plain_compilers()
    settings = vars(cpp_extension)
    folders = {folder: plain_alias(settings[folder]) for folder in _TORCH_FOLDERS if settings.get(folder)}
    # `load_inline` ends by loading what it has built. Other threads' libraries must still load.
    unloaded = {"load_library": lambda path: None if Path(path) == library else load_library(path)}
    variables["TMPDIR"] = str(temporary_folder())
    with overriding(os.environ, variables), overriding(settings, folders), overriding(vars(torch.ops), unloaded):
        cpp_extension.load_inline(
            name,
            cpp_sources=[path.read_text(encoding="utf-8") for path in sources if path.suffix == ".cpp"],
            cuda_sources=[path.read_text(encoding="utf-8") for path in sources if path.suffix == ".cu"],
            extra_cflags=list(toolchain.host_flags),
            extra_cuda_cflags=list(toolchain.flags),
            extra_ldflags=_runtime_flags(toolchain, scratch),
            build_directory=str(scratch),
            is_python_module=False,
            no_implicit_headers=True,
        )
