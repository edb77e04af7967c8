"""The host's compilers, as the CC and CXX variables name them."""

import contextlib
import os
import shlex
import shutil
import sys
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

from .plain_paths import plain_alias


def host_compiler() -> str | None:
    return compiler_in("CXX", "cl" if sys.platform == "win32" else "c++")


def compiler_in(variable: str, default: str) -> str | None:
    """The variable may hold a launcher before the compiler and flags after it, as in "ccache g++ -m64"."""
    command = os.environ.get(variable) or default
    if found := shutil.which(command):  # a path may have spaces in it
        return found
    try:
        programs = [shutil.which(word) for word in shlex.split(command)]
    except ValueError:  # a path with a quote in it, at which there is no program
        return None
    return [program for program in programs if program][-1] if programs and programs[0] else None


def plain_compilers() -> dict[str, str]:
    """torch, nvcc and Triton take CC and CXX as the path of one program, so they get the compiler alone."""
    found = {variable: compiler_in(variable, "") for variable in ("CC", "CXX") if os.environ.get(variable)}
    return {variable: plain_alias(compiler) for variable, compiler in found.items() if compiler}


@contextlib.contextmanager
def overriding(settings: MutableMapping[str, Any], values: Mapping[str, Any]) -> Iterator[None]:
    """Within the block, `settings`, such as `os.environ`, has these values."""
    before = {name: settings[name] for name in values if name in settings}
    try:
        settings.update(values)
        yield
    finally:
        for name in values.keys() - before.keys():
            settings.pop(name, None)
        settings.update(before)
