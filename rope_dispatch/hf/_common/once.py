"""Runs each probe of a model once, however many layers ask."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from .findings import UnprovenError

Answer = TypeVar("Answer")


class Once:
    def __init__(self) -> None:
        self._outcomes: dict[object, Any] = {}

    def __call__(self, probe: Callable[..., Answer], *args: object, key: object = None) -> Answer:
        """Remembers what a probe returns, or its refusal, by `key` or else by the arguments."""
        if (key := (probe, key or args)) not in self._outcomes:
            try:
                self._outcomes[key] = probe(*args)
            except UnprovenError as reason:
                self._outcomes[key] = reason
        if isinstance(outcome := self._outcomes[key], UnprovenError):
            raise UnprovenError(*outcome.args)
        return cast(Answer, outcome)
