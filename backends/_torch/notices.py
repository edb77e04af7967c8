"""Warnings that point at the user's line, however deep in the package or in PyTorch they arise."""

import inspect
import warnings


def warn_caller(message: str) -> None:
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] in ("rope_dispatch", "torch"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, RuntimeWarning, stacklevel=level)
