// The scales of quantised weights.
#pragma once

#include "gemm/operands.cuh"

namespace ep {

// The address of the scale of a weight. Past an edge, where TMA reads zeros, any scale will do.
EP_INLINE const void* scale_address(const Stream& stream, int expert, int map, int line, int column) {
  const Scales& s = stream.scales[map];
  const u32 row = s.first_line + min(line, s.lines - 1), k = min(column, s.columns - 1);
  if (kWeightBits == 8)
    return static_cast<const float*>(s.data) + expert * s.expert_stride + (row / 128 * s.stride + k / 128);
  return static_cast<const unsigned char*>(s.data) + expert * s.expert_stride + (row * s.stride + k / 32);
}

// FP8: a float's bits. MXFP4: its exponent.
EP_INLINE u32 load_scale(const void* address) {
  return kWeightBits == 8 ? __ldg(static_cast<const u32*>(address)) : __ldg(static_cast<const unsigned char*>(address));
}

}  // namespace ep
