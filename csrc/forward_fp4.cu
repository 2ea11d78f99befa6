// The fused forward for MXFP4 weights, against 16-bit rows.
#define EP_COOPERATIVE 1

#include "moe/forward_rows.cuh"
#include "quantized/multiply_fp4.cuh"

namespace ep {

struct Fp4Forward : ForwardRows {
  // The warpgroups fetch their own exponents. The loader runs ahead of them, and sees that they find them in L2.
  EP_INLINE void load(Loader& loader, const Task& task) const {
    const Operands where = operands(task);
#pragma unroll 1
    for (int part = 0; part < 2; ++part) {
      const Box box = where.a(0, part);
      const Scales& scales = p.stream.scales[box.map];
      if (scales.stride != scales.columns / 32) continue;
      bulk_prefetch(scale_address(p.stream, task.expert, box.map, box.line, 0),
                    scale_address(p.stream, task.expert, box.map, box.line + kPart - 1, scales.columns));
    }
    loader.load(task, where);
  }

  EP_INLINE void run(const Multiplier& multiplier, const Task& task, int, Group group) const {
    RowWords origins{group};
    origins.load(p.stream.origins, task);
    QuadScales scales(p.stream, task.expert, operands(task).a(0, group.index), group);
    Accumulators acc;
    acc.pin_all();
    by_width<16>(task, [&](auto width, Stage stage, int depth) {
      fp4_loop<width.kValue>(context, multiplier, group, acc, stage, depth, scales);
    });
    acc.pin_all();
    write(with_bias(acc, task, group), task, origins, (2 * task.m + group.index) * kPart);
  }
};

extern "C" __global__ void __launch_bounds__(kGemmThreads, 1)
    ep_forward_fp4(const __grid_constant__ Context context, const __grid_constant__ ForwardParams p,
                   const __grid_constant__ Maps maps) {
  run_program(context, Fp4Forward{{{context, p}}}, maps);
}

}  // namespace ep
