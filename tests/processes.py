"""Runs snippets in new interpreters, for behaviour that is settled once a process."""

import multiprocessing
import os
import subprocess
import sys
import textwrap
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[1]


def start_python(program, env=None, imports="import torch, rope_dispatch as rd"):
    command = [sys.executable, "-c", f"{imports}\n{textwrap.dedent(program)}"]
    environment = {name: str(value) for name, value in (os.environ | (env or {})).items() if value is not None}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True, **pipes)


def finish(process):
    stdout, stderr = process.communicate(timeout=600)
    assert process.returncode == 0, stderr
    return subprocess.CompletedProcess(process.args, 0, stdout, stderr)


def run_python(program, env=None, **options):
    return finish(start_python(program, env, **options))


def run_forked(program):
    """Like `run_python` in a tenth of the time, from a process that has done nothing but import torch."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "pytest", "rope_dispatch"])
    with ProcessPoolExecutor(1, context) as process:
        process.submit(_execute, program).result()


def _execute(program):
    try:
        exec(program, {})
    except BaseException:  # not every exception can be pickled
        raise AssertionError(traceback.format_exc()) from None


def run_pytest(*arguments, prelude=""):
    program = f"import sys, pytest\n{prelude}\nsys.exit(pytest.main(sys.argv[1:]))"
    command = [sys.executable, "-c", program, "-q", "-p", "no:cacheprovider", *arguments]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    return result.returncode, result.stdout + result.stderr
