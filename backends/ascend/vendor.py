"""What this chip, and this build of torch_npu, can do."""

import enum
import importlib
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from .._torch.internals import argument_names
from .._torch.memory import joined_view


class Chip(enum.Enum):
    A2_OR_A3 = "A2 and A3"
    A5 = "A5"
    FIRST_910 = "the first 910"
    INFERENCE_310P = "the 310P"
    INFERENCE_310B = "the 310B"


_SOC_VERSIONS = {
    Chip.FIRST_910: range(100, 105),
    Chip.INFERENCE_310P: range(200, 206),
    Chip.INFERENCE_310B: range(240, 244),
    Chip.A2_OR_A3: [*range(220, 226), *range(250, 257)],
    Chip.A5: [260],
}
FROM_A2 = Chip.A2_OR_A3, Chip.A5
HALVES = torch.float16, torch.bfloat16
_UNTILED_FORMATS = 0, 1, 2, 30  # NCHW, NHWC, ND and NCDHW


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
        self._arguments: dict[str, Collection[str]] = {}

    def has(self, name: str, argument: str | None = None) -> bool:
        """Asks the op registry: torch_npu's attributes include stubs, and its version does not date its ops."""
        if name not in self._arguments:
            op = getattr(torch.ops.atb if name.startswith("_") else torch.ops.npu, name, None)
            if op is None:  # NNAL's ops may be loaded later
                return False
            self._arguments[name] = argument_names(getattr(op, op.overloads()[0]))
        return argument is None or argument in self._arguments[name]

    def is_tiled(self, tensor: Tensor) -> bool:
        """Such a tensor, in FRACTAL_NZ for example, has plain strides all the same."""
        return self.has("get_npu_format") and self.ops.get_npu_format(tensor) not in _UNTILED_FORMATS

    def has_public_rotation(self) -> bool:
        return self.has("npu_mrope") or self.has("npu_rotary_mul")


class VendorOp:
    name: str
    chips: Collection[Chip] = tuple(Chip)

    def __init__(self, vendor: Vendor) -> None:
        self.vendor = vendor

    def is_installed(self) -> bool:
        return self.vendor.has(self.name)

    def absence(self, dtype: torch.dtype) -> str | None:
        """Why the op cannot run here on tensors of that dtype, whatever their shapes."""
        if not self.is_installed():
            return "it needs the NNAL package" if self.name.startswith("_") else "this torch_npu lacks it"
        if self.vendor.chip not in self.chips:
            return f"it is not for {self.vendor.chip.value}"
        if dtype == torch.bfloat16 and self.vendor.chip not in FROM_A2:
            return f"{self.vendor.chip.value} has no bfloat16"
        return None


def joined(first: Tensor, second: Tensor) -> Tensor | None:
    """One view of both, if each row of `second` follows that of `first` in memory. Some ops take only that form."""
    return joined_view(first, second) if first.dtype == second.dtype and first.stride(-1) == 1 else None


def concatenated(parts: list[Tensor], dim: int, dtype: torch.dtype) -> Tensor:
    """A new contiguous tensor. One call gathers, joins and converts the parts."""
    shape = list(parts[0].shape)
    shape[dim] = sum(part.shape[dim] for part in parts)
    return torch.cat(parts, dim, out=parts[0].new_empty(shape, dtype=dtype))
