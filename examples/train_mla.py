"""Trains a small DeepSeek-style language model twice: through `mla_rope`, and in plain PyTorch.

    python examples/train_mla.py

It prints both loss curves, and exits with 1 if they part. The text to learn is this file.
"""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # so that a checkout runs uninstalled

import rope_dispatch as rd

WIDTH, HEADS, LAYERS, Q_RANK, KV_RANK = 128, 4, 2, 64, 32
NOPE, ROPE, V_WIDTH = 32, 16, 32
BATCH, LENGTH = 16, 64

Rope = Callable[[Tensor, Tensor, Tensor, rd.RopeTable], tuple[Tensor, Tensor, Tensor]]


def fused_rope(q: Tensor, kv: Tensor, k_pe: Tensor, table: rd.RopeTable) -> tuple[Tensor, Tensor, Tensor]:
    return rd.mla_rope(q, kv, k_pe, table, layout="bhsd")


def plain_rope(q: Tensor, kv: Tensor, k_pe: Tensor, table: rd.RopeTable) -> tuple[Tensor, Tensor, Tensor]:
    def rotate(channels: Tensor) -> Tensor:
        x, y = channels[..., 0::2], channels[..., 1::2]
        return torch.cat([x * table.cos - y * table.sin, x * table.sin + y * table.cos], dim=-1).to(channels.dtype)

    k = torch.cat([kv[..., :NOPE], rotate(k_pe)[:, None].expand(-1, HEADS, -1, -1)], dim=-1)
    return torch.cat([q[..., :NOPE], rotate(q[..., NOPE:])], dim=-1), k, kv[..., NOPE:]


class Block(nn.Module):
    def __init__(self, rope: Rope, table: rd.RopeTable) -> None:
        super().__init__()
        self.rope, self.table = rope, table
        self.down = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, Q_RANK + KV_RANK + ROPE, bias=False))
        self.q_up = nn.Sequential(nn.RMSNorm(Q_RANK), nn.Linear(Q_RANK, HEADS * (NOPE + ROPE), bias=False))
        self.kv_up = nn.Sequential(nn.RMSNorm(KV_RANK), nn.Linear(KV_RANK, HEADS * (NOPE + V_WIDTH), bias=False))
        self.out = nn.Linear(HEADS * V_WIDTH, WIDTH, bias=False)
        self.mlp = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.SiLU(), nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        q_latent, kv_latent, k_pe = self.down(x).split([Q_RANK, KV_RANK, ROPE], dim=-1)
        projections = self.q_up(q_latent), self.kv_up(kv_latent)
        q, kv = (flat.unflatten(2, (HEADS, -1)).transpose(1, 2) for flat in projections)
        mixed = F.scaled_dot_product_attention(*self.rope(q, kv, k_pe, self.table), is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        result: Tensor = x + self.mlp(x)
        return result


def train(rope: Rope, steps: int, device: str, compiled: bool) -> list[float]:
    torch.manual_seed(0)
    table = rd.RopeTable.build(ROPE, LENGTH, style="interleaved_to_half")
    blocks = [Block(rope, table) for _ in range(LAYERS)]
    model = nn.Sequential(nn.Embedding(256, WIDTH), *blocks, nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 256)).to(device)
    if compiled:
        model = torch.compile(model, fullgraph=True)  # type: ignore[assignment]
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    windows = torch.tensor(list(Path(__file__).read_bytes())).unfold(0, LENGTH + 1, 1)
    losses = []
    for starts in torch.randint(len(windows), (steps, BATCH)):
        text = windows[starts].to(device)
        loss = F.cross_entropy(model(text[:, :-1]).flatten(0, 1), text[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--compile", action="store_true", help="compile the model that uses mla_rope")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")

    fused = train(fused_rope, options.steps, options.device, options.compile)
    plain = train(plain_rope, options.steps, options.device, compiled=False)
    print("step  mla_rope  plain PyTorch")
    for step in sorted({*range(0, options.steps, 10), options.steps - 1}):
        print(f"{step:4}  {fused[step]:8.4f}  {plain[step]:8.4f}")
    gap = (torch.tensor(fused) - torch.tensor(plain)).abs().max().item()
    print(f"The curves differ by at most {gap:.1e}.")
    if not gap < 1e-3:
        raise SystemExit("That is more than rounding explains.")


if __name__ == "__main__":
    main()
