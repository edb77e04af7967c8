"""NVIDIA's driver API."""

import contextlib
import ctypes
from collections.abc import Iterator
from typing import Any

from .._abi.structs import Functions, Struct
from .._gpu.driver import Driver, address_of

_GRAPH_FUNCTIONS = "cuStreamGetCaptureInfo_v2", "cuGraphNodeGetType", "cuGraphKernelNodeGetParams_v2", "cuFuncGetName"


class CudaDriver(Driver):
    names = {  # noqa: RUF012
        "load_module": "cuModuleLoadData",
        "get_function": "cuModuleGetFunction",
        "allocate_pinned": "cuMemHostAlloc",
        "create_stream": "cuStreamCreate",
        "destroy_stream": "cuStreamDestroy_v2",
        "exchange_capture_mode": "cuThreadExchangeStreamCaptureMode",
    }

    def __init__(self, library: ctypes.CDLL, index: int, current_stream: Any, has_pdl: bool) -> None:
        super().__init__(library)
        self._current_stream, self._has_pdl = current_stream, has_pdl
        device, self._context = ctypes.c_int(), ctypes.c_void_p()
        self.call("cuInit", 0)
        self.call("cuDeviceGet", ctypes.byref(device), index)
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(self._context), device)

    def functions(self) -> Struct:
        for_graphs = [getattr(self.library, name, None) for name in _GRAPH_FUNCTIONS]
        return Functions(
            current_stream=address_of(self._current_stream),
            launch=address_of(self.library.cuLaunchKernel),
            launch_with_pdl=address_of(self.library.cuLaunchKernelEx) if self._has_pdl else None,
            get_context=address_of(self.library.cuCtxGetCurrent),
            set_context=address_of(self.library.cuCtxSetCurrent),
            context=self._context,
            graph=tuple(map(address_of, for_graphs)) if all(for_graphs) else (),
        )

    def describe(self, status: int) -> str:
        text = ctypes.c_char_p()
        self.library.cuGetErrorString(status, ctypes.byref(text))
        return text.value.decode() if text.value else f"CUDA error {status}"

    @contextlib.contextmanager
    def made_current(self) -> Iterator[None]:
        self.call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            self.call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))
