"""Only stored models of format 2 need this file. One that holds an adapter names the module that had it then."""

import sys

from . import flashinfer, sglang

for _part in ("formats", "fp8", "page", "rope", "video"):
    sys.modules[f"{__package__}._flashinfer_{_part}"] = flashinfer
sys.modules[f"{__package__}._sglang_stores"] = sglang
