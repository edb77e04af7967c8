"""Builds that are interrupted, that meet a full disk, or whose paths look like syntax. The extension is a tiny one."""

import contextlib
import ctypes
import errno
import fcntl
import gc
import importlib.util
import os
import shutil
import subprocess
import tempfile
import types
import uuid
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils import cpp_extension

import rope_dispatch as rd
from rope_dispatch._dispatch import registry
from rope_dispatch._ops import run as running
from rope_dispatch.backends._build import build, plain_paths
from rope_dispatch.backends._build.build import BuildError, host_toolchain, load_extension
from rope_dispatch.backends._gpu import forms
from rope_dispatch.backends._gpu.forms import SOURCES
from rope_dispatch.backends.cuda import CudaBackend
from rope_dispatch.backends.cuda.toolchain import find_nvrtc, nvrtc
from rope_dispatch.backends.hip.driver import HipDriver
from rope_dispatch.backends.job import trial_job

from ..support.processes import ROTATE, run_forked, run_python
from ..support.sample_kinds import sample_tilings

TINY = [SOURCES / "host" / "general.cpp"]
ODD = """-2026-12-31T11:00 a,b $LIB $(touch x) `y` "q" 'r #|;&*\\ é\nz"""
FULL = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
needs_triton = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="no Triton")


@pytest.fixture
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("ROPE_DISPATCH_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("TRITON_CACHE_DIR", raising=False)
    return tmp_path / "cache"


def new_toolchain():
    """One whose extension no earlier test has built."""
    return host_toolchain("tiny extension")._replace(host_flags=(f"-DUNUSED_{uuid.uuid4().hex}",))


def assert_built_once(toolchain, capsys, sources=TINY):
    for builds in (1, 0):
        assert load_extension(toolchain, sources).__name__ == "rope_dispatch_general"
        assert capsys.readouterr().err.count("rope_dispatch: compil") == builds


def use_compiler(monkeypatch, path, script=""):
    """It runs the script before it compiles the extension."""
    path.parent.mkdir(exist_ok=True)
    path.write_text(f'#!/bin/sh\ncase "$*" in *main.cpp*) {script};; esac\nexec c++ "$@"\n')
    path.chmod(0o755)
    monkeypatch.setenv("CXX", str(path))


def use_temporary_folder(monkeypatch, folder):
    folder.mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", None)


@pytest.mark.parametrize("step", ["verify_ninja_availability", "_run_ninja_build", "_import_module_from_library"])
def test_after_ctrl_c_the_next_call_builds(cache, capsys, step):
    toolchain = new_toolchain()
    with mock.patch.object(cpp_extension, step, side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        load_extension(toolchain, TINY)
    assert not list(cache.glob("*/build-*"))
    capsys.readouterr()
    assert_built_once(toolchain, capsys)


def test_a_signal_that_only_the_compiler_sees_does_not_end_the_backend(cache, monkeypatch, tmp_path, capsys):
    """So it is with Ctrl-C, where the build runs in a thread or the program handles the signal."""
    use_compiler(monkeypatch, tmp_path / "c++", f"mkdir {tmp_path}/once && kill -INT $$")
    assert_built_once(new_toolchain(), capsys)
    assert (tmp_path / "once").exists()


@pytest.mark.slow
@pytest.mark.ci
def test_the_cpu_backend_serves_after_ctrl_c_with_a_cache_of_any_name(monkeypatch, tmp_path):
    use_compiler(monkeypatch, tmp_path / "c++", f'mkdir {tmp_path}/once && kill -INT "$PYTHON" && exec sleep 1')
    program = f"""
    import os, pytest, signal
    os.environ["PYTHON"] = str(os.getpid())
    signal.signal(signal.SIGINT, signal.default_int_handler)
    pytest.raises(KeyboardInterrupt, rd.warmup, "cpu")
    {ROTATE}"""
    variables = {"ROPE_DISPATCH_CACHE_DIR": tmp_path / ODD}
    assert run_python(program, variables).stdout == "cpu -1.9841\n"
    later = run_forked(ROTATE, variables)
    assert (later.stdout, later.stderr) == ("cpu -1.9841\n", "")


@pytest.mark.parametrize("name", ["2026-12-31T11:00", "$ORIGIN", os.fsdecode(b"\xff"), ODD], ids=ascii)
def test_a_cache_of_any_name_keeps_the_build(monkeypatch, tmp_path, capfd, name):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ROPE_DISPATCH_CACHE_DIR", name)
    assert_built_once(new_toolchain(), capfd)
    assert os.listdir(tmp_path) == [name]


@pytest.mark.parametrize("name", ["c++", "my c++'s"])
def test_the_compiler_torch_the_sources_and_tmpdir_may_have_any_path(monkeypatch, tmp_path, capsys, name):
    use_compiler(monkeypatch, tmp_path / ODD / name)
    use_temporary_folder(monkeypatch, tmp_path / ODD / "tmp")
    monkeypatch.setenv("ROPE_DISPATCH_CACHE_DIR", str(tmp_path / ODD / "cache"))
    (tmp_path / ODD / "torch").symlink_to(Path(torch.__file__).parent)
    monkeypatch.setattr(cpp_extension, "_TORCH_PATH", str(tmp_path / ODD / "torch"))
    monkeypatch.setattr(cpp_extension, "TORCH_LIB_PATH", folder := str(tmp_path / ODD / "torch/lib"))
    (source := tmp_path / ODD / "tiny.cpp").write_text(f"#include <c10/macros/Macros.h>\n{TINY[0].read_text()}")
    variables = dict(os.environ)
    assert_built_once(new_toolchain(), capsys, [source])
    assert (os.environ, cpp_extension.TORCH_LIB_PATH) == (variables, folder)


def test_a_compiler_may_have_a_relative_path(cache, monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    use_compiler(monkeypatch, Path("tools/c++"))
    assert_built_once(new_toolchain(), capsys)


def test_a_missing_compiler_with_a_quote_in_its_path_is_only_missing(cache, monkeypatch):
    monkeypatch.setenv("CXX", "/nobody's/c++")
    with pytest.raises(BuildError, match=r"there is no C\+\+ compiler"):
        load_extension(new_toolchain(), TINY)


def test_a_toolkit_from_pypi_may_have_any_path(emulated_toolkit, cache, monkeypatch, tmp_path, capsys):
    home = shutil.copytree(emulated_toolkit, tmp_path / ODD)
    (home / "lib64/libcudart.a").unlink()
    (tmp_path / "runtime.c").write_text("int answer(void) { return 42; }")
    soname = f"libcudart.so.{os.getpid()}"  # a name that no loaded library has
    command = ["cc", "-shared", "-fPIC", tmp_path / "runtime.c", f"-Wl,-soname,{soname}", "-o", home / "lib64" / soname]
    subprocess.run(command, check=True)
    (source := tmp_path / "tiny.cu").write_text('extern "C" int answer(); extern "C" int ask() { return answer(); }')
    monkeypatch.setattr(cpp_extension, "CUDA_HOME", str(home))
    monkeypatch.setenv("TORCH_EXTENSION_SKIP_NVCC_GEN_DEPENDENCIES", "1")
    monkeypatch.setenv("CC", str(shutil.copy(home / "bin/nvcc", home / "cc")))  # only named, never run
    (header := tmp_path / "tiny.cuh").touch()
    sources = [*TINY, source, header, shutil.copy(header, tmp_path / "tiny.h")]
    toolchain = build.Toolchain("tiny kernels", home / "bin/nvcc", ("-arch=host",), runtime="cudart")
    assert_built_once(toolchain, capsys, sources)
    assert ctypes.CDLL(load_extension(toolchain, sources).__file__).ask() == 42


@pytest.mark.parametrize("step", ["folder", "probe", "lock", "scratch", "compiler", "publishing"])
def test_a_disk_that_fills_up_at_any_step_costs_only_the_cache(cache, monkeypatch, tmp_path, capsys, step):
    def fails_in_the_cache(owner, name):
        original = getattr(owner, name)

        def call(*arguments, **options):
            if any(str(cache) in str(argument) for argument in (*arguments, *options.values())):
                raise FULL
            return original(*arguments, **options)

        monkeypatch.setattr(owner, name, call)

    if step == "compiler":
        use_compiler(monkeypatch, tmp_path / "c++", f'case "$PWD" in {cache}/*) exit 1;; esac')
    else:
        steps = {"folder": (Path, "mkdir"), "probe": (tempfile, "TemporaryFile"), "lock": (Path, "open")}
        fails_in_the_cache(*(steps | {"scratch": (tempfile, "mkdtemp"), "publishing": (Path, "write_bytes")})[step])
    assert load_extension(new_toolchain(), TINY).__name__ == "rope_dispatch_general"
    is_kept = step in ("scratch", "compiler")
    assert capsys.readouterr().err.count("set ROPE_DISPATCH_CACHE_DIR") == (not is_kept)
    assert {path.suffix for path in cache.glob("*/*") if path.name != "lock"} == ({".so"} if is_kept else set())


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK])
def test_a_file_system_without_locks_builds_at_once_after_a_killed_builder(cache, monkeypatch, capsys, number):
    def flock(file, operation):
        path = Path(os.readlink(f"/proc/self/fd/{file if isinstance(file, int) else file.fileno()}"))
        if not path.is_relative_to(cache.resolve()):
            return real_flock(file, operation)
        refused.append(path)
        raise OSError(number, os.strerror(number))

    toolchain, real_flock, refused = new_toolchain(), fcntl.flock, []
    monkeypatch.setattr(fcntl, "flock", flock)
    with mock.patch.object(build, "_compile", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        load_extension(toolchain, TINY)
    (folder,) = cache.iterdir()
    (folder / "lock").touch()  # what a killed builder leaves
    capsys.readouterr()
    refused.clear()
    assert_built_once(toolchain, capsys)
    assert refused.count(folder.resolve() / "lock") == 1  # torch 2.16 also tries one of its own


def test_a_full_temporary_folder_is_passed_over(monkeypatch, tmp_path):
    use_temporary_folder(monkeypatch, tmp_path / "tmp")
    assert plain_paths.temporary_folder() == tmp_path / "tmp"
    monkeypatch.setattr(plain_paths, "check_room", mock.Mock(side_effect=[FULL, None]))
    assert plain_paths.temporary_folder() == Path("/tmp").resolve()


def test_a_kernel_is_compiled_though_the_disk_is_full(cache, monkeypatch):
    compiler = types.SimpleNamespace(name="a compiler", options=(), compile=lambda source, headers: b"an image")
    monkeypatch.setattr(Path, "write_bytes", mock.Mock(side_effect=FULL))
    assert forms.compiled(compiler, sample_tilings()[0][0]) == b"an image"


def compile_with_triton():
    from triton.backends.compiler import GPUTarget

    from rope_dispatch.backends.triton.compiler import compile_kernel
    from rope_dispatch.backends.triton.tiling import describe

    launch = describe(trial_job(torch.device("cpu")), torch.zeros(2, dtype=torch.int32), 90, interpreted=False)
    return compile_kernel(*launch, GPUTarget("cuda", 90, 32)).asm["cubin"]


@needs_triton
@pytest.mark.slow
@pytest.mark.parametrize("fault", ["unwritable", "full", "interrupted", "name"])
def test_triton_compiles_whatever_its_cache(cache, monkeypatch, tmp_path, fault):
    from triton.runtime.cache import FileCacheManager

    def put(manager, *arguments, original=FileCacheManager.put, **options):
        if manager.cache_dir.startswith(str(cache)):
            raise FULL
        return original(manager, *arguments, **options)

    if fault == "unwritable":
        cache.touch()
    elif fault == "full":
        monkeypatch.setattr(FileCacheManager, "put", put)
    elif fault == "interrupted":
        interrupt = mock.patch.object(FileCacheManager, "put_group", side_effect=KeyboardInterrupt)
        with interrupt, pytest.raises(KeyboardInterrupt):
            compile_with_triton()
    else:
        monkeypatch.setenv("ROPE_DISPATCH_CACHE_DIR", str(cache := tmp_path / ODD))
    assert compile_with_triton().startswith(b"\x7fELF")
    assert len(list(cache.glob("triton/*/*.cubin"))) == (fault in ("interrupted", "name"))
    assert "TRITON_CACHE_DIR" not in os.environ


@needs_triton
def test_a_triton_kernel_that_cannot_be_loaded_does_not_pass_for_loaded(cache):
    from rope_dispatch.backends.triton import internals

    class Kernel:
        launcher = None

        @property
        def run(self):
            if self.launcher is None:
                self.launcher = print
                raise RuntimeError("out of cheese")
            return self.launcher

    with pytest.raises(RuntimeError, match="out of cheese"):
        internals.load(Kernel())


def test_a_loaded_image_stays_alive(monkeypatch):
    class Image(bytearray):
        """Unlike bytes, it can be watched."""

    library, image = mock.Mock(), Image(b"an image")
    for name in HipDriver.names.values():
        getattr(library, name).return_value = 0
    monkeypatch.setattr(HipDriver, "made_current", lambda self: contextlib.nullcontext())
    watched = weakref.ref(image)
    HipDriver(library, 0, None).load_kernel(image, "kernel")
    del library, image
    gc.collect()
    assert watched() == b"an image"


ON_THE_GPU = """
    q, table = torch.ones(1, 1, 2, device="cuda"), rd.RopeTable.build(2, 2).to("cuda")
    print(f"{rd.rotary_embedding(q, None, table, 1, layout='thd')[0][0, 0, 0]:.4f}")
"""


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("is_writable", [True, False])
def test_triton_runs_whatever_its_cache(tmp_path, is_writable):
    if not is_writable:
        (tmp_path / ODD).touch()
    variables = {"ROPE_DISPATCH_CACHE_DIR": tmp_path / ODD, "ROPE_DISPATCH_BACKEND": "triton", "TRITON_CACHE_DIR": None}
    assert run_python(ON_THE_GPU, variables).stdout == "-0.3012\n"


@pytest.mark.gpu
@pytest.mark.nvidia
@pytest.mark.parametrize("is_ptx", [False, True])
def test_the_code_for_an_earlier_chip_runs(cache, monkeypatch, is_ptx):
    """A compiler that does not know this GPU would make it: the major release's first machine code, or its PTX."""
    backend, first = CudaBackend(), 10 * torch.cuda.get_device_capability()[0]
    backend.runtime_compiler = lambda device: nvrtc(find_nvrtc(), max(first, 75), is_ptx)
    monkeypatch.setitem(registry._loaded, "cuda", backend)
    monkeypatch.setattr(running, "replays", ())
    q, table = torch.randn(3, 2, 64, device="cuda"), rd.RopeTable.build(64, 8).to("cuda")
    results = [rd.rotary_embedding(q, None, table, 1, layout="thd", backend=name)[0] for name in ("cuda", "torch")]
    assert "nvrtc" in backend.details(q.device)
    torch.testing.assert_close(*results)
