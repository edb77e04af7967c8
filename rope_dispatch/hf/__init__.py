"""Routes the q/k norm and rotation of an existing model through rope_dispatch. Imports no library of models."""

from . import _old_pickles, _pickles  # noqa: F401  (importing them registers what pickles need)
from ._patch import Patch, patch

__all__ = ["Patch", "patch"]
