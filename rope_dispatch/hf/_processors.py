"""Format 2 names these two in a pickled diffusers model."""

from ._routing import load_switch as load_routing
from ._switch import new_instance as new_processor

__all__ = ["load_routing", "new_processor"]
