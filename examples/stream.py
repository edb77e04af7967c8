"""Generates far past its window, with attention sinks in a ring and with shifted keys.

    python examples/stream.py --window 128 --max-new-tokens 1000 "Once upon a time"

The first tokens keep their slots, and the others wrap around. Positions never pass `window + shift`: when they get
there, every key in the ring is turned back by `shift`. So the table stays short, and the sinks stay near.
"""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # so that a checkout runs uninstalled
sys.path.insert(0, str(Path(__file__).resolve().parent))

from cache_formats import FORMATS
from generate import Decoder, load, parser_for

import rope_dispatch as rd


class RingDecoder(Decoder):
    """One sequence, one token at a time."""

    def __init__(self, model: Any, cache_format: str, window: int, sinks: int, shift: int) -> None:
        super().__init__(model, 1, window + shift, cache_format)
        self.window, self.sinks, self.shift = window, sinks, shift
        self.page_table[0] = torch.tensor(self.free_pages)  # in order, so that the ring's rows are its slots
        self.rows = torch.arange(window, device=model.device)
        self.position = 0

    def admit(self, counts: list[int]) -> tuple[Tensor, Tensor, list[Tensor]]:
        if self.position == self.window + self.shift:
            rd.move_tokens(self.caches, self.rows[self.sinks :], table=self.table, shift=-self.shift)
            self.position -= self.shift
        number, position = (self.rows.new_tensor([count]) for count in (self.lengths[0], self.position))
        slots = self.caches[0].slots(number, page_table=self.page_table, window=self.window, sinks=self.sinks)[0]
        self.lengths[0] += 1
        self.position += 1
        return position, slots, [self.rows[: self.lengths[0]]]


@torch.inference_mode()
def stream(decoder: RingDecoder, prompt: list[int], count: int, temperature: float, stops: list[int]) -> Iterator[int]:
    """It never picks one of `stops`."""
    for token in prompt[:-1]:
        decoder.hidden_states([[token]])
    token = prompt[-1]
    for _ in range(count):
        logits = decoder.model.lm_head(decoder.hidden_states([[token]]))[0].float()
        logits[stops] = -torch.inf
        token = int((logits / temperature).softmax(-1).multinomial(1) if temperature else logits.argmax())
        yield token
    rd.check_indices()


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("prompt", nargs="?", default="Once upon a time, in a small village by the sea, there")
    parser.add_argument("--cache", choices=FORMATS, help="the cache's format (default: --dtype)")
    parser.add_argument("--window", type=int, default=128)
    parser.add_argument("--sinks", type=int, default=4)
    parser.add_argument("--shift", type=int, default=32, help="each rounds the keys again, so keep it large")
    parser.add_argument("--max-new-tokens", type=int, default=1000)
    parser.add_argument("--temperature", type=float, default=0.8, help="0 takes the most likely token")
    options = parser.parse_args()
    if not (0 <= options.sinks < options.window and options.shift > 0 and options.temperature >= 0):
        parser.error("--sinks must be from 0 to below --window, --shift positive, and --temperature not negative")

    model, tokenizer = load(options.model, options.device, getattr(torch, options.dtype))
    if not (prompt := tokenizer(options.prompt).input_ids):
        parser.error("the prompt must have at least one token")
    decoder = RingDecoder(model, options.cache or options.dtype, options.window, options.sinks, options.shift)
    torch.manual_seed(0)
    tokens = list(stream(decoder, prompt, options.max_new_tokens, options.temperature, tokenizer.all_special_ids))
    print(tokenizer.decode(prompt + tokens))
    print(f"{'-' * 40}\n{len(prompt) + len(tokens)} tokens in a window of {options.window}.")


if __name__ == "__main__":
    main()
