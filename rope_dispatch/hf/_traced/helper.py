"""Takes the place of a `Fusion` in a rewritten method."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._read.site_norms import NormsOfSite
from .._run.call_site import CallSite
from .._run.fusion import Fusion
from .._run.launch import narrowed
from .._run.record import LastCalls
from .choice import Planner
from .launches import Waiting, launched
from .values import OwnNormed, cat, plain


class TracedHelper:
    """`sites` are the fusion's. Those that are no `CallSite` can be traced as they are."""

    computed = staticmethod(plain)
    cat = staticmethod(cat)
    pending = Waiting

    def __init__(
        self,
        fusion: Fusion,
        keys: Sequence[str],
        site_norms: Mapping[int, NormsOfSite],
        last_calls: LastCalls,
        narrows_own: bool,
    ) -> None:
        self.norms, self.site_norms = {key: _Norm(key) for key in keys}, site_norms
        self.sites = [
            _Site(Planner(it, fusion, last_calls), narrows_own) if type(it) is CallSite else it for it in fusion.sites
        ]

    def __getitem__(self, index: Any) -> Any:
        return index


class _Site:
    def __init__(self, planner: Planner, narrows_own: bool) -> None:
        self._planner, self._narrows_own = planner, narrows_own

    def call(
        self,
        waiting: Waiting | None,
        norms: NormsOfSite | None,
        attention: nn.Module,
        function: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if norms is not None:
            q = _Norm(norms[0]).defer(getattr(attention, norms[0]), args[0], *norms[2])
            args = q, _Norm(norms[1]).defer(getattr(attention, norms[1]), args[1], *norms[2]), *args[2:]
        # Ours comes first, since the function may overwrite its inputs. After a graph break, this may run eagerly.
        ours = launched(self._planner, waiting, attention, function, args, kwargs) if is_dynamo_compiling() else None
        own = function(*[plain(argument) for argument in args], **kwargs)
        if ours is not None:
            return ours
        return narrowed(own) if self._narrows_own else own


class _Norm:
    def __init__(self, key: str) -> None:
        self._key = key

    def defer(self, module: Any, heads: Any, *axes: int) -> Any:
        result = module(heads)
        normed = OwnNormed(result, heads, self._key, module) if type(heads) is Tensor else result
        return normed.transpose(*axes) if axes else normed

    def after_rotation(self, module: Any, rotated: Any) -> Any:
        return module(plain(rotated))
