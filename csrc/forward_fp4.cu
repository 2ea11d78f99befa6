// The fused forward for MXFP4 matrices, against 16-bit rows.
#include "moe/forward_rows.cuh"
#include "quantized/multiply_fp4.cuh"

namespace ep {

struct Choices : FusedLayer, Fp4Choices {};
using T = Traits<Choices>;

struct Fp4Forward : ForwardRows<T> {
  // Rows are put in the main loop's order as they pass through shared memory.
  EP_INLINE void pull(RowMover& mover, const Window&, const PulledRow<T>& own, int ring_row, int rows) const {
    const Pass& pass = p.pass;
    const RowSource source = own.source(pass.tokens);
    char* target = reinterpret_cast<char*>(pass.token_ring + i64(ring_row) * kHidden);
    mover.gather(source, target, rows, kHidden * 2, [](u32 staging, int bytes) {
      reorder_staged(staging, bytes, [](Vector* pieces, u32 i, const Vector& piece) {
        store_for_fp4(pieces + i / 4 * 4, i % 4, piece);
      });
    });
  }

  EP_INLINE void load(Loader<T>& loader, const Task& task) const {
    if (narrows(uniform(task.phase))) return narrowing(task).load(loader);
    const ExponentCopier<T> exponents(p.pass, task, operands(task));
    loader.load(task, operands(task), 0, [&](const Stage<T>& stage, int i) {
      exponents.copy(stage, i);
      mbarrier_arrive_after_copies(stage.full());
    });
  }

  EP_INLINE void run(const Multiplier<T>& multiplier, const Task& task, int number, Warpgroup warpgroup) const {
    if (narrows(uniform(task.phase))) return narrowing(task).run(multiplier, number, warpgroup.index);
    RowWords<T> origins{warpgroup};
    origins.load(p.pass.origins, task);
    const u64 first = exponents_of<T>(p.pass, task, operands(task).a(0, warpgroup.index), warpgroup.lane() / 4);
    const Fp4Matrix<T> matrix(warpgroup, first % 4 * 8);
    auto term = widening<T>(p.pass, task, warpgroup, [&] { return term_of(task.phase); });
    Accumulators<T> acc;
    acc.pin_all();
    by_width<T, 16, 16, 8>(task, [&](auto width, Stage<T> stage, int stages) {
      fp4_loop<width.kValue>(multiplier, matrix, acc, stage, stages);
    });
    acc.pin_all();
    term.add_to(acc);
    if (has_bias(p.pass)) {
      acc.add(PerFeature(warpgroup,
                         [&](int half, int feature) { return bias(task, warpgroup.index, half * kBox + feature); }));
    }
    write({warpgroup, acc}, task, origins, (2 * task.m + warpgroup.index) * T::kPart);
  }
};

extern "C" __global__ void __launch_bounds__(kGemmThreads, 1)
    ep_forward_fp4(const __grid_constant__ Context context, const __grid_constant__ ForwardParams p,
                   const __grid_constant__ Maps maps) {
  run_program<T>(context, Fp4Forward{{{context, p}}}, maps);
}

}  // namespace ep
