"""Makes a CPU build of torch pass for a ROCm one, as far as building and loading the extension goes.

The compiler, the headers and the HIP runtime are the real ones. torch's own HIP libraries are
stand-ins, and nothing is launched.
"""

import contextlib
import os
import shutil
import subprocess
import types

import torch

_STREAM_STAND_IN = "int aoti_torch_get_current_cuda_stream(int device, void** stream) { return 1; }"


def make_rocm_home(home):
    """Its hipcc also keeps the hipified sources and the GPU's assembly in `home / "kept"`."""
    for folder in ("bin", "lib", "include", "kept"):
        (home / folder).mkdir()
    hipcc = home / "bin/hipcc"
    build = f'"{shutil.which("hipcc")}" -save-temps "$@"'
    hipcc.write_text(f'#!/bin/sh\nset -e\n{build}\ncp ./*.h ./*.cuh ./*.hip ./*amdgcn*.s "{home}/kept"\n')
    hipcc.chmod(0o755)
    (home / "lib/libc10_hip.a").write_text("!<arch>\n")
    stand_in = home / "lib/stream.o"
    subprocess.run(["cc", "-xc", "-fPIC", "-c", "-", "-o", stand_in], input=_STREAM_STAND_IN, text=True, check=True)
    subprocess.run(["ar", "rcs", home / "lib/libtorch_hip.a", stand_in], check=True)
    return home


def pretend_to_be_rocm(home, *architectures):
    """For a process of its own, before anything imports `torch.utils.cpp_extension`."""
    if home is not None:
        os.environ["ROCM_HOME"] = str(home)
    torch.version.hip, torch.version.cuda = "5.2.0", None
    torch.cuda.is_available = torch.cuda._is_compiled = lambda: True
    torch.cuda.device_count = lambda: len(architectures)
    torch.cuda.get_device_properties = lambda index: types.SimpleNamespace(gcnArchName=architectures[index])
    torch.cuda.device = lambda index: contextlib.nullcontext()
