"""Routes the q/k norm and rotation of a transformers or diffusers model through rope_dispatch. Imports neither."""

from ._patch import Patch, patch

__all__ = ["Patch", "patch"]
