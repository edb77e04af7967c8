"""Where compiled kernels are kept."""

import os
from pathlib import Path


def cache_folder() -> Path:
    if chosen := os.environ.get("ROPE_DISPATCH_CACHE_DIR"):
        return Path(os.path.expanduser(chosen)).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "rope_dispatch").absolute()
