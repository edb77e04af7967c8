"""A call in transformers' manner: its parameters' names tell their roles, and its tables are read where they lie."""

from typing import Any

from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from ..._base.tracing import may_be_transformed
from ..._dispatch import override
from ..._ops import run
from ..._routes.observed import ObservedOp, without_launch
from ...backends._torch.internals import in_autocast, in_forward_ad, in_tracer_or_dispatch_mode
from .._common.findings import REPEATED_COLUMNS, Variant
from .deferred import HEADS, Deferred, Heads, Normed
from .launch import LaunchSpec, launch_spec, narrowed
from .pending import Pending
from .table_memory import TableMemory, memory_of


class NamedCall:
    def __init__(self, variant: Variant, keep_dtype: bool = False) -> None:
        self._variant, self._keep_dtype, names = variant, keep_dtype, variant.parameters
        self._takes_usual_order = names.in_order[:4] == (names.q, names.k, names.cos, names.sin)
        self._unsqueeze_dim = names.default_unsqueeze_dim
        self._repeated_columns = variant.columns if variant.columns in REPEATED_COLUMNS else None
        self._op = ObservedOp()

    def rotate(self, pending: Pending | None, attention: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """None if the call is left to the model's function."""
        if self._takes_usual_order and len(args) == 4 and not kwargs:
            (q, k, cos, sin), dim = args, self._unsqueeze_dim
        else:
            q, k, cos, sin, dim = self._bind(args, kwargs)
        if not (isinstance(cos, Tensor) and isinstance(sin, Tensor) and isinstance(q, HEADS)):
            return None
        if not (k is None or isinstance(k, HEADS)):
            return None
        memory, columns = memory_of(cos, sin, (id(attention), self)), self._repeated_columns
        if columns and not (memory.repeats.get(columns) or memory.has_repeats(cos, sin, columns)):
            return None
        if pending is not None and (k is not None or self._variant.parameters.k is None):
            if (spec := self._spec(memory, q, k, cos, sin, dim)) is None:
                return None
            q = pending.rotate(spec, (cos, sin), q)
            return q if k is None else (q, pending.rotate(spec, (cos, sin), k))
        # A signature does not show autocast, and a call that records a gradient is more than a launch.
        replays = not (is_dynamo_compiling() or is_grad_enabled() or in_autocast() or in_forward_ad()) and run.replays
        results = (self._replay if replays else self._launch)(memory, q, k, cos, sin, dim)
        rotated = results[0] if k is None and results else results
        return narrowed(rotated) if self._keep_dtype else rotated

    def _replay(self, memory: TableMemory, q: Any, k: Any, cos: Tensor, sin: Tensor, dim: int | None) -> Any:
        """As `_launch`. Where the signature is known, the host makes no view and looks at no shape."""
        q_heads, q_norm = q.for_signature() if type(q) is Normed else (q, None)
        k_heads, k_norm = k.for_signature() if type(k) is Normed else (k, None)
        key = self._op, override.order, (q_heads, k_heads, cos, sin), None, None, (dim, q_norm, k_norm)
        outputs = run.replays[0].replay(*key)
        if type(outputs) is tuple:
            return outputs
        return without_launch(key, outputs, lambda: self._launch(memory, q, k, cos, sin, dim))

    def _launch(self, memory: TableMemory, q: Any, k: Any, cos: Tensor, sin: Tensor, dim: int | None) -> Any:
        if (spec := self._spec(memory, q, k, cos, sin, dim)) is None:
            return None
        q_norm = k_norm = None
        if isinstance(q, Deferred):
            q, q_norm = (type(q) is Normed and q.fusable(spec.layout)) or (q.value(), None)
        if isinstance(k, Deferred):
            k, k_norm = (type(k) is Normed and k.fusable(spec.layout)) or (k.value(), None)
        return spec.launch(q, k, q_norm, k_norm)

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """q, k, cos, sin and unsqueeze_dim, or Nones if there are arguments besides."""
        names = self._variant.parameters
        given = {**dict(zip(names.in_order, args, strict=False)), **kwargs}
        is_well_formed = len(given) == len(args) + len(kwargs)
        q, k = given.pop(names.q, None), None if names.k is None else given.pop(names.k, None)
        cos = given.pop(names.cos, None)
        sin = cos if names.sin is None else given.pop(names.sin, None)
        unsqueeze_dim = given.pop("unsqueeze_dim", self._unsqueeze_dim)
        if self._variant.ignores_position_ids:
            given.pop("position_ids", None)
        return (q, k, cos, sin, unsqueeze_dim) if is_well_formed and not given else (None,) * 5

    def _spec(
        self, memory: TableMemory, q: Heads, k: Heads | None, cos: Tensor, sin: Tensor, dim: int | None
    ) -> LaunchSpec | None:
        is_learned = cos.requires_grad or sin.requires_grad
        # Autograd, a tracer or a transform must see the views made, and a selective checkpoint the same ops each time.
        if is_learned or not memory.has_addresses or in_tracer_or_dispatch_mode() or may_be_transformed():
            return launch_spec(self._variant, self._keep_dtype, q, k, cos, sin, dim)
        key = self, dim, q.shape, q.dtype, q.device, None if k is None else (k.shape, k.dtype)
        if (spec := memory.specs.get(key)) is None:
            spec = launch_spec(self._variant, self._keep_dtype, q, k, cos.detach(), sin.detach(), dim)
            memory.specs[key] = spec
        return spec
