"""Where compiled code is kept, and how a reader knows that a file is whole.

A file is published by an atomic rename, so a reader sees all of it or nothing. It ends in a checksum,
because loading a truncated library or kernel kills the process.
"""

import os
import uuid
import zlib
from pathlib import Path


def cache_folder() -> Path:
    if chosen := os.environ.get("ROPE_DISPATCH_CACHE_DIR"):
        return Path(os.path.expanduser(chosen)).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "rope_dispatch").absolute()


def library_named(name: str) -> Path:
    return cache_folder() / name / f"{name}{'.pyd' if os.name == 'nt' else '.so'}"


def checksum(contents: bytes) -> bytes:
    return b"%08x" % zlib.crc32(contents)


def read_published(path: Path) -> bytes | None:
    """The contents, or None if the file is missing or damaged."""
    try:
        sealed = path.read_bytes()
    except OSError:
        return None
    return sealed[:-8] if sealed[-8:] == checksum(sealed[:-8]) else None


def publish(path: Path, contents: bytes) -> None:
    draft = path.with_name(f"draft-{uuid.uuid4().hex}")
    try:
        draft.write_bytes(contents + checksum(contents))  # a loader ignores what follows a library
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
