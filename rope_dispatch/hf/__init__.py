"""Routes the rotation of a loaded transformers model through rope_dispatch. Imports no transformers."""

from ._patch import Patch, patch

__all__ = ["Patch", "patch"]
