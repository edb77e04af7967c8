"""What this chip, and this build of torch_npu, can do."""

import enum
import importlib
from typing import Any

import torch
from torch import Tensor

from .._torch.internals import argument_names
from .._torch.memory import joined_view


class Chip(enum.Enum):
    A2_OR_A3 = "A2 and A3"
    A5 = "A5"
    FIRST_910 = "the first 910"
    INFERENCE_310 = "the 310 series"


_SOC_VERSIONS = {
    Chip.FIRST_910: range(100, 105),
    Chip.INFERENCE_310: [*range(200, 206), *range(240, 244)],
    Chip.A2_OR_A3: [*range(220, 226), *range(250, 257)],
    Chip.A5: [260],
}


class Vendor:
    def __init__(self) -> None:
        self.ops: Any = importlib.import_module("torch_npu")
        if not self.ops.npu.is_available():
            raise RuntimeError("it finds no NPU")
        version = self.ops.npu.get_soc_version()
        chip = next((chip for chip, versions in _SOC_VERSIONS.items() if version in versions), None)
        if chip is None:
            raise RuntimeError(f"the limits of its ops on SoC version {version} are not known")
        self.chip = chip

    def has(self, name: str, argument: str | None = None) -> bool:
        """Asks the op registry: torch_npu's attributes include stubs, and its version does not date its ops."""
        op = getattr(torch.ops.atb if name.startswith("_") else torch.ops.npu, name, None)
        return op is not None and (argument is None or argument in argument_names(op.default))

    def has_public_rotation(self) -> bool:
        return self.has("npu_mrope") or self.has("npu_rotary_mul")


class VendorOp:
    name: str

    def __init__(self, vendor: Vendor) -> None:
        self.vendor = vendor


def joined(first: Tensor, second: Tensor) -> Tensor | None:
    """One view of both, if each row of `second` follows that of `first` in memory. Some ops take only that form."""
    return joined_view(first, second) if first.stride(-1) == 1 else None
