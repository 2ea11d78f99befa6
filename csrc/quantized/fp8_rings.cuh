// What the forward passes with FP8 rows share: each ring of rows has a ring of scales beside it.
#pragma once

#include "moe/forward_order.cuh"
#include "ptx/narrow.cuh"

namespace ep {

// The rows in a stage of a narrowing. Their scales are in the stage's extras, a line for each 128 features.
template <class T>
struct StagedFp8Rows : StagedRows<T> {
  static EP_INLINE float scale(const Stage<T>& stage, u32 row, u32 feature) {
    return stage.extras().rows[feature / T::kStageDepth * StagedRows<T>::kRows + T::scale_place(row)];
  }

  static EP_INLINE Vector read(const Stage<T>& stage, u32 row, u32 feature) {
    const uint2 values = StagedRows<T>::template at<uint2>(stage, row, feature);
    return expand_fp8(values.x, values.y, scale(stage, row, feature));
  }
};

template <class T>
struct Fp8Rings : ForwardOrder<T> {
  using ForwardOrder<T>::p, ForwardOrder<T>::kIntermediateStages;

  // Row scales are [ring slot][stage][row], so that a stage's are one copy. `T::scale_place` orders a stage's.
  EP_INLINE float* row_scales(bool tokens, int slot, int stage) const {
    const i64 line = i64(slot) * (tokens ? kHiddenStages<T> : kIntermediateStages) + stage;
    return (tokens ? p.token_scales : p.activation_scales) + line * p.pass.window_rows;
  }

  // Past the last line of scales the rows read as zeros, so that line serves again.
  EP_INLINE void load_narrowing(Loader<T>& loader, const Task& task) const {
    const Narrowing<T> narrowing = this->narrowing(task);
    const bool tokens = this->reads_tokens(task.phase);
    const float* scales = row_scales(tokens, task.ring_slot, 0) + narrowing.first_row();
    const int bytes = EP_CEIL_DIV(narrowing.rows(), 16) * 16 * 4;
    const int last = (tokens ? kHiddenStages<T> : kIntermediateStages) - 1;
    narrowing.load(loader, 2 * bytes, [&](const Stage<T>& stage, int i) {
#pragma unroll
      for (int line = 0; line < 2 && bytes > 0; ++line) {
        bulk_load(shared_address(stage.extras().rows + line * StagedRows<T>::kRows),
                  scales + min(2 * i + line, last) * p.pass.window_rows, bytes, stage.full());
      }
    });
  }

  // `change(staging, bytes)` may change the values on their way.
  template <class... Change>
  EP_INLINE void pull_tokens(RowMover& mover, const PulledRow<T>& own, int ring_row, int rows, Change... change) const {
    constexpr int kQuads = EP_CEIL_DIV(kHiddenStages<T>, 4);
    const Pass& pass = p.pass;
    const RowSource source = own.source(pass.tokens);
    float* scales = row_scales(true, ring_row / pass.window_rows, 0);
    const int first_row = ring_row % pass.window_rows;
#pragma unroll 1
    for (int done = 0; done < rows * kQuads; done += 32) {
      const int i = done + lane_id(), row = i / kQuads, first = i % kQuads * 4;
      const char* theirs =
          reinterpret_cast<const char*>(__shfl_sync(kAllLanes, reinterpret_cast<i64>(source.address), row));
      char* keep = reinterpret_cast<char*>(__shfl_sync(kAllLanes, reinterpret_cast<i64>(source.keep), row));
      if (row >= rows) continue;
      const Vector quad = load_streaming(theirs + kHidden + first * 4);
      if (keep) store(keep + kHidden + first * 4, quad);
      const int place = T::scale_place(first_row + row);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        if (first + j < kHiddenStages<T>)
          scales[(first + j) * pass.window_rows + place] = __uint_as_float(quad.word[j]);
      }
    }
    mover.gather(source, reinterpret_cast<char*>(pass.token_ring) + i64(ring_row) * kHidden, rows, kHidden, change...);
  }
};

}  // namespace ep
