#pragma once

#include "cuda_runtime.h"

using __half = _Float16;

inline __half __float2half_rn(float value) { return static_cast<__half>(value); }
inline float __half2float(__half value) { return value; }
inline uint16_t __half_as_ushort(__half value) { return same_bits<uint16_t>(value); }
inline __half __ushort_as_half(uint16_t bits) { return same_bits<__half>(bits); }
