"""Lets an adapters' module stand in for a whole module of a peer, whose other names a migrated file still uses."""

import importlib
from collections.abc import Callable
from typing import Any


def other_names_from(adapters: str, *originals: str) -> Callable[[str], Any]:
    """The `__getattr__` of the module `adapters`. It imports the original modules only when a name needs them."""

    def find(name: str) -> Any:
        missing = f"module {adapters!r} has no attribute {name!r}"
        if name.startswith("_"):  # tools probe every module for such names, and so does the import of a submodule
            raise AttributeError(missing)
        for original in originals:
            try:
                module = importlib.import_module(original)
            except ImportError as error:
                raise AttributeError(f"{missing}, and {original} cannot be imported to supply it: {error}") from error
            if hasattr(module, name):
                return getattr(module, name)
        raise AttributeError(f"{missing}, and nor has {' or '.join(originals)}")

    return find
