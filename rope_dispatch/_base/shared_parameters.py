"""A module whose parameters another module may own as well."""

from typing import Any

import torch
from torch import Tensor, nn

from ..backends._torch.internals import own_parameters, saved_metadata, storage_id

# In a state dict's metadata: the parameters that were left out, by name. Checkpoints of format 2 have no such entry.
_SHARED = "shared_parameters"


class ModuleWithSharedParameters(nn.Module):
    """It saves only the parameters that no earlier module has saved, since safetensors refuses a tensor twice."""

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        if not own_parameters(self):
            return
        saved = {_place_of(value): value for value in destination.values() if type(value) in (Tensor, nn.Parameter)}
        shared = saved_metadata(destination, prefix)[_SHARED] = {}
        for name, parameter in own_parameters(self).items():
            if type(parameter) is nn.Parameter and _place_of(parameter) in saved:
                shared[name] = saved[_place_of(parameter)]
            else:
                destination[prefix + name] = parameter if keep_vars else parameter.detach()

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], strict: bool, missing: list[str], *rest: Any
    ) -> None:
        if metadata.get("assign_to_params_buffers"):  # the other owner takes new parameters, and leaves these behind
            state = {prefix + name: value for name, value in metadata.get(_SHARED, {}).items()} | state
        absent: list[str] = []
        super()._load_from_state_dict(state, prefix, metadata, strict, absent, *rest)
        if metadata.get("assign_to_params_buffers"):  # these would keep their earlier values
            missing += absent
        elif _SHARED in metadata:
            missing += [key for key in absent if key.removeprefix(prefix) not in metadata[_SHARED]]


def _place_of(tensor: Tensor) -> object:
    if tensor.layout != torch.strided or tensor.is_nested:
        return None
    return storage_id(tensor.untyped_storage()), tensor.storage_offset(), tensor.shape, tensor.stride()
