// The fused forward: pull, GEMM 1, activation, GEMM 2 and push, as one persistent kernel that needs no residency.
#include "moe/steps.cuh"

namespace ep {

struct Forward {
  enum { kGateUp = 1, kDownward, kPhases };
  static constexpr Layout kDownLayout = kDownTransposed ? kTransposedA : kPlain;

  const Context& context;
  const ForwardParams& p;

  EP_INLINE const Stream& stream() const { return p.stream; }

  EP_INLINE Phase phase(int i) const {
    return {tickets_for(p.stream, i == kGateUp ? kGateUpTiles : kHiddenTiles), 0, 0, i == kDownward ? p.lag : 0};
  }

  EP_INLINE Goal pull_goal(int w, int lane) const {
    return finished(p.stream, kGateUp, lane == 0 ? w - p.stream.ring : -1);
  }

  // Lane 0 waits for the input. Lane 1 waits until GEMM 1's place in the activation ring has been read.
  EP_INLINE Goal goal(const Place& place, int lane) const {
    const int overwritten = lane == 1 && place.phase == kGateUp ? place.window - p.activation_windows : -1;
    return finished(p.stream, lane == 0 ? place.phase - 1 : kDownward, lane == 0 ? place.window : overwritten);
  }

  EP_INLINE void describe(Task& task, const Window& window, int index) const {
    const bool first = task.phase == kGateUp;
    describe_rows(task, window, index, first ? kHiddenDepth : EP_CEIL_DIV(kIntermediate, kBox));
    task.ring_slot = task.window % (first ? p.stream.ring : p.activation_windows);
  }

  EP_INLINE void pull(RowMover& mover, const Window&, int origin, int ring_row, int rows) const {
    const Stream& s = p.stream;
    pull_into(context, s, mover, origin, s.tokens, s.token_stride, s.token_ring + i64(ring_row) * kHidden, rows);
  }

  EP_INLINE void load(Loader& loader, const Task& task) const {
    if (task.phase == kGateUp) {
      load_gate_up(loader, task);
    } else {
      loader.load<kDownLayout>(task, kDown, kHiddenRing);
    }
  }

  EP_INLINE void run(const Multiplier& multiplier, const Task& task, int number, Group group) const {
    const RowWords origins(group, p.stream.origins, task);
    const PerFeature bias(group, [&](int half, int feature) {
      return task.phase == kGateUp ? gate_up_bias(p.stream, task, half, feature)
                                   : down_bias(task, half * kBox + feature);
    });
    const Output output =
        multiply_rows<kGateUpLayout, kDownLayout>(multiplier, task, number, group, task.phase == kGateUp, bias);
    if (task.phase == kGateUp) {
      write_activations(group, output, task);
    } else {
      push_results(context, p.stream, output, task, origins);
    }
  }

  // GEMM 2 only frees a ring slot: its results are published by the barrier that follows the kernel.
  EP_INLINE void signal(const Task& task) const {
    int* done = counter(p.stream, task.phase, task.window);
    task.phase == kGateUp ? count_release(done) : count_relaxed(done);
  }

 private:
  EP_INLINE float down_bias(const Task& task, int feature) const {
    feature += task.m * kTileFeatures;
    return p.stream.down_bias && feature < kHidden ? widen(p.stream.down_bias[i64(task.expert) * kHidden + feature])
                                                   : 0.f;
  }

  EP_INLINE void write_activations(Group group, const Output& output, const Task& task) const {
    const Stream& s = p.stream;
    u16* ring = p.activation_ring + (i64(task.window % p.activation_windows) * s.window_rows + task.n) * kIntermediate;
    u16* saved = s.saved + i64(task.first_row) * 2 * kIntermediate;
    const int kept = s.saved_rows - task.first_row;
    read_gate_up(group, output, task, [&](int row, int feature, const GateUp& hidden) {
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
  run_program(context, Forward{context, p}, maps);
}

}  // namespace ep
