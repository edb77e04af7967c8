"""The models that version 2's files name. They stand for a user's own code, so leave them as they are."""

import torch
from torch import nn

import rope_dispatch as rd

from .models import HEADS, WIDTH, RotaryEmbedding, apply_rotary_pos_emb

CHANNELS = HEADS * WIDTH


class Attention(nn.Module):
    """In the manner of Qwen3, and with LayerNorms of Persimmon."""

    def __init__(self, norm):
        super().__init__()
        self.qkv = nn.Linear(CHANNELS, 3 * CHANNELS)
        self.q_norm, self.k_norm = norm(), norm()

    def forward(self, hidden_states, position_embeddings):
        q, k, v = self.qkv(hidden_states).unflatten(2, (3, HEADS, WIDTH)).unbind(2)
        q, k = self.q_norm(q).transpose(1, 2), self.k_norm(k).transpose(1, 2)
        cos, sin = position_embeddings
        q, k = apply_rotary_pos_emb(q, k, cos, sin)
        return nn.functional.scaled_dot_product_attention(q, k, v.transpose(1, 2))


class AttentionWithNormsAcrossHeads(Attention):
    """In the manner of OLMo 2."""

    def forward(self, hidden_states, position_embeddings):
        q, k, v = self.qkv(hidden_states).chunk(3, dim=2)
        q, k = self.q_norm(q), self.k_norm(k)
        shape = (*hidden_states.shape[:2], HEADS, WIDTH)
        q, k = q.view(shape).transpose(1, 2), k.view(shape).transpose(1, 2)
        cos, sin = position_embeddings
        q, k = apply_rotary_pos_emb(q, k, cos, sin)
        return nn.functional.scaled_dot_product_attention(q, k, v.view(shape).transpose(1, 2))


class AttentionWithNormsLast(Attention):
    """In the manner of Hunyuan."""

    def forward(self, hidden_states, position_embeddings):
        q, k, v = self.qkv(hidden_states).unflatten(2, (3, HEADS, WIDTH)).transpose(1, 3).unbind(2)
        cos, sin = position_embeddings
        q, k = apply_rotary_pos_emb(q, k, cos, sin)
        q, k = self.q_norm(q), self.k_norm(k)
        return nn.functional.scaled_dot_product_attention(q, k, v)


class Model(nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.rotary_emb, self.attention = RotaryEmbedding(), attention

    def forward(self, hidden_states):
        position_ids = torch.arange(hidden_states.shape[1])[None]
        return self.attention(hidden_states, self.rotary_emb(hidden_states, position_ids))


def apply_rotary_emb(x, freqs_cis):
    cos, sin = (table[None, :, None] for table in freqs_cis)
    first, second = x.unflatten(-1, (-1, 2)).unbind(-1)
    return (x.float() * cos + torch.stack([-second, first], dim=-1).flatten(3).float() * sin).to(x.dtype)


class Processor:
    def __call__(self, attn, hidden_states, image_rotary_emb):
        q, k, v = attn.qkv(hidden_states).unflatten(2, (3, HEADS, WIDTH)).unbind(2)
        q, k = attn.norm_q(q), attn.norm_k(k)
        q, k = apply_rotary_emb(q, image_rotary_emb), apply_rotary_emb(k, image_rotary_emb)
        return nn.functional.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))


class AttentionWithProcessor(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.processor = nn.Linear(CHANNELS, 3 * CHANNELS), Processor()
        self.norm_q, self.norm_k = nn.RMSNorm(WIDTH, 1e-6), nn.RMSNorm(WIDTH, 1e-6)

    def forward(self, hidden_states, image_rotary_emb):
        return self.processor(self, hidden_states, image_rotary_emb)


class DiffusionModel(nn.Module):
    """In the manner of Flux."""

    def __init__(self):
        super().__init__()
        self.attn = AttentionWithProcessor()

    def forward(self, hidden_states):
        angles = torch.arange(hidden_states.shape[1])[:, None] * 0.5 ** torch.arange(WIDTH // 2).repeat_interleave(2)
        return self.attn(hidden_states, image_rotary_emb=(angles.cos(), angles.sin()))


class LearnedAngles(nn.Module):
    """A table over the module's own parameters, and one over parameters that nothing else holds."""

    def __init__(self):
        super().__init__()
        self.cos, self.sin = (nn.Parameter(torch.randn(6, WIDTH // 2)) for _ in range(2))
        self.table = rd.RopeTable(self.cos, self.sin)
        self.sole_owner = rd.RopeTable(*(nn.Parameter(torch.randn(6, WIDTH // 2)) for _ in range(2)))

    def forward(self, hidden_states):
        heads = hidden_states.unflatten(2, (HEADS, WIDTH))
        for table in (self.table, self.sole_owner):
            heads, _ = rd.rotary_embedding(heads, None, table, layout="bshd")
        return heads


class Step(nn.Module):
    """Calls the ops with all that version 1 lacked. Its int8 caches have no scale, and its pages are square."""

    def __init__(self):
        super().__init__()
        self.table = rd.RopeTable.build(WIDTH, 16, stored=False)
        self.axial = rd.RopeTable.axial([4, 4], 16)
        self.register_buffer("pool", torch.zeros(2, 2, 4, HEADS, HEADS, WIDTH, dtype=torch.int8))
        self.own_cache = rd.KVCache(*self.pool[1].unbind())

    def forward(self, x, slots, unscaled, dynamic, norm):
        q, k = rd.append_kv(x, 2 * x, dynamic, slots, self.table, slots, q=x, k_norm=norm, v_norm=norm)
        rd.append_kv(30 * x, -30 * x, unscaled, slots)
        rd.append_kv(20 * x, -20 * x, self.own_cache, slots)
        rd.move_tokens(unscaled, slots[:1], slots[1:2])
        two_rows = torch.stack([slots, slots.flip(0)])
        batch, _ = rd.rotary_embedding(torch.stack([q, k]), None, self.axial, two_rows)
        doubled = self.axial.cos[slots, :2].repeat(1, 2), self.axial.sin[slots, :2].repeat(1, 2)
        q, k = rd.apply_cos_sin(q, k, *doubled, layout="thd", q_norm=norm)
        gathered = (cache.gather(slots, dtype=torch.float32) for cache in (unscaled, dynamic, self.own_cache))
        return q, k, batch, *(tensor for pair in gathered for tensor in pair)
