"""A stand-in for CANN, over which the real torch_npu runs with no NPU.

Schemas, checks of arguments, graph capture and the number of calls are then torch_npu's own. No value is computed.
torch_npu breaks `import torch` without CANN, so it lies in `SITE`, which only a process with `environment` sees.
"""

import ctypes
import os
import re
import subprocess
import sys
from pathlib import Path

SITE = Path(os.environ.get("TORCH_NPU_SITE") or Path(sys.prefix, "torch-npu"))
RELEASE = "2.13"  # of torch_npu, and so of torch
SOC_NAMES = {"A2": "Ascend910B2", "A5": "Ascend950PR_9599", "310P": "Ascend310P3"}
_WORKING = Path(__file__).with_suffix(".c")
_OTHER_LIBRARIES = "acl_op_compiler", "acl_tdt_channel", "ge_runner", "graph", "hccl", "nnopbase", "opapi"


def build(home):
    """One library defines all names. Empty ones lead to it from the other file names that torch_npu loads."""
    for folder in ("lib64", "nnal", "opp", "runtime", "compiler"):
        (home / folder).mkdir()
    missing = _wanted_names() - set(re.findall(r"\b(acl\w+)\(", _WORKING.read_text()))
    source = "\n".join([f'#include "{_WORKING}"', *map(_definition, sorted(missing))])
    _link(home / "lib64/libascendcl.so", source)
    for path in (*(home / f"lib64/lib{name}.so" for name in _OTHER_LIBRARIES), home / "nnal/libatb.so"):
        _link(path, "", "-Wl,--no-as-needed", f"-L{home}/lib64", "-lascendcl")
    return home


def environment(home, chip, has_nnal):
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(SITE), os.environ.get("PYTHONPATH")])),
        "LD_LIBRARY_PATH": f"{home}/lib64" + (f":{home}/nnal" if has_nnal else ""),
        "ASCEND_HOME_PATH": home,
        "ASCEND_OPP_PATH": home / "opp",
        "STAND_IN_SOC": SOC_NAMES[chip],
        "TASK_QUEUE_ENABLE": 0,  # so that a call has reached the log when it returns
        "PYTORCH_NPU_ALLOC_CONF": "expandable_segments:False",
        "TORCH_DEVICE_BACKEND_AUTOLOAD": None,
    }


def calls_during(step):
    """In a process with `environment`: the names of the calls into CANN that launch, copy or wait."""
    take_log = ctypes.CDLL("libascendcl.so").take_log
    take_log.restype = ctypes.c_char_p
    take_log()
    step()
    return take_log().decode().split()


def _wanted_names():
    """torch_npu links to some functions, and looks up the others by a string. An operator has two."""
    package = SITE / "torch_npu"
    libraries = [*package.glob("lib/*.so"), *package.glob("_C*.so")]
    linked = subprocess.check_output(["nm", "--dynamic", "--undefined-only", *libraries], text=True)
    names = set(re.findall(r" U ((?:acl|Hccl|Msprof|rt[A-Z]|_ZNK?2ge|_ZN3atb)\w*)$", linked, re.MULTILINE))
    names |= {name.decode() for name in re.findall(rb"(acl\w{2,})\0", (package / "lib/libtorch_npu.so").read_bytes())}
    operators = {name.removesuffix("GetWorkspaceSize") for name in names if name.startswith("aclnn")}
    return names | operators | {f"{name}GetWorkspaceSize" for name in operators}


def _definition(name):
    if name.startswith("aclnn") and not name.endswith("Size"):
        arguments = "void* workspace, size_t bytes, void* executor, void* stream"
        return f'int {name}({arguments}) {{ return logged("{name.removeprefix("aclnn")}", stream); }}'
    if re.match(r"acl(op)?Create", name):
        return f"void* {name}(void) {{ return malloc(1); }}"
    if name.startswith("_ZN3atb15CreateOperation"):
        return f"int {name}(void* parameters, void** operation) {{ return new_atb_object(operation); }}"
    if name.startswith("_ZN3atb13CreateContext"):
        return f"int {name}(void** context) {{ return new_atb_object(context); }}"
    return f"long {name}(void) {{ return OK; }}"


def _link(path, source, *flags):
    command = ["cc", "-shared", "-fPIC", "-xc", "-", f"-Wl,-soname,{path.name}", "-o", path, *flags]
    subprocess.run(command, input=source, text=True, check=True)
