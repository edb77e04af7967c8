"""How the CPU kernels are compiled.

The flags name each instruction set, and never "native". They are part of a build's name in the cache, so a machine
that shares the cache loads only what was built for instructions that it has.
"""

import platform
import sys

import torch

from .._build.build import BuildError, Toolchain, host_toolchain

_AVX2 = "-march=x86-64", "-mavx2", "-mfma", "-mf16c"
INSTRUCTION_SETS = {
    "AVX512": (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq"),
    "AVX2": _AVX2,
    "SSE2": ("-march=x86-64",),
    "NEON": ("-march=armv8-a",),
}
# None of these changes a result. Without the two about errors, loops with a comparison or a root stay scalar.
_OPTIMIZATION = "-O3", "-fno-trapping-math", "-fno-math-errno", "-fvisibility=hidden"
# A compiler would fuse other products in each copy of a loop, and a token's bits would follow its path.
_NO_CONTRACTION = "-ffp-contract=off"


def instruction_sets() -> list[str]:
    """Those of this architecture, oldest first."""
    if sys.platform == "win32":
        return []
    if platform.machine() in ("aarch64", "arm64"):
        return ["NEON"]
    return ["SSE2", "AVX2", "AVX512"] if platform.machine() in ("x86_64", "amd64") else []


def instruction_set() -> str:
    """The one that torch's own kernels use, which ATEN_CPU_CAPABILITY can lower."""
    if not (names := instruction_sets()):
        machine = f"{platform.system()} on {platform.machine()}"
        raise BuildError(f"it needs GCC or Clang on x86-64 or aarch64, outside Windows, and this is {machine}")
    capability = torch.backends.cpu.get_cpu_capability()
    return capability if capability in names else names[0]


def cpu_toolchain(name: str) -> Toolchain:
    flags = *_OPTIMIZATION, _NO_CONTRACTION, *INSTRUCTION_SETS[name]
    return host_toolchain(f"CPU kernels for {name}")._replace(host_flags=flags, duration="about 10 s")
