// Conversions to and from FP8 (e4m3) and FP4 (e2m1).
#pragma once

#include "ptx/element.cuh"

namespace ep {

EP_INLINE Vector expand_fp8(u32 low, u32 high, float scale) {
  Vector result;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    float a, b;
    asm("{ .reg .b32 pair; .reg .b16 a, b; cvt.rn.f16x2.e4m3x2 pair, %2; mov.b32 {a, b}, pair;"
        " cvt.f32.f16 %0, a; cvt.f32.f16 %1, b; }"
        : "=f"(a), "=f"(b)
        : "h"(u16((i < 2 ? low : high) >> i % 2 * 16)));
    result.word[i] = pack(a * scale, b * scale);
  }
  return result;
}

EP_INLINE u32 multiply_pairs(u32 a, u32 b) {
  asm("mul.rn." EP_ELEMENT "x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// Eight nibbles, times 2 ^ (exponent - 127).
EP_INLINE Vector expand_fp4(u32 nibbles, u32 exponent) {
  // A nibble's sign, exponent and mantissa go to the low ends of an element's own. That is its value, subnormals
  // included, but for the difference of the two biases.
  constexpr u32 kRebias = EP_HALF ? 0x74007400 : 0x7e807e80;  // 2 ^ 14, 2 ^ 126
  const float power = __uint_as_float(max(exponent << 23, 1u << 22));
  const u32 scale = pack(power, power), even = nibbles & 0x0f0f0f0f, odd = nibbles >> 4 & 0x0f0f0f0f;
  Vector result;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    u32 pair;  // selector 8 spreads a sign bit, which is 0
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(pair) : "r"(even), "r"(odd), "r"(0x8480 + i * 0x101));
    pair = EP_HALF ? (pair << 9 & 0x0e000e00) | (pair << 12 & 0x80008000) : pair * 0x1040 & 0x81c081c0;
    result.word[i] = multiply_pairs(multiply_pairs(pair, kRebias), scale);
  }
  return result;
}

struct Fp8Piece {
  uint2 bytes;
  float scale;
};

// Sixteen neighbouring lanes quantise 128 values, eight each. A NaN or an infinity spoils that block alone.
EP_INLINE Fp8Piece quantize_fp8(const float (&values)[8]) {
  float most = 1e-30f;  // so that a block of zeros has a finite inverse
#pragma unroll
  for (int i = 0; i < 8; ++i) most = at_least(most, fabsf(values[i]));
#pragma unroll
  for (int distance = 8; distance > 0; distance /= 2) most = at_least(most, __shfl_xor_sync(kAllLanes, most, distance));
  const float scale = most * (1.f / 448.f), inverse = __fdividef(1.f, scale);
  u16 pairs[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;"
        : "=h"(pairs[i])
        : "f"(values[2 * i + 1] * inverse), "f"(values[2 * i] * inverse));
  }
  return {{pairs[0] | u32(pairs[1]) << 16, pairs[2] | u32(pairs[3]) << 16}, scale};
}

}  // namespace ep
