// The forward of narrow experts on a rank with no peers. A task takes its rows through both GEMMs, and their
// activations never leave the registers. No task waits for another, and the bits are those of `forward.cu`.
#include "moe/on_chip_loader.cuh"
#include "moe/on_chip_rows.cuh"

namespace ep {

using T = OnChip;

// A ticket is a window. Its rows go to the cluster's blocks in whole warpgroups, as evenly as that allows.
EP_INLINE void schedule_windows(const Context& context, const Pass& pass) {
  const int windows = pass.summary->windows;
  for (u32 number = 0;; ++number) {
    await_loader<T>(context, number * T::kTaskStages);
    const int ticket = take_ticket(&pass.summary->tickets[0]);
    if (ticket >= windows) return publish_task<T>(pass, Task{}, number);
    const Window window = pass.windows[ticket];
    const int share = EP_CEIL_DIV(window.rows, kBox * pass.cluster_blocks) * kBox, before = lane_id() * share;
    Task task = {1, ticket, window.expert};
    task.first_row = window.first_row + before;
    task.rows = min(share, max(window.rows - before, 0));
    publish_task<T>(pass, task, number);
  }
}

extern "C" __global__ void __launch_bounds__(kGemmThreads, 1)
    ep_forward_on_chip(const __grid_constant__ Context context, const __grid_constant__ ForwardParams p,
                       const __grid_constant__ Maps maps) {
  if (!enter(context)) return;
  set_up_barriers<T>(p.pass);
  sync_cluster();
  const int warp = warp_id();
  if (warp >= 4) {
    grow_registers<224>();
    OnChipRows<T> rows(context, p, Warpgroup(warp / 4 - 1));
    each_task<T>(context, [&](const Task& task) { rows.run(task); });
  } else {
    shrink_registers<56>();
    if (warp == 0) {
      OnChipLoader<T> loader(context, p.pass, maps);
      each_task<T>(context, [&](const Task& task) { loader.load(uniform(task.expert)); });
    } else if (warp == 1) {
      if (block_in_cluster() == 0) schedule_windows(context, p.pass);
    } else {
      Gatherer<T> gatherer(context, p.pass, warp - 2);
      each_task<T>(context, [&](const Task& task) {
#pragma unroll 1
        for (int i = 0; i < T::kSweeps; ++i) gatherer.load_rows(task, p.pass.tokens, kHiddenStages<T>);
        gatherer.skip(T::kDownStages);
      });
    }
    __syncwarp();
  }
  // A block's shared memory must outlive its partner's last arrival there.
  sync_cluster();
}

}  // namespace ep
