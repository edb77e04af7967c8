"""First use, with everything that can go wrong around a compiler. The emulator's toolkit stands in for CUDA's."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from ..support.processes import ROTATE, finish, run_forked, run_python, start_python

pytestmark = pytest.mark.slow

ON_AN_EMULATED_GPU = f"""
    import os, sys, pytest
    from tests.support import emulator
    sys.modules["triton"] = None
    emulator.install(pytest.MonkeyPatch(), emulator.EmulatedBackend(os.environ["TOOLKIT"], has_jit=True))
{ROTATE}"""
TWICE_THEN_FORCED = f"""{ON_AN_EMULATED_GPU}
    rotate()
    try:
        rotate(backend="cuda")
    except rd.BackendUnavailableError as error:
        print(error)
"""
ON_CUDA, ON_TORCH = "cuda -1.9841\n", "torch -1.9841\n"


@pytest.fixture
def env(emulated_toolkit, tmp_path):
    return {"TOOLKIT": emulated_toolkit, "ROPE_DISPATCH_CACHE_DIR": tmp_path / "cache"}


@pytest.fixture
def warm_env(env, copy_launcher):
    """Its cache has the launcher, and its toolkit has kept the general form's object, which makes that build quick."""
    copy_launcher(env["ROPE_DISPATCH_CACHE_DIR"])
    return env


def with_nvcc(env, tmp_path, script):
    toolkit = shutil.copytree(env["TOOLKIT"], tmp_path / "toolkit")
    if script is None:
        (toolkit / "bin/nvcc").unlink()
    else:
        (toolkit / "bin/nvcc").write_text(f"#!/bin/sh\n{script}\n")
    return env | {"TOOLKIT": toolkit}


def announcements(result):
    return [line for line in result.stderr.splitlines() if line.startswith("rope_dispatch: compiling")]


def kernels_compiled(result):
    return result.stderr.count("emulated nvrtc compiles")


@pytest.mark.ci
def test_ranks_share_one_build_with_no_nvcc_and_no_environment_activated(env, tmp_path, request):
    env = with_nvcc(env, tmp_path, None)
    path = [folder for folder in os.environ["PATH"].split(os.pathsep) if Path(folder) != Path(sys.executable).parent]
    count = 8 if request.config.getoption("--full") else 2
    ranks = [start_python(ON_AN_EMULATED_GPU, env | {"PATH": os.pathsep.join(path)}) for _ in range(count)]
    results = [finish(rank) for rank in ranks]
    assert [result.stdout for result in results] == [ON_CUDA] * count
    assert sum(len(announcements(result)) for result in results) == 1
    assert not any("Warning" in result.stderr for result in results)
    assert len(list(env["ROPE_DISPATCH_CACHE_DIR"].glob("kernels/*"))) == 3  # the trial, and two widths of the rotation


@pytest.mark.ci
def test_a_killed_build_and_truncated_files_are_all_built_again(env):
    builder, cache = start_python(ON_AN_EMULATED_GPU, env), env["ROPE_DISPATCH_CACHE_DIR"]
    while not list(cache.glob("*/build-*/build.ninja")):
        assert builder.poll() is None, builder.stderr.read()
        time.sleep(0.05)
    os.killpg(builder.pid, signal.SIGKILL)
    builder.communicate()
    assert list(cache.glob("*/lock"))

    assert run_forked(ON_AN_EMULATED_GPU, env).stdout == ON_CUDA
    later = run_forked(ON_AN_EMULATED_GPU, env)
    assert (later.stdout, announcements(later), kernels_compiled(later)) == (ON_CUDA, [], 0)
    for path in (*cache.glob("*/*.so"), *cache.glob("kernels/*")):
        os.truncate(path, path.stat().st_size // 2)
    result = run_forked(ON_AN_EMULATED_GPU, env)
    assert (result.stdout, len(announcements(result)), kernels_compiled(result)) == (ON_CUDA, 1, 3)


def test_without_nvrtc_the_general_form_serves_with_one_warning(warm_env):
    result = run_forked(ON_AN_EMULATED_GPU + "    rotate()", warm_env | {"EMULATE_NO_NVRTC": 1})
    assert result.stdout == ON_CUDA * 2
    assert result.stderr.count("slower general kernels, as run-time compilation failed: there is no NVRTC") == 1


def test_the_general_form_by_choice_with_a_toolkit_from_pypi_and_compilers_behind_a_launcher(warm_env, tmp_path):
    toolkit = shutil.copytree(warm_env["TOOLKIT"], tmp_path / "toolkit")
    (toolkit / "lib64/libcudart.a").unlink()
    runtime = (toolkit / "lib64").rename(toolkit / "lib") / "libcudart.so.13"
    subprocess.run(["cc", "-shared", "-xc", os.devnull, f"-Wl,-soname,{runtime.name}", "-o", runtime], check=True)
    launched = {"TOOLKIT": toolkit, "CXX": "env c++", "CC": "env cc", "LIBRARY_PATH": None, "ROPE_DISPATCH_JIT": 0}
    result = run_python(ON_AN_EMULATED_GPU, warm_env | launched)
    assert (result.stdout, kernels_compiled(result), "Warning" in result.stderr) == (ON_CUDA, 0, False), result.stderr


def test_with_a_driver_that_is_too_old_auto_warns_once_and_forcing_names_the_cause(warm_env):
    result = run_forked(TWICE_THEN_FORCED, warm_env | {"EMULATE_OLD_DRIVER": 1})
    assert result.stdout.startswith(ON_TORCH * 2)
    assert "cannot launch them: CUDA driver version is insufficient" in result.stdout
    assert result.stderr.count("rope_dispatch falls back to its torch backend") == 1


@pytest.mark.parametrize(
    ("script", "cause", "builds"),
    [(None, "there is no nvcc at", 0), ("echo out of cheese; exit 1", "out of cheese", 1)],
)
def test_without_nvrtc_or_nvcc_auto_warns_once_and_forcing_names_both_causes(warm_env, tmp_path, script, cause, builds):
    result = run_forked(TWICE_THEN_FORCED, with_nvcc(warm_env, tmp_path, script) | {"EMULATE_NO_NVRTC": 1})
    assert result.stdout.startswith(ON_TORCH * 2)
    assert cause in result.stdout
    assert "there is no NVRTC" in result.stdout
    assert result.stderr.count("rope_dispatch falls back to its torch backend") == 1
    assert len(announcements(result)) == builds


def test_a_wrapper_of_nvcc_outside_its_toolkit_is_told_what_to_set(warm_env, tmp_path):
    wrapped = with_nvcc(warm_env, tmp_path, f'exec {warm_env["TOOLKIT"]}/bin/nvcc "$@"')
    (wrapped["TOOLKIT"] / "lib64/libcudart.a").unlink()
    result = run_forked(TWICE_THEN_FORCED, wrapped | {"LIBRARY_PATH": None, "ROPE_DISPATCH_JIT": 0})
    assert result.stdout.startswith(ON_TORCH * 2)
    assert "set CUDA_HOME to the toolkit" in result.stdout


@pytest.mark.ci
def test_an_unwritable_home_builds_for_the_process_alone(env, tmp_path):
    (tmp_path / "home").touch()
    result = run_python(
        ON_AN_EMULATED_GPU, env | {"HOME": tmp_path / "home", "XDG_CACHE_HOME": None, "ROPE_DISPATCH_CACHE_DIR": None}
    )
    assert result.stdout == ON_CUDA
    (line,) = announcements(result)
    assert "set ROPE_DISPATCH_CACHE_DIR" in line
