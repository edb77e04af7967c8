"""Paths that mean the same to every tool, and a temporary folder that has one.

torch writes paths into ninja's file almost as they are, and nvcc and hipcc into shell commands. There a colon, a space,
a quote or a `$` is syntax. So a path with such a character never reaches them.
"""

import atexit
import contextlib
import functools
import re
import shutil
import tempfile
from pathlib import Path

_SPECIAL = re.compile(r"[^\w.+-]", re.ASCII)
_SYSTEM_TEMPORARY_FOLDERS = "/tmp", "/var/tmp", "/dev/shm"
_LEAST_ROOM_BYTES = 2**22


def is_plain(path: Path) -> bool:
    return not any(map(_SPECIAL.search, path.absolute().parts[1:]))


def check_room(folder: Path) -> None:
    """Raises OSError if the folder is not writable, or is full. Only a write meets a quota."""
    with tempfile.TemporaryFile(dir=folder) as file:
        file.write(bytes(_LEAST_ROOM_BYTES))


def temporary_folder() -> Path:
    """The user's own, unless it is full or its path is not plain."""
    own = tempfile.gettempdir()
    for name in (own, *_SYSTEM_TEMPORARY_FOLDERS):
        with contextlib.suppress(OSError):
            if is_plain(folder := Path(name).resolve()):
                check_room(folder)
                return folder
    return Path(own)


def plain_alias(path: Path | str) -> str:
    """A plain and absolute path to the same file, by way of a link if need be."""
    path = Path(path).absolute()
    if is_plain(path):
        return str(path)
    if not _SPECIAL.search(path.name):  # a program may look at its own name, or for its neighbours
        return str(Path(plain_alias(path.parent), path.name))
    try:
        return str(_link_to(path))
    except OSError:
        return str(path)


@functools.cache
def _link_to(path: Path) -> Path:
    """It lasts as long as the process, since another thread may see it in the environment during a build."""
    folder = tempfile.mkdtemp(prefix="rope_dispatch-", dir=temporary_folder())
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    link = Path(folder, _SPECIAL.sub("_", path.name))
    link.symlink_to(path)
    return link
