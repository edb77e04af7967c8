import shutil
import subprocess
import sys
import zipfile

import pytest

from ..support.processes import ROOT


@pytest.mark.slow
def test_the_wheel_from_the_sdist_holds_every_source_and_runs(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, symlinks=True, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", source], check=True, capture_output=True)
    (wheel,) = source.glob("dist/*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}

    def files(folder):
        paths = (path for path in (ROOT / folder).rglob("*") if path.is_file() and path.suffix != ".pyc")
        return {path.relative_to(ROOT).as_posix() for path in paths}

    assert packed == files("rope_dispatch") | {f"rope_dispatch/{name}" for name in files("backends")}
    assert "rope_dispatch/py.typed" in packed
    subprocess.run([sys.executable, "-m", "rope_dispatch", "check"], cwd=site, check=True, capture_output=True)
