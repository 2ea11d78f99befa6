// All that `sort` and `plan` do for a forward, in a third of their time, if the rank is alone and its slots are few.
// One block has a thread for each slot and each expert, and no expert needs more than one window.
//
// An expert's rows come in any order. That changes no bit of a result, but a backward could not find saved rows again.
#include "comm/context.cuh"
#include "routing/ids.cuh"
#include "routing/windows.cuh"

namespace ep {

// The rows, tiles and windows of some experts, in one word so that one scan sums all three.
struct Extent {
  static constexpr int kBits = 11;
  static_assert(kRoutingThreads < 1 << kBits);
  int word;  // The rest of it counts the tiles that are not a window's first, which are few.

  static EP_INLINE Extent of(int rows, Cut cut) {
    return {rows | (cut.windows | (cut.tiles - cut.windows) << kBits) << kBits};
  }

  EP_INLINE int rows() const { return word & ((1 << kBits) - 1); }
  EP_INLINE int windows() const { return word >> kBits & ((1 << kBits) - 1); }
  EP_INLINE int tiles() const { return windows() + (word >> 2 * kBits); }
};

EP_INLINE void plan_few(const Context& context, const PlanFewParams& few) {
  __shared__ int counts[kRoutingThreads];
  __shared__ int before[kRoutingThreads + 1];
  const PlanParams& p = few.plan;
  const int slot = threadIdx.x, expert = threadIdx.x, experts = few.ids.experts;
  const i64 id = slot < few.ids.count ? read_id(few.ids, slot) : -1;
  counts[expert] = 0;
  if (context.fresh && threadIdx.x == 0) context.status->kind = 0;
  __syncthreads();

  const bool routed = is_expert(few.ids, id);
  const int within = routed ? atomicAdd(&counts[id], 1) : 0;
  if (!routed && id != -1) record_own_fault(context, kRouting, id, experts);
  if (slot < few.ids.count) few.slots[slot] = routed ? int(id) : -1;
  if (__syncthreads_or(!routed && id != -1)) return;
  exclusive_sums(before, experts, [&](int l) { return Extent::of(counts[l], Cut(p, counts[l])).word; });
  if (routed) p.origins[Extent{before[id]}.rows() + within] = slot;

  if (const int rows = counts[expert]) {
    const Extent first = {before[expert]};
    const int tile_rows = Cut(p, rows).tile_rows(p, rows);
    open_window(p, first.windows(), {expert, first.rows(), rows, first.tiles(), tile_rows, -1, kOpens | kCloses});
    if (p.load) atomicAdd(&p.load[expert], u64(rows));
  }
  if (threadIdx.x == 0) {
    const Extent all = {before[experts]};
    close_windows(p, all.windows(), all.windows(), all.rows(), all.tiles());
    if (p.computed) atomicAdd(p.computed, u64(all.rows()));
  }
}

extern "C" __global__ void __launch_bounds__(kRoutingThreads, 1)
    ep_plan_few(const __grid_constant__ Context context, const __grid_constant__ PlanFewParams p) {
  run_beside_previous(context, !context.fresh, [&] { plan_few(context, p); });
}

}  // namespace ep
