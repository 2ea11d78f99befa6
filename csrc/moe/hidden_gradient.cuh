// The epilogue of dy @ down. From it and the pre-activations come their gradient, the weighted activations that the
// gradient of `down` needs, and the router weight's gradient as <dy @ down, activation> + <dy, down_bias>.
#pragma once

#include "moe/steps.cuh"

namespace ep {

constexpr int kIntermediateTiles = EP_CEIL_DIV(kIntermediate, kTileFeatures);

struct HiddenGradient {
  enum { kSaved = 1 };  // a task's flag: the forward kept this window's pre-activations

  const BackwardParams& p;
  const Task& task;

  EP_INLINE i64 ring_row() const { return i64(task.ring_slot) * p.stream.window_rows + task.n; }

  // The part of the router weights' gradients that feature tile `m` gives, for this tile's rows.
  EP_INLINE float* dots(int m) const {
    return p.dot_ring + (i64(task.ring_slot) * kIntermediateTiles + m) * p.stream.window_rows + task.n;
  }

  // Before the main loop, so that the epilogue does not wait on device memory.
  EP_INLINE void prefetch(Group group) const {
    const u16* hidden = pre_activations();
#pragma unroll 1
    for (int i = group.thread; i < task.rows * 4; i += kGroupThreads) {
      const int feature = task.m * kTileFeatures + (kInterleaved ? i % 4 * 32 : i % 2 * 64);
      const int column = GateUp::column(feature, kInterleaved ? 0 : i / 2 % 2);
      if (feature < kIntermediate) prefetch_l2(hidden + i / 4 * 2 * kIntermediate + column);
    }
  }

  EP_INLINE void write(const Output& output, const RowWords& row_weights) const {
    if (task.m >= kIntermediateTiles) return;
    const i64* weights = row_weights.share(task, [&](int row, int weight) {
      if (task.m == 0 && p.factor_ring) write_factors(row, __int_as_float(weight));
      return weight;
    });
    const int feature = task.m * kTileFeatures + output.feature(), rows = task.rows;
    const bool inside = feature < kIntermediate;
    const u16* hidden = pre_activations();
#pragma unroll 1
    for (int first = 0; first < rows; first += kChunkRows) {
      GateUp inputs[Output::kPieces];
#pragma unroll
      for (int i = 0; i < 2 * Output::kPieces; ++i) {
        const int row = min(output.row(first, i / 2), rows - 1);
        inputs[i / 2].piece[i % 2] =
            load_shared_by_sms(hidden + row * 2 * kIntermediate + GateUp::column(inside ? feature : 0, i % 2));
      }
      Vector grads[Output::kPieces];
      output.read(first, grads);
#pragma unroll
      for (int i = 0; i < Output::kPieces; ++i) {
        const int row = output.row(first, i);
        float dot = 0.f;
        if (row < rows && inside) dot = write_piece(row, feature, inputs[i], grads[i], __int_as_float(weights[row]));
        if (row < rows && p.stream.down_bias) dot += dot_with_bias(row, feature);
#pragma unroll
        for (int distance = 8; distance > 0; distance /= 2) dot += __shfl_xor_sync(kAllLanes, dot, distance);
        if (row < rows && output.feature() == 0) dots(task.m)[row] = dot;
      }
    }
  }

 private:
  EP_INLINE const u16* pre_activations() const {
    return task.flags & kSaved ? p.stream.saved + i64(task.first_row) * 2 * kIntermediate
                               : p.hidden_ring + ring_row() * 2 * kIntermediate;
  }

  EP_INLINE float write_piece(int row, int feature, const GateUp& input, const Vector& grad, float weight) const {
    float dot = 0.f, by_gate[8], by_up[8], weighted[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const Activated a = activate(p.stream.activation, input.gate(i), input.up(i));
      const float scaled = weight * element(grad, i);
      dot = fmaf(element(grad, i), a.value, dot);
      by_gate[i] = scaled * a.by_gate;
      by_up[i] = scaled * a.by_up;
      weighted[i] = weight * a.value;
    }
    const GateUp result = GateUp::of(by_gate, by_up);
    u16* target = p.hidden_ring + (ring_row() + row) * 2 * kIntermediate;
    store(target + GateUp::column(feature, 0), result.piece[0]);
    store(target + GateUp::column(feature, 1), result.piece[1]);
    if (p.weighted_ring) store(p.weighted_ring + (ring_row() + row) * kIntermediate + feature, pack(weighted));
    return dot;
  }

  // The tiles of I share H out among themselves.
  EP_INLINE float dot_with_bias(int row, int feature) const {
    float dot = 0.f;
#pragma unroll 1
    for (; feature < kHidden; feature += kIntermediateTiles * kTileFeatures) {
      const Vector grad = load_shared_by_sms(p.grad_ring + (ring_row() + row) * kHidden + feature);
      const Vector bias = *reinterpret_cast<const Vector*>(p.stream.down_bias + i64(task.expert) * kHidden + feature);
#pragma unroll
      for (int i = 0; i < 8; ++i) dot = fmaf(element(grad, i), element(bias, i), dot);
    }
    return dot;
  }

  // A bias's gradient is a product too: of its rows with a column of ones, or of router weights.
  EP_INLINE void write_factors(int row, float weight) const {
    u16* ones = p.factor_ring + (ring_row() + row) * 8;
    store(ones, {{pack(1.f, 0.f)}});
    store(ones + i64(p.stream.ring) * p.stream.window_rows * 8, {{pack(weight, 0.f)}});
  }
};

}  // namespace ep
