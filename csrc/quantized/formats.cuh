// The formats of quantised matrices: where a value's scale is, and how eight values become 16-bit elements.
#pragma once

#include "ptx/narrow.cuh"

namespace ep {

template <int kBits>
struct Format;

// FP8: a float32 for each block of 128 by 128.
template <>
struct Format<8> {
  using Scale = u32;  // its bits
  static constexpr u32 kBlockLines = 128, kBlockColumns = 128;

  // The j-th eight of 32 values.
  static EP_INLINE Vector expand(const Vector* packed, int j, u32 scale) {
    return expand_fp8(packed[j / 2].word[j % 2 * 2], packed[j / 2].word[j % 2 * 2 + 1], __uint_as_float(scale));
  }
};

// MXFP4: an exponent for each 32 values of a line.
template <>
struct Format<4> {
  using Scale = unsigned char;
  static constexpr u32 kBlockLines = 1, kBlockColumns = 32;

  static EP_INLINE Vector expand(const Vector* packed, int j, u32 scale) {
    return expand_fp4(packed[0].word[j], scale);
  }
};

// Past an edge, where a matrix reads as zeros, any scale will do.
template <class F>
EP_INLINE const typename F::Scale* scale_address(const Scales& scales, int expert, int line, int column) {
  const u32 own_line = scales.first_line + min(line, scales.lines - 1), own_column = min(column, scales.columns - 1);
  return static_cast<const typename F::Scale*>(scales.data) + expert * scales.expert_stride +
         (own_line / F::kBlockLines * scales.stride + own_column / F::kBlockColumns);
}

}  // namespace ep
