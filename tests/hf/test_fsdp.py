"""FSDP2 shards a norm's weight, and makes it whole for the forward pass."""

import pytest

from ..support.processes import run_forked


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.parametrize(("family", "patches_first"), [("qwen3", False), ("phi", True)])
def test_fully_shard(family, patches_first, tmp_path):
    run_forked(f"""
import copy, os, sys, torch, rope_dispatch as rd
from torch.distributed.fsdp import fully_shard
from tests.hf.models import *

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
""")
