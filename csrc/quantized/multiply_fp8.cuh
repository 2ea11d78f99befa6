// The FP8 main loop. Every 128 values of K have scales of their own, so each stage's products are scaled and added in
// float32. Both warpgroups work on every stage, one part each: while one scales, the other has the tensor cores.
#pragma once

#include "gemm/multiply.cuh"
#include "quantized/scales.cuh"

namespace ep {

// `scales(half)` gives the weight scales of this warp's 16 lines, one per stage.
template <int kWidth, class Scales>
EP_INLINE void fp8_loop(const Context& context, const Multiplier& multiplier, Group group, Accumulators& acc,
                        Stage stage, int depth, Scales scales) {
  // Row scales are read, as far as registers allow, while the tensor cores work.
  constexpr int kPairs = kWidth / 8, kEarly = kWidth == kRows ? 4 : kPairs < 8 ? kPairs : 8;
  float products[kRows / 2] = {};  // one set for both halves, or ptxas overlaps them and spills
  float held[2] = {};              // lane l holds the weight scales of stage l, modulo 32
#pragma unroll 1
  for (int i = 0; i < depth; ++i, stage.advance()) {
    if (i % 32 == 0) {
      const int own = min(i + group.lane(), depth - 1);
      held[0] = __ldg(scales(0) + own), held[1] = __ldg(scales(1) + own);
    }
    mbarrier_wait(context, stage.full(), stage.parity);
    const u32 a = describe_operand(stage.a() + group.index * kPartBytes), b = describe_operand(stage.b());
    const float2* row_scales = reinterpret_cast<const float2*>(control().row_scales[stage.index]) + group.lane() % 4;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float both[2 * kPairs];
      wgmma_fence();
      wgmma_fp8<kWidth>(products, a + half * kBoxBytes / 16, b);
      wgmma_commit();
      const float weight = __shfl_sync(kAllLanes, held[half], i);
      const auto scale = [&](int j) {
        const float2 rows = row_scales[4 * j];
        both[2 * j] = rows.x * weight, both[2 * j + 1] = rows.y * weight;
      };
#pragma unroll
      for (int j = 0; j < kEarly; ++j) scale(j);
      wgmma_wait<0>();
#pragma unroll
      for (int j = 0; j < kWidth / 2; ++j) pin(products[j]);
#pragma unroll
      for (int j = kEarly; j < kPairs; ++j) scale(j);
#pragma unroll
      for (int j = 0; j < kWidth / 2; ++j)
        acc.sum[half][j] = fmaf(products[j], both[j / 4 * 2 + j % 2], acc.sum[half][j]);
    }
    __syncwarp();
    multiplier.release(stage.empty());
  }
}

}  // namespace ep
