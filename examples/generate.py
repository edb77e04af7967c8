"""Greedy decoding of a Llama-style checkpoint, with prompts of different lengths in one paged cache.

    python examples/generate.py --compare "The capital of France is" "def fibonacci(n):"
    python examples/generate.py --cache int8_by_head --hadamard

transformers loads the weights and the tokenizer. Attention is plain PyTorch, to keep this short.
"""

import argparse
import itertools
import sys
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # so that a checkout runs uninstalled
sys.path.insert(0, str(Path(__file__).resolve().parent))

from cache_formats import FORMATS, new_cache

import rope_dispatch as rd

PAGE_SIZE = 16
PROMPTS = ["The capital of France is", "def fibonacci(n):", "Once upon a time, in a small village by the sea, there"]


class Decoder:
    """Runs steps of packed tokens. Each sequence takes a free page when it outgrows its last."""

    def __init__(self, model: Any, sequences: int, max_length: int, cache_format: str, hadamard: bool = False) -> None:
        self.model, config = model, model.config
        self.head_size = model.model.layers[0].self_attn.head_dim
        self.table = rd.RopeTable.from_config(config, max_positions=max_length, device=model.device)
        if hadamard:  # over the largest power of two that divides a head. Attention needs no change
            self.table = self.table.with_hadamard(min(self.head_size & -self.head_size, 256))
        max_pages = -(-max_length // PAGE_SIZE)
        shape = sequences * max_pages, PAGE_SIZE, config.num_key_value_heads
        self.caches = [new_cache(cache_format, shape, self.head_size, model.device) for _ in model.model.layers]
        self.page_table = torch.full((sequences, max_pages), -1, device=model.device)
        self.free_pages = list(range(sequences * max_pages))
        self.lengths = [0] * sequences

    def step(self, new_tokens: list[list[int]]) -> list[int]:
        """Feed each sequence its new tokens, and return its most likely next one."""
        last = [end - 1 for end in itertools.accumulate(map(len, new_tokens))]
        best: list[int] = self.model.lm_head(self.hidden_states(new_tokens)[last]).argmax(-1).tolist()
        return best

    def hidden_states(self, new_tokens: list[list[int]]) -> Tensor:
        counts = [len(tokens) for tokens in new_tokens]
        positions, slots, histories = self.admit(counts)
        x = self.model.model.embed_tokens(torch.tensor([*itertools.chain(*new_tokens)], device=self.model.device))
        for layer, cache in zip(self.model.model.layers, self.caches, strict=True):
            attention, normed = layer.self_attn, layer.input_layernorm(x)
            projections = attention.q_proj, attention.k_proj, attention.v_proj
            q, k, v = (project(normed).unflatten(1, (-1, self.head_size)) for project in projections)
            rd.append_kv(k, v, cache, slots, self.table, positions, q=q, inplace=True)
            mixed = [_attend(queries, cache, seen) for queries, seen in zip(q.split(counts), histories, strict=True)]
            x = x + attention.o_proj(torch.cat(mixed).flatten(1))
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        states: Tensor = self.model.model.norm(x)
        return states

    def admit(self, counts: list[int]) -> tuple[Tensor, Tensor, list[Tensor]]:
        """The new tokens' positions and slots, and the slots that each sequence attends to, the newest last."""
        device = self.model.device
        bounds = torch.tensor([0, *itertools.accumulate(counts)], device=device)
        positions, rows = rd.packed_positions(bounds, sum(counts), offsets=torch.tensor(self.lengths, device=device))
        for row, count in enumerate(counts):
            for position in range(self.lengths[row], self.lengths[row] + count):
                if position % PAGE_SIZE == 0:
                    self.page_table[row, position // PAGE_SIZE] = self.free_pages.pop()
            self.lengths[row] += count
        histories = [
            self.caches[0].slots(torch.arange(length, device=device), page_table=self.page_table[row, None])[0]
            for row, length in enumerate(self.lengths)
        ]
        return positions, self.caches[0].slots(positions, page_table=self.page_table, rows=rows), histories


def _attend(q: Tensor, cache: rd.KVCache, history: Tensor) -> Tensor:
    k, v = (tokens.transpose(0, 1) for tokens in cache.gather(history, dtype=q.dtype))
    visible = torch.ones(len(q), len(history), dtype=torch.bool, device=q.device).tril(len(history) - len(q))
    return F.scaled_dot_product_attention(q.transpose(0, 1), k, v, visible, enable_gqa=True).transpose(0, 1)


@torch.inference_mode()
def generate(
    model: Any, prompts: list[list[int]], max_new_tokens: int, cache_format: str, hadamard: bool
) -> list[list[int]]:
    decoder = Decoder(model, len(prompts), max(map(len, prompts)) + max_new_tokens, cache_format, hadamard)
    stop = model.generation_config.eos_token_id
    stops = set(stop if isinstance(stop, list) else [stop])
    outputs: list[list[int]] = [[] for _ in prompts]
    running, new_tokens = list(range(len(prompts))), prompts
    while running:
        best = decoder.step(new_tokens)
        for row in running:
            outputs[row].append(best[row])
        running = [row for row in running if best[row] not in stops and len(outputs[row]) < max_new_tokens]
        new_tokens = [[best[row]] if row in running else [] for row in range(len(prompts))]
    rd.check_indices()
    return outputs


def generate_with_transformers(model: Any, prompt: list[int], max_new_tokens: int) -> list[int]:
    ids = torch.tensor([prompt], device=model.device)
    options = {"max_new_tokens": max_new_tokens, "do_sample": False, "repetition_penalty": 1.0}
    tokens: list[int] = model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0, len(prompt) :].tolist()
    return tokens


def load(name: str, device: str, dtype: torch.dtype) -> tuple[Any, Any]:
    try:
        config = AutoConfig.from_pretrained(name)
        if config.model_type != "llama":
            raise ValueError(f"this example decodes model_type 'llama', not {config.model_type!r}")
        rd.RopeTable.from_config(config, max_positions=1)  # finds a bad scaling before the weights load
        model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        return model.to(device), AutoTokenizer.from_pretrained(name)
    except Exception as error:  # transformers has no one type for a bad checkpoint
        cause = f" ({error.__context__})" if isinstance(error.__context__, ValueError) else ""
        raise SystemExit(f"cannot load {name}: {type(error).__name__}: {error}{cause}") from error


def parser_for(description: str | None) -> argparse.ArgumentParser:
    """With the options that the examples on this model share."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), default="float32")
    return parser


def parse_and_load(parser: argparse.ArgumentParser) -> tuple[argparse.Namespace, Any, Any, list[list[int]]]:
    """Adds the arguments for decoding several prompts. Returns the options, model, tokenizer and prompts' tokens."""
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--max-new-tokens", type=int, default=32)
    options = parser.parse_args()
    if options.max_new_tokens < 1:
        parser.error("--max-new-tokens must be at least 1")
    model, tokenizer = load(options.model, options.device, getattr(torch, options.dtype))
    prompts = tokenizer(options.prompts).input_ids
    if not all(prompts):
        parser.error("each prompt must have at least one token")
    return options, model, tokenizer, prompts


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--cache", choices=FORMATS, help="the cache's format (default: --dtype)")
    parser.add_argument("--hadamard", action="store_true", help="spread the keys' outliers before they are rounded")
    parser.add_argument("--compare", action="store_true", help="exit with 1 unless transformers gives the same tokens")
    options, model, tokenizer, prompts = parse_and_load(parser)
    outputs = generate(model, prompts, options.max_new_tokens, options.cache or options.dtype, options.hadamard)
    for prompt, output in zip(prompts, outputs, strict=True):
        print(f"{tokenizer.decode(prompt + output, skip_special_tokens=True)}\n{'-' * 40}")
    if options.compare:
        if outputs != [generate_with_transformers(model, prompt, options.max_new_tokens) for prompt in prompts]:
            raise SystemExit("The tokens differ from transformers'.")
        print(f"All {sum(map(len, outputs))} tokens equal transformers'.")


if __name__ == "__main__":
    main()
