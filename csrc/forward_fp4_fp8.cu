// The fused forward for MXFP4 matrices, against FP8 rows. Tokens and activations are rounded as in `forward_fp8.cu`.
#include "quantized/fp8_rings.cuh"
#include "quantized/multiply_fp4_fp8.cuh"

namespace ep {

struct Choices : FusedLayer, Fp4Fp8Choices {};
using T = Traits<Choices>;

// A tile's rows as an adapter narrows them, in their first order.
struct ReorderedRows : StagedFp8Rows<T> {
  static EP_INLINE Vector read(const Stage<T>& stage, u32 row, u32 feature) {
    const auto word = [&](int i) { return at<u32>(stage, row, 4 * word_place(feature / 4 + i)); };
    return expand_fp8(word(0), word(1), scale(stage, row, feature));
  }
};

struct Fp4Fp8Forward : Fp8Rings<T> {
  // Rows are put in the main loop's order as they pass through shared memory.
  EP_INLINE void pull(RowMover& mover, const Window&, const PulledRow<T>& own, int ring_row, int rows) const {
    pull_tokens(mover, own, ring_row, rows, [](u32 staging, int bytes) {
      reorder_staged(staging, bytes, [](Vector* pieces, u32 i, const Vector& piece) {
#pragma unroll
        for (int j = 0; j < 4; ++j) reinterpret_cast<u32*>(pieces)[word_place(4 * i) + word_place(j)] = piece.word[j];
      });
    });
  }

  EP_INLINE void load(Loader<T>& loader, const Task& task) const {
    if (narrows(uniform(task.phase))) return load_narrowing(loader, task);
    const ExponentCopier<T> exponents(p.pass, task, operands(task));
    const float* of_rows = row_scales(task.phase == kGateUp, task.ring_slot, 0) + task.n;
    loader.load(task, operands(task), task.width * 4, [&](const Stage<T>& stage, int i) {
      exponents.copy(stage, i);
      mbarrier_arrive_after_copies(stage.full());
      if (elect()) bulk_load(shared_address(stage.extras().rows), of_rows, task.width * 4, stage.full());
      of_rows += p.pass.window_rows;
    });
  }

  EP_INLINE void run(const Multiplier<T>& multiplier, const Task& task, int number, Warpgroup warpgroup) const {
    if (narrows(uniform(task.phase))) return narrowing(task).run<ReorderedRows>(multiplier, number, warpgroup.index);
    RowWords<T> origins{warpgroup};
    if constexpr (!T::kAdapted) origins.load(p.pass.origins, task);
    const u64 first = exponents_of<T>(p.pass, task, operands(task).a(0, warpgroup.index), warpgroup.lane() / 4);
    const Fp4AsFp8<T> matrix(warpgroup, kScaleWords == 1 ? 0 : first % 4);
    Accumulators<T> acc;
    by_width<T, 16, 16>(task, [&](auto width, Stage<T> stage, int stages) {
      fp4_fp8_loop<width.kValue>(multiplier, matrix, warpgroup, acc, stage, stages);
    });
    // With adapters, the main loop leaves no register to fetch anything into beforehand.
    if constexpr (T::kAdapted) origins.load(p.pass.origins, task);
    widening<T>(p.pass, task, warpgroup, [&] { return term_of(task.phase); }).add_to(acc);
    if (has_bias(p.pass)) {
      acc.add(PerFeature(warpgroup,
                         [&](int half, int feature) { return bias(task, warpgroup.index, half * kBox + feature); }));
    }
    const Output<T> output(warpgroup, acc);
    if (task.phase == kGateUp) {
      write_activations(warpgroup, output, task);
    } else {
      push_results(context, p.pass, output, task, origins, (2 * task.m + warpgroup.index) * T::kPart);
    }
  }

 private:
  // Sixteen neighbouring lanes hold the 128 activations that share a scale.
  EP_INLINE void write_activations(Warpgroup warpgroup, const Output<T>& output, const Task& task) const {
    const int slot = task.window % p.activation_windows, window_rows = p.pass.window_rows;
    u32* ring = reinterpret_cast<u32*>(p.activation_ring) + (i64(slot) * window_rows + task.n) * (kIntermediate / 4);
    float* scales = row_scales(false, slot, 0) + task.n;
    read_gate_up<T>(warpgroup, output, task, [&](int row, int feature, bool inside, const GateUp<T>& pre) {
      float values[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = pre.activate(p.pass.activation, i).value;
      const Fp8Scale scale(values);
      if (!inside) return;
      if (feature % 128 == 0) scales[feature / 128 * window_rows + T::scale_place(row)] = scale.value;
#pragma unroll
      for (int i = 0; i < 2; ++i)
        ring[row * (kIntermediate / 4) + word_place(feature / 4 + i)] = scale.quantize_four(values + 4 * i);
    });
  }
};

extern "C" __global__ void __launch_bounds__(kGemmThreads, 1)
    ep_forward_fp4_fp8(const __grid_constant__ Context context, const __grid_constant__ ForwardParams p,
                       const __grid_constant__ Maps maps) {
  run_program<T>(context, Fp4Fp8Forward{{{context, p}}}, maps);
}

}  // namespace ep
