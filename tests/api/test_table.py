import copy
import pickle
import sys

import numpy as np
import pytest
import torch

import rope_dispatch as rd

from ..support import oracle
from ..support.processes import run_python


@pytest.mark.parametrize(("rotary_dim", "positions", "theta"), [(2, 1, None), (128, 40000, 5e5), (6, 2**20, 1e6)])
def test_a_built_table_is_float64_rounded_once(rotary_dim, positions, theta):
    table = rd.RopeTable.build(rotary_dim, positions, theta=theta)
    assert (table.rotary_dim, table.max_positions, table.cos.dtype) == (rotary_dim, positions, torch.float32)
    for plane, exact in zip(
        (table.cos, table.sin), oracle.build_table(rotary_dim, positions, theta or 1e4), strict=True
    ):
        assert abs(plane.numpy() - exact).max() <= 2**-25 + 1e-9


@pytest.mark.parametrize(
    "convert",
    [
        lambda model: model.half(),
        lambda model: model.to(torch.bfloat16),
        lambda model: model.type(torch.float64),
        lambda model: model.to("meta").to_empty(device="cpu"),
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
    ],
)
def test_a_table_survives_what_happens_to_its_model(convert):
    model = convert(torch.nn.Sequential(rd.RopeTable.build(8, 300, style="interleaved")))
    assert (model[0].style, model[0].sin.dtype) == ("interleaved", torch.float32)
    assert torch.equal(model[0].sin, rd.RopeTable.build(8, 300).sin)
    assert not model.state_dict()
    assert not list(model.buffers())


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.ci
def test_a_million_positions_build_in_little_more_memory_than_they_occupy():
    # Not ru_maxrss, which starts from the peak of the parent process.
    program = """
        def peak_bytes():
            return 1024 * next(int(line.split()[1]) for line in open("/proc/self/status") if "VmHWM" in line)

        config = {"model_type": "qwen2", "rope_scaling": {"rope_type": "yarn", "factor": 32.0}}
        rd.RopeTable.from_config(config, max_positions=1024)
        before = peak_bytes()
        table = rd.RopeTable.from_config(config, max_positions=2**20)
        print(table.cos.nbytes + table.sin.nbytes, peak_bytes() - before)
    """
    occupied, used = map(int, run_python(program).stdout.split())
    assert occupied == 2**29
    assert 0.9 * occupied < used < 1.15 * occupied


def test_a_table_built_in_inference_mode_is_an_ordinary_tensor():
    with torch.inference_mode():
        assert not rd.RopeTable.build(8, 8).cos.is_inference()


def test_a_cos_sin_cache_is_wrapped_without_a_copy():
    cache = torch.randn(5, 8, dtype=torch.bfloat16)
    table = rd.RopeTable.from_cos_sin_cache(cache)
    assert (table.cos.data_ptr(), table.sin.data_ptr()) == (cache.data_ptr(), cache[:, 4:].data_ptr())
    assert (table.rotary_dim, table.max_positions, table.cos.dtype) == (8, 5, torch.bfloat16)


@pytest.mark.parametrize("form", [lambda z: z, torch.view_as_real, lambda z: z.conj().resolve_conj().conj()])
def test_freqs_cis_rotates_as_complex_multiplication(form):
    freqs_cis, q = torch.polar(torch.ones(5, 4), torch.randn(5, 4)), torch.randn(5, 2, 8)
    rotated, _ = rd.rotary_embedding(q, None, rd.RopeTable.from_freqs_cis(form(freqs_cis)), layout="thd")
    expected = torch.view_as_real(torch.view_as_complex(q.view(5, 2, 4, 2)) * freqs_cis[:, None]).flatten(2)
    torch.testing.assert_close(rotated, expected)


@pytest.mark.parametrize(
    ("double", "remedy"),
    [
        (lambda plane: plane.repeat(1, 2), "the first half"),
        (lambda plane: plane.repeat_interleave(2, 1), "every second"),
    ],
)
def test_doubled_columns_need_a_stated_width(double, remedy):
    plain = rd.RopeTable.build(8, 5)
    cos, sin = double(plain.cos), double(plain.sin)
    with pytest.raises(ValueError, match=f"hold each angle twice, .* pass {remedy}"):
        rd.RopeTable(cos, sin)
    with pytest.raises(ValueError, match="rotary_dim must be twice the 8 columns"):
        rd.RopeTable(cos, sin, rotary_dim=8)
    assert rd.RopeTable(cos, sin, rotary_dim=16).rotary_dim == 16


@pytest.mark.parametrize(
    ("wrap", "shapes"),
    [
        (rd.RopeTable, [(5, 4)] * 2),
        (rd.RopeTable.from_cos_sin_cache, [(5, 8)]),
        (rd.RopeTable.from_freqs_cis, [(5, 4, 2)]),
    ],
)
def test_a_table_of_parameters_is_trained_and_saved(wrap, shapes):
    model, loaded = (
        torch.nn.Sequential(wrap(*(torch.nn.Parameter(torch.randn(it)) for it in shapes))) for _ in range(2)
    )
    before = model[0].sin.detach().clone()
    rd.rotary_embedding(torch.randn(5, 2, 8), None, model[0], layout="thd")[0].sum().backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    assert (model[0].sin != before).all()
    loaded.load_state_dict(model.state_dict())
    assert torch.equal(loaded[0].sin, model[0].sin)


def test_a_parameter_that_the_model_owns_is_saved_once():
    model = torch.nn.Module()
    model.cos, model.sin = (torch.nn.Parameter(torch.randn(5, 4)) for _ in range(2))
    model.table = rd.RopeTable(model.cos, model.sin)
    assert list(model.state_dict()) == ["cos", "sin"]
    model.load_state_dict({"cos": torch.ones(5, 4), "sin": torch.zeros(5, 4)})
    assert not model.table.sin.any()


def test_numpy_integers_are_ints():
    assert rd.RopeTable.build(np.int64(8), np.int32(4), theta=np.float32(100)).cos.shape == (4, 4)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: rd.RopeTable.build(7, 8), ValueError, "rotary_dim must be even and positive, got 7"),
        (lambda: rd.RopeTable.build(8.0, 8), TypeError, "rotary_dim must be an int"),
        (lambda: rd.RopeTable.build(8, 0), ValueError, "max_positions must be at least 1"),
        (lambda: rd.RopeTable.build(128, 2**24 + 1), ValueError, "set max_positions"),
        (lambda: rd.RopeTable.build(8, 8, theta=0), ValueError, "theta must be positive"),
        (lambda: rd.RopeTable.build(8, 8, theta=float("nan")), ValueError, "theta must be positive"),
        (lambda: rd.RopeTable.build(8, 8, theta="1e4"), TypeError, "theta must be a number"),
        (lambda: rd.RopeTable.build(8, 8, style="neox"), ValueError, "style must be 'half' for .* call 'neox'"),
        (lambda: rd.RopeTable.build(8, 8, style="GPT-J"), ValueError, "style must be 'interleaved' for .* 'GPT-J'"),
        (lambda: rd.RopeTable.build(8, 8, style="halves"), ValueError, "style must be 'half', 'interleaved' or"),
        (lambda: rd.RopeTable.build(8, 8, axes=[2, 1, 1]), ValueError, "each of the 4 pairs, got 3"),
        (lambda: rd.RopeTable.build(8, 8, axes=[0, 0, 0, -1]), ValueError, r"axes\[3\] must be at least 0"),
        (lambda: rd.RopeTable.build(8, 8, axes=[0, 0, 0, 16]), ValueError, "axes must be below 16"),
        (lambda: rd.RopeTable.build(8, 8, axes=[0, 0, 0, 1.0]), TypeError, r"axes\[3\] must be an int"),
        (lambda: rd.RopeTable.build(8, 8, axes=3), TypeError, "axes must be a sequence of ints"),
        (lambda: rd.RopeTable(torch.ones(4, 2), torch.ones(4, 3)), ValueError, "sin must have cos's shape"),
        (lambda: rd.RopeTable(torch.ones(4, 2), torch.ones(4, 2).half()), TypeError, "sin must have cos's dtype"),
        (lambda: rd.RopeTable(torch.ones(1, 4, 2), torch.ones(1, 4, 2)), ValueError, r"cos must be \[max_positions"),
        (lambda: rd.RopeTable.from_cos_sin_cache(torch.ones(4, 3)), ValueError, "an even rotary_dim"),
        (lambda: rd.RopeTable.from_freqs_cis(torch.ones(4, 3)), ValueError, "freqs_cis must be complex"),
    ],
)
def test_bad_tables(make, error, message):
    with pytest.raises(error, match=message):
        make()
