// The fused forward for FP8 weights. Tokens arrive as FP8, and activations are quantised on their way into the ring.
#define EP_COOPERATIVE 1

#include "moe/forward_order.cuh"
#include "quantized/multiply_fp8.cuh"

namespace ep {

struct Fp8Forward : ForwardOrder {
  // Row scales are [ring slot][stage][row], so that a stage's are one copy.
  EP_INLINE float* row_scales(bool tokens, int slot, int stage) const {
    const i64 line = i64(slot) * (tokens ? kHiddenDepth : kIntermediateDepth) + stage;
    return (tokens ? p.token_scales : p.activation_scales) + line * p.stream.window_rows;
  }

  EP_INLINE void pull(RowMover& mover, const Window&, int origin, int ring_row, int rows) const {
    constexpr int kQuads = EP_CEIL_DIV(kHiddenDepth, 4);
    const Stream& s = p.stream;
    const char* source = token_address(context, s, origin, s.tokens, s.token_stride);
    float* scales = row_scales(true, ring_row / s.window_rows, 0) + ring_row % s.window_rows;
#pragma unroll 1
    for (int i = lane_id(); i < rows * kQuads + lane_id(); i += 32) {
      const int row = i / kQuads, first = i % kQuads * 4;
      const char* theirs = reinterpret_cast<const char*>(__shfl_sync(kAllLanes, reinterpret_cast<i64>(source), row));
      if (row >= rows) continue;
      const Vector quad = load_streaming(theirs + kHidden + first * 4);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        if (first + j < kHiddenDepth) scales[(first + j) * s.window_rows + row] = __uint_as_float(quad.word[j]);
      }
    }
    mover.gather(source, reinterpret_cast<char*>(s.token_ring) + i64(ring_row) * kHidden, rows, kHidden);
  }

  EP_INLINE const float* weight_scales(const Task& task, int part, int line) const {
    const Box box = operands(task).a(0, part);
    return static_cast<const float*>(scale_address(p.stream, task.expert, box.map, box.line + line, 0));
  }

  EP_INLINE void load(Loader& loader, const Task& task) const {
    prefetch_l2(weight_scales(task, 0, 0));
    prefetch_l2(weight_scales(task, 1, 0));
    const float* scales = row_scales(task.phase == kGateUp, task.ring_slot, 0) + task.n;
    loader.load(task, operands(task), task.width * 4, [&](const Stage& stage, int i) {
      bulk_load(shared_address(control().row_scales[stage.index]), scales + i * p.stream.window_rows, task.width * 4,
                stage.full());
    });
  }

  EP_INLINE void run(const Multiplier& multiplier, const Task& task, int, Group group) const {
    RowWords origins{group};
    origins.load(p.stream.origins, task);
    const auto scales = [&](int half) { return weight_scales(task, group.index, half * kBox + group.warp() * 16); };
    Accumulators acc;
    by_width<16>(task, [&](auto width, Stage stage, int depth) {
      fp8_loop<width.kValue>(context, multiplier, group, acc, stage, depth, scales);
    });
    const Output output = with_bias(acc, task, group);
    if (task.phase == kGateUp) {
      write_activations(group, output, task);
    } else {
      push_results(context, p.stream, output, task, origins, (2 * task.m + group.index) * kPart);
    }
  }

 private:
  // A tile is exactly one block of 128 activations, and sixteen lanes hold a row's.
  EP_INLINE void write_activations(Group group, const Output& output, const Task& task) const {
    const int slot = task.window % p.activation_windows;
    char* ring =
        reinterpret_cast<char*>(p.activation_ring) + (i64(slot) * p.stream.window_rows + task.n) * kIntermediate;
    float* scales = row_scales(false, slot, task.m) + task.n;
    read_gate_up(group, output, task, [&](int row, int feature, bool inside, const GateUp& hidden) {
      float values[8];
#pragma unroll
      for (int i = 0; i < 8; ++i)
        values[i] = inside ? activate(p.stream.activation, hidden.gate(i), hidden.up(i)).value : 0.f;
      const Fp8Piece piece = quantize_fp8(values);
      if (!inside) return;
      *reinterpret_cast<uint2*>(ring + row * kIntermediate + feature) = piece.bytes;
      if (feature % kPart == 0) scales[row] = piece.scale;
    });
  }
};

extern "C" __global__ void __launch_bounds__(kGemmThreads, 1)
    ep_forward_fp8(const __grid_constant__ Context context, const __grid_constant__ ForwardParams p,
                   const __grid_constant__ Maps maps) {
  run_program(context, Fp8Forward{{context, p}}, maps);
}

}  // namespace ep
