"""`python -m rope_dispatch build`: fills the build cache, for machines that have no compiler."""

import os
import sys
from pathlib import Path

import torch

from ..backends._build.build import BuildError
from ..backends._build.cache_files import cache_folder, library_named, read_published
from ..backends._build.plain_paths import check_room
from ..backends._gpu.backend import load_launcher
from ..backends.cpu import build_kernels
from ..backends.triton.replay import load_host_code


def build() -> int:
    umask = os.umask(0o022)  # an image often runs as another user
    try:
        libraries = _fill_cache()
    except (BuildError, OSError) as error:
        print(f"rope_dispatch: cannot fill the build cache {cache_folder()}: {error}", file=sys.stderr)
        return 1
    finally:
        os.umask(umask)
    print(f"The build cache {cache_folder()} is ready. Libraries for this torch and Python: {len(libraries)}")
    return 0


def _fill_cache() -> list[Path]:
    cache_folder().mkdir(parents=True, exist_ok=True)
    check_room(cache_folder())
    loaders = (load_launcher, load_host_code) if torch.version.cuda or torch.version.hip else ()
    libraries = [library_named(load().__name__) for load in loaders] + build_kernels()
    for library in libraries:
        if read_published(library) is None:  # it was built for this process alone
            raise BuildError(f"{library} could not be written")
        for path, access in ((library.parent, 0o555), (library, 0o444)):  # a first use may have had another umask
            if (mode := path.stat().st_mode) & access != access:
                path.chmod(mode | access)
    return libraries
