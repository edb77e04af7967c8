"""NVIDIA's instructions between four floats and the four codes in a word. A chip without them gets an empty string."""

import torch

_FP8_NAMES = {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}
_OLDEST_WITH_FP8, _OLDEST_WITH_PACKING = 89, 75
_PREDICATE = ".reg .pred p", "setp.ne.u32 p, $2, 0"


def conversion(dtype: torch.dtype, capability: int) -> str:
    """From the floats $1 to $4 to the word $0."""
    if dtype in _FP8_NAMES and capability >= _OLDEST_WITH_FP8:
        convert = f"cvt.rn.satfinite.{_FP8_NAMES[dtype]}x2.f32"
        return _block(".reg .b16 a, b", f"{convert} a, $2, $1", f"{convert} b, $4, $3", "mov.b32 $0, {a, b}")
    if dtype == torch.int8 and capability >= _OLDEST_WITH_PACKING:
        rounded = (f"cvt.rni.s32.f32 n{place}, ${place + 1}" for place in range(4))
        pack = "cvt.pack.sat.s8.s32.b32"
        return _block(".reg .s32 n<5>", *rounded, f"{pack} n4, n3, n2, 0", f"{pack} $0, n1, n0, n4")
    return ""


def decoding(dtype: torch.dtype, capability: int) -> str:
    """From the word $4 to the floats $0 to $3."""
    if dtype in _FP8_NAMES and capability >= _OLDEST_WITH_FP8:
        convert = f"cvt.rn.f16x2.{_FP8_NAMES[dtype]}x2"
        halves = f"{convert} c, a", f"{convert} d, b", "mov.b32 {h0, h1}, c", "mov.b32 {h2, h3}, d"
        widened = (f"cvt.f32.f16 ${place}, h{place}" for place in range(4))
        return _block(".reg .b16 a, b, h<4>", ".reg .b32 c, d", "mov.b32 {a, b}, $4", *halves, *widened)
    if dtype == torch.int8 and capability > 0:
        # The chip converts ints slowly. So each code plus 128 becomes the last byte of 2^23, whose last place is 1.
        placed = (f"prmt.b32 n{place}, n4, 0x4B000000, {0x7440 + place}" for place in range(4))
        lowered = (f"sub.f32 ${place}, n{place}, {2.0**23 + 128}" for place in range(4))
        return _block(".reg .b32 n<5>", "xor.b32 n4, $4, 0x80808080", *placed, *lowered)
    return ""


def masked_load(size: int) -> str:
    """$0 becomes the `size` bytes at $1, or 0 where the mask $2 is."""
    return _block(*_PREDICATE, "mov.b32 $0, 0", f"@p ld.global.u{8 * size} $0, [$1]")


def masked_store(size: int) -> str:
    """Stores `size` bytes of $3 at $1, unless the mask $2 is 0."""
    return _block(*_PREDICATE, f"@p st.global.u{8 * size} [$1], $3", "mov.b32 $0, 0")


def _block(*statements: str) -> str:
    return "{ " + "".join(f"{statement}; " for statement in statements) + "}"
