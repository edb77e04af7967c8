"""The path of a call: replay it if it was validated before; otherwise validate it, and pick its route."""

from .router import Request, execute

__all__ = ["Request", "execute"]
