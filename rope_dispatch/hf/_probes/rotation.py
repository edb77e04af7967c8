"""Prepares to serve one call of a rotation function, and finds what to expect of it."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

from .._common.findings import UnprovenError
from .._run.call_site import ProvenCall, refusal
from .._run.versions import Version, Versions
from .guesses import Guesses, Written, written_call
from .isolation import apart_from_the_call
from .proof import FailsError, HasKernelError, Proof, prove

__all__ = ["Written", "proven_call", "written_call"]

_MOST_SEARCHES = 3  # a rotation that runs on a guess is nearly always proven for that guess
_AT_FIRST_CALL = "so its first call will show whether it is a rotation; read the handle again after a step"


def proven_call(name: str, function: Callable[..., Any], written: Written) -> ProvenCall:
    """Raises `UnprovenError` if the function runs, and is no rotation of ours in any form that could be guessed."""
    try:
        version = Version(function)
        count, doubt = version.probed(lambda: expectation(function, written))
    except UnprovenError as reason:
        raise UnprovenError(refusal(name, function, reason)) from None
    versions = Versions(version, functools.partial(prove, rebinds=written.rebinds))
    return ProvenCall(name, count, doubt and refusal(name, function, doubt), versions)


def expectation(function: Callable[..., Any], written: Written) -> tuple[int, str | None]:
    """How many tensors the call rotates, and why that could not be shown."""
    guesses, proof, reasons = Guesses(function, written), Proof(function, None, written.rebinds), []
    if not guesses.has_tables:
        raise UnprovenError("is not given both heads and a table of angles")
    with apart_from_the_call(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of wrong guesses
        for form in guesses.forms():
            try:
                if proof.runs(form):
                    return len(proof.reading(form, form, None).heads), None
            except HasKernelError as reason:  # a wrong guess could make it read out of bounds
                return guesses.count, f"{reason}, {_AT_FIRST_CALL}"
            except FailsError:
                pass
            except UnprovenError as reason:
                reasons.append(str(reason))
            if proof.searches >= _MOST_SEARCHES:
                break
    if not reasons:
        return guesses.count, f"fails on small CPU tensors, {_AT_FIRST_CALL}"
    if guesses.has_unknown_options:
        return guesses.count, f"is given options that are known only when it runs, {_AT_FIRST_CALL}"
    raise UnprovenError(min(reasons, key=lambda reason: reason.startswith(("computes no", "is not given"))))
