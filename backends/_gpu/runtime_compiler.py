"""NVRTC or hipRTC, through ctypes. The two have the same functions under other names."""

import contextlib
import ctypes
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from .._build.build import BuildError
from .._torch.internals import bundled_library


def find_compiler(prefix: str, *file_names: str) -> ctypes.CDLL:
    """The library that torch links to, or else the first of these that has the compiler's functions."""
    with contextlib.suppress(OSError):
        if hasattr(library := bundled_library("caffe2_nvrtc"), f"{prefix}Version"):
            return library
    patterns = "nvidia/*/lib", "nvidia/*/bin", "nvidia/*/bin/x86_64"
    folders = [folder for site in sys.path for pattern in patterns for folder in Path(site).absolute().glob(pattern)]
    folders.append(Path(torch.__file__).with_name("lib"))
    for path in (*(folder / name for folder in folders for name in file_names), *map(Path, file_names)):
        with contextlib.suppress(OSError):
            if hasattr(library := ctypes.CDLL(str(path)), f"{prefix}Version"):
                if path.is_absolute():  # the compiler asks for its builtins by name alone
                    for builtins in path.parent.glob(f"*{prefix}-builtins*{'.dll' if os.name == 'nt' else '.so*'}"):
                        ctypes.CDLL(str(builtins))
                return library
    raise BuildError(f"no {file_names[0]} can be loaded from pip's packages, torch's folder or the loader's path")


class RuntimeCompiler:
    """Compiles for one architecture. `prefix` starts the library's names, and `image` is its word for the result."""

    def __init__(self, library: ctypes.CDLL, prefix: str, image: str, options: Sequence[str]) -> None:
        self._library, self._prefix, self._image, self.options = library, prefix, image, tuple(options)
        major, minor = ctypes.c_int(), ctypes.c_int()
        self._call("Version", ctypes.byref(major), ctypes.byref(minor))
        self.name = f"{prefix} {major.value}.{minor.value}"

    def compile(self, source: str, headers: Mapping[str, str]) -> bytes:
        program = ctypes.c_void_p()
        included = len(headers), _strings(list(headers.values())), _strings(list(headers))
        self._call("CreateProgram", ctypes.byref(program), source.encode(), b"rope_dispatch.cu", *included)
        try:
            try:
                self._call("CompileProgram", program, len(self.options), _strings(self.options))
            except BuildError as error:
                log = self._read(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
                raise BuildError(f"{error}: {log}") from None
            return self._read(program, self._image)
        finally:
            self._call("DestroyProgram", ctypes.byref(program))

    def _read(self, program: ctypes.c_void_p, what: str) -> bytes:
        size = ctypes.c_size_t()
        self._call(f"Get{what}Size", program, ctypes.byref(size))
        contents = ctypes.create_string_buffer(size.value)
        self._call(f"Get{what}", program, contents)
        return contents.raw

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._library, self._prefix + name)(*arguments):
            describe = getattr(self._library, f"{self._prefix}GetErrorString")
            describe.restype = ctypes.c_char_p
            raise BuildError(f"{self._prefix}{name} failed with {describe(status).decode()}")


def _strings(texts: Sequence[str]) -> "ctypes.Array[ctypes.c_char_p]":
    return (ctypes.c_char_p * len(texts))(*(text.encode() for text in texts))
