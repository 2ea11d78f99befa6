// The fused forward: pull, GEMM 1, activation, GEMM 2 and push, as one persistent kernel that needs no residency.
#include "moe/forward_order.cuh"

namespace ep {

struct Forward : ForwardOrder {
  EP_INLINE void pull(RowMover& mover, const Window&, int origin, int ring_row, int rows) const {
    const Stream& s = p.stream;
    pull_into(context, s, mover, origin, s.tokens, s.token_stride, s.token_ring + i64(ring_row) * kHidden, rows);
  }

  EP_INLINE void load(Loader& loader, const Task& task) const { loader.load(task, operands(task)); }

  EP_INLINE void run(const Multiplier& multiplier, const Task& task, int number, Group group) const {
    RowWords origins{group};
    const Operands where = operands(task);
    const Output output = multiply_rows<kGateUpLayout, kDownLayout>(multiplier, task, number, group, [&] { return where; },
                                                                    [&](int part, int feature) { return bias(task, part, feature); }, origins, p.stream.origins);
    if (task.phase == kGateUp) {
      write_activations(group, output, task);
    } else {
      push_results(context, p.stream, output, task, origins, task.m * kTileFeatures);
    }
  }

 private:
  EP_INLINE void write_activations(Group group, const Output& output, const Task& task) const {
    const Stream& s = p.stream;
    u16* ring = p.activation_ring + (i64(task.window % p.activation_windows) * s.window_rows + task.n) * kIntermediate;
    u16* saved = s.saved + i64(task.first_row) * 2 * kIntermediate;
    const int kept = s.saved_rows - task.first_row;
    read_gate_up(group, output, task, [&](int row, int feature, bool inside, const GateUp& hidden) {
      if (!inside) return;
      float values[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = activate(s.activation, hidden.gate(i), hidden.up(i)).value;
      store(ring + row * kIntermediate + feature, pack(values));
      if (row >= kept) return;
#pragma unroll
      for (int i = 0; i < 2; ++i)
        store_streaming(saved + row * 2 * kIntermediate + GateUp::column(feature, i), hidden.piece[i]);
    });
  }
};

extern "C" __global__ void __launch_bounds__(kGemmThreads, 1)
    ep_forward(const __grid_constant__ Context context, const __grid_constant__ ForwardParams p,
               const __grid_constant__ Maps maps) {
  run_program(context, Forward{{context, p}}, maps);
}

}  // namespace ep
