"""Attention as code bases other than transformers and diffusers arrange it. Each module takes [batch, token, 64]."""

import functools

import torch
from torch import nn
from torch.nn import functional

from .attention_functions import attention, matrices

HEADS, WIDTH = 4, 16


def angles(length=32, width=WIDTH):
    return torch.arange(length)[:, None] / 100 ** torch.arange(0, 1, 2 / width)


def doubled_tables(length=32, width=WIDTH):
    doubled = angles(length, width).repeat(1, 2)
    return doubled.cos(), doubled.sin()


def rotate_half(x):
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


def attend(q, k, v):
    """For [batch, token, head, channel]."""
    output = functional.scaled_dot_product_attention(*(x.transpose(-2, -3) for x in (q, k, v)))
    return output.transpose(-2, -3).flatten(-2)


class Projected(nn.Module):
    def __init__(self, has_norms=True):
        super().__init__()
        self.qkv = nn.Linear(64, 3 * 64)
        self.q_norm, self.k_norm = (nn.RMSNorm(WIDTH, 1e-5) if has_norms else None for _ in "qk")
        for name, table in zip(("cos", "sin"), doubled_tables(), strict=True):
            self.register_buffer(name, table)

    def heads(self, x):
        return self.qkv(x).unflatten(-1, (3, HEADS, WIDTH)).unbind(-3)


# The original Flux: a norm of both q and k, a free function that rotates, and a block that never calls its attention.
class ScaledNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        wide = x.float()
        return (wide * (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype) * self.scale


class PairNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.query_norm, self.key_norm = ScaledNorm(), ScaledNorm()

    def forward(self, q, k, v):
        q = self.query_norm(q)
        k = self.key_norm(k)
        return q.to(v), k.to(v)


class Stream(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.norm, self.out = nn.Linear(64, 3 * 64), PairNorm(), nn.Linear(64, 64)

    def forward(self, x, pe):
        q, k, v = split(self.qkv(x))
        q, k = self.norm(q, k, v)
        return self.out(attention(q, k, v, pe=pe))


def split(qkv):
    return qkv.unflatten(-1, (3, HEADS, WIDTH)).permute(2, 0, 3, 1, 4)


class TwoStreams(nn.Module):
    def __init__(self):
        super().__init__()
        self.text, self.image = Stream(), Stream()

    def forward(self, text, image, pe):
        image_q, image_k, image_v = split(self.image.qkv(image))
        image_q, image_k = self.image.norm(image_q, image_k, image_v)
        text_q, text_k, text_v = split(self.text.qkv(text))
        text_q, text_k = self.text.norm(text_q, text_k, text_v)
        q = torch.cat((text_q, image_q), dim=2)
        del text_q, image_q
        k = torch.cat((text_k, image_k), dim=2)
        v = torch.cat((text_v, image_v), dim=2)
        both = attention(q, k, v, pe=pe)
        return self.text.out(both[:, : text.shape[1]]), self.image.out(both[:, text.shape[1] :])


class Flux(nn.Module):
    def __init__(self):
        super().__init__()
        self.joint, self.single = TwoStreams(), Stream()

    def forward(self, x):
        pe = matrices(torch.arange(x.shape[1], device=x.device).expand(len(x), -1), WIDTH)
        return self.single(x + torch.cat(self.joint(x[:, :3], x[:, 3:], pe), 1), pe)


# nanochat: tables with axes of size 1, and a function as the norm, after the rotation.
def norm(x):
    return functional.rms_norm(x, (x.size(-1),))


def apply_rotary_emb(x, cos, sin):
    first, second = x.chunk(2, 3)
    return torch.cat([first * cos + second * sin, second * cos - first * sin], 3)


class NanoChat(Projected):
    def __init__(self):
        super().__init__(has_norms=False)

    def forward(self, x):
        q, k, v = self.heads(x)
        cos, sin = (table[None, : x.size(1), None, : WIDTH // 2] for table in (self.cos, self.sin))
        q, k = apply_rotary_emb(q, cos, sin), apply_rotary_emb(k, cos, sin)
        q, k = norm(q), norm(k)
        return attend(1.2 * q, k, v)


# torchtitan: a module that looks its rows up, and hands them to a static method of a subclass.
def compiled_on_request(function):
    @functools.wraps(function)
    def call(*args, **kwargs):
        return function(*args, **kwargs)

    return call


class Rope(nn.Module):
    def rows(self, query, positions):
        rows = self.cache[: query.shape[0]] if positions is None else self.cache[positions]
        return rows[:, None]

    def forward(self, query, key, positions=None, *, inverse=False):
        rows = self.rows(query, positions)
        return self.apply_rotary_emb(query, key, rows, inverse=inverse)


class ComplexRope(Rope):
    def __init__(self):
        super().__init__()
        self.register_buffer("cache", torch.polar(torch.ones(()), angles()))

    @compiled_on_request
    def forward(self, query, key, positions=None, *, inverse=False):
        return super().forward(query, key, positions, inverse=inverse)

    @staticmethod
    def apply_rotary_emb(query, key, rows, *, inverse=False):
        numbers = (torch.view_as_complex(x.float().unflatten(-1, (-1, 2))) for x in (query, key))
        q, k = (torch.view_as_real(x * (rows.conj() if inverse else rows)).flatten(-2) for x in numbers)
        return q.type_as(query), k.type_as(key)


class RealRope(Rope):
    def __init__(self):
        super().__init__()
        self.register_buffer("cache", torch.cat(doubled_tables(), -1))

    @staticmethod
    def apply_rotary_emb(query, key, rows, *, inverse=False):
        cos, sin = rows.chunk(2, -1)
        return tuple((x.float() * cos + rotate_half(x.float()) * sin).type_as(x) for x in (query, key))


class Titan(Projected):
    def __init__(self, rope=RealRope, has_norms=True):
        super().__init__(has_norms)
        self.rope = rope()

    def forward(self, x):
        q, k, v = self.heads(x.flatten(0, 1))
        if self.q_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        if self.rope is not None:
            q, k = self.rope(q, k, torch.arange(len(v), device=x.device) % x.shape[1])
        return attend(q, k, v)


# torchtune: a module whose forward is the arithmetic itself.
class PairsRope(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("cache", torch.stack([angles().cos(), angles().sin()], -1))

    def forward(self, x, *, positions=None):
        rows = self.cache[: x.size(1)] if positions is None else self.cache[positions]
        pairs = x.float().unflatten(-1, (-1, 2))
        rows = rows.view(-1, pairs.size(1), 1, pairs.size(3), 2)
        real = pairs[..., 0] * rows[..., 0] - pairs[..., 1] * rows[..., 1]
        imaginary = pairs[..., 1] * rows[..., 0] + pairs[..., 0] * rows[..., 1]
        return torch.stack([real, imaginary], -1).flatten(3).type_as(x)


class Tune(Projected):
    def __init__(self):
        super().__init__()
        self.rope = PairsRope()

    def forward(self, x):
        q, k, v = self.heads(x)
        return attend(self.rope(self.q_norm(q)), self.rope(self.k_norm(k), positions=None), v)


# litgpt rotates some of each head's channels, and timm's EVA-02 some of the tokens.
def apply_rope(x, cos, sin):
    return (x * cos[:, None] + rotate_half(x) * sin[:, None]).to(x.dtype)


class Lit(Projected):
    def forward(self, x):
        q, k, v = split(self.qkv(x))
        q = self.q_norm(q)
        k = self.k_norm(k)
        cos, sin = self.cos[None, : x.size(1), :8], self.sin[None, : x.size(1), :8]
        q_turned, k_turned = apply_rope(q[..., :8], cos, sin), apply_rope(k[..., :8], cos, sin)
        q = torch.cat((q_turned, q[..., 8:]), dim=-1)
        k = torch.cat((k_turned, k[..., 8:]), dim=-1)
        return functional.scaled_dot_product_attention(q, k, v)


def apply_rot_embed_cat(x, table, half=False):
    sin, cos = table.chunk(2, -1)
    return x * cos + (rotate_half(x) if half else torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)) * sin


class Eva(Projected):
    prefix, rotate_half = 2, False

    def forward(self, x):
        q, k, v = split(self.qkv(x))
        q, k = self.q_norm(q), self.k_norm(k)
        n, half = self.prefix, self.rotate_half
        table = torch.cat([self.sin, self.cos], -1)[n : x.shape[1]]
        q = torch.cat([q[:, :, :n, :], apply_rot_embed_cat(q[:, :, n:, :], table, half=half)], dim=2).type_as(v)
        k = torch.cat([k[:, :, :n, :], apply_rot_embed_cat(k[:, :, n:, :], table, half=half)], dim=2).type_as(v)
        return functional.scaled_dot_product_attention(q, k, v)


# Remote code from before transformers 4.39 looks its rows up, and DeepSeek-V2's also reorders the channels.
def apply_rotary_pos_emb(q, k, cos, sin, position_ids, unsqueeze_dim=1):
    cos, sin = cos[position_ids].unsqueeze(unsqueeze_dim), sin[position_ids].unsqueeze(unsqueeze_dim)
    return q * cos + rotate_half(q) * sin, k * cos + rotate_half(k) * sin


def apply_rotary_to_pairs(q, k, cos, sin, position_ids):
    q, k = (x.unflatten(-1, (-1, 2)).transpose(-1, -2).flatten(-2) for x in (q, k))
    return apply_rotary_pos_emb(q, k, cos, sin, position_ids)


def position_ids_for(x):
    return torch.arange(x.shape[1], device=x.device) + 5 * torch.arange(len(x), device=x.device)[:, None]


class Remote(Projected):
    def forward(self, x):
        q, k, v = self.heads(x)
        q = self.q_norm(q).transpose(1, 2)
        k = self.k_norm(k).transpose(1, 2)
        position_ids = position_ids_for(x)
        q, k = apply_rotary_pos_emb(q, k, self.cos, self.sin, position_ids)
        return functional.scaled_dot_product_attention(q, k, v.transpose(1, 2))


class RemoteLatent(Projected):
    def __init__(self):
        super().__init__(has_norms=False)

    def forward(self, x):
        q, k, v = split(self.qkv(x))
        q_plain, q_turned = q.split(8, -1)
        position_ids = position_ids_for(x)
        q_turned, k_turned = apply_rotary_to_pairs(
            q_turned, k[:, :1, :, 8:], self.cos[:, :8], self.sin[:, :8], position_ids
        )
        keys = k.clone()
        keys[..., 8:] = k_turned
        return functional.scaled_dot_product_attention(torch.cat([q_plain, q_turned], -1), keys, v)


# Kimi's vision tower rotates packed tokens in a method other than forward, and needs as many keys as queries.
def apply_rope_to_patches(xq, xk, freqs_cis):
    assert xq.shape == xk.shape and freqs_cis.dtype is torch.complex64 and freqs_cis.shape[:-1] == xq.shape[:-2]
    return ComplexRope.apply_rotary_emb(xq, xk, freqs_cis.unsqueeze(-2))


class KimiLayer(Projected):
    def __init__(self):
        super().__init__(has_norms=False)

    def packed_attention(self, x, freqs_cis):
        q, k, v = self.heads(x)
        q, k = apply_rope_to_patches(q, k, freqs_cis)
        return attend(q, k, v)

    def forward(self, x):
        x = x.flatten(0, 1)
        return x + self.packed_attention(x, torch.complex(self.cos, self.sin)[: len(x), :8])
