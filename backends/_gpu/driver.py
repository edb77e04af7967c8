"""The few calls of the GPU's driver that starting up needs, through ctypes. The launcher makes the launches."""

import contextlib
import ctypes
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

from .._abi.structs import Struct
from .._torch.devices import RELAXED_CAPTURE
from .._torch.internals import device_getter, raw_stream_getter

_NON_BLOCKING_STREAM = 1
_PORTABLE_AND_MAPPED = 3
_loaded_images: list[bytes] = []  # HIP does not copy a module's image, but points into it


class DriverError(RuntimeError):
    pass


def address_of(function: Any) -> int | None:
    return ctypes.cast(function, ctypes.c_void_p).value


class Driver(ABC):
    """CUDA's driver or HIP's runtime, for one GPU. Their functions differ in little but their names."""

    names: dict[str, str]  # the library's name for each function that this class calls

    def __init__(self, library: ctypes.CDLL) -> None:
        self.library = library

    @abstractmethod
    def functions(self) -> Struct:
        """The `Functions` that launch a kernel from `load_kernel`."""

    @abstractmethod
    def describe(self, status: int) -> str: ...

    @abstractmethod
    def made_current(self) -> contextlib.AbstractContextManager[object]:
        """Within the block, this thread's calls go to this GPU."""

    def torch_getters(self) -> tuple[Callable[[], int], Callable[[int], int]]:
        """Of the current GPU's index, and of a GPU's current stream. They are quicker than calls through ctypes."""
        return device_getter(), raw_stream_getter()

    def call(self, name: str, *arguments: object) -> None:
        if status := getattr(self.library, self.names.get(name, name))(*arguments):
            raise DriverError(self.describe(status))

    @contextlib.contextmanager
    def setting_up(self) -> Iterator[None]:
        """A first call may come while a graph is being captured, which by default forbids allocating and loading."""
        mode = ctypes.c_int(RELAXED_CAPTURE)
        with self.made_current():
            self.call("exchange_capture_mode", ctypes.byref(mode))
            try:
                yield
            finally:
                self.call("exchange_capture_mode", ctypes.byref(mode))

    def load_kernel(self, image: bytes, name: str) -> int | None:
        """It stays loaded for good, since a captured graph may launch it at any time."""
        module, kernel = ctypes.c_void_p(), ctypes.c_void_p()
        with self.setting_up():
            self.call("load_module", ctypes.byref(module), image)
            _loaded_images.append(image)
            self.call("get_function", ctypes.byref(kernel), module, name.encode())
        return kernel.value

    def pinned_zeros(self, byte_count: int) -> int:
        """The address of host memory that every GPU can write. It is never freed."""
        memory = ctypes.c_void_p()
        with self.setting_up():
            self.call("allocate_pinned", ctypes.byref(memory), ctypes.c_size_t(byte_count), _PORTABLE_AND_MAPPED)
        return int(ctypes.memset(memory, 0, byte_count))

    @contextlib.contextmanager
    def new_stream(self) -> Iterator[int]:
        """The handle of a stream that no graph is capturing."""
        stream = ctypes.c_void_p()
        with self.setting_up():
            self.call("create_stream", ctypes.byref(stream), _NON_BLOCKING_STREAM)
            try:
                yield stream.value or 0
            finally:
                self.call("destroy_stream", stream)
