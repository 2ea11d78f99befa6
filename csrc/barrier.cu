// The barrier among the ranks of a domain.
#include "barrier/domain_barrier.cuh"

namespace ep {

extern "C" __global__ void __launch_bounds__(kBarrierThreads)
    ep_barrier(const __grid_constant__ Context context, const __grid_constant__ BarrierParams p) {
  u32 round;
  run_barrier(context, p, round);
}

}  // namespace ep
