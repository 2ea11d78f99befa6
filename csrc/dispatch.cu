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
  walk_rows(context, alone ? p.rank_slots / p.top_k : p.count, [&](i64 item) {
    const int origin = alone ? item * p.top_k : p.origins[item];
    if (!is_origin(context, p, origin)) return;
    const int first_slot = origin - origin % p.top_k;
    const int row = lane_id() < p.top_k ? find_row(p.row_of, p.origins, p.count, first_slot + lane_id()) : -1;
    const u32 here = __ballot_sync(kAllLanes, row >= 0);
    if (!here || (!alone && first_slot + __ffs(here) - 1 != origin)) return;
    const Origin from(origin, p.rank_slots);
    mover.scatter(on_rank<const char>(context, from.rank, p.peer_rows) + from.slot / p.top_k * p.stride,
                  row >= 0 ? p.rows + i64(row) * p.row_bytes : nullptr, p.row_bytes);
  });
  zero_padding(context, p);
  let_next_kernel_launch();  // All that is left is for the last rows to land.
  mover.complete();
}

}  // namespace ep
