"""A continuous-batching engine's step, from the QKV projection to the caches, as one CUDA graph.

    python examples/serve_step.py

Each step mixes chunks of prompts with single decoded tokens, and is padded to a fixed size. On a GPU
the step is captured once, and replayed with each step's lengths and pages. On the CPU it runs eagerly.
Every finished request's queries and cache are compared with a plain computation of its whole
sequence, and the program exits with 1 if they differ.
"""

import argparse
import sys
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # so that a checkout runs uninstalled

import rope_dispatch as rd

LAYERS, Q_HEADS, KV_HEADS, HEAD_SIZE, VOCABULARY = 3, 8, 2, 64, 100
MAX_TOKENS, MAX_REQUESTS = 32, 4  # in one step
PAGE_SIZE, PAGES_PER_REQUEST = 8, 10
# Each request's prompt length, and how many tokens it then decodes.
REQUESTS = [(45, 6), (3, 12), (20, 2), (9, 9), (70, 4), (1, 5), (33, 7)]


@dataclass
class Request:
    tokens: Tensor  # all of them, since the model here samples nothing
    prompt_length: int
    done: int = 0
    pages: list[int] = field(default_factory=list)
    queries: list[Tensor] = field(default_factory=list)


class Layer:
    """Qwen3's form: a norm on each head of q and k. The cache is fp8, with a scale for each head of K."""

    def __init__(self, device: str) -> None:
        # An embedding stands in for everything up to the QKV projection.
        self.qkv = torch.randn(VOCABULARY, Q_HEADS + 2 * KV_HEADS, HEAD_SIZE, dtype=torch.bfloat16, device=device)
        self.q_norm, self.k_norm = (rd.HeadNorm(1 + torch.randn(HEAD_SIZE, device=device) / 8) for _ in "qk")
        shape = 2, MAX_REQUESTS * PAGES_PER_REQUEST, PAGE_SIZE, KV_HEADS, HEAD_SIZE
        k, v = torch.zeros(shape, dtype=torch.float8_e4m3fn, device=device)
        self.k_scale, self.v_scale = torch.tensor([0.02, 0.03], device=device), torch.tensor(0.02, device=device)
        self.cache = rd.KVCache(k, v, layout="nhd", k_scale=self.k_scale, v_scale=self.v_scale)

    def project(self, tokens: Tensor) -> tuple[Tensor, ...]:
        return self.qkv[tokens].split_with_sizes([Q_HEADS, KV_HEADS, KV_HEADS], dim=1)


class Engine:
    def __init__(self, device: str) -> None:
        self.table = rd.RopeTable.build(HEAD_SIZE, PAGE_SIZE * PAGES_PER_REQUEST, theta=1e6, device=device)
        self.layers = [Layer(device) for _ in range(LAYERS)]
        # The step's inputs. They keep their addresses and shapes, and `load` changes their contents.
        self.tokens = torch.zeros(MAX_TOKENS, dtype=torch.int64, device=device)
        self.cu_seqlens = torch.zeros(MAX_REQUESTS + 1, dtype=torch.int32, device=device)
        self.offsets = torch.zeros(MAX_REQUESTS, dtype=torch.int32, device=device)
        self.page_table = torch.full((MAX_REQUESTS, PAGES_PER_REQUEST), -1, dtype=torch.int32, device=device)

    def step(self) -> Tensor:
        """Every layer's queries. Tokens past the last request get position -1 and slot -1, so nothing stores them."""
        positions, rows = rd.packed_positions(self.cu_seqlens, MAX_TOKENS, self.offsets)
        slots = self.layers[0].cache.slots(positions, page_table=self.page_table, rows=rows)
        queries = []
        for layer in self.layers:
            q, k, v = layer.project(self.tokens)
            rd.append_kv(
                k, v, layer.cache, slots, self.table, positions,
                q=q, q_norm=layer.q_norm, k_norm=layer.k_norm, inplace=True,
            )  # fmt: skip
            queries.append(q)  # attention would read q and the cache here
        return torch.stack(queries)

    def captured_step(self) -> Callable[[], Tensor]:
        self.step()  # the inputs are all padding, so this warm-up stores nothing
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            queries = self.step()

        def replay() -> Tensor:
            graph.replay()
            return queries

        return replay

    def load(self, batch: list[tuple[Request, int]]) -> None:
        """`batch` holds each request with its count of new tokens."""
        idle = [0] * (MAX_REQUESTS - len(batch))
        tokens = torch.cat([request.tokens[request.done : request.done + count] for request, count in batch])
        self.tokens[: len(tokens)] = tokens
        self.cu_seqlens.copy_(torch.tensor([0, *(count for _, count in batch), *idle]).cumsum(0))
        self.offsets.copy_(torch.tensor([*(request.done for request, _ in batch), *idle]))
        self.page_table.fill_(-1)
        for row, (request, _) in enumerate(batch):
            self.page_table[row, : len(request.pages)] = torch.tensor(request.pages)

    def matches_plain_pytorch(self, request: Request) -> bool:
        length = len(request.tokens)
        cos, sin = self.table.cos[:length, None], self.table.sin[:length, None]

        def prepared(heads: Tensor, norm: rd.HeadNorm) -> Tensor:
            x, y = torch.nn.functional.rms_norm(heads.float(), [HEAD_SIZE], norm.weight, norm.eps).chunk(2, dim=-1)
            return torch.cat([x * cos - y * sin, x * sin + y * cos], dim=-1)

        def stored(cache: Tensor, scale: Tensor) -> Tensor:
            return cache.float()[request.pages].flatten(0, 1)[:length] * scale.view(-1, 1)

        for layer, queries in zip(self.layers, torch.cat(request.queries, dim=1), strict=True):
            q, k, v = layer.project(request.tokens)
            for result, expected, rounding in (
                (queries.float(), prepared(q, layer.q_norm), 2**-8),
                (stored(layer.cache.k, layer.k_scale), prepared(k, layer.k_norm), 2**-4),
                (stored(layer.cache.v, layer.v_scale), v.float(), 2**-4),
            ):
                if not torch.allclose(result, expected, rtol=rounding, atol=1e-4):
                    return False
        return True


def schedule(running: list[Request], free_pages: deque[int]) -> list[tuple[Request, int]]:
    """Decoding requests go first, and prompts share what is left of the step."""
    batch, room = [], MAX_TOKENS
    for request in sorted(running, key=lambda request: request.done < request.prompt_length):
        if count := min(room, max(1, request.prompt_length - request.done)):
            while len(request.pages) * PAGE_SIZE < request.done + count:
                request.pages.append(free_pages.popleft())
            batch.append((request, count))
            room -= count
    return batch


def main() -> int:
    parser = argparse.ArgumentParser(description="Runs a continuous-batching step, and checks what it stores.")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    device = parser.parse_args().device
    torch.manual_seed(0)
    engine = Engine(device)
    captures = engine.tokens.is_cuda
    step = engine.captured_step() if captures else engine.step
    waiting = deque(Request(torch.randint(VOCABULARY, (prompt + new,)), prompt) for prompt, new in REQUESTS)
    free_pages, running, wrong = deque(torch.randperm(MAX_REQUESTS * PAGES_PER_REQUEST).tolist()), list[Request](), 0

    print(f"{'Replaying one CUDA graph' if captures else 'Running eagerly'} on {device}\nprefill  decode  padding")
    while waiting or running:
        while waiting and len(running) < MAX_REQUESTS:
            running.append(waiting.popleft())
        batch = schedule(running, free_pages)
        engine.load(batch)
        counts = [count for _, count in batch]
        decoded = sum(request.done >= request.prompt_length for request, _ in batch)
        print(f"{sum(counts) - decoded:7}  {decoded:6}  {MAX_TOKENS - sum(counts):7}")

        for (request, count), queries in zip(batch, step()[:, : sum(counts)].split(counts, dim=1), strict=True):
            request.queries.append(queries.clone())  # the next replay overwrites them
            request.done += count
            if request.done == len(request.tokens):
                wrong += not engine.matches_plain_pytorch(request)
                free_pages.extend(request.pages)
        running = [request for request in running if request.done < len(request.tokens)]
    rd.check_indices()
    print(f"{len(REQUESTS) - wrong} of {len(REQUESTS)} requests match plain PyTorch")
    return 1 if wrong else 0


if __name__ == "__main__":
    with torch.inference_mode():
        sys.exit(main())
