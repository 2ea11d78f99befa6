// The 16-bit element type: float16 if EP_HALF, else bfloat16. Arithmetic is float32.
#pragma once

#include "layout/params.cuh"
#include "ptx/memory.cuh"

#if EP_HALF
#define EP_ELEMENT "f16"
#else
#define EP_ELEMENT "bf16"
#endif

namespace ep {

EP_INLINE u32 pack(float low, float high) {
  u32 pair;
  asm("cvt.rn." EP_ELEMENT "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

EP_INLINE float widen(u16 element) {
#if EP_HALF
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(element));
  return value;
#else
  return __uint_as_float(u32(element) << 16);
#endif
}

EP_INLINE float element(const Vector& v, int i) {
  const u32 pair = v.word[i / 2];
#if EP_HALF
  return widen(u16(i % 2 ? pair >> 16 : pair));
#else
  return __uint_as_float(i % 2 ? pair & 0xffff0000u : pair << 16);
#endif
}

EP_INLINE Vector pack(const float (&v)[8]) {
  return {{pack(v[0], v[1]), pack(v[2], v[3]), pack(v[4], v[5]), pack(v[6], v[7])}};
}

// Four values, unrounded.
EP_INLINE Vector as_vector(const float* v) {
  return {{__float_as_uint(v[0]), __float_as_uint(v[1]), __float_as_uint(v[2]), __float_as_uint(v[3])}};
}

EP_INLINE float load(const Scalars& s, i64 i) {
  return s.wide ? static_cast<const float*>(s.data)[i] : widen(static_cast<const u16*>(s.data)[i]);
}

EP_INLINE void store(const Scalars& s, i64 i, float value) {
  if (s.wide) {
    static_cast<float*>(s.data)[i] = value;
  } else {
    static_cast<u16*>(s.data)[i] = u16(pack(value, 0.f));
  }
}

// Unlike fminf and fmaxf, these keep a NaN.
EP_INLINE float at_most(float value, float limit) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(limit));
  return value;
}

EP_INLINE float at_least(float value, float limit) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(limit));
  return value;
}

EP_INLINE float sigmoid(float z) {
  float power, result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(z * -1.4426950408889634f));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(1.f + power));
  return result;
}

}  // namespace ep
