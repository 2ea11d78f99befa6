// All that `sort` and `plan` do for a forward, in one launch and less time, if the rank is alone and its slots are few.
// One block has a thread for each expert, and each thread has some of the slots.
//
// An expert's rows come in any order. That changes no bit of a result, but a backward could not find saved rows again.
#include "comm/context.cuh"
#include "routing/ids.cuh"
#include "routing/windows.cuh"

namespace ep {

// The rows, tiles and windows of some experts, in one word so that one scan sums all three.
struct Extent {
  static constexpr int kRowBits = 14, kWindowBits = 11, kTilesShift = kRowBits + kWindowBits;
  static constexpr int kMostFullTiles = kFewSlots / kCooperativeRows;
  static_assert(kFewSlots < 1 << kRowBits && kRoutingThreads + kMostFullTiles < 1 << kWindowBits);
  static_assert(kMostFullTiles <= 1 << (31 - kTilesShift));
  int word;  // The rest of it counts the tiles that are not a window's first. Each follows a full one.

  static EP_INLINE Extent of(Cut cut) {
    return {cut.rows | cut.windows << kRowBits | (cut.tiles - cut.windows) << kTilesShift};
  }

  EP_INLINE int rows() const { return word & ((1 << kRowBits) - 1); }
  EP_INLINE int windows() const { return word >> kRowBits & ((1 << kWindowBits) - 1); }
  EP_INLINE int tiles() const { return windows() + (word >> kTilesShift); }
};

constexpr int kSlotsEach = kFewSlots / kRoutingThreads;

// Calls `visit(i, slot)` for this thread's slots below `count`. `i` is a constant, so it can index registers.
template <class Visit>
EP_INLINE void each_slot(int count, Visit visit) {
#pragma unroll
  for (int i = 0; i < kSlotsEach; ++i) {
    const int slot = i * blockDim.x + threadIdx.x;
    if (slot >= count) break;
    visit(i, slot);
  }
}

EP_INLINE void plan_few(const Context& context, const PlanFewParams& few) {
  __shared__ int counts[kRoutingThreads];
  __shared__ int before[kRoutingThreads + 1];
  __shared__ u16 origins[kFewSlots];  // One SM would take a cycle for each if it scattered them in device memory.
  const PlanParams& p = few.plan;
  const int expert = threadIdx.x, experts = few.ids.experts;
  i64 ids[kSlotsEach];
#pragma unroll
  for (int i = 0; i < kSlotsEach; ++i) {  // With no branch between the loads, they are all in flight together.
    const int slot = i * blockDim.x + threadIdx.x;
    ids[i] = slot < few.ids.count ? read_id(few.ids, slot) : -1;
  }
  counts[expert] = 0;
  if (context.fresh && threadIdx.x == 0) context.status->kind = 0;
  __syncthreads();

  int within[kSlotsEach];
  i64 stray = -1;
  each_slot(few.ids.count, [&](int i, int slot) {
    const bool routed = is_expert(few.ids, ids[i]);
    within[i] = routed ? atomicAdd(&counts[ids[i]], 1) : -1;
    if (!routed && ids[i] != -1) stray = ids[i];
    few.slots[slot] = routed ? int(ids[i]) : -1;
  });
  if (stray != -1) record_own_fault(context, kRouting, stray, experts);
  if (__syncthreads_or(stray != -1)) return;
  exclusive_sums(before, experts, [&](int l) { return Extent::of(Cut(p, counts[l])).word; });
  each_slot(few.ids.count, [&](int i, int slot) {
    if (within[i] >= 0) origins[Extent{before[ids[i]]}.rows() + within[i]] = slot;
  });
  __syncthreads();
  const Extent all = {before[experts]};
  each_slot(all.rows(), [&](int, int row) { p.origins[row] = origins[row]; });

  if (const int rows = counts[expert]) {
    const Extent first = {before[expert]};
    const Cut cut(p, rows);
#pragma unroll 1
    for (int i = 0; i < cut.windows; ++i)
      open_window(p, first.windows() + i, cut.window(p, expert, first.rows(), first.tiles(), i));
    if (p.load) atomicAdd(&p.load[expert], u64(rows));
  }
  if (threadIdx.x == 0) {
    close_windows(p, all.windows(), all.windows(), all.rows(), all.tiles());
    if (p.computed) atomicAdd(p.computed, u64(all.rows()));
  }
}

extern "C" __global__ void __launch_bounds__(kRoutingThreads, 1)
    ep_plan_few(const __grid_constant__ Context context, const __grid_constant__ PlanFewParams p) {
  run_beside_previous(context, !context.fresh, [&] { plan_few(context, p); });
}

}  // namespace ep
