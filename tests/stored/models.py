"""The classes that the stored files name. They stand for a user's own code, so leave them as they are."""

import torch
from torch import nn

import rope_dispatch as rd

HEADS, WIDTH = 2, 8


def apply_rotary_pos_emb(q, k, cos, sin, unsqueeze_dim=1):
    def rotated(x):
        first, second = x.chunk(2, dim=-1)
        return x * cos.unsqueeze(unsqueeze_dim) + torch.cat([-second, first], dim=-1) * sin.unsqueeze(unsqueeze_dim)

    return rotated(q), rotated(k)


class RotaryEmbedding(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("inv_freq", 100.0 ** -(torch.arange(0, WIDTH, 2) / WIDTH))

    def forward(self, x, position_ids):
        angles = (position_ids[..., None] * self.inv_freq).repeat(1, 1, 2)
        return angles.cos().to(x.dtype), angles.sin().to(x.dtype)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(HEADS * WIDTH, 3 * HEADS * WIDTH)
        self.q_norm, self.k_norm = nn.RMSNorm(WIDTH, 1e-6), nn.RMSNorm(WIDTH, 1e-6)

    def forward(self, hidden_states, position_embeddings):
        q, k, v = self.qkv(hidden_states).unflatten(2, (3, HEADS, WIDTH)).transpose(1, 3).unbind(2)
        cos, sin = position_embeddings
        q, k = apply_rotary_pos_emb(self.q_norm(q), self.k_norm(k), cos, sin)
        return nn.functional.scaled_dot_product_attention(q, k, v)


class Model(nn.Module):
    """In the manner of transformers, whose own classes change too often to be in a stored file."""

    def __init__(self):
        super().__init__()
        self.rotary_emb, self.attention = RotaryEmbedding(), Attention()

    def forward(self, hidden_states):
        position_ids = torch.arange(hidden_states.shape[1])[None]
        return self.attention(hidden_states, self.rotary_emb(hidden_states, position_ids))


class Step(nn.Module):
    """Calls every op. Two caches and a norm are inputs, and the third cache is a layer of a pool of its own."""

    def __init__(self):
        super().__init__()
        self.table = rd.RopeTable.build(WIDTH, 16)
        self.register_buffer("pool", torch.zeros(2, 2, 2, 4, HEADS, WIDTH))
        self.own_cache = rd.KVCache(*self.pool[1].unbind())

    def forward(self, x, bounds, cache, latents, norm):
        positions, rows = rd.packed_positions(bounds, len(x))
        slots = cache.slots(positions, rows=rows)
        q, k = rd.append_kv(x, 2 * x, cache, slots, self.table, positions, q=x, k_norm=norm)
        rd.append_kv(x, -x, self.own_cache, slots)
        rd.append_mla(x[:, 0], x[:, 1], latents, slots, self.table, positions)
        q, k = rd.rotary_embedding(q, k, self.table, positions, q_norm=norm)
        q, k = rd.apply_cos_sin(q, k, self.table.cos[positions], self.table.sin[positions], layout="thd")
        q, k, v = rd.mla_rope(q, k, x[:, 0], self.table, positions)
        return q, k, v, self.own_cache.v + 0, cache.k.float(), cache.v.float(), latents.latent + latents.rope
