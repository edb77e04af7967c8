"""HIP's runtime API."""

import contextlib
import ctypes
from typing import Any

import torch

from .._abi.structs import Functions, Struct
from .._gpu.driver import Driver, address_of


class HipDriver(Driver):
    names = {  # noqa: RUF012
        "load_module": "hipModuleLoadData",
        "get_function": "hipModuleGetFunction",
        "allocate_pinned": "hipHostMalloc",
        "create_stream": "hipStreamCreateWithFlags",
        "destroy_stream": "hipStreamDestroy",
        "exchange_capture_mode": "hipThreadExchangeStreamCaptureMode",
    }

    def __init__(self, library: ctypes.CDLL, index: int, current_stream: Any) -> None:
        super().__init__(library)
        self._index, self._current_stream = index, current_stream
        library.hipGetErrorString.restype = ctypes.c_char_p

    def functions(self) -> Struct:
        launch = address_of(self.library.hipModuleLaunchKernel)
        return Functions(current_stream=address_of(self._current_stream), launch=launch)

    def describe(self, status: int) -> str:
        self.library.hipGetLastError()  # clears the error, or PyTorch would blame its next kernel
        return str(self.library.hipGetErrorString(status).decode())

    def made_current(self) -> contextlib.AbstractContextManager[object]:
        return torch.cuda.device(self._index)
