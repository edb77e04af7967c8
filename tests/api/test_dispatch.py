import threading

import pytest
import torch

import rope_dispatch as rd

from ..support import emulator
from ..support.processes import run_forked, run_python

Q, TABLE = torch.ones(1, 1, 4), rd.RopeTable.build(4, 8)


def chosen(**options):
    return rd.explain(rd.rotary_embedding, Q, None, TABLE, layout="thd", **options).backend


@pytest.fixture
def nvidia(monkeypatch, emulated_backend):
    emulator.install(monkeypatch, emulated_backend)


def test_the_cpu_gets_its_own_backend_and_the_others_say_why():
    resolution = rd.explain("rotary_embedding", Q, None, TABLE, layout="thd")
    assert resolution.backend == "cpu"
    assert "NVIDIA" in resolution.rejected["cuda"]
    assert rd.available_backends("cpu") == ["cpu", "torch"]
    assert rd.available_backends("meta") == ["torch"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("device", ["cuda:99", "xpu:99"])
def test_warming_up_a_device_that_is_not_there(device):
    with pytest.raises(RuntimeError, match=f"cannot warm up {device}, since PyTorch cannot use it"):
        rd.warmup(device)


@pytest.mark.parametrize("order", ["torch", "PyTorch", " CUDA , torch ", "AUTO"])
def test_spellings(order):
    assert chosen(backend=order) == ("cpu" if order == "AUTO" else "torch")


def test_float64_goes_past_the_cpu_backend_with_a_reason():
    resolution = rd.explain("rotary_embedding", Q.double(), None, TABLE, layout="thd")
    assert (resolution.backend, resolution.rejected["cpu"]) == ("torch", "it does not support float64 tensors")


@pytest.mark.parametrize("order", ["", "cuda,", "auto,torch", "tpu"])
def test_unknown_names_list_the_known_ones(order):
    with pytest.raises(ValueError, match=r"cuda.*torch"):
        chosen(backend=order)
    with pytest.raises(ValueError, match=r"cuda.*torch"), rd.use_backend(order):
        pass


def test_a_forced_backend_that_cannot_run_gives_its_reason():
    assert chosen(backend="cuda") is None
    with pytest.raises(rd.BackendUnavailableError, match="cuda: it needs an NVIDIA GPU"):
        rd.rotary_embedding(Q, None, TABLE, layout="thd", backend="cuda")
    assert issubclass(rd.BackendUnavailableError, RuntimeError)


def test_the_argument_beats_the_context_which_beats_auto(nvidia):
    assert chosen() == "cuda"
    with rd.use_backend("torch"):
        assert (chosen(), chosen(backend="cuda"), chosen(backend="auto")) == ("torch", "cuda", "cuda")
        with pytest.raises(KeyError), rd.use_backend("auto"):
            assert chosen() == "cuda"
            raise KeyError
        assert chosen() == "torch"
    assert chosen() == "cuda"


def test_the_context_is_for_one_thread(nvidia):
    seen = []
    with rd.use_backend("torch"):
        thread = threading.Thread(target=lambda: seen.append(chosen()))
        thread.start()
        thread.join()
    assert seen == ["cuda"]


def test_explain_writes_nothing():
    q = torch.ones(1, 1, 4)
    assert rd.explain(rd.rotary_embedding, q, None, TABLE, 1, layout="thd", inplace=True).backend == "cpu"
    assert q.tolist() == [[[1, 1, 1, 1]]]
    with pytest.raises(ValueError, match="op must be one of rotary_embedding"):
        rd.explain(torch.add, q, q)


@pytest.mark.parametrize(
    ("value", "expected"),
    [("", "cpu"), ("cuda", "None"), ("Cuda,pytorch", "torch"), ("gpu", "ROPE_DISPATCH_BACKEND must be")],
)
def test_the_environment_variable_is_read_once_and_yields_to_the_context(value, expected):
    program = """
        import os
        def chosen():
            try:
                return rd.explain("rotary_embedding", torch.ones(1, 1, 4), None, table, layout="thd").backend
            except ValueError as error:
                return error
        table = rd.RopeTable.build(4, 8)
        print(chosen())
        os.environ["ROPE_DISPATCH_BACKEND"] = "torch"
        print(chosen())
        with rd.use_backend("torch"):
            print(chosen())
    """
    first, second, third = run_forked(program, {"ROPE_DISPATCH_BACKEND": value}).stdout.splitlines()
    assert first.startswith(expected)
    assert (second, third) == (first, "torch")


def test_importing_has_no_side_effects(tmp_path):
    program = """
        import sys
        assert not {"triton", "torch_npu", "torch.utils.cpp_extension", "torch._dynamo"} & set(sys.modules)
        assert not torch.cuda.is_initialized()
    """
    run_python(program, {"HOME": tmp_path, "XDG_CACHE_HOME": None, "ROPE_DISPATCH_CACHE_DIR": None})
    assert not list(tmp_path.iterdir())


def test_checking_every_call_raises_at_the_call():
    program = """
        table = rd.RopeTable.build(4, 8)
        rd.backends.faults.checked_on_host = lambda device: False
        try:
            rd.rotary_embedding(torch.ones(1, 1, 4), None, table, torch.tensor([8]), backend="torch")
        except IndexError as error:
            print(error)
    """
    assert "past the table" in run_forked(program, {"ROPE_DISPATCH_CHECK": "1"}).stdout
