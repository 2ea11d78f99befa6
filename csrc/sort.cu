// A stable counting sort of this rank's slots by expert, one block per chunk. It also checks the ids.
#include "comm/context.cuh"
#include "ptx/element.cuh"
#include "routing/ids.cuh"
#include "routing/scan.cuh"

namespace ep {

// Calls `visit(slot, id)` in all lanes for this warp's part of the chunk, in order. Past its end, slot and id are -1.
template <class Visit>
EP_INLINE void visit_slots(const SortParams& p, int warp, Visit visit) {
  const int each = EP_CEIL_DIV(p.ids.chunk, p.warps * 32) * 32;
  const i64 chunk = i64(blockIdx.x) * p.ids.chunk, begin = chunk + i64(warp) * each;
  const i64 end = min(min(begin + each, chunk + p.ids.chunk), i64(p.ids.count));
#pragma unroll 1
  for (i64 first = begin; first < end; first += 32) {
    const i64 slot = first + lane_id();
    visit(slot < end ? int(slot) : -1, slot < end ? read_id(p.ids, slot) : -1);
  }
}

// With many ids, this runs first and counts each chunk.
extern "C" __global__ void __launch_bounds__(kRoutingThreads, 1)
    ep_histogram(const __grid_constant__ Context context, const __grid_constant__ SortParams p) {
  let_next_kernel_launch();
  if (!enter(context)) return;
  extern __shared__ int counts[];
  const int keys = count_keys(p.ids);
  for (int e = threadIdx.x; e < keys; e += blockDim.x) counts[e] = 0;
  __syncthreads();
  const i64 begin = i64(blockIdx.x) * p.ids.chunk, end = min(begin + p.ids.chunk, i64(p.ids.count));
  for (i64 slot = begin + threadIdx.x; slot < end; slot += blockDim.x) {
    const i64 id = read_id(p.ids, slot);
    if (is_expert(p.ids, id)) atomicAdd(&counts[key_of(p.ids, slot, id)], 1);
  }
  __syncthreads();
  for (int e = threadIdx.x; e < keys; e += blockDim.x) p.histograms[blockIdx.x * keys + e] = counts[e];
}

// Counts each key's slots: in `earlier` those of the chunks before this block's, and in `others` the rest.
// `stray` gets any id that it reads which is neither an expert nor -1.
EP_INLINE void count_slots(const SortParams& p, int* earlier, int* others, i64& stray) {
  const u32 keys = count_keys(p.ids);
  if (p.histograms) {
    in_batches(
        p.ids.chunks * keys, [&](int i) { return p.histograms[i]; },
        [&](u32 i, int count) { atomicAdd((i < blockIdx.x * keys ? earlier : others) + i % keys, count); });
  } else {
    in_batches(
        p.ids.count, [&](int slot) { return read_id(p.ids, slot); },
        [&](u32 slot, i64 id) {
          int* counts = slot < blockIdx.x * p.ids.chunk ? earlier : others;
          if (is_expert(p.ids, id)) {
            atomicAdd(counts + key_of(p.ids, slot, id), 1);
          } else if (id != -1) {
            stray = id;
          }
        });
  }
}

extern "C" __global__ void __launch_bounds__(kRoutingThreads, 1)
    ep_sort(const __grid_constant__ Context context, const __grid_constant__ SortParams p) {
  let_next_kernel_launch();
  if (!enter(context)) return;
  extern __shared__ int shared[];
  const int keys = count_keys(p.ids), warp = warp_id();
  int* starts = shared;              // [keys + 1]
  int* earlier = starts + keys + 1;  // [keys]: slots in earlier chunks
  int* cursors = earlier + keys;     // [warps][keys]
  int* own = cursors + warp * keys;
  for (int i = threadIdx.x; i < (p.warps + 2) * keys + 1; i += blockDim.x) shared[i] = 0;
  __syncthreads();

  i64 stray = -1;
  count_slots(p, earlier, starts, stray);
  if (warp < p.warps) {
    visit_slots(p, warp, [&](int slot, i64 id) {
      if (is_expert(p.ids, id)) {
        atomicAdd(&own[key_of(p.ids, slot, id)], 1);
      } else if (id != -1) {
        stray = id;
      }
    });
  }
  // Without histograms this may be a call's first kernel, whose block 0 clears the status. That block reads every id.
  if (stray != -1 && (p.histograms || blockIdx.x == 0)) record_own_fault(context, kRouting, stray, p.ids.experts);
  exclusive_sums(starts, keys, [&](int e) { return earlier[e] + starts[e]; });

  // Each warp's counts become its first positions.
  constexpr int kBatch = 8;
  for (int e = threadIdx.x; e < keys; e += blockDim.x) {
    int position = starts[e] + earlier[e];
    for (int first = 0; first < p.warps; first += kBatch) {
      int counts[kBatch];  // read together: otherwise each read waits for the write before it
#pragma unroll
      for (int i = 0; i < kBatch; ++i) counts[i] = first + i < p.warps ? cursors[(first + i) * keys + e] : 0;
#pragma unroll
      for (int i = 0; i < kBatch; position += counts[i++]) {
        if (first + i < p.warps) cursors[(first + i) * keys + e] = position;
      }
    }
  }
  if (blockIdx.x == 0) {
    for (int e = threadIdx.x; e <= keys; e += blockDim.x) p.starts[e] = starts[e];
    if (threadIdx.x == 0) p.starts[keys + 1] = p.pass_flags;
  }
  __syncthreads();

  if (warp >= p.warps) return;
  visit_slots(p, warp, [&](int slot, i64 id) {
    const int key = is_expert(p.ids, id) ? key_of(p.ids, slot, id) : -1;
    const u32 same = __match_any_sync(kAllLanes, key);
    const int before = __popc(same & ((1u << lane_id()) - 1));
    if (slot >= 0) p.slots[slot] = key;
    if (key >= 0) p.sorted[own[key] + before] = {slot, p.weights.data ? load(p.weights, slot) : 0.f};
    __syncwarp();
    if (key >= 0 && before == 0) own[key] += __popc(same);
    __syncwarp();
  });
}

}  // namespace ep
