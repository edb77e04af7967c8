"""NVIDIA's instructions between floats and a word of their codes. A chip without them gets an empty string.

For e4m3fnuz and fp4, the CUDA kernel's code_words.cuh explains the steps.
"""

from collections.abc import Iterator

import torch

_FP8_NAMES = {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}
_OLDEST_WITH_FP8, _OLDEST_WITH_PACKING = 89, 75
_SIGNS, _RESTS = 0x80808080, 0x7F7F7F7F  # the top bit of each byte, and the others
_PREDICATE = ".reg .pred p", "setp.ne.u32 p, $2, 0"


def conversion(dtype: torch.dtype, capability: int) -> str:
    """To the word $0, from the floats $1 to $4. In fp4 those are the bytes' low halves, and $5 to $8 the high ones."""
    if dtype == torch.int8 and capability >= _OLDEST_WITH_PACKING:
        rounded = (f"cvt.rni.s32.f32 n{place}, ${place + 1}" for place in range(4))
        pack = "cvt.pack.sat.s8.s32.b32"
        return _block(".reg .s32 n<5>", *rounded, f"{pack} n4, n3, n2, 0", f"{pack} $0, n1, n0, n4")
    if capability < _OLDEST_WITH_FP8:
        return ""
    if dtype in _FP8_NAMES:
        return _to_fp8("$0", "$", 1, _FP8_NAMES[dtype])
    writers = {torch.float8_e4m3fnuz: _to_fnuz, torch.float4_e2m1fn_x2: _to_fp4}
    return _block(*writers[dtype]()) if dtype in writers else ""


def decoding(dtype: torch.dtype, capability: int) -> str:
    """To the floats $0 to $3, from the word $4. In fp4, to the low halves, the high ones as $4 to $7, and from $8."""
    if dtype == torch.int8 and capability > 0:
        # The chip converts ints slowly. So each code plus 128 becomes the last byte of 2^23, whose last place is 1.
        placed = (f"prmt.b32 n{place}, n4, 0x4B000000, {0x7440 + place}" for place in range(4))
        lowered = (f"sub.f32 ${place}, n{place}, {2.0**23 + 128}" for place in range(4))
        return _block(".reg .b32 n<5>", f"xor.b32 n4, $4, {_SIGNS}", *placed, *lowered)
    if capability < _OLDEST_WITH_FP8:
        return ""
    if dtype in _FP8_NAMES:
        return _from_fp8(0, "$4", _FP8_NAMES[dtype])
    readers = {torch.float8_e4m3fnuz: _from_fnuz, torch.float4_e2m1fn_x2: _from_fp4}
    return _block(*readers[dtype]()) if dtype in readers else ""


def masked_load(size: int) -> str:
    """$0 becomes the `size` bytes at $1, or 0 where the mask $2 is."""
    return _block(*_PREDICATE, "mov.b32 $0, 0", f"@p ld.global.u{8 * size} $0, [$1]")


def masked_store(size: int) -> str:
    """Stores `size` bytes of $3 at $1, unless the mask $2 is 0."""
    return _block(*_PREDICATE, f"@p st.global.u{8 * size} [$1], $3", "mov.b32 $0, 0")


def _to_fp8(word: str, floats: str, first: int, name: str = "e4m3") -> str:
    """From four registers whose names are `floats` and a number."""
    convert, (a, b, c, d) = f"cvt.rn.satfinite.{name}x2.f32", (f"{floats}{first + place}" for place in range(4))
    return _block(".reg .b16 h<2>", f"{convert} h0, {b}, {a}", f"{convert} h1, {d}, {c}", f"mov.b32 {word}, {{h0, h1}}")


def _from_fp8(first: int, word: str, name: str, factor: float = 1.0) -> str:
    pairs = (_block(f"cvt.rn.f16x2.{name}x2 halves, codes{n}", _widened(first + 2 * n, factor)) for n in range(2))
    return _block(".reg .b16 codes<2>", ".reg .b32 halves", f"mov.b32 {{codes0, codes1}}, {word}", *pairs)


def _widened(first: int, factor: float) -> str:
    """The two fp16 numbers in `halves`, times the factor, become the floats from $`first` on."""
    scaled = f"cvt.rn.f16x2.f32 factors, {factor}, {factor}", "mul.f16x2 halves, halves, factors"
    widened = "mov.b32 {h0, h1}, halves", f"cvt.f32.f16 ${first}, h0", f"cvt.f32.f16 ${first + 1}, h1"
    return _block(".reg .b16 h<2>", ".reg .b32 factors", *(scaled if factor != 1 else ()), *widened)


def _to_fnuz() -> Iterator[str]:
    yield ".reg .b32 twice<5>, doubled, rests, raises, signs"
    yield from (f"add.f32 twice{place}, ${place}, ${place}" for place in range(1, 5))
    yield from (_to_fp8("doubled", "twice", 1), _to_fp8("raises", "$", 1))
    yield f"and.b32 raises, raises, {_RESTS}; add.u32 raises, raises, 0x09090909"
    yield f"and.b32 raises, raises, {_SIGNS}; shr.u32 raises, raises, 7"
    yield f"and.b32 rests, doubled, {_RESTS}; add.u32 signs, rests, {_RESTS}"
    yield f"and.b32 signs, signs, doubled; and.b32 signs, signs, {_SIGNS}"
    yield "add.u32 rests, rests, raises; or.b32 $0, rests, signs"


def _from_fnuz() -> Iterator[str]:
    yield ".reg .b32 codes, nans, placed, halves; mov.b32 codes, $4"
    yield f"and.b32 nans, codes, {_RESTS}; add.u32 nans, nans, {_RESTS}; not.b32 nans, nans; and.b32 nans, nans, codes"
    for first in (0, 2):
        yield f"prmt.b32 placed, codes, 0, {0x9180 + first * 0x1111}"
        yield "shl.b32 placed, placed, 7; and.b32 placed, placed, 0xBF80BF80"
        yield f"prmt.b32 halves, nans, 0, {0x9988 + first * 0x1111}; or.b32 halves, halves, placed"
        yield _widened(first, 128.0)


def _to_fp4() -> Iterator[str]:
    yield ".reg .b32 sum<2>, size, share, low, high"
    for half, operands in enumerate(((6, 2, 5, 1), (8, 4, 7, 3))):
        yield f"mov.f32 sum{half}, {2.0**23}"
        for operand in operands:
            yield f"abs.f32 size, ${operand}; fma.rn.f32 sum{half}, sum{half}, 16.0, {-15 * 2.0**23}"
            for start, steps in ((0, 4.0), (2, 2.0), (4, 1.0)):
                yield f"fma.rn.sat.f32 share, size, 0.5, {-start / 2}; fma.rn.f32 sum{half}, share, {steps}, sum{half}"
    yield from (_to_fp8("low", "$", 1), _to_fp8("high", "$", 5))
    yield f"and.b32 low, low, {_SIGNS}; shr.u32 low, low, 4; and.b32 high, high, {_SIGNS}; or.b32 high, high, low"
    yield "prmt.b32 low, sum0, sum1, 0x5410; or.b32 $0, low, high"


def _from_fp4() -> Iterator[str]:
    yield ".reg .b32 word, signs, placed; mov.b32 word, $8"
    for first in (0, 4):
        yield f"shl.b32 placed, word, {4 - first}; and.b32 signs, placed, {_SIGNS}"
        yield "shr.u32 placed, placed, 2; and.b32 placed, placed, 0x1C1C1C1C; or.b32 placed, placed, signs"
        yield _from_fp8(first, "placed", "e4m3", 64.0)


def _block(*statements: str) -> str:
    """A block within it takes no semicolon."""
    return "{ " + "".join(f"{it} " if it.startswith("{") else f"{it}; " for it in statements) + "}"
