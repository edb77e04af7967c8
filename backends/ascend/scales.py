"""The vendor's dynamic int8 quantisation."""

import torch
from torch import Tensor

from .._reference.quantization import Stored, encoded
from ..job import Sink
from .vendor import FROM_A2, HALVES, Chip, VendorOp

_LARGEST_SCALE = torch.finfo(torch.float32).max / 127


class DynamicQuant(VendorOp):
    name = "npu_dynamic_quant"
    chips = (*FROM_A2, Chip.INFERENCE_310P)

    def takes(self, sink: Sink, dtype: torch.dtype) -> bool:
        """For heads of that dtype."""
        if (form := sink.group_scales) is None or sink.operand.tensor.dtype != torch.int8:
            return False
        has_plain_scales = form.operand.tensor.dtype == torch.float32 and not form.power_of_two
        return has_plain_scales and dtype in HALVES and self.absence(dtype) is None

    def encoded(self, runs: list[Tensor], sink: Sink) -> Stored:
        """As the reference's. The op finds the scales. It knows no `min_scale`, so its own codes cannot be used."""
        if (form := sink.group_scales) is None or len(runs) != 1 or not self.takes(sink, runs[0].dtype):
            return encoded(runs, sink)
        groups = runs[0].nan_to_num(0, torch.inf, -torch.inf).unflatten(3, (form.groups, -1))
        scales = self.vendor.ops.npu_dynamic_quant(groups)[1].clamp(form.min_scale, _LARGEST_SCALE)
        codes = (groups / scales.unsqueeze(4)).clamp_(-128, 127).round_().to(torch.int8)
        return Stored(codes.flatten(3).view(torch.uint8), scales)
