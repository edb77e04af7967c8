"""Norms stay fused under FSDP2, FSDP1 and transformers' tensor parallelism."""

import sys

import pytest

from ..support.processes import finish, run_forked, start_python


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.parametrize(("family", "patches_first"), [("qwen3", False), ("phi", True)])
def test_fully_shard(family, patches_first, tmp_path):
    run_forked(f"""
import copy, os, sys, torch, rope_dispatch as rd
from torch.distributed.fsdp import fully_shard
from tests.hf.models import *
from tests.hf.test_adapted_norms import bind

os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
torch.distributed.init_process_group("gloo", init_method="file://{tmp_path}/store", rank=0, world_size=1)
model, ids = causal_lm("{family}").train(), tokens()
twin, mesh = copy.deepcopy(model), torch.distributed.device_mesh.init_device_mesh("cpu", (1,))
handle = rd.hf.patch(twin) if {patches_first} else None
for module in (twin.model.layers[0].self_attn, *twin.model.layers, twin):
    fully_shard(module, mesh=mesh)
handle = handle or rd.hf.patch(twin)
assert handle.fused == ATTENTIONS
expected = output_and_gradients(model, ids)
for fused in (LAYERS, 0):
    with expecting_fused_launches(fused):
        output, *gradients = output_and_gradients(twin, ids)
    assert_same([output, *(it.full_tensor() for it in gradients)], expected)
    handle.undo()
handle = rd.hf.patch(twin)
bind(twin), bind(model)
assert handle.fused == ATTENTIONS
with expecting_fused_launches(LAYERS):
    assert_same([twin(ids).logits], [model(ids).logits])
""")


@pytest.mark.slow
@pytest.mark.ci
def test_two_ranks(tmp_path):
    env = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0", "OMP_NUM_THREADS": 1, "WORLD_SIZE": 2}
    env |= {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": 1}
    program, imports = "main({}, {!r})", "from tests.hf.parallel_cases import main"
    envs = [env | {"RANK": rank, "LOCAL_RANK": rank} for rank in range(2)]
    for process in [start_python(program.format(rank, str(tmp_path)), envs[rank], imports) for rank in range(2)]:
        finish(process)
