// The fused forward: pull, GEMM 1, activation, GEMM 2 and push, as one persistent kernel that needs no residency.
#include "moe/forward_rows.cuh"

namespace ep {

struct Choices : FusedLayer, Defaults {
  static constexpr bool kGathers = EP_GATHERS;
  static constexpr int kGatheredColumns = kHidden;
};
using T = Traits<Choices>;

struct Forward : ForwardRows<T> {
  EP_INLINE void pull(RowMover& mover, const Window&, const PulledRow<T>& own, int ring_row, int rows) const {
    pull_into(mover, own.source(p.pass.tokens), p.pass.token_ring, ring_row, rows);
  }

  EP_INLINE void load(Loader<T>& loader, const Task& task) const {
    if (narrows(uniform(task.phase))) return narrowing(task).load(loader);
    loader.load(task, operands(task));
  }

  EP_INLINE void run(const Multiplier<T>& multiplier, const Task& task, int number, Warpgroup warpgroup) const {
    if (narrows(uniform(task.phase))) return narrowing(task).run(multiplier, number, warpgroup.index);
    RowWords<T> origins{warpgroup};
    const auto locate = [&] { return operands(task); };
    const auto term = [&] { return term_of(task.phase); };
    const auto own_bias = [&](int part, int feature) { return bias(task, part, feature); };
    const Output<T> output = multiply_rows<kGateUpLayout<T>, kDownLayout>(multiplier, task, number, warpgroup, locate,
                                                                          term, own_bias, origins, p.pass.origins);
    write(output, task, origins, task.m * kTileFeatures);
  }
};

extern "C" __global__ void __launch_bounds__(kGemmThreads, 1)
    ep_forward(const __grid_constant__ Context context, const __grid_constant__ ForwardParams p,
               const __grid_constant__ Maps maps) {
  run_program<T>(context, Forward{{{context, p}}}, maps);
}

}  // namespace ep
