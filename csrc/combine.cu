// Pushes each row, with its weight, into its slot on the rank that it came from. Padding rows are never read.
#include "comm/row_mover.cuh"
#include "ptx/element.cuh"

namespace ep {

extern "C" __global__ void __launch_bounds__(kCopyThreads)
    ep_combine(const __grid_constant__ Context context, const __grid_constant__ RowsParams p) {
  if (!enter(context)) return;
  RowMover mover = make_row_mover(context);
  walk_rows(context, p.count, [&](i64 row) {
    const int origin = p.origins[row];
    if (!is_origin(context, p, origin)) return;
    const Origin to(origin, p.rank_slots);
    const u32 slot = to.slot - p.first_slot;
    if (slot >= p.slot_count) return;
    char* target = on_rank<char>(context, to.rank, p.peer_rows) + i64(slot) * p.row_bytes;
    mover.scatter(p.rows + row * p.stride, lane_id() == 0 ? target : nullptr, p.row_bytes);
    // Always sent, so that ranks need not agree on whether rows have weights.
    if (lane_id() == 0)
      on_rank<float>(context, to.rank, p.peer_weights)[slot] = p.weights.data ? load(p.weights, row) : 1.f;
  });
  mover.complete();
}

}  // namespace ep
