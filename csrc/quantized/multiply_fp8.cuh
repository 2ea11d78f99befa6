// The FP8 main loop. Every 128 values of K have scales of their own, so each stage's products are scaled and added in
// float32. Both warpgroups work on every stage, one part each: while one scales, the other has the tensor cores.
#pragma once

#include "gemm/multiply.cuh"
#include "quantized/scales.cuh"

namespace ep {

// `scales[half]` are the weight scales of this warp's 16 lines, one per stage.
template <int kWidth>
EP_INLINE void fp8_loop(const Context& context, const Multiplier& multiplier, Group group, Accumulators& acc, Stage stage,
                        int depth, const float* const (&scales)[2]) {
  float next[2] = {__ldg(scales[0]), __ldg(scales[1])};
#pragma unroll 1
  for (int i = 1; i <= depth; ++i, stage.advance()) {
    mbarrier_wait(context, stage.full(), stage.parity);
    const u32 a = describe_operand(stage.a() + group.index * kPart * kLineBytes), b = describe_operand(stage.b());
    const float2* row_scales = reinterpret_cast<const float2*>(control().row_scales[stage.index]) + group.lane() % 4;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float products[kRows / 2];
      wgmma_fence();
      wgmma_fp8<kWidth>(products, a + half * kBoxBytes / 16, b);
      wgmma_commit();
      wgmma_wait<0>();
#pragma unroll
      for (int j = 0; j < kWidth / 2; ++j) pin(products[j]);
#pragma unroll
      for (int j = 0; j < kWidth / 2; j += 4) {
        const float2 rows = row_scales[j];
        const float both[2] = {rows.x * next[half], rows.y * next[half]};
#pragma unroll
        for (int c = 0; c < 4; ++c) acc.sum[half][j + c] = fmaf(products[j + c], both[c % 2], acc.sum[half][j + c]);
      }
      next[half] = __ldg(scales[half] + min(i, depth - 1));
    }
    __syncwarp();
    multiplier.release(stage.empty());
  }
}

}  // namespace ep
