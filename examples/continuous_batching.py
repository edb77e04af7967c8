"""Rotates and stores into the paged cache of transformers' continuous batching, in one launch a layer.

    python examples/continuous_batching.py "The capital of France is" "def fibonacci(n):"

It runs `generate_batch` with a Llama-style model's own attention and then with ours, and exits with 1 if they differ.
"""

import functools
import sys
from pathlib import Path
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from transformers import ContinuousBatchingConfig, GenerationConfig

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # so that a checkout runs uninstalled
sys.path.insert(0, str(Path(__file__).resolve().parent))

from generate import parse_and_load, parser_for

import rope_dispatch as rd


class PagedLayer:
    """One layer of a `PagedAttentionCache`, as a `KVCache`."""

    def __init__(self, paged: Any, layer: int) -> None:
        if hasattr(paged, "key_cache"):  # in transformers 5.17, K and V are flat tensors, and an index is a slot
            self.group, place = paged.layer_index_to_group_indices[layer]
            self.cache = rd.KVCache(paged.key_cache[place], paged.value_cache[place])
            self.page_size = self.block_rows = 1
            return
        # In 5.27, a block holds a page of K and one of V for each layer of a group. transformers' own K and V are
        # shifted views of all blocks, which overlap, so this takes only the layer's pages.
        allocator = paged.layer_to_allocator[layer]
        self.group, self.page_size = allocator.index, allocator.tokens_per_page
        self.block_rows = allocator.block_physical_stride
        layers, head_shape = allocator.layer_indices, allocator.cache_tensor.shape[-2:]
        blocks = allocator.cache_tensor.view(-1, len(layers), 2, self.page_size, *head_shape)
        self.cache = rd.KVCache(*blocks[:, layers.index(layer)].unbind(1), layout="nhd")

    def slots(self, indices: list[Tensor]) -> Tensor:
        """From a step's `write_index` or `read_index`. The layers of a group can share the result."""
        rows: Tensor = indices[self.group]
        return rows // self.block_rows * self.page_size + rows % self.block_rows


class PagedAttention:
    """Takes the place of the `forward` of a layer with full attention."""

    def __init__(self, attention: Any, table: rd.RopeTable) -> None:
        self.attention, self.table, self.own_forward = attention, table, attention.forward
        self.layer_in = functools.lru_cache(1)(lambda paged: PagedLayer(paged, attention.layer_idx))

    def __call__(self, hidden_states: Tensor, **step: Any) -> Any:
        if "write_index" not in step:  # transformers 5.27 first runs the model to learn its cache's shapes
            return self.own_forward(hidden_states, **step)
        attention, layer = self.attention, self.layer_in(step["cache"])
        projections = attention.q_proj, attention.k_proj, attention.v_proj
        q, k, v = (project(hidden_states[0]).unflatten(1, (-1, attention.head_dim)) for project in projections)
        slots, positions = layer.slots(step["write_index"]), step["position_ids"][0]
        rd.append_kv(k, v, layer.cache, slots, self.table, positions, q=q, inplace=True)
        if len(history := layer.slots(step["read_index"])):  # it is empty if no request has earlier tokens
            k, v = layer.cache.gather(history)
        q, k, v = (tokens.transpose(0, 1)[None] for tokens in (q, k, v))
        mixed = F.scaled_dot_product_attention(q, k, v, step["attention_mask"], enable_gqa=True)
        return attention.o_proj(mixed.transpose(1, 2).flatten(2)), None


def generate_batch(model: Any, prompts: list[list[int]], max_new_tokens: int) -> list[list[int]]:
    generation = GenerationConfig(max_new_tokens=max_new_tokens, do_sample=False, eos_token_id=-1)
    batching = ContinuousBatchingConfig(num_blocks=4 * len(prompts), max_batch_tokens=32, use_cuda_graph=False)
    results = model.generate_batch(prompts, generation, batching, progress_bar=False).values()
    outputs = {tuple(result.prompt_ids): result.generated_tokens for result in results if result.error is None}
    if missing := [prompt for prompt in prompts if tuple(prompt) not in outputs]:
        raise SystemExit(f"generate_batch failed for {len(missing)} of the prompts")
    return [outputs[tuple(prompt)] for prompt in prompts]


def main() -> None:
    options, model, tokenizer, prompts = parse_and_load(parser_for(__doc__))
    expected = generate_batch(model, prompts, options.max_new_tokens)

    length = max(map(len, prompts)) + options.max_new_tokens
    table = rd.RopeTable.from_config(model.config, max_positions=length, device=model.device)
    for layer in model.model.layers:
        layer.self_attn.forward = PagedAttention(layer.self_attn, table)
    outputs = generate_batch(model, prompts, options.max_new_tokens)
    for prompt, output in zip(prompts, outputs, strict=True):
        print(f"{tokenizer.decode(prompt + output, skip_special_tokens=True)}\n{'-' * 40}")
    if outputs != expected:
        raise SystemExit("The tokens differ from transformers'.")
    print(f"All {sum(map(len, outputs))} tokens equal transformers'.")


if __name__ == "__main__":
    main()
