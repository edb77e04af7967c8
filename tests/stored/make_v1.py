"""Writes version 1 of the stored files: `python -m tests.stored.make_v1 FOLDER`, with the package of commit 3b9fe78.

Files that are committed are never made again. A new format gets a new folder.
"""

import pickle
import sys
from pathlib import Path

import torch

import rope_dispatch as rd

from .models import HEADS, WIDTH, Model, Step


def step_inputs():
    torch.manual_seed(0)
    fp8 = (torch.randn(2, 4, HEADS, WIDTH).to(torch.float8_e4m3fn) for _ in "kv")
    cache = rd.KVCache(*fp8, k_scale=torch.tensor([0.5, 0.25]), v_scale=torch.tensor(2.0))
    latents = rd.MLACache(torch.randn(2, 4, WIDTH), torch.randn(2, 4, WIDTH))
    return (
        torch.randn(5, HEADS, WIDTH),
        torch.tensor([0, 2, 5]),
        cache,
        latents,
        rd.HeadNorm(torch.randn(WIDTH), 1e-3, 1.0),
    )


def main(folder):
    folder.mkdir()
    _, _, cache, _, norm = step_inputs()
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4}
    objects = {
        "table": rd.RopeTable.build(WIDTH, 16, style="interleaved", scaling=yarn, axes=[0, 1, 2, 1]),
        "kv_cache": cache,
        "pooled_cache": rd.KVCache(*torch.randn(2, 2, 2, HEADS, 4, WIDTH)[1].unbind(), layout="hnd"),
        "mla_cache": rd.MLACache(
            *torch.randn(2, 4, 2 * WIDTH).to(torch.float8_e5m2).chunk(2, -1), scale=torch.tensor(0.5)
        ),
        "norm": norm,
    }
    for name, value in objects.items():
        torch.save(value, folder / f"{name}.pt")
    (folder / "table.pickle").write_bytes(pickle.dumps(objects["table"]))

    model, hidden_states = Model(), torch.randn(2, 3, HEADS * WIDTH)
    for weight in (model.attention.q_norm.weight, model.attention.k_norm.weight):
        torch.nn.init.normal_(weight)
    expected = {"hidden_states": hidden_states, "model": model(hidden_states).detach(), "step": Step()(*step_inputs())}
    assert rd.hf.patch(model).patched == ["attention"]
    torch.save(model, folder / "patched_model.pt")

    program = torch.export.export(Step(), step_inputs())
    for node in program.graph.nodes:  # they hold paths of the machine
        node.meta.pop("stack_trace", None)
    torch.export.save(program, folder / "step.pt2")
    torch.save(expected | {name: fields_of(value) for name, value in objects.items()}, folder / "expected.pt")


def fields_of(value):
    """Everything that an object shows its user, as plain tensors and numbers."""
    names = {
        rd.RopeTable: "cos sin style axes attention_factor softmax_scale_factor",
        rd.KVCache: "k v layout k_scale v_scale",
        rd.MLACache: "latent rope scale",
        rd.HeadNorm: "weight eps weight_offset",
    }
    return {name: getattr(value, name) for name in names[type(value)].split()}


if __name__ == "__main__":
    main(Path(sys.argv[1]))
