// The FP8 main loop. Every 128 values of depth have scales of their own, so each stage's products are scaled and added
// in float32. Both warpgroups work on every stage: while one scales, the other has the tensor cores.
//
// Here alone the routed rows are the 64-row operand, half of them per warpgroup, since a thread then has just two row
// scales. Entry [part][4 * j + 2 * q + c] of the sums is feature 8 * j + 2 * (lane % 4) + c of row lane / 4 + 8 * q.
#pragma once

#include "gemm/multiply.cuh"
#include "quantized/formats.cuh"

namespace ep {

struct Fp8Choices : Defaults {
  static constexpr bool kCooperative = true;
  static constexpr int kMatrixBits = 8;
  static constexpr int kRowBits = 8;
  static constexpr bool kHasExtras = true;
  struct alignas(16) Extras {  // the stage's scales
    float rows[kCooperativeRows];
    float matrix[3];  // at the start of each part, and at the end of the second
  };

  static EP_INLINE int scale_place(int row) { return row; }
};

// Rows that one warp has leave the second warpgroup idle, so then each multiplies one part of the matrix. The second
// hands its sums over through the shared memory that its epilogue, with no rows, does not need.
template <int kSplit, class T>
EP_INLINE void fp8_loop_by_parts(const Multiplier<T>& multiplier, const Task& task, Warpgroup warpgroup,
                                 Accumulators<T>& acc) {
  constexpr int kEach = Accumulators<T>::kEach;
  static_assert(32 * kEach * sizeof(float) <= Shared<T>::kTransposeBytes);
  const int part = uniform(warpgroup.index), row = warpgroup.lane() / 4;
  Stage<T> stage = first_stage<T>(task);
  float products[kEach] = {};
#pragma unroll 1
  for (int left = uniform(task.stages); left > 0; --left, stage.advance()) {
    const u32 operands = multiplier.await(stage);
    wgmma_fence();
    wgmma_fp8(products, operands + 2 * T::kPartBytes / 16, operands + part * T::kPartBytes / 16);
    wgmma_commit();
    float scales[2][2];  // before the split and after it, for each row
#pragma unroll
    for (int i = 0; i < 4; ++i)
      scales[i / 2][i % 2] = stage.extras().matrix[part + part * (i / 2)] * stage.extras().rows[row + i % 2 * 8];
    wgmma_wait<0>();
    multiplier.release_after_loads(stage.empty());
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      pin(products[i]);
      acc.sum[0][i] = fmaf(products[i], scales[i / 4 * 8 >= kSplit][i / 2 % 2], acc.sum[0][i]);
    }
  }
  float* handed = reinterpret_cast<float*>(shared<T>().transposed[1]) + warpgroup.lane();
  if (part == 1 && warpgroup.warp() == 0) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) handed[32 * i] = acc.sum[0][i];
  }
  Warpgroup::sync_both();
#pragma unroll
  for (int i = 0; i < kEach; ++i) acc.sum[1][i] = handed[32 * i];
  Warpgroup::sync_both();
}

// `kSplit` lines into the second part, the matrix may pass into the next block of scales.
template <int kSplit, class T>
EP_INLINE void fp8_loop(const Multiplier<T>& multiplier, const Task& task, Warpgroup warpgroup, Accumulators<T>& acc) {
  // Adapters wait in that shared memory.
  if (!T::kAdapted && uniform(task.rows) <= 16) return fp8_loop_by_parts<kSplit>(multiplier, task, warpgroup, acc);
  Stage<T> stage = first_stage<T>(task);
  int left = uniform(task.stages);
  if (uniform(task.rows) <= warpgroup.index * kBox) {
#pragma unroll 1
    for (; left > 0; --left, stage.advance()) {
      multiplier.await(stage);
      multiplier.release(stage.empty());
    }
    return;
  }
  const int row = warpgroup.index * kBox + warpgroup.warp() * 16 + warpgroup.lane() / 4;
  float products[Accumulators<T>::kEach] = {};  // one set for both parts, or ptxas overlaps them and spills
  u32 operands;
  float of_row[2], of_matrix[3];
  const auto begin_stage = [&] {
    operands = multiplier.await(stage);
    const auto& scales = stage.extras();
    of_row[0] = scales.rows[row], of_row[1] = scales.rows[row + 8];
#pragma unroll
    for (int i = 0; i < 3; ++i) of_matrix[i] = scales.matrix[i];
  };
  begin_stage();
#pragma unroll 1
  do {
    const u32 matrix = operands, rows = operands + (2 * T::kPartBytes + warpgroup.index * kBoxBytes) / 16;
    const u32 empty = stage.empty();
#pragma unroll
    for (int part = 0; part < 2; ++part) {
      wgmma_fence();
      wgmma_fp8(products, rows, matrix + part * T::kPartBytes / 16);
      wgmma_commit();
      float scales[2][2];  // before the split and after it, for each row
#pragma unroll
      for (int i = 0; i < 4; ++i) scales[i / 2][i % 2] = of_matrix[part + part * (i / 2)] * of_row[i % 2];
      if (part == 1) {  // The next stage's latencies hide behind these products.
        stage.advance();
        if (--left > 0) begin_stage();
      }
      wgmma_wait<0>();
      if (part == 1) multiplier.release(empty);
#pragma unroll
      for (int i = 0; i < Accumulators<T>::kEach; ++i) {
        pin(products[i]);
        acc.sum[part][i] = fmaf(products[i], scales[i / 4 * 8 >= kSplit][i / 2 % 2], acc.sum[part][i]);
      }
    }
  } while (left > 0);
}

}  // namespace ep
