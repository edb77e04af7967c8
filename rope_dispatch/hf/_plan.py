"""How one call of a model's rotation function becomes a call of `apply_cos_sin`."""

from typing import NamedTuple

import torch
from torch import Tensor

from ._dtypes import autocast_dtype


class Plan(NamedTuple):
    """It holds views of the tables and no copies, so it cannot go stale."""

    cos: Tensor
    sin: Tensor
    layout: str
    offset: int
    dtype: torch.dtype  # of the model's own result
    packs_tables: bool
    keep_dtype: bool

    def working_dtype(self, heads: Tensor) -> torch.dtype:
        """The dtype that the launch reads and writes."""
        return heads.dtype if self.keep_dtype and heads.dtype == autocast_dtype(heads.device) else self.dtype
