// The warp roles of a GEMM kernel, whose Traits are `T`. A Program says what the work is:
//   kPhases, kPushingPhase, pass, phase(p)         the tickets
//   goal(place, window, lane), pull_goal(w, lane)  what a task, or a pull, waits for
//   describe(task, window, index)        a ticket's tile; `m` counts clusters
//   pull(mover, ...) or tokens_of(map), operands(task), load(loader, task), run(multiplier, task, ...), signal(task)
#pragma once

#include "comm/spares.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/gatherer.cuh"
#include "gemm/loader.cuh"
#include "scheduler/repeats.cuh"

namespace ep {

// Hides that the lane never changes. Otherwise ptxas works each lane's goal out before the loop, and spills to keep it.
EP_INLINE int lane_anew() { return __shfl_sync(kAllLanes, lane_id(), lane_id()); }

// Borrowed experts are fetched in the time that pull warps would spend waiting for the ring. What is left by the first
// window that needs them is fetched then. A warp never waits while it holds one of these tickets, so all get done.
// Returns whether any are left.
template <class Program>
EP_INLINE bool fetch_spares(const Context& context, const Program& program, RowMover& mover, int w, bool needed) {
  const Spares& spares = program.pass().spares;
  while (needed || !is_reached(program.pull_goal(w, lane_anew()))) {
    const int piece = take_ticket(&spares.loans->tickets);
    if (piece >= uniform(pieces_to_fetch(spares))) return false;
    fetch_piece(context, spares, mover, piece);
    if (lane_id() == 0) {
      mover.complete();
      count_release(&spares.loans->fetched);
    }
  }
  return true;
}

// Copies rows from their senders into the rings: a row is read from its sender once, not once per output tile.
// The opening stays within the rings' first lap and this rank's own experts, so it waits for no GEMM task.
template <class T, bool kOpening, class Program>
EP_INLINE void pull_rows(const Context& context, const Program& program, RowMover mover, int* tickets, int begin,
                         int end) {
  const Pass& pass = program.pass();
  int w = 0;
  bool fetching = T::kBorrows && !kOpening && uniform(pieces_to_fetch(pass.spares)) > 0;
  for (int ticket; (ticket = begin + take_ticket(tickets)) < end;) {
    for (;; w += 32) {
      const int next = min(w + lane_id() + 1, control<T>().windows);
      const u32 beyond = __ballot_sync(kAllLanes, ticket < tickets_before<T>(pass, kPull, next));
      if (beyond) {
        w += __ffs(beyond) - 1;
        break;
      }
    }
    const Window& window = pass.windows[w];
    if constexpr (T::kBorrows && !kOpening) {
      // A task waits for its window's pulls, and so through them for the matrices.
      const bool borrowed = uniform(is_borrowed<T>(pass, window.expert));
      if (fetching) fetching = fetch_spares(context, program, mover, w, borrowed);
      if (borrowed) await(context, {&pass.spares.loans->fetched, pieces_to_fetch(pass.spares)});
    }
    const int first = (ticket - tickets_before<T>(pass, kPull, w)) << pass.pull_shift;
    const int rows = uniform(min(1 << pass.pull_shift, window.rows - first));
    PulledRow<T> row(context, pass, window, lane_id() < rows ? window.first_row + first + lane_id() : -1);
    if constexpr (!kOpening) await(context, program.pull_goal(w, lane_anew()));
    row.await_copy();
    program.pull(mover, window, row, u32(w) % pass.ring_windows * pass.window_rows + first, rows);
    __syncwarp();
    row.leave_copy(mover);
    if (lane_id() == 0) {
      mover.complete();
      count_release(counter(pass, kPull, w));
    }
  }
}

template <class T>
EP_INLINE void publish_task(const Pass& pass, const Task& task, int number) {
  if (lane_id() >= pass.cluster_blocks) return;
  if (pass.cluster_blocks == 1) {  // Sending is defined only in a cluster of several.
    control<T>().tasks[number % kQueue] = task;
    return mbarrier_arrive(shared_address(&control<T>().task_ready[number % kQueue]));
  }
  const u32 target = in_block(shared_address(&control<T>().tasks[number % kQueue]), lane_id());
  const u32 ready = in_block(shared_address(&control<T>().task_ready[number % kQueue]), lane_id());
  mbarrier_expect_in_cluster(ready, sizeof(Task));
  send_in_cluster(target, ready, task.phase, task.window, task.expert, task.first_stage);
  send_in_cluster(target + 16, ready, task.m * pass.cluster_blocks + lane_id(), task.n, task.width, task.stages);
  send_in_cluster(target + 32, ready, task.first_row, task.rows, task.ring_slot, task.flags);
}

// Waits until the loader is near the end of the tasks so far, which have so many `stages` in all.
template <class T>
EP_INLINE void await_loader(const Context& context, const u32& stages) {
  spin_until(context, [&] {
    if (int(stages - *const_cast<volatile int*>(&control<T>().issued)) <= kLookahead) return true;
    __nanosleep(250);
    return false;
  });
}

// One warp per cluster takes tickets, waits for what each needs, and hands it to both blocks. Tasks can be as short
// as three trips to L2, so it makes two: for the ticket, and for the window and the counters together.
template <class T, class Program>
EP_INLINE void schedule_tasks(const Context& context, const Program& program) {
  const Pass& pass = program.pass();
  Steps<T, Program::kPhases, Program::kPushingPhase> steps(pass);
  // Left to a race, a few tasks would all go to the SMs nearest the counter, which share their path to L2.
  if (pass.read_once && blockIdx.x / 2 >= tickets_before<T>(pass, 1 + T::kAdapted, control<T>().windows))
    __nanosleep(700);
  int number = 0;
  for (u32 stages = 0;; ++number) {
    await_loader<T>(context, stages);
    __syncwarp();
    const Place place = steps.locate(take_ticket(&pass.summary->tickets[0]));
    if (place.phase == 0) break;
    const Window window = pass.windows[place.window];
    await(context, program.goal(place, window, lane_anew()));
    Task task = {place.phase, place.window, window.expert, int(stages % (2 * T::kStages))};
    program.describe(task, window, place.index);
    publish_task<T>(pass, task, number);
    stages += task.stages;
  }
  // One for each warpgroup that takes its own tasks. A task that nobody awaited could arrive after its block has left.
  for (int i = 0; i < 2 / T::kWarpgroupsPerTask; ++i) publish_task<T>(pass, Task{}, number + i);
}

template <class T, class Run>
EP_INLINE void each_task(const Context& context, Run run) {
  for (int number = 0;; ++number) {
    const Task& task = await_task<T>(context, number);
    if (uniform(task.phase) == 0) return;
    run(task);
  }
}

template <class T, class Program>
EP_INLINE void load_tasks(const Context& context, const Program& program, const Maps& maps) {
  Loader<T> loader(context, program.pass(), maps);
  for (int number = 0;; ++number) {
    const Task task = await_task<T>(context, number);
    if (uniform(task.phase) == 0) return;
    // Other SMs wrote the rings with ordinary stores, and TMA reads them through another proxy.
    fence_global_proxy();
    program.load(loader, task);
  }
}

template <class T, class Program>
EP_INLINE void gather_tasks(const Context& context, const Program& program, int warp) {
  Gatherer<T> gatherer(context, program.pass(), warp);
  each_task<T>(context, [&](const Task& task) {
    gatherer.load(task, program.operands(task), [&](int map) { return program.tokens_of(map); });
  });
}

template <class T, class Program>
EP_INLINE void compute_tasks(const Context& context, const Program& program, Warpgroup warpgroup) {
  const Multiplier<T> multiplier(context, program.pass(), warpgroup);
  constexpr int kStep = 2 / T::kWarpgroupsPerTask;
  for (int number = T::kCooperative ? 0 : warpgroup.index;; number += kStep) {
    const Task& task = await_task<T>(context, number);
    if (uniform(task.phase) == 0) return;
    program.run(multiplier, task, number, warpgroup);
    warpgroup.sync();
    if (warpgroup.thread == 0) program.signal(task);
  }
}

template <class T>
EP_INLINE void set_up_barriers(const Pass& pass) {
  SharedControl<T>& c = control<T>();
  const int i = threadIdx.x, warps = kWarpgroupThreads / 32;
  if (i < T::kStages) {
    // The loader's expected bytes, and each lane that gathers rows or copies extras.
    mbarrier_init(shared_address(&c.full[i]), 1 + (T::kGathers * kPullWarps + T::kHasExtras) * 32);
    mbarrier_init(shared_address(&c.empty[i]), warps * T::kWarpgroupsPerTask * pass.cluster_blocks);
  }
  if (i < kQueue) mbarrier_init(shared_address(&c.task_ready[i]), 1);
  if (i < 2) mbarrier_init(shared_address(&c.turn[i]), warps);
  if (i == 0) c.issued = 0;
  fence_mbarrier_init();
}

// False if the group has faulted.
template <class T, class Program>
EP_INLINE bool set_up(const Context& context, const Program& program) {
  set_up_barriers<T>(program.pass());
  const int i = threadIdx.x;
  // Three warps read at once, the first of them in `enter`.
  await_previous_kernel();
  if (i / 32 == 1 && lane_id() < Program::kPhases) phase_of<T>(lane_id()) = program.phase(lane_id());
  if (i == 64) control<T>().windows = program.pass().summary->windows;
  return enter(context);
}

template <class T, class Program>
EP_INLINE void run_program(const Context& context, const Program& program, const Maps& maps) {
  if (!set_up<T>(context, program)) return;
  const Pass& pass = program.pass();
  const int warp = warp_id(), windows = control<T>().windows;
  const int own_windows = T::kBorrows ? pass.summary->own_windows : windows;
  int* tickets = pass.summary->tickets;

  // No GEMM can start yet, so all warps pull, through the idle stages.
  constexpr int kWarps = kGemmThreads / 32, kOpeningBytes = T::kStages * T::kStageBytes / kWarps / 128 * 128;
  const int opening =
      uniform(min(pass.opening_tickets, tickets_before<T>(pass, kPull, min(pass.ring_windows, own_windows))));
  const u32 barriers = shared_address(control<T>().pulled), stages = shared_address(shared<T>().stages);
  if (!T::kGathers && warp * int(gridDim.x) < 2 * opening) {  // Spare warps would only queue at the counter.
    const RowMover mover(context, barriers + 8 * warp, stages + warp * kOpeningBytes, kOpeningBytes);
    pull_rows<T, true>(context, program, mover, tickets + 1, 0, opening);
  }
  sync_cluster();

  if (warp >= 4) {
    grow_registers<232>();
    compute_tasks<T>(context, program, Warpgroup(warp / 4 - 1));
  } else {
    shrink_registers<40>();
    if (warp == 0) {
      load_tasks<T>(context, program, maps);
      let_next_kernel_launch();  // This block has only a few stages to go.
    } else if (warp == 1) {
      if (block_in_cluster() == 0) schedule_tasks<T>(context, program);
    } else if constexpr (T::kGathers) {
      gather_tasks<T>(context, program, warp - 2);
    } else {
      const u32 staging = shared_address(shared<T>().pull_staging[warp - 2]);
      pull_rows<T, false>(context, program,
                          {context, barriers + 8 * (kWarps + warp - 2), staging, Shared<T>::kPullBytes}, tickets + 2,
                          opening, uniform(tickets_before<T>(pass, kPull, windows)));
    }
    __syncwarp();
  }
  // A block's shared memory must outlive its partner's last arrival there.
  sync_cluster();
}

}  // namespace ep
