"""What only a real GPU can show: graphs, streams, launches, memory and size."""

import functools
import shutil
import threading
from unittest import mock

import pytest
import torch

import rope_dispatch as rd
from rope_dispatch.backends import faults

from ..support.processes import run_python

pytestmark = pytest.mark.gpu
NATIVE = "hip" if torch.version.hip else "cuda"
backends = pytest.mark.parametrize("backend", [NATIVE, "triton", "torch"])
kernels = pytest.mark.parametrize("backend", [NATIVE, "triton"])


def random(*shape, device="cuda"):
    return torch.randn(shape, dtype=torch.bfloat16, device=device)


def calls(tokens=64, inplace=False):
    q, k, v = random(tokens, 12, 128).split([8, 2, 2], dim=1)
    cache, table = rd.KVCache(random(8, 16, 2, 128), random(8, 16, 2, 128)), rd.RopeTable.build(64, 128, device="cuda")
    indices, k_pe = torch.arange(tokens, device="cuda"), v[:, 0, :64]
    norms = {name: rd.HeadNorm(random(128)) for name in ("q_norm", "k_norm")}
    fp8 = rd.KVCache(*random(2, 8, 16, 2, 128).to(torch.float8_e4m3fn), k_scale=torch.ones(2, device="cuda"))
    with_axes, by_axis = rd.RopeTable(table.cos, table.sin, axes=[0, 1, 2, 1] * 8), indices.repeat(3, 1)
    latents = rd.MLACache(*random(8, 16, 192).split([128, 64], dim=2))
    computed, floats = rd.RopeTable.axial([32, 32], 128, stored=False, device="cuda"), by_axis[:2] / 3
    layer_norm = rd.HeadNorm(random(8, 128), bias=random(128), centered=True, across_heads=True)
    other_norms = {"q_norm": layer_norm, "k_norm": rd.HeadNorm(None, after_rotation=True), "v_norm": norms["k_norm"]}
    joined = {"q": q, "q_nope": random(tokens, 8, 64), "q_out": random(tokens, 8, 192) if inplace else None}
    joined |= {"latent_norm": norms["k_norm"], "inplace": inplace}
    return {
        "other norms": lambda: rd.append_kv(
            k, v, cache, indices, computed, floats, q=q, inplace=inplace, **other_norms
        ),
        "q_nope": lambda: rd.append_mla(k[:, 0], k_pe, latents, indices, computed, indices, **joined),
        "everything fused": lambda: rd.append_kv(k, v, fp8, indices, with_axes, by_axis, q=q, inplace=inplace, **norms),
        "append_mla": lambda: rd.append_mla(k[:, 0], k_pe, latents, indices, table, indices, q=q, inplace=inplace),
        "rotary_embedding": lambda: rd.rotary_embedding(q, k, table, indices, inplace=inplace),
        "append_kv": lambda: rd.append_kv(k, v, cache, indices, table, indices, q=q, inplace=inplace),
        "mla_rope": lambda: rd.mla_rope(q, k, k_pe, table, indices, inplace=inplace),
    }


def kernels_launched(step):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        torch.cuda.synchronize()
    return [event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]


def test_auto_picks_the_native_kernel():
    assert rd.available_backends() == [NATIVE, "triton", "torch"]
    table = rd.RopeTable.build(8, 8).cuda()
    assert rd.explain(rd.rotary_embedding, random(1, 1, 8), None, table, layout="thd").backend == NATIVE


@pytest.mark.nvidia
def test_cuda_needs_neither_nvcc_nor_the_toolkits_headers(tmp_path):
    """The C++ compiler is alone on the path, and lists each header that it reads."""
    (tmp_path / "bin").mkdir()
    for tool in ("as", "ld", "sh", "which"):
        (tmp_path / "bin" / tool).symlink_to(shutil.which(tool))
    compiler = tmp_path / "bin/g++"
    compiler.write_text(f'#!/bin/sh\nexec {shutil.which("g++")} "$@" -H 2>>{tmp_path}/headers\n')
    compiler.chmod(0o755)
    program = """
        q, table = torch.tensor([[[1.0, 2, 3, 4]]], device="cuda"), rd.RopeTable.build(4, 8, device="cuda")
        print(f"{rd.rotary_embedding(q, None, table, 1, layout='thd', backend='cuda')[0][0, 0, 0]:.4f}")
    """
    hidden = dict.fromkeys(["CUDA_PATH", "CPATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH"])
    places = {"PATH": compiler.parent, "CXX": compiler, "CUDA_HOME": tmp_path, "ROPE_DISPATCH_CACHE_DIR": tmp_path}
    result = run_python(program, hidden | places)
    assert (result.stdout, "Warning" in result.stderr) == ("-1.9841\n", False)
    headers = {line.rpartition("/")[2] for line in (tmp_path / "headers").read_text().splitlines()}
    assert "Python.h" in headers
    assert not {name for name in headers if name.startswith(("cuda.", "cuda_runtime", "driver_types", "nvrtc"))}


@pytest.mark.parametrize(("hidden", "expected"), [([], "triton"), (["CC"], "torch")])
def test_without_a_device_compiler_auto_lands_on_triton_and_without_a_c_compiler_on_torch(tmp_path, hidden, expected):
    program = """
        arguments = torch.tensor([[[1.0, 2, 3, 4]]], device="cuda"), None, rd.RopeTable.build(4, 8, device="cuda"), 1
        for _ in range(2):
            rotated, _ = rd.rotary_embedding(*arguments, layout="thd")
        print(rd.explain(rd.rotary_embedding, *arguments, layout="thd").backend, f"{rotated[0, 0, 0]:.4f}")
    """
    names = ["CUDA_HOME", "ROCM_HOME", "ROPE_DISPATCH_CACHE_DIR", *hidden]
    result = run_python(program, dict.fromkeys(names, tmp_path) | {"TRITON_CACHE_DIR": None, "ROPE_DISPATCH_JIT": 0})
    assert result.stdout.split() == [expected, "-1.9841"]
    assert result.stderr.count(f"falls back to its {expected} backend") == 1


def test_triton_replays_in_python_without_a_cxx_compiler(tmp_path):
    program = """
        from unittest import mock
        from rope_dispatch._ops import run
        table, validations = rd.RopeTable.build(64, 64, device="cuda"), []
        for _ in range(3):
            (q, k, v), caches = torch.randn(3, 5, 2, 64, device="cuda"), torch.zeros(2, 2, 8, 2, 64, device="cuda")
            arguments = torch.randperm(8, device="cuda")[:5], table, torch.randint(64, (5,), device="cuda")
            with mock.patch.object(run, "run_checked", wraps=run.run_checked) as validate:
                found = rd.append_kv(k, v, rd.KVCache(*caches[0]), *arguments, q=q, backend="triton")
            wanted = rd.append_kv(k, v, rd.KVCache(*caches[1]), *arguments, q=q, backend="torch")
            torch.testing.assert_close((found, caches[0]), (wanted, caches[1]))
            print(validate.call_count, type(run.replays[-1]).__name__)
    """
    result = run_python(program, {"CXX": tmp_path / "none", "ROPE_DISPATCH_CACHE_DIR": tmp_path})
    assert result.stdout.split() == ["1", "PythonReplayer", "0", "PythonReplayer", "0", "PythonReplayer"]
    assert "Warning" not in result.stderr


def test_a_triton_that_cannot_launch_is_found_before_a_call_depends_on_it(tmp_path):
    program = """
        from rope_dispatch.backends.triton import internals
        internals.load = lambda compiled: lambda *arguments: 1 / 0
        arguments = torch.tensor([[[1.0, 2, 3, 4]]], device="cuda"), None, rd.RopeTable.build(4, 8, device="cuda"), 1
        for _ in range(2):
            print(f"{rd.rotary_embedding(*arguments, layout='thd')[0][0, 0, 0]:.4f}")
    """
    result = run_python(program, dict.fromkeys(["CUDA_HOME", "ROCM_HOME"], tmp_path) | {"ROPE_DISPATCH_JIT": 0})
    assert result.stdout.split() == ["-1.9841"] * 2
    assert result.stderr.count("falls back to its torch backend") == 1
    assert "cannot launch a kernel here: ZeroDivisionError" in result.stderr


def test_a_shape_that_triton_cannot_build_is_declined_alone():
    def backend_for(heads):
        return rd.explain(rd.rotary_embedding, random(1, heads, 8), None, table, layout="thd", backend="triton,torch")

    table = rd.RopeTable.build(8, 8, device="cuda")
    assert backend_for(heads=1).backend == "triton"
    with mock.patch(
        "rope_dispatch.backends.triton.launcher.compile_kernel", side_effect=RuntimeError("a bug")
    ) as build:
        with pytest.warns(RuntimeWarning, match="triton backend cannot take a call.*a bug") as warned:
            resolutions = [backend_for(heads=211) for _ in range(2)]
        assert build.call_count == len(warned) == 1
    assert all(it.backend == "torch" and "a bug" in it.rejected["triton"] for it in resolutions)
    assert backend_for(heads=1).backend == backend_for(heads=223).backend == "triton"


@kernels
def test_each_op_is_one_launch(backend):
    with rd.use_backend(backend):
        for call in calls().values():
            call()
            (kernel,) = kernels_launched(call)
            assert "rope_kernel" in kernel


@pytest.mark.parametrize(("tokens", "chunk"), [(1, 4), (30000, 8)])
def test_many_tokens_move_whole_vectors_and_few_move_halves(tokens, chunk):
    q, table = random(tokens, 1, 32), rd.RopeTable.build(32, tokens, device="cuda")
    (kernel,) = kernels_launched(lambda: rd.rotary_embedding(q, q, table, layout="thd", backend=NATIVE))
    assert kernel == f"rope_kernel_{chunk}"


@kernels
def test_each_backward_is_one_launch(backend):
    q, k, k_pe = (random(2, 9, *shape).requires_grad_() for shape in ((8, 128), (2, 128), (64,)))
    table, options = rd.RopeTable.build(64, 9, device="cuda"), {"layout": "bshd", "backend": backend}
    for inputs, outputs in (
        ((q, k), rd.rotary_embedding(q, k, table, **options)),
        ((q, k), rd.apply_cos_sin(q, k, table.cos, table.sin, **options)),
        ((q, k, k_pe), rd.mla_rope(q, k, k_pe, table, **options)),
    ):
        gradients = [torch.randn_like(output) for output in outputs]
        backward = functools.partial(torch.autograd.grad, outputs, inputs, gradients, retain_graph=True)
        backward()
        (kernel,) = kernels_launched(backward)
        assert "rope_kernel" in kernel


@kernels
@pytest.mark.parametrize("is_learned", [True, False])
def test_a_norms_backward_takes_one_more_launch_for_its_sums_and_is_the_same_on_every_run(backend, is_learned):
    inputs = [random(4, 999, heads, 128).requires_grad_() for heads in (8, 2)]
    parameters = [random(128), random(8, 128).float(), random(128)]
    inputs += [parameter.requires_grad_() for parameter in parameters if is_learned]
    norms = {"q_norm": rd.HeadNorm(parameters[0], bias=parameters[1]), "k_norm": rd.HeadNorm(parameters[2])}
    table = rd.RopeTable.build(128, 999).cuda()
    outputs = rd.rotary_embedding(*inputs[:2], table, layout="bshd", backend=backend, **norms)
    gradients = [torch.randn_like(output) for output in outputs]
    backward = functools.partial(torch.autograd.grad, outputs, inputs, gradients, retain_graph=True)
    first = backward()
    assert all(all(map(torch.equal, first, backward())) for _ in range(20))
    launched = kernels_launched(backward)
    assert ["norm_backward_kernel" in kernel for kernel in launched] == [True] * (1 + is_learned)


@kernels
@pytest.mark.parametrize("inplace", [False, True])
def test_only_the_outputs_are_allocated(inplace, backend):
    for name, call in calls(tokens=61, inplace=inplace).items():
        for _ in range(2):
            before = torch.cuda.memory_stats()["allocation.all.allocated"]
            with rd.use_backend(backend):
                call()
            assert torch.cuda.memory_stats()["allocation.all.allocated"] - before == (
                (name == "mla_rope") if inplace else 2
            )


@backends
def test_nothing_waits_for_the_device(backend):
    cache = rd.KVCache(random(8, 16, 2, 128), random(8, 16, 2, 128))
    bounds, page_table = torch.tensor([0, 3, 5], device="cuda"), torch.tensor([[1], [2]], device="cuda")
    ops = calls().values()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with rd.use_backend(backend):
            for call in ops:
                call()
        positions, rows = rd.packed_positions(bounds, 6, offsets=bounds[:2])
        slots = cache.slots(positions, page_table=page_table, rows=rows)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert slots.tolist() == [16, 17, 18, 35, 36, -1]


@backends
def test_every_kind_of_call_can_be_captured(backend):
    for name, call in calls().items():
        with rd.use_backend(backend):
            expected, graph = call(), torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                results = call()
        graph.replay()
        assert all(map(torch.equal, results, expected)), name


@backends
def test_a_graph_follows_new_slots_and_keeps_its_faults(backend, monkeypatch):
    monkeypatch.setattr(faults, "_flags", {})  # so that they are first needed during the capture
    cache = rd.KVCache(*torch.full((2, 2, 4, 1, 4), 9.0, device="cuda"))
    values = torch.tensor([1.0, 2.0, 3.0], device="cuda").view(3, 1, 1).repeat(1, 1, 4)
    slots = torch.tensor([2, -1, -1], device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        rd.append_kv(values, values, cache, slots, backend=backend)
    graph.replay()
    rd.check_indices()
    for new_slots in ([8, -1, -1], [-1, 5, -1]):
        slots.copy_(torch.tensor(new_slots))
        graph.replay()
    assert cache.v[..., 0].flatten().tolist() == [9, 9, 1, 9, 9, 2, 9, 9]
    with pytest.raises(IndexError, match="slot"):
        rd.check_indices()


@backends
@pytest.mark.parametrize("tokens", [3, 6000])
def test_a_bad_slot_shows_in_a_replayed_graph_and_stops_no_capture(backend, tokens):
    q, k, table = random(tokens, 8, 128), random(tokens, 2, 128), rd.RopeTable.build(128, tokens, device="cuda")
    cache, positions = rd.KVCache(torch.zeros_like(k), None), torch.arange(tokens, device="cuda")
    slots = positions.clone()

    def append():
        return rd.append_kv(k, None, cache, slots, table, positions, q=q, backend=backend)[0]

    slots[1] = tokens
    append()
    slots[1] = 1
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = append()
    with pytest.raises(IndexError, match=r"slot.* in an earlier call"):
        append()
    slots[2] = tokens
    graph.replay()
    assert result.isnan().flatten(1).sum(1).tolist() == [0, 0, 8 * 128] + [0] * (tokens - 3)
    with pytest.raises(IndexError, match="slot"):
        rd.check_indices()


@pytest.mark.parametrize(("backend", "jit"), [(NATIVE, 1), (NATIVE, 0), ("triton", 1)])
def test_a_process_may_make_its_first_call_inside_a_capture(backend, jit):
    program = f"""
        q, table = torch.tensor([[[1.0, 2, 3, 4]]], device="cuda"), rd.RopeTable.build(4, 8, device="cuda")
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            rd.rotary_embedding(q, None, table, 1, layout="thd", inplace=True, backend={backend!r})
        graph.replay()
        print(round(q[0, 0, 0].item(), 4))
    """
    assert run_python(program, {"ROPE_DISPATCH_JIT": jit}).stdout.split() == ["-1.9841"]


@kernels
def test_a_process_may_make_its_first_calls_from_several_threads(backend):
    program = f"""
        from concurrent.futures import ThreadPoolExecutor
        table, head = rd.RopeTable.build(4, 8, device="cuda"), torch.tensor([[[1.0, 2, 3, 4]]], device="cuda")
        inputs = [head.repeat(1, heads, 1) for heads in (1, 1, 2, 2, 3, 3)]
        rotate = lambda q: rd.rotary_embedding(q, None, table, 1, layout="thd", inplace=True, backend={backend!r})
        with ThreadPoolExecutor(len(inputs)) as threads:
            print(*(round(q[0, -1, 0].item(), 4) for q, _ in threads.map(rotate, inputs)))
    """
    assert run_python(program).stdout.split() == ["-1.9841"] * 6


@pytest.mark.parametrize("allocator", ["expandable_segments:True", "backend:cudaMallocAsync"])
def test_faults_are_recorded_under_other_allocators(allocator):
    program = """
        cache = rd.KVCache(*torch.zeros(2, 1, 4, 1, 4, device="cuda"))
        cache.slots(torch.tensor([4], device="cuda"))
        try:
            rd.check_indices()
        except IndexError as error:
            print(error)
    """
    assert (
        "no page" in run_python(program, {"PYTORCH_ALLOC_CONF": allocator, "PYTORCH_CUDA_ALLOC_CONF": allocator}).stdout
    )


def dependent_chain(x, weight, table, positions, backend, wait):
    """Each kernel reads what the one before wrote, the positions included."""
    for _ in range(8):
        q = (x @ weight).view(len(x), -1, 128)
        positions = (positions + 3) % table.max_positions
        for _ in range(3):
            wait()
            rd.rotary_embedding(q, None, table, positions, inplace=True, backend=backend)
        # Attention reads the cache straight after it is written, as in a model.
        cache, slots = rd.KVCache(*q.new_zeros(2, len(q), 8, 128)), torch.arange(len(q), device="cuda").flip(0)
        wait()
        rd.append_kv(q, q, cache, slots, table, positions, k_norm=rd.HeadNorm(weight[0, :128] * 32), backend=backend)
        wait()
        heads_first = (it[None].transpose(1, 2) for it in (q, cache.k[-64:], cache.v[-64:]))
        x = (q + torch.nn.functional.scaled_dot_product_attention(*heads_first)[0].transpose(0, 1)).flatten(1) / 2
    return x


@kernels
@pytest.mark.parametrize("tokens", [1, 300, 8192])
def test_overlapped_launches_see_their_inputs_on_side_streams_in_threads_and_in_graphs(tokens, backend):
    table = rd.RopeTable.build(128, 512, device="cuda")
    arguments = random(tokens, 1024), random(1024, 1024) / 32, table, torch.arange(tokens, device="cuda"), backend
    expected = dependent_chain(*arguments, wait=torch.cuda.synchronize)
    torch.cuda.synchronize()
    results = []

    def on_a_side_stream():
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**7)  # a launch on any other stream would run too early
            results.append(dependent_chain(*arguments, wait=lambda: None))

    threads = [threading.Thread(target=on_a_side_stream) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results.append(dependent_chain(*arguments, wait=lambda: None))
    graph.replay()
    torch.cuda.synchronize()
    assert [torch.equal(result, expected) for result in results] == [True] * 4


@kernels
@pytest.mark.slow
def test_more_than_2_to_the_31_elements_and_more_tiles_than_grid_rows(backend):
    tokens = 2**21 + 5
    row, table = random(1, 8, 128), rd.RopeTable.build(128, 7, device="cuda")
    q, positions = row.repeat(tokens, 1, 1), torch.arange(tokens, device="cuda") % 7
    cache = rd.KVCache(torch.zeros_like(q), q.new_zeros(tokens, 8, 8))
    slots = torch.arange(tokens, device="cuda").flip(0)
    rd.append_kv(q, row[..., :8].expand(tokens, 8, 8), cache, slots, table, positions, inplace=True, backend=backend)
    expected, _ = rd.rotary_embedding(row.expand(7, 8, 128), None, table, layout="thd", backend=backend)
    for position in range(7):
        assert (q[position::7] == expected[position]).all()
        assert (cache.k[(tokens - 1 - position) % 7 :: 7] == expected[position]).all()


@kernels
@pytest.mark.slow
def test_offsets_past_32_bits_of_chunks(backend):
    """Two tokens, and two slots of an fp8 cache, 32 GiB apart in one buffer."""
    buffer, table = torch.empty(2**34 + 512, dtype=torch.bfloat16, device="cuda"), rd.RopeTable.build(128, 7).cuda()
    k, indices = buffer.as_strided((2, 1, 128), (2**34, 128, 1)).copy_(random(2, 1, 128)), torch.tensor([1, 0]).cuda()
    caches = [buffer.view(torch.float8_e4m3fn).as_strided((2, 1, 128), (2**35, 128, 1), at) for at in (256, 384)]
    for source in (k.clone(), k):  # a distant cache alone, then distant tokens too
        twin, v = rd.KVCache(*torch.zeros(2, 2, 1, 128, dtype=torch.float8_e4m3fn, device="cuda")), random(2, 1, 128)
        _, expected = rd.append_kv(source.clone(), v, twin, indices, table, indices, backend=backend)
        rd.append_kv(source, v, rd.KVCache(*caches), indices, table, indices, inplace=True, backend=backend)
        torch.testing.assert_close(source, expected)
        assert torch.equal(caches[1].view(torch.uint8), twin.v.view(torch.uint8))
        torch.testing.assert_close(caches[0].float(), twin.k.float(), rtol=0.13, atol=2**-9)
    del buffer, k, caches, source
    torch.cuda.empty_cache()


@kernels
@pytest.mark.slow
def test_100000_calls_with_changing_token_counts_leave_memory_flat(backend):
    program = f"""
        import os, random
        qkv, indices = torch.randn(3000, 6, 64, device="cuda").bfloat16(), torch.arange(3000, device="cuda")
        table, cache = rd.RopeTable.build(64, 3000).cuda(), rd.KVCache(*qkv.new_zeros(2, 3000, 1, 64))
        for count in (10_000, 100_000):
            for _ in range(count // 2):
                tokens = random.randint(1, 3000)
                (q, k, v), positions = qkv[:tokens].split_with_sizes([4, 1, 1], 1), indices[:tokens]
                rd.rotary_embedding(q, k, table, positions, backend={backend!r})
                rd.append_kv(k, v, cache, positions, table, positions, q=q, inplace=True, backend={backend!r})
            torch.cuda.synchronize()
            resident_bytes = int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
            print(resident_bytes, torch.cuda.memory_allocated(), torch.cuda.memory_reserved())
    """
    host, allocated, reserved, host_after, *device_after = map(int, run_python(program).stdout.split())
    assert host_after - host < 2**20, "ten bytes a call would show"
    assert device_after == [allocated, reserved]


@pytest.mark.two_gpus
@backends
def test_the_tensors_device_is_used_and_the_current_one_is_kept(backend):
    q, table = torch.tensor([[[1.0, 2, 3, 4]]], device="cuda:1"), rd.RopeTable.build(4, 8, device="cuda:1")
    side = torch.cuda.Stream("cuda:1")
    side.wait_stream(torch.cuda.current_stream("cuda:1"))
    with torch.cuda.stream(side), torch.cuda.device(0):
        rotated, _ = rd.rotary_embedding(q, None, table, 1, layout="thd", backend=backend)
        assert torch.cuda.current_device() == 0
    side.synchronize()
    assert rotated[0, 0, 0].item() == pytest.approx(-1.9841, abs=1e-4)
    with pytest.raises(ValueError, match="table is on cuda:0"):
        rd.rotary_embedding(q, None, table.to("cuda:0"), 1, layout="thd", backend=backend)


def test_a_table_left_on_the_cpu_says_how_to_move_it():
    with pytest.raises(ValueError, match=r"table is on cpu.*call table.to\('cuda:0'\)"):
        rd.rotary_embedding(random(1, 1, 8), None, rd.RopeTable.build(8, 8), layout="thd")


def test_a_learned_table_stays_its_owners_parameter_across_devices():
    owner = torch.nn.Module()
    owner.cos, owner.sin = (torch.nn.Parameter(torch.rand(4, 2)) for _ in range(2))
    owner.table = rd.RopeTable(owner.cos, owner.sin)
    owner.cuda()
    assert owner.table.cos is owner.cos
    assert owner.cos.is_cuda
