import re
import subprocess
import sys

import pytest
import torch

import rope_dispatch as rd
from rope_dispatch._cli import main, selfcheck
from rope_dispatch.backends._reference.angles import TokenAngles
from rope_dispatch.backends._reference.scatter import Scatter

from ..support import emulator
from ..support.processes import ROOT, run_python


def test_info_gives_versions_and_each_backends_reason():
    output = subprocess.check_output([sys.executable, "-m", "rope_dispatch", "info"], cwd=ROOT, text=True)
    assert f"rope_dispatch: {rd.__version__}" in output
    assert f"torch: {torch.__version__}" in output
    assert "cuda   not usable: it is for NVIDIA devices, and the device is cpu" in output
    assert "cpu    usable, with C++ kernels for " in output
    assert "torch  usable" in output
    for device in output.split("\nBackends for ")[1:]:
        is_unusable = ["not usable" in row for row in re.findall(r"^  \w.*", device, re.M)]
        assert is_unusable == sorted(is_unusable)


@pytest.mark.parametrize(("toolkit", "version"), [("cuda", "CUDA: 12.8\ndriver: 570.86\n"), ("hip", "ROCm: 12.8\n")])
@pytest.mark.ci
def test_info_has_printed_the_versions_if_a_backend_kills_it(tmp_path, toolkit, version):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 570.86\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    program = f"""
        import os
        from rope_dispatch import _cli
        torch.version.cuda = torch.version.hip = None
        torch.version.{toolkit} = "12.8"
        _cli.auto_rejection = lambda name, device: os._exit(0)
        _cli.main(["info"])
    """
    variables = {"PATH": tmp_path, "CXX": None, "ATEN_CPU_CAPABILITY": "default", "PYTHONUNBUFFERED": None}
    output = run_python(program, variables).stdout
    names = {line.partition(":")[0] for line in output.splitlines()}
    assert names >= {"Python", "OS", "driver", "triton", "torch-npu", "transformers", "diffusers", "devices"}
    assert version in output
    assert "C++ compiler: none\nbuild cache: " in output
    assert "ATEN_CPU_CAPABILITY: default\n" in output


def test_the_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"rope_dispatch {rd.__version__}\n"


def test_check_covers_every_usable_backend(monkeypatch, emulated_backend, capsys):
    emulator.install(monkeypatch, emulated_backend)
    assert main(["check"]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines() if line.count(" ok") == 3]
    rows = {(backend, op): cells for _, backend, op, *cells in lines}
    assert rows.keys() >= {(name, op) for name in ("cuda", "torch") for op in selfcheck.OPS}
    assert rows["torch", "rotary_embedding"][:2] == ["0.50", "ok"]
    assert rows["torch", "indices"] == ["ok"] * 3  # it measures no error


@pytest.mark.parametrize(
    ("owner", "method", "broken", "verdict"),
    [
        (TokenAngles, "_rotate", lambda self, channels, transposed: channels.clone(), "WRONG"),
        (TokenAngles, "_rotate", lambda self, channels, transposed: channels * torch.nan, "WRONG"),
        (Scatter, "store", lambda self, sink, stored: None, "WRONG"),
        (Scatter, "store", lambda self, sink, stored: 1 / 0, "FAILED"),
    ],
)
def test_check_fails_on_a_broken_backend(monkeypatch, capsys, owner, method, broken, verdict):
    monkeypatch.setattr(owner, method, broken)
    monkeypatch.setattr(selfcheck, "_ROTARY_DIMS", (22,))
    assert main(["check"]) == 1
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if line.startswith("cpu ")]
    assert {row[1] for row in rows if verdict in row} == {"torch"}
    assert sum(row[1] == "cpu" and row.count("ok") == 3 for row in rows) == len(selfcheck.OPS)
