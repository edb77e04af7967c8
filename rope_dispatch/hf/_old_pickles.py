"""Only models in earlier pickles need this file. It answers to the modules and the names that they hold."""

import sys
from collections.abc import Callable
from typing import Any

from . import _pickles
from ._common import norm_kind
from ._pickles import load_attention
from ._probes.norm import norm_specimen

_NORM_FIELDS = "cls", "weight", "eps", "weight_offset", "settings", "bias", "centered", "across_heads", "shape", "unset"


class _Fields(tuple[Any, ...]):
    """A stored named tuple."""

    def __new__(cls, *fields: Any) -> "_Fields":
        return super().__new__(cls, fields)


Variant = Parameters = NormKind = _Fields


def load_routing(base: type, norms: dict[str, _Fields] | None = None, keep_dtype: bool = False) -> Callable[[], Any]:
    stored = {attribute: dict(zip(_NORM_FIELDS, fields, strict=False)) for attribute, fields in (norms or {}).items()}
    specimens = {attribute: norm_specimen(norm_kind.NormKind(**fields)) for attribute, fields in stored.items()}
    return load_attention(base, specimens, keep_dtype)


def Routing(base: type, variants: object, *options: Any) -> Callable[[], Any]:
    return load_routing(base, *options)


def new_routed_module(make: Callable[[], Any]) -> Any:
    return make()


def new_processor(base: type, make: Callable[[], Any]) -> Any:
    return make()


def load_rotary(specimen: object) -> Callable[[], Any]:
    return lambda: object.__new__(type(specimen))


vars(_pickles)["load_rotary"] = load_rotary
for _name in ("_routing", "_processors", "_variant", "_norm_probe"):
    sys.modules[f"{__package__}.{_name}"] = sys.modules[__name__]
