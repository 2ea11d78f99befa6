// Stands in for the kernels' header of this name, so that the exchange and the barrier compile for the host.
// Threads are fibers.
#pragma once

#include "layout/params.cuh"

#define __global__
#define __grid_constant__
#define __launch_bounds__(threads)

inline struct {
  unsigned x;
} threadIdx, blockDim{ep::kBarrierThreads};

bool __syncthreads_or(bool value);
inline void __syncthreads() { __syncthreads_or(false); }
inline void __threadfence_system() {}
inline unsigned min(unsigned a, unsigned b) { return a < b ? a : b; }

namespace ep {

i64 nanoseconds();  // also lets other fibers, and the network, run

inline u32 load_acquire_system(const u32* address) { return *address; }
inline void store_release_system(u32* address, u32 value) { *address = value; }
inline void store_relaxed_system(u32* address, u32 value) { *address = value; }
inline bool faulted(const Context& context) { return context.status->kind; }
inline bool enter(const Context& context) { return !__syncthreads_or(faulted(context)); }

inline i64 workspace_of(const Context& context, int rank) { return context.peers[rank]; }

template <class T>
T* on_rank(const Context& context, int rank, Region region) {
  return reinterpret_cast<T*>(workspace_of(context, rank) + region);
}

inline void record_fault(const Context& context, FaultRecord fault) {
  if (!faulted(context)) *context.status = fault;
}

inline void record_own_fault(const Context& context, FaultKind kind, i64 value, i64 limit) {
  const int rank = context.first_rank + context.rank;
  record_fault(context, {value, limit, rank, rank, context.op, 0, 0, kind});
}

}  // namespace ep
