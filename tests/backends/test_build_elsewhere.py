"""A cache that was built in advance, and the `build` command. Where it can be, the extension is a tiny one."""

import errno
import os
import platform
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path
from unittest import mock

import pytest
import torch

from rope_dispatch._cli import main, prebuild
from rope_dispatch.backends._build import build
from rope_dispatch.backends._build.build import BuildError, NoCompilerError, host_toolchain, load_extension
from rope_dispatch.backends._build.cache_files import publish
from rope_dispatch.backends._gpu.forms import SOURCES

from ..support.processes import run_forked, run_python

TOOLCHAIN = host_toolchain("tiny extension")
NEWER = TOOLCHAIN._replace(label="newer extension", host_flags=("-DIS_NEWER",))
TINY = (SOURCES / "host" / "general.cpp").read_text()
# Loading the newer one leaves a mark, where a real one could meet an instruction that the processor lacks.
MARKING = """
#ifdef IS_NEWER
static const bool is_loaded = setenv("NEWER_IS_LOADED", "1", 1);
#endif
"""


def use(monkeypatch, folder):
    """The folder holds the source and the cache."""
    monkeypatch.setenv("ROPE_DISPATCH_CACHE_DIR", str(folder / "cache"))
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(prebuild, "build_kernels", lambda: build.build_variants([TOOLCHAIN, NEWER], [source]))
    return [source := folder / "tiny.cpp"]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")
    (folder / "tiny.cpp").write_text(TINY + MARKING)
    with pytest.MonkeyPatch.context() as monkeypatch:
        use(monkeypatch, folder)
        assert main(["build"]) == 0
    return folder


@pytest.fixture
def sources(built, monkeypatch, tmp_path, capsys):
    """Copies of the source and of its cache, on a machine with no compiler."""
    monkeypatch.setenv("CXX", str(tmp_path / "no compiler"))
    capsys.readouterr()
    return use(monkeypatch, shutil.copytree(built, tmp_path / "copy"))


def need_a_missing_library(library, tmp_path):
    absent, needy = tmp_path / "libabsent.so", tmp_path / "needy.so"
    subprocess.run(["cc", "-shared", "-xc", os.devnull, "-o", absent], check=True)
    subprocess.run(["cc", "-shared", "-Wl,--no-as-needed", f"-L{tmp_path}", "-labsent", "-o", needy], check=True)
    publish(library, needy.read_bytes())


def test_a_copy_loads_in_silence_with_no_compiler(sources, capsys):
    assert Path(load_extension(TOOLCHAIN, sources).__file__).is_relative_to(sources[0].parent)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (torch, "__version__", "2.0.0"),
        (torch.version, "git_version", "another"),
        (torch.version, "cuda", "12.8"),
        (torch.version, "hip", "7.0"),
        (torch, "compiled_with_cxx11_abi", lambda own=torch.compiled_with_cxx11_abi: not own()),
        (sysconfig, "get_config_var", lambda name: ".cpython-39-x86_64-linux-gnu.so"),
        (platform, "machine", lambda: "riscv64"),
        (Path, "read_bytes", lambda path, own=Path.read_bytes: own(path) + b"\n" * (path.suffix == ".cpp")),
    ],
    ids=["torch", "commit", "cuda", "rocm", "abi", "python", "architecture", "source"],
)
def test_a_library_for_anything_else_is_not_loaded(sources, monkeypatch, owner, name, value):
    monkeypatch.setattr(owner, name, value)
    with pytest.raises(NoCompilerError, match="has no tiny extension for this torch and Python"):
        load_extension(TOOLCHAIN, sources)


def test_with_no_compiler_and_no_cache_nothing_is_imported_made_or_printed(tmp_path):
    program = """
        import sys
        from rope_dispatch.backends._build.build import NoCompilerError
        from rope_dispatch.backends._gpu.backend import load_launcher
        from rope_dispatch.backends.triton.replay import load_host_code
        for load in (load_launcher, load_host_code):
            try:
                load()
            except NoCompilerError:
                print({"torch.utils.cpp_extension", "ninja"} & sys.modules.keys())
    """
    places = {"PATH": tmp_path, "TMPDIR": tmp_path, "ROPE_DISPATCH_CACHE_DIR": tmp_path / "cache"}
    result = run_python(program, places | {"CXX": None})
    assert (result.stdout, result.stderr, list(tmp_path.iterdir())) == ("set()\n" * 2, "", [])


@pytest.mark.parametrize("reason", ["libabsent.so", "is damaged"])
def test_a_library_that_cannot_be_loaded_counts_as_missing_and_says_why(sources, monkeypatch, tmp_path, capsys, reason):
    library = build._library_of(TOOLCHAIN, sources)
    if reason == "is damaged":
        os.truncate(library, 100)
    else:
        need_a_missing_library(library, tmp_path)
    with pytest.raises(BuildError, match=rf"{reason}.*there is no C\+\+ compiler") as failure:
        load_extension(TOOLCHAIN, sources)
    assert not isinstance(failure.value, NoCompilerError)  # which callers pass over in silence
    monkeypatch.delenv("CXX")
    for _ in range(2):
        assert load_extension(TOOLCHAIN, sources).__name__ == "rope_dispatch_general"
    flaw, start, end = capsys.readouterr().err.splitlines()
    assert reason in flaw
    assert start.startswith("rope_dispatch: compiling the tiny extension, which takes about 5 s")
    assert re.fullmatch(r"rope_dispatch: finished the tiny extension in \d+ s", end)


def test_build_runs_no_code_for_newer_processors(sources, monkeypatch):
    monkeypatch.delenv("CXX")
    shutil.rmtree(build._library_of(NEWER, sources).parent)
    program = f"""
        import ctypes, pathlib
        from tests.backends.test_build_elsewhere import NEWER, TOOLCHAIN, build
        torch.version.cuda = torch.version.hip = None
        getenv, sources = ctypes.CDLL(None).getenv, [pathlib.Path("{sources[0]}")]
        for _ in range(2):
            build.build_variants([TOOLCHAIN, NEWER], sources)
        print(bool(getenv(b"NEWER_IS_LOADED")))
        build.load_extension(NEWER, sources)
        print(bool(getenv(b"NEWER_IS_LOADED")))
    """
    result = run_forked(program)
    assert (result.stdout, result.stderr.count("compiling")) == ("False\nTrue\n", 1)


def test_a_second_build_compiles_nothing_and_lets_every_user_read(sources, capsys):
    library = build._library_of(NEWER, sources)
    library.chmod(0o600)
    library.parent.chmod(0o700)
    assert main(["build"]) == 0
    assert capsys.readouterr().err == ""
    assert [path.stat().st_mode & 0o777 for path in (library, library.parent)] == [0o644, 0o755]


def test_build_replaces_the_libraries_that_it_cannot_try_with_the_one_that_fails(sources, monkeypatch, tmp_path):
    monkeypatch.delenv("CXX")
    libraries = [build._library_of(toolchain, sources) for toolchain in (TOOLCHAIN, NEWER)]
    for library in libraries:
        need_a_missing_library(library, tmp_path)
    assert main(["build"]) == 0
    assert [b"libabsent" in library.read_bytes() for library in libraries] == [False, False]


@pytest.mark.parametrize("cause", ["there is no C++ compiler", "out of cheese", "File exists", "could not be written"])
def test_build_fails_with_the_cause(sources, monkeypatch, capsys, cause):
    shutil.rmtree(cache := sources[0].with_name("cache"))
    if cause != "there is no C++ compiler":
        monkeypatch.delenv("CXX")
    if cause == "out of cheese":
        sources[0].write_text("#error out of cheese")
    elif cause == "File exists":
        cache.touch()
    elif cause == "could not be written":
        monkeypatch.setattr(Path, "write_bytes", mock.Mock(side_effect=OSError(errno.ENOSPC, "full")))
    assert main(["build"]) == 1
    output = capsys.readouterr()
    assert output.out == ""
    assert cause in output.err.partition(f"rope_dispatch: cannot fill the build cache {cache}: ")[2]


@pytest.mark.slow
@pytest.mark.ci
def test_a_gpu_build_of_torch_gets_its_host_code_with_no_device(tmp_path):
    posing = """
        import sys
        from rope_dispatch._cli import main, prebuild
        sys.modules["triton"] = None
        torch.version.cuda, torch.version.hip = None, "7.0.0"
        prebuild.build_kernels = list  # test_deployment.py builds those
    """
    first = run_forked(f"{posing}\n        sys.exit(main(['build']))", {"ROPE_DISPATCH_CACHE_DIR": tmp_path / "built"})
    assert re.findall("finished the (.*) in", first.stderr) == ["kernel launcher", "host code for Triton"]
    program = f"""{posing}
        print(prebuild.load_launcher().replay.__name__, prebuild.load_host_code().replay.__name__)
    """
    cache = (tmp_path / "built").rename(tmp_path / "moved")
    later = run_forked(program, {"ROPE_DISPATCH_CACHE_DIR": cache, "PATH": tmp_path, "CXX": None})
    assert (later.stdout, later.stderr) == ("replay replay\n", "")
