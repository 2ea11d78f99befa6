// The fused forward for FP8 matrices. Tokens arrive as FP8, and activations are quantised on their way into the ring.
#include "quantized/epilogue_fp8.cuh"
#include "quantized/fp8_rings.cuh"
#include "quantized/multiply_fp8.cuh"

namespace ep {

struct Choices : FusedLayer, Fp8Choices {};
using T = Traits<Choices>;

struct Fp8Forward : Fp8Rings<T> {
  EP_INLINE void pull(RowMover& mover, const Window&, const PulledRow<T>& own, int ring_row, int rows) const {
    pull_tokens(mover, own, ring_row, rows);
  }

  // Lanes 0 and 1 copy each part's first scale, and lane 2 the second part's last.
  EP_INLINE void load(Loader<T>& loader, const Task& task) const {
    if (narrows(uniform(task.phase))) return load_narrowing(loader, task);
    const Box box = operands(task).a(0, lane_id() > 0);
    const int line = box.line + (lane_id() == 2) * (T::kPart - 1);
    const u32* of_matrix = scale_address<Format<8>>(scales_of<T>(p.pass, task.expert, box.map), task.expert, line, 0);
    const float* of_rows = row_scales(task.phase == kGateUp, task.ring_slot, 0) + task.n;
    loader.load(task, operands(task), task.width * 4, [&](const Stage<T>& stage, int) {
      T::Extras& scales = stage.extras();
      if (lane_id() < 3) copy_word(shared_address(scales.matrix + lane_id()), of_matrix++, 4);
      mbarrier_arrive_after_copies(stage.full());
      if (elect()) bulk_load(shared_address(scales.rows), of_rows, task.width * 4, stage.full());
      of_rows += p.pass.window_rows;
    });
  }

  EP_INLINE void run(const Multiplier<T>& multiplier, const Task& task, int number, Warpgroup warpgroup) const {
    if (narrows(uniform(task.phase))) return narrowing(task).run<StagedFp8Rows<T>>(multiplier, number, warpgroup.index);
    const Pass& pass = p.pass;
    const int own_row = WarpOutput<T>(warpgroup, task).first_row() + warpgroup.lane();
    const int origin = own_row < task.rows ? pass.origins[task.first_row + own_row] : 0;
    auto term = widening<T, true>(pass, task, warpgroup, [&] { return term_of(task.phase); });
    Accumulators<T> acc;
    // The ups' scales go on from the gates', so their blocks need not begin where a tile does.
    fp8_loop<T::kTwoMaps ? T::kPart - kIntermediate % T::kPart : T::kPart>(multiplier, task, warpgroup, acc);
    term.add_to(acc);
    const WarpOutput<T> output(warpgroup, task);
    if (uniform(output.rows()) <= 0) return;
    if (has_bias(pass)) {
      float held[2 * T::kPart / 32];  // lane l has every 32nd feature's from l on
#pragma unroll
      for (int i = 0; i < 2 * T::kPart / 32; ++i) held[i] = bias(task, i / 4, i % 4 * 32 + warpgroup.lane());
      acc.each([&](float& sum, int i) {
        sum += __shfl_sync(kAllLanes, held[i / 16], i % 16 / 4 * 8 + warpgroup.lane() % 4 * 2 + i % 2);
      });
    }
    if (uniform(task.phase) == kGateUp) {
      const int slot = task.window % p.activation_windows, n = task.n + output.first_row();
      char* ring = reinterpret_cast<char*>(p.activation_ring) + (i64(slot) * pass.window_rows + n) * kIntermediate;
#pragma unroll
      for (int i = 0; i < output.kBlocks; ++i) {
        const int block = task.m * output.kBlocks + i, m = block * T::kPart;
        output.write_activations(acc, i, pass.activation, ring + m, row_scales(false, slot, block) + n,
                                 kIntermediate - m);
      }
    } else {
      const int m = 2 * task.m * T::kPart;
      output.write_sums(acc, result_address(context, pass, origin) + m, kHidden - m);
    }
  }
};

extern "C" __global__ void __launch_bounds__(kGemmThreads, 1)
    ep_forward_fp8(const __grid_constant__ Context context, const __grid_constant__ ForwardParams p,
                   const __grid_constant__ Maps maps) {
  run_program<T>(context, Fp8Forward{{{context, p}}}, maps);
}

}  // namespace ep
