// What a block does with a table: reading it in batches, prefix sums, and the search that inverts those.
#pragma once

#include "layout/params.cuh"
#include "ptx/memory.cuh"

namespace ep {

EP_INLINE int warp_inclusive_sum(int value) {
  for (int distance = 1; distance < 32; distance *= 2) {
    const int other = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_id() >= distance) value += other;
  }
  return value;
}

// sums[i] = value(0) + ... + value(i - 1), for i up to and including n. `value(i)` may read sums[i].
// The whole block, whose size is a power of two, calls it, and is in sync before and after.
template <class Value>
EP_INLINE void exclusive_sums(int* sums, int n, Value value) {
  static_assert(kRoutingThreads <= 32 * 32, "one warp sums the warps");
  __shared__ int warp_sums[32];
  const int each = (n + blockDim.x - 1) >> (__ffs(blockDim.x) - 1);
  const int begin = min(n, int(threadIdx.x) * each), end = min(n, begin + each);
  __syncthreads();
  int own = 0;
  for (int i = begin; i < end; ++i) own += sums[i] = value(i);
  const int through = warp_inclusive_sum(own);
  if (lane_id() == 31) warp_sums[threadIdx.x / 32] = through;
  __syncthreads();
  int sum = through - own + __reduce_add_sync(kAllLanes, lane_id() < threadIdx.x / 32 ? warp_sums[lane_id()] : 0);
  for (int i = begin; i < end; ++i) {
    const int item = sums[i];
    sums[i] = sum;
    sum += item;
  }
  if (threadIdx.x == blockDim.x - 1) sums[n] = sum;
  __syncthreads();
}

// The block calls `use(i, read(i))` for every i below n, with several reads in flight in each thread.
template <class Read, class Use>
EP_INLINE void in_batches(int n, Read read, Use use) {
  constexpr int kBatch = 8;
#pragma unroll 1
  for (int first = threadIdx.x; first < n; first += kBatch * blockDim.x) {
    decltype(read(0)) values[kBatch];
#pragma unroll
    for (int j = 0; j < kBatch; ++j) values[j] = read(min(first + j * int(blockDim.x), n - 1));
#pragma unroll
    for (int j = 0; j < kBatch; ++j) {
      if (first + j * blockDim.x < n) use(first + j * blockDim.x, values[j]);
    }
  }
}

// The last i below n with sums[i] <= value.
EP_INLINE int find_run(const int* sums, int n, int value) {
  int low = 0;
  while (n > 1) {
    const int half = n / 2;
    if (sums[low + half] <= value) low += half;
    n -= half;
  }
  return low;
}

}  // namespace ep
