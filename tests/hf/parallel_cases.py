"""What each of two gloo ranks runs for test_fsdp.py. Each compares with the same parallel model, unpatched."""

import copy
import datetime
import itertools

import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor

import rope_dispatch as rd

from .models import ATTENTIONS, LAYERS, assert_same, causal_lm, expecting_fused_launches, output_and_gradients, tokens

_FAMILIES = "qwen3", "gemma3"


def _compare(model, twin, handle, launches=LAYERS):
    def results(one):
        tensors = output_and_gradients(one, ids, use_cache=False)
        return [it for it in (it.to_local() if isinstance(it, DTensor) else it for it in tensors) if it.numel()]

    for _ in range(2):
        ids = tokens()
        with expecting_fused_launches(launches):
            found = results(twin)
        assert_same(found, results(model))
        assert len(handle.fused) == LAYERS, handle
    with torch.no_grad():
        assert_same(*([one(ids).logits] for one in (twin, model)))


def tensor_parallel(folder):
    for family in _FAMILIES:
        load = transformers.AutoModelForCausalLM.from_pretrained
        model, twin = (load(f"{folder}/{family}", tp_plan="auto").train() for _ in range(2))
        handle = rd.hf.patch(twin)
        assert handle.fused == ATTENTIONS, handle
        _compare(model, twin, handle)
        # Each rank has other heads, so only the hook's all-reduce makes these equal.
        own = twin.model.layers[0].self_attn.q_norm.weight.grad
        dist.all_gather(both := [torch.empty_like(own) for _ in range(2)], own)
        assert torch.equal(*both)


def flat_parameters():
    for use_orig_params, patches_first in itertools.product([False, True], repeat=2):
        model, recomputes = causal_lm("qwen3").train(), use_orig_params == patches_first
        if recomputes:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        twin, policy = copy.deepcopy(model), ModuleWrapPolicy({type(model.model.layers[0])})
        handle = rd.hf.patch(twin) if patches_first else None
        options = {"auto_wrap_policy": policy, "use_orig_params": use_orig_params, "device_id": torch.device("cpu")}
        model, twin = (FullyShardedDataParallel(one, **options) for one in (model, twin))
        _compare(model, twin, handle or rd.hf.patch(twin), LAYERS * (1 + recomputes))


def main(rank, folder):
    timeout = datetime.timedelta(seconds=120)
    torch.manual_seed(0)
    for family in _FAMILIES:
        causal_lm(family, tie_word_embeddings=False).save_pretrained(f"{folder}/{rank}/{family}")
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2, timeout=timeout)
    tensor_parallel(f"{folder}/{rank}")
    flat_parameters()
    dist.destroy_process_group()
