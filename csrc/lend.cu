// Copies the experts that this rank lends onto its shelves, where their borrowers can read them.
#include "balance/params.cuh"
#include "comm/context.cuh"
#include "comm/spares.cuh"

namespace ep {

EP_INLINE Vector read_once(const Vector* source) { return load_streaming(source); }

EP_INLINE char read_once(const char* source) { return *source; }

// The whole grid packs the lines, with several loads in flight in each thread.
template <class Unit>
EP_INLINE void pack_lines(const Packing& tensor, const char* source, char* target) {
  constexpr int kLoads = 8;
  const u32 each = tensor.width / sizeof(Unit), units = each * tensor.lines, threads = gridDim.x * kLendThreads;
#pragma unroll 1
  for (u32 first = blockIdx.x * kLendThreads + threadIdx.x; first < units; first += kLoads * threads) {
    Unit data[kLoads];
#pragma unroll
    for (int j = 0; j < kLoads; ++j) {
      const u32 i = min(first + j * threads, units - 1), line = i / each;
      data[j] = read_once(reinterpret_cast<const Unit*>(source + line * tensor.line_stride) + (i - line * each));
    }
#pragma unroll
    for (int j = 0; j < kLoads; ++j) {
      if (first + j * threads < units) reinterpret_cast<Unit*>(target)[first + j * threads] = data[j];
    }
  }
}

extern "C" __global__ void __launch_bounds__(kLendThreads)
    ep_lend(const __grid_constant__ Context context, const __grid_constant__ LendParams p) {
  run_beside_previous(context, true, [&] {
    each_shelf(p.loans, [&](int shelf, int first) {
      const Loan loan = p.loans->lent[first];
      for (const Packing& tensor : p.tensors) {
        const char* source = tensor.source + loan.expert % p.local_experts * tensor.expert_stride;
        char* target = p.shelves + shelf * p.shelf_bytes + tensor.offset;
        // Only scales can be ragged.
        const bool ragged = (reinterpret_cast<u64>(source) | tensor.line_stride | tensor.width) % sizeof(Vector);
        ragged ? pack_lines<char>(tensor, source, target) : pack_lines<Vector>(tensor, source, target);
      }
    });
  });
}

}  // namespace ep
