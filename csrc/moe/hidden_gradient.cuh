// The epilogue of dy @ down. From it and the pre-activations come their gradient, the weighted activations that the
// gradient of `down` needs, and the router weight's gradient as <dy @ down, activation> + <dy, down_bias>.
// Both passes of a split backward need dy @ down. The first leaves it in the memo, and the second recalls it.
#pragma once

#include "moe/steps.cuh"

namespace ep {

constexpr int kIntermediateTiles = EP_CEIL_DIV(kIntermediate, kTileFeatures);

template <class T>
struct HiddenGradient {
  const BackwardParams& p;
  const Task& task;

  EP_INLINE i64 ring_row() const { return i64(task.ring_slot) * p.pass.window_rows + task.n; }

  // The share of the router weights' gradients that feature tile `m` gives, for this tile's rows.
  EP_INLINE float* dots(int m) const {
    return p.dot_ring + (i64(task.ring_slot) * kIntermediateTiles + m) * p.pass.window_rows + task.n;
  }

  // Before the main loop, so that the epilogue does not wait on device memory.
  EP_INLINE void prefetch(Warpgroup warpgroup) const {
    constexpr int kLines = 2 * T::kProjections;  // of 128 bytes, in a row of the tile
    const u16* pre = pre_activations();
#pragma unroll 1
    for (int i = warpgroup.thread; i < task.rows * kLines; i += kWarpgroupThreads) {
      const int feature = task.m * kTileFeatures + (T::kInterleaved ? i % 4 * 32 : i % 2 * 64);
      const int column = GateUp<T>::column(feature, T::kTwoMaps ? i / 2 % 2 : 0);
      if (feature < kIntermediate) prefetch_l2(pre + i / kLines * T::kPreWidth + column);
    }
    if (!(task.flags & kRecalled)) return;
#pragma unroll 1
    for (int i = warpgroup.thread; i < task.rows * 2; i += kWarpgroupThreads) {
      const int feature = task.m * kTileFeatures + i % 2 * 64;
      if (feature < kIntermediate) prefetch_l2(memo(i / 2, feature));
    }
  }

  EP_INLINE void write(const Output<T>& output, const RowWords<T>& row_weights) const {
    if (task.m >= kIntermediateTiles) return;
    const i64* weights = row_weights.share(task, [&](int row, int weight) {
      if (task.m == 0 && p.factor_ring) write_factors(row, __int_as_float(weight));
      return weight;
    });
    const int feature = task.m * kTileFeatures + output.feature(), rows = task.rows;
    constexpr int kEach = T::kProjections;
    const bool inside = feature < kIntermediate;
    const u16* pre = pre_activations();
#pragma unroll 1
    for (int first = 0; first < rows; first += kChunkRows) {
      GateUp<T> inputs[Output<T>::kPieces];
#pragma unroll
      for (int i = 0; i < kEach * Output<T>::kPieces; ++i) {
        const int row = min(output.row(first, i / kEach), rows - 1);
        inputs[i / kEach].piece[i % kEach] =
            load_shared_by_sms(pre + row * T::kPreWidth + GateUp<T>::column(inside ? feature : 0, i % kEach));
      }
      Vector grads[Output<T>::kPieces];
      if (task.flags & kRecalled) {
#pragma unroll
        for (int i = 0; i < Output<T>::kPieces; ++i)
          grads[i] = load_shared_by_sms(memo(min(output.row(first, i), rows - 1), inside ? feature : 0));
        if (first == 0) row_weights.warpgroup.sync();  // publishes `weights`
      } else {
        output.read(first, grads);
        if (p.fills_memo && task.flags & kSaved && inside) {
#pragma unroll
          for (int i = 0; i < Output<T>::kPieces; ++i) {
            if (output.row(first, i) < rows) store_streaming(memo(output.row(first, i), feature), grads[i]);
          }
        }
      }
#pragma unroll
      for (int i = 0; i < Output<T>::kPieces; ++i) {
        const int row = output.row(first, i);
        float dot = 0.f;
        if (row < rows && inside) dot = write_piece(row, feature, inputs[i], grads[i], __int_as_float(weights[row]));
        if (row < rows && p.pass.down_bias) dot += dot_with_bias(row, feature);
#pragma unroll
        for (int distance = 8; distance > 0; distance /= 2) dot += __shfl_xor_sync(kAllLanes, dot, distance);
        if (row < rows && output.feature() == 0) dots(task.m)[row] = dot;
      }
    }
  }

 private:
  EP_INLINE u16* memo(int row, int feature) const {
    return p.memo + i64(task.first_row + row) * kIntermediate + feature;
  }

  EP_INLINE const u16* pre_activations() const {
    return task.flags & kSaved ? p.pass.saved + i64(task.first_row) * T::kPreWidth
                               : p.hidden_ring + ring_row() * T::kPreWidth;
  }

  EP_INLINE float write_piece(int row, int feature, const GateUp<T>& input, const Vector& grad, float weight) const {
    float dot = 0.f, by_gate[8], by_up[8], weighted[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const Activated a = input.activate(p.pass.activation, i);
      const float scaled = weight * element(grad, i);
      dot = fmaf(element(grad, i), a.value, dot);
      by_gate[i] = scaled * a.by_gate;
      by_up[i] = scaled * a.by_up;
      weighted[i] = weight * a.value;
    }
    const GateUp<T> result = GateUp<T>::of(by_gate, by_up);
    u16* target = p.hidden_ring + (ring_row() + row) * T::kPreWidth;
#pragma unroll
    for (int i = 0; i < T::kProjections; ++i) store(target + GateUp<T>::column(feature, i), result.piece[i]);
    if (p.weighted_ring) store(p.weighted_ring + (ring_row() + row) * kIntermediate + feature, pack(weighted));
    return dot;
  }

  // The tiles of I share H out among themselves.
  EP_INLINE float dot_with_bias(int row, int feature) const {
    float dot = 0.f;
#pragma unroll 1
    for (; feature < kHidden; feature += kIntermediateTiles * kTileFeatures) {
      const Vector grad = load_shared_by_sms(p.grad_ring + (ring_row() + row) * kHidden + feature);
      const Vector bias = *reinterpret_cast<const Vector*>(down_bias_of<T>(p.pass, task.expert) + feature);
#pragma unroll
      for (int i = 0; i < 8; ++i) dot = fmaf(element(grad, i), element(bias, i), dot);
    }
    return dot;
  }

  // A bias's gradient is a product too: of its rows with a column of ones, or of router weights.
  EP_INLINE void write_factors(int row, float weight) const {
    u16* ones = p.factor_ring + (ring_row() + row) * 8;
    store(ones, {{pack(1.f, 0.f)}});
    store(ones + i64(p.pass.ring_windows) * p.pass.window_rows * 8, {{pack(weight, 0.f)}});
  }
};

}  // namespace ep
