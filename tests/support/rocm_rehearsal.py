"""Makes a CPU build of torch pass for a ROCm one, as far as compiling and loading the kernels goes.

The compilers, the headers and the HIP runtime are the real ones. torch's own HIP libraries are
stand-ins, and nothing is launched.
"""

import contextlib
import ctypes
import os
import shutil
import subprocess
import types

import torch

from rope_dispatch.backends import hip

# Besides torch's function, those of HIP that would fail for want of a GPU before any kernel is compiled.
_STAND_IN = """
#include <stdlib.h>
int aoti_torch_get_current_cuda_stream(int device, void** stream) { return 1; }
int hipHostMalloc(void** memory, size_t bytes, unsigned flags) { return !(*memory = malloc(bytes)); }
int hipThreadExchangeStreamCaptureMode(int* mode) { return 0; }
int hipStreamCreateWithFlags(void** stream, unsigned flags) { return 0; }
int hipStreamDestroy(void* stream) { return 0; }
"""


def make_rocm_home(home):
    """Its hipcc also keeps the hipified sources and the GPU's assembly in `home / "kept"`."""
    for folder in ("bin", "lib", "include", "kept"):
        (home / folder).mkdir()
    hipcc = home / "bin/hipcc"
    build = f'"{shutil.which("hipcc")}" -save-temps "$@"'
    hipcc.write_text(f'#!/bin/sh\nset -e\n{build}\ncp ./*.h ./*.cuh ./*.hip ./*amdgcn*.s "{home}/kept"\n')
    hipcc.chmod(0o755)
    for name in ("libc10_hip.a", "libtorch_hip.a"):  # load_inline links them, and the kernels use nothing of them
        (home / "lib" / name).write_text("!<arch>\n")
    command = ["cc", "-xc", "-fPIC", "-shared", "-", "-Wl,--no-as-needed", "-lamdhip64", "-o", home / "stand_in.so"]
    subprocess.run(command, input=_STAND_IN, text=True, check=True)
    return home


def pretend_to_be_rocm(home, *architectures):
    """For a process of its own, before anything imports `torch.utils.cpp_extension`."""
    if home is not None:
        os.environ["ROCM_HOME"] = str(home)
        hip.bundled_library = lambda name: ctypes.CDLL(f"{home}/stand_in.so")
    torch.version.hip, torch.version.cuda = "5.2.0", None
    torch.cuda.is_available = torch.cuda._is_compiled = lambda: True
    torch.cuda.device_count = lambda: len(architectures)
    torch.cuda.get_device_properties = lambda index: types.SimpleNamespace(gcnArchName=architectures[index])
    torch.cuda.device = lambda index: contextlib.nullcontext()
