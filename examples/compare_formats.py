"""Each cache format's size, and how far it moves a model's predictions from those with an fp32 cache.

    python examples/compare_formats.py

Each format runs with a plain and a Hadamard table. The texts are the model's own samples, from a fixed seed.
"""

import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # so that a checkout runs uninstalled
sys.path.insert(0, str(Path(__file__).resolve().parent))

from cache_formats import FORMATS, size_in_bytes
from generate import PAGE_SIZE, PROMPTS, Decoder, load, parser_for


def sampled(model: Any, prompt: list[int], length: int) -> list[int]:
    ids = torch.tensor([prompt], device=model.device)
    options = {"min_length": length, "max_length": length, "do_sample": True}
    tokens: list[int] = model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0].tolist()
    return tokens


def predictions(model: Any, texts: list[list[int]], cache_format: str, hadamard: bool = False) -> tuple[Tensor, int]:
    """The log-probabilities after each token, and the bytes that a token takes in all layers."""
    decoder = Decoder(model, len(texts), len(texts[0]), cache_format, hadamard)
    logits = model.lm_head(decoder.hidden_states(texts))
    slots = len(decoder.caches[0].k) * PAGE_SIZE
    return logits.float().log_softmax(-1), sum(map(size_in_bytes, decoder.caches)) // slots


@torch.inference_mode()
def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--tokens", type=int, default=512, help=f"in each of the {len(PROMPTS)} texts")
    options = parser.parse_args()
    model, tokenizer = load(options.model, options.device, getattr(torch, options.dtype))
    prompts = tokenizer(PROMPTS).input_ids
    if options.tokens <= max(map(len, prompts)):
        parser.error(f"--tokens must be more than the longest prompt's {max(map(len, prompts))}")

    torch.manual_seed(0)
    texts = [sampled(model, prompt, options.tokens) for prompt in prompts]
    exact, _ = predictions(model, texts, "float32")
    print("| format | bytes a token | KL divergence, nats | with Hadamard | same top token | with Hadamard |")
    print("|---|--:|--:|--:|--:|--:|")
    for name in FORMATS:
        divergences, agreements = [], []
        for hadamard in (False, True):
            found, size = predictions(model, texts, name, hadamard)
            divergences.append(f"{(exact.exp() * (exact - found)).sum(-1).mean():.6f}")
            agreements.append(f"{(found.argmax(-1) == exact.argmax(-1)).float().mean():.1%}")
        print(f"| `{name}` | {size} | {' | '.join(divergences + agreements)} |", flush=True)


if __name__ == "__main__":
    main()
