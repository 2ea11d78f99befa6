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

// Hides from the compiler where `bits` came from, and keeps their computation ahead of later instructions.
EP_INLINE void pin(u32& bits) { asm volatile("" : "+r"(bits)); }

// Each of the four low nibbles of `selectors` picks one of eight bytes or, from 8 on, spreads that byte's sign bit.
EP_INLINE u32 pick_bytes(u32 low, u32 high, u32 selectors) {
  u32 picked;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(low), "r"(high), "r"(selectors));
  return picked;
}

// The bits of `set` where `mask` has ones, and those of `clear` elsewhere.
EP_INLINE u32 select_bits(u32 mask, u32 set, u32 clear) {
  u32 selected;
  asm("lop3.b32 %0, %1, %2, %3, 0xca;" : "=r"(selected) : "r"(mask), "r"(set), "r"(clear));
  return selected;
}

// Free, since a multiply can select halves.
EP_INLINE u32 repeat_half(u32 pair, bool high) {
  u32 low_twice, high_twice;
  asm("{ .reg .b16 a, b; mov.b32 {a, b}, %2; mov.b32 %0, {a, a}; mov.b32 %1, {b, b}; }"
      : "=r"(low_twice), "=r"(high_twice)
      : "r"(pair));
  return high ? high_twice : low_twice;
}

// Moves the sign, exponent and mantissa of the low nibble of each half to the low ends of an element's own.
// That is its value, subnormals included, once kFp4Rebias makes up for the difference of the two biases.
EP_INLINE u32 place_nibbles(u32 pair) {
  return EP_HALF ? (pair << 9 & 0x0e000e00) | (pair << 12 & 0x80008000) : pair * 0x1040 & 0x81c081c0;
}

constexpr u32 kFp4Rebias = EP_HALF ? 0x74007400 : 0x7e807e80;  // 2 ^ 14, 2 ^ 126

// Twice 2 ^ (exponent - 127).
EP_INLINE u32 fp4_scale(u32 exponent) {
  const float power = __uint_as_float(max(exponent << 23, 1u << 22));
  return pack(power, power);
}

// Eight nibbles, times their scale.
EP_INLINE Vector expand_fp4(u32 nibbles, u32 exponent) {
  const u32 even = nibbles & 0x0f0f0f0f, odd = nibbles >> 4 & 0x0f0f0f0f;
  Vector result;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const u32 pair = pick_bytes(even, odd, 0x8480 + i * 0x101);  // The sign bits are 0.
    result.word[i] = multiply_pairs(multiply_pairs(place_nibbles(pair), kFp4Rebias), fp4_scale(exponent));
  }
  return result;
}

// The same for byte `which` of `exponents`, with two shortcuts. Pair i is nibbles i and i + 4. And in bfloat16 one
// multiply does for two, because the results are kFp4Shortfall times too small, which leaves scales up to 2 ^ 33.
constexpr float kFp4Shortfall = EP_HALF ? 1.f : 4294967296.f;

EP_INLINE Vector expand_fp4_quickly(u32 nibbles, u32 exponents, int which) {
  const u32 two_scales = __byte_perm(exponents, 0, which / 2 ? 0x4342 : 0x4140) * 128;
  const u32 scale = EP_HALF ? fp4_scale(exponents >> 8 * which & 0xff)
                            : repeat_half(multiply_pairs(two_scales, 0x6e806e80), which % 2);  // 2 ^ (126 - 32)
  // `place_nibbles` opens a gap of `kGap` bits below a sign. One select does that for two nibbles that are `kApart`,
  // since then neither lands on the other.
  constexpr int kGap = EP_HALF ? 3 : 6, kApart = EP_HALF ? 2 : 1;
  constexpr u32 kSigns = 0x80008000 | 0x80008000 >> 4 * kApart, kKept = 0x80008000 | 0x70007000 >> kGap;
  Vector result;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int upper = 3 - i * (3 - kApart), rise = 12 - 4 * upper;
    const u32 sizes = rise < kGap ? nibbles >> (kGap - rise) : nibbles << (rise - kGap);
    const u32 both = select_bits(kSigns, nibbles << rise, sizes);
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const u32 pair = both << 4 * kApart * j & kKept;
      result.word[upper - kApart * j] = multiply_pairs(EP_HALF ? multiply_pairs(pair, kFp4Rebias) : pair, scale);
    }
  }
  return result;
}

// Stores piece `q` of a `block` of 32 values of a row. wgmma gives lane q of a quad words q, q + 4, q + 8 and q + 12 of
// the block to multiply, so those get the pairs that the lane expands out of order from word q of 32 nibbles.
EP_INLINE void store_for_fp4(void* block, int q, const Vector& piece) {
#pragma unroll
  for (int i = 0; i < 4; ++i)
    static_cast<u32*>(block)[q + 4 * i] =
        __byte_perm(piece.word[i / 2], piece.word[i / 2 + 2], i % 2 ? 0x7632 : 0x5410);
}

// Turns nibbles that share an exponent into e5m2, in the `unit` of a `largest` exponent.
class Fp4Table {
 public:
  // e5m2 holds FP4's sizes as normal numbers at 27 exponents. One that is further below the largest counts as the last.
  static constexpr int kRange = 26;

  EP_INLINE Fp4Table(int exponent, int largest) {
    const u32 raise = max(exponent + (kRange - largest), 0);
    low_ = 0x0a080400 + raise * 0x04040400;   // 0, 0.5, 1 and 1.5, times 2 ^ (raise - 13)
    high_ = 0x12100e0c + raise * 0x04040404;  // 2, 3, 4 and 6
  }

  // Exponent 255 stands for NaN, and gives infinity.
  static EP_INLINE float unit(int largest) { return __uint_as_float(largest << 23) * 0x1p-13f; }

  // Eight nibbles, in their order.
  EP_INLINE uint2 look_up(u32 nibbles) const {
    u32 sizes = nibbles & 0x77777777;
    pin(sizes);  // or its high half is masked again
    // Even nibbles have their signs at the top of a byte once they are shifted, and odd ones as they are.
    const auto four = [&](u32 selectors, u32 sign_order) {
      return pick_bytes(low_, high_, selectors) | (pick_bytes(nibbles << 4, nibbles, sign_order) & 0x80808080);
    };
    return {four(sizes, 0x5140), four(sizes >> 16, 0x7362)};
  }

 private:
  u32 low_;
  u32 high_;
};

// The scale of the 128 values that neighbouring lanes hold. A NaN or an infinity spoils that block alone.
struct Fp8Scale {
  float value;
  float inverse;

  template <int kCount>
  EP_INLINE explicit Fp8Scale(const float (&values)[kCount]) {
    float most = 1e-30f;  // so that a block of zeros has a finite inverse
#pragma unroll
    for (int i = 0; i < kCount; ++i) most = at_least(most, fabsf(values[i]));
#pragma unroll
    for (int distance = 64 / kCount; distance > 0; distance /= 2)
      most = at_least(most, __shfl_xor_sync(kAllLanes, most, distance));
    value = most * (1.f / 448.f), inverse = __fdividef(1.f, value);
  }

  EP_INLINE u16 quantize(float low, float high) const {
    u16 pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high * inverse), "f"(low * inverse));
    return pair;
  }

  EP_INLINE u32 quantize_four(const float* v) const { return quantize(v[0], v[1]) | u32(quantize(v[2], v[3])) << 16; }
};

}  // namespace ep
