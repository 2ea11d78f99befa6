// The two warpgroups that multiply.
#pragma once

#include "gemm/shared.cuh"

namespace ep {

// A thread of one of the two warpgroups.
struct Warpgroup {
  int index;
  u32 thread;

  // The shuffle hides where `thread` came from. Otherwise ptxas rereads it, into a low register, and spills to free
  // one.
  EP_INLINE explicit Warpgroup(int index)
      : index(index), thread(__shfl_sync(kAllLanes, threadIdx.x, lane_id()) % kWarpgroupThreads) {}

  EP_INLINE int warp() const { return thread / 32; }
  EP_INLINE int lane() const { return thread % 32; }
  EP_INLINE void sync() const { sync_threads(1 + index, kWarpgroupThreads); }
  static EP_INLINE void sync_both() { sync_threads(3, 2 * kWarpgroupThreads); }
};

}  // namespace ep
