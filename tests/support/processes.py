"""Runs snippets in new interpreters, for behaviour that is settled once a process."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]
_IMPORTS = "import torch, rope_dispatch as rd"
# Prints the backend that serves a rotation, and one value of the result.
ROTATE = """
    import warnings
    warnings.simplefilter("always")

    def rotate(**options):
        arguments = torch.tensor([[[1.0, 2, 3, 4]]]), None, rd.RopeTable.build(4, 8), torch.tensor([1])
        value = rd.rotary_embedding(*arguments, **options)[0][0, 0, 0]
        print(rd.explain(rd.rotary_embedding, *arguments, **options).backend, f"{value:.4f}")

    rotate()
"""


def _environment(changes):
    return {name: str(value) for name, value in (os.environ | (changes or {})).items() if value is not None}


def start_python(program, env=None, imports=_IMPORTS):
    command = [sys.executable, "-c", f"{imports}\n{textwrap.dedent(program)}"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, cwd=ROOT, env=_environment(env), start_new_session=True, **pipes)


def finish(process):
    stdout, stderr = process.communicate(timeout=600)
    assert process.returncode == 0, stderr
    return subprocess.CompletedProcess(process.args, 0, stdout, stderr)


def run_python(program, env=None, **options):
    return finish(start_python(program, env, **options))


def run_forked(program, env=None):
    """Like `run_python` in a tenth of the time, from a process that has only imported torch and rope_dispatch.

    Not for tests of importing or exiting, nor of variables that those imports read.
    """
    result = _forked(f"{_IMPORTS}\n{textwrap.dedent(program)}", env, timeout=600)
    assert result.returncode == 0, result.stderr
    return result


def run_pytest(*arguments, prelude=""):
    arguments = ["-q", "-p", "no:cacheprovider", *arguments]
    result = _forked(f"import sys, pytest\n{prelude}\nsys.exit(int(pytest.main({arguments!r})))")
    return result.returncode, result.stdout + result.stderr


def _forked(program, env=None, timeout=None):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests", "torch", "pytest", "rope_dispatch"])
    with tempfile.TemporaryDirectory() as folder:
        outputs = Path(folder, "stdout"), Path(folder, "stderr")
        process = context.Process(target=_execute, args=(program, _environment(env), outputs))
        process.start()
        try:
            process.join(timeout)
        finally:
            if process.is_alive():
                process.kill()
                process.join()
        return subprocess.CompletedProcess(program, process.exitcode, *(it.read_text("utf-8") for it in outputs))


def _execute(program, environment, outputs):
    os.chdir(ROOT)
    os.environ.clear()
    os.environ.update(environment)
    for stream, path in zip((sys.stdout, sys.stderr), outputs, strict=True):
        with path.open("w") as file:
            os.dup2(file.fileno(), stream.fileno())
    exec(program, {})
