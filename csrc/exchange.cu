// The exchange between ranks that are threads of one process.
#include "rails/mapped.cuh"

namespace ep {

extern "C" __global__ void __launch_bounds__(kBarrierThreads)
    ep_exchange(const __grid_constant__ Context context, const __grid_constant__ ExchangeParams p) {
  Mapped network{p};
  Exchange<Mapped>(context, p, network).run();
}

}  // namespace ep
