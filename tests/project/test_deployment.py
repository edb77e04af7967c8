"""Runs the Dockerfile of docs/deployment.md without Docker. Each stage has a folder for its file system."""

import json
import os
import re
import shutil
import stat
import string
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from rope_dispatch.backends.cpu.toolchain import instruction_set, instruction_sets

from ..support.processes import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.ci]
# What Debian's packages would put on the path.
PACKAGES = {"g++": ("c++", "g++", "as", "ld")}


class Stage:
    """The base image has Python and a shell. What apt and pip would download is linked from this machine."""

    def __init__(self, root, earlier):
        self.root, self.earlier, self.errors = root, earlier, ""
        for folder in ("bin", "site", "tmp"):
            (root / folder).mkdir(parents=True)
        self.link("sh", "which", "ninja")
        for package in Path(sysconfig.get_path("purelib")).iterdir():
            if not re.match(r"pip\b|.*rope_dispatch", package.name):
                (root / "site" / package.name).symlink_to(package)
        offline = {"PIP_NO_INDEX": "1", "PIP_NO_DEPS": "1", "PIP_NO_BUILD_ISOLATION": "0"}  # pip reads 0 as "do not"
        places = {"PATH": "bin", "PYTHONPATH": "site", "TMPDIR": "tmp", "HOME": "home"}
        self.variables = offline | {name: str(root / folder) for name, folder in places.items()}
        self.variables["PATH"] += f"{os.pathsep}{root.parent / 'base'}"

    def link(self, *programs):
        path = os.pathsep.join([os.environ["PATH"], sysconfig.get_path("scripts")])
        for program in programs:
            (self.root / "bin" / program).symlink_to(shutil.which(program, path=path))

    def rooted(self, text):
        return re.sub(r"(?<![^\s=])/", f"{self.root}/", text)

    def run(self, command, **variables):
        options = {"cwd": self.root, "env": self.variables | variables, "umask": 0o077}
        result = subprocess.run(self.rooted(command), shell=True, capture_output=True, text=True, **options)
        assert result.returncode == 0, result.stdout + result.stderr
        self.errors += result.stderr
        return result.stdout

    def follow(self, instruction, text):
        if instruction == "RUN" and text.startswith("apt-get"):
            self.link(*PACKAGES[text.split()[-1]])
        elif instruction == "RUN":
            self.run(text)
        elif instruction == "ENV":
            name, value = self.rooted(text).split("=")
            self.variables[name] = string.Template(value).substitute(self.variables)
        elif instruction == "COPY" and text.startswith("--from="):
            stage, source, target = text.removeprefix("--from=").split()
            shutil.copytree(f"{self.earlier[stage]}{source}", self.rooted(target), symlinks=True)
        elif instruction == "COPY":
            source, target = text.split()
            ignore = shutil.ignore_patterns(".*", "build", "*.egg-info", "tests")
            shutil.copytree(ROOT / source, self.rooted(target), symlinks=True, ignore=ignore)
        elif instruction == "USER":
            self.lose_ownership()
        else:
            assert instruction == "CMD"
            self.command = " ".join(json.loads(text))

    def cached_files(self):
        cache = Path(self.variables["ROPE_DISPATCH_CACHE_DIR"])
        return {path: path.stat().st_mtime_ns for path in (cache, *cache.rglob("*"))}

    def lose_ownership(self):
        """Another user might not reach this machine's Python, so the permissions are checked instead."""
        self.files_at_the_start = self.cached_files()
        for path in self.files_at_the_start:
            needed = stat.S_IROTH | stat.S_IXOTH * path.is_dir()
            assert path.stat().st_mode & needed == needed, path
            path.chmod(0o555)


def instructions():
    (dockerfile,) = re.findall(r"^```dockerfile\n(.*?)^```", (ROOT / "docs/deployment.md").read_text(), re.M | re.S)
    return [line.split(maxsplit=1) for line in dockerfile.splitlines() if line and not line.startswith("#")]


def test_the_image_runs_the_cpu_kernels_with_no_compiler_on_any_processor(tmp_path):
    (tmp_path / "base").mkdir()  # a virtual environment links to its Python, which has one path in both stages
    (tmp_path / "base/python").symlink_to(Path(sys.executable).resolve())
    stages, finished, name = [], {}, None
    for instruction, text in instructions():
        if instruction != "FROM":
            stages[-1].follow(instruction, text)
            continue
        if stages:  # no path of an earlier stage leads anywhere
            finished[name] = stages[-1].root.rename(tmp_path / f"finished-{name}")
        name = text.partition(" AS ")[2] or "image"
        stages.append(Stage(tmp_path / name, finished))
    builder, image = stages
    assert re.findall(r"finished the CPU kernels for (\w+)", builder.errors) == instruction_sets()

    for capability, kernels in (({}, instruction_set()), ({"ATEN_CPU_CAPABILITY": "default"}, instruction_sets()[0])):
        output = image.run(image.command, **capability)
        assert "C++ compiler: none" in output
        assert f"cpu    usable, with C++ kernels for {kernels}\n" in output
    assert re.search(r"cpu +cpu +\w+( +[\d.]+ ok){3}", image.run("python -m rope_dispatch check"))
    assert image.errors == ""
    assert image.cached_files() == image.files_at_the_start  # root may write whatever the permissions
    assert not (image.root / "home/.cache/rope_dispatch").exists()

    loaded = image.run("""python -c 'import torch; print(open("/proc/self/maps").read())'""")
    for library in (path for path in image.cached_files() if path.suffix == ".so"):
        section = subprocess.check_output(["readelf", "--dynamic", library], text=True)
        assert not re.search(r"\(R(UN)?PATH\)", section)
        needed = re.findall(r"\(NEEDED\).*\[(.*)\]", section)
        assert "libc10.so" in needed
        assert [name for name in needed if f"/{name}" not in loaded] == []
