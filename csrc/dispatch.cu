// Fills this rank's rows. A token is read once, however many of its slots are routed here.
#include "comm/row_mover.cuh"

namespace ep {

// For a dispatch that follows a handle, and so has no plan.
extern "C" __global__ void __launch_bounds__(kRoutingThreads, 1)
    ep_invert(const __grid_constant__ Context context, const __grid_constant__ RowsParams p) {
  if (!enter(context)) return;
  for (i64 row = i64(blockIdx.x) * blockDim.x + threadIdx.x; row < p.count; row += gridDim.x * blockDim.x) {
    const int origin = p.origins[row];
    if (is_origin(context, p, origin)) p.row_of[origin] = row;
  }
}

// The row of `origin`, or -1. `row_of` is never cleared: an entry counts only if its row points back at it.
EP_INLINE int find_row(const RowsParams& p, int rows, int origin) {
  const int row = p.row_of[origin];
  return u32(row) < u32(rows) && p.origins[row] == origin ? row : -1;
}

EP_INLINE void zero_padding(const Context& context, const RowsParams& p) {
  for (i64 first = warp_in_grid(); first < p.count; first += 32 * warps_in_grid()) {
    const i64 own = first + lane_id() * warps_in_grid();
    u32 padding = __ballot_sync(kAllLanes, own < p.count && !is_origin(context, p, p.origins[own]));
    for (; padding; padding &= padding - 1) {
      char* row = p.rows + (first + (__ffs(padding) - 1) * warps_in_grid()) * p.row_bytes;
      for (int byte = lane_id() * 16; byte < p.row_bytes; byte += 512) store(row + byte, Vector{});
    }
  }
}

extern "C" __global__ void __launch_bounds__(kCopyThreads)
    ep_dispatch(const __grid_constant__ Context context, const __grid_constant__ RowsParams p) {
  if (!enter(context)) return;
  RowMover mover = make_row_mover(context);
  // A rank alone walks its tokens. Among many, most tokens go elsewhere: it walks its rows, and a token's first copies.
  const bool alone = context.ranks == 1;
  const int items = alone ? p.rank_slots / p.top_k : p.count;
  for (i64 item = warp_in_grid(); item < items; item += warps_in_grid()) {
    const int origin = alone ? item * p.top_k : p.origins[item];
    if (!is_origin(context, p, origin)) continue;
    const int first_slot = origin - origin % p.top_k;
    const int row = lane_id() < p.top_k ? find_row(p, p.count, first_slot + lane_id()) : -1;
    const u32 here = __ballot_sync(kAllLanes, row >= 0);
    if (!here || (!alone && first_slot + __ffs(here) - 1 != origin)) continue;
    const Origin from(origin, p.rank_slots);
    mover.scatter(on_rank<const char>(context, from.rank, p.peer_rows) + from.slot / p.top_k * p.stride,
                  row >= 0 ? p.rows + i64(row) * p.row_bytes : nullptr, p.row_bytes);
  }
  zero_padding(context, p);
  mover.complete();
}

// For a fused forward that gathers: copies each token that has a row here to its place among all ranks' tokens.
extern "C" __global__ void __launch_bounds__(kCopyThreads)
    ep_fetch(const __grid_constant__ Context context, const __grid_constant__ FetchParams params) {
  if (!enter(context)) return;
  const RowsParams& p = params.rows;
  const int rows = params.summary->rows;
  RowMover mover = make_row_mover(context);
  // Each warp takes a stretch of the rows. Together they then read from all ranks at once, and keep every link busy.
  const i64 each = EP_CEIL_DIV(i64(rows), warps_in_grid()), end = min((warp_in_grid() + 1) * each, i64(rows));
  for (i64 first = warp_in_grid() * each; first < end; first += 32) {
    const int own = first + lane_id() < end ? p.origins[first + lane_id()] : -1;
    bool leads = own >= 0;  // no earlier slot of its token is here
    for (int earlier = own - own % p.top_k; earlier < own; ++earlier) leads &= find_row(p, rows, earlier) < 0;
    for (u32 lanes = __ballot_sync(kAllLanes, leads); lanes; lanes &= lanes - 1) {
      const int origin = __shfl_sync(kAllLanes, own, __ffs(lanes) - 1);
      const Origin from(origin, p.rank_slots);
      mover.scatter(on_rank<const char>(context, from.rank, p.peer_rows) + from.slot / p.top_k * p.stride,
                    lane_id() == 0 ? p.rows + i64(origin / p.top_k) * p.row_bytes : nullptr, p.row_bytes);
    }
  }
  mover.complete();
}

}  // namespace ep
