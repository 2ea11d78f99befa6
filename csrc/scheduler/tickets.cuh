// The order of all work in a GEMM kernel, and how a ticket finds its place in it.
//
// A program has phases. Phase 0 pulls rows, and has a ticket counter of its own. The others are GEMMs, and share one:
// step s holds, phase by phase, the tasks of window s - lag. A task waits only for tasks of earlier windows or phases
// that come before it in that order, and whoever holds tickets finishes them in order. So the earliest unfinished
// task can always run, on whichever blocks happen to be resident.
//
// One phase pushes results home. Among peers its tasks are spread evenly over their step, so that the link is never
// idle for a whole phase and then swamped. They wait for no task of their own step, and none of it waits for them.
#pragma once

#include "gemm/shared.cuh"

namespace ep {

constexpr int kPull = 0;

// A phase has `per_tile` tickets for each tile from `first_tile` on, and `per_window` for each window.
struct alignas(16) Phase {
  int per_tile;
  int first_tile;
  int per_window;
  int lag;
};

template <class T>
EP_INLINE Phase& phase_of(int phase) {
  return reinterpret_cast<Phase&>(control<T>().phases[phase]);
}

// Tickets of `phase` in the windows before `w`. Every window has a pull ticket, even with no rows: where rows are
// pulled, that chains the users of a ring slot.
template <class T>
EP_INLINE int tickets_before(const Pass& pass, int phase, int w) {
  const Window& window = pass.windows[w];
  const int first = *(phase == kPull ? &window.first_row : &window.first_tile);
  const Phase f = phase_of<T>(phase);
  return phase == kPull ? (first >> pass.pull_shift) + w : f.per_tile * max(first - f.first_tile, 0) + f.per_window * w;
}

EP_INLINE int* counter(const Pass& pass, int phase, int w) { return pass.counters + w * kCounters + phase; }

// A counter, and the value that it must reach.
struct Goal {
  const int* counter;
  int value;
};

// All tasks of `phase` in window `w` are done; no goal if `w` is negative. Each warpgroup of a task counts.
template <class T>
EP_INLINE Goal finished(const Pass& pass, int phase, int w) {
  const int at = max(w, 0), tickets = tickets_before<T>(pass, phase, at + 1) - tickets_before<T>(pass, phase, at);
  const int each = phase == kPull ? !T::kGathers : pass.cluster_blocks * T::kWarpgroupsPerTask;
  return {counter(pass, phase, at), tickets * (w < 0 ? 0 : each)};
}

// A hint only: it acquires nothing.
EP_INLINE bool is_reached(Goal goal) { return __all_sync(kAllLanes, load_relaxed(goal.counter) >= goal.value); }

// Each lane brings a goal of its own.
EP_INLINE void await(const Context& context, Goal goal) {
  // An acquire empties this SM's L1, so a wait polls without one, and slowly enough not to delay the counter's writers.
  int seen = load_acquire(goal.counter);
  if (__any_sync(kAllLanes, seen < goal.value)) {
    spin_until(context, [&] {
      __nanosleep(200);
      if (seen < goal.value) seen = load_relaxed(goal.counter);
      return seen >= goal.value;
    });
    load_acquire(goal.counter);
  }
  __syncwarp();
}

EP_INLINE int take_ticket(int* counter) {
  return __shfl_sync(kAllLanes, lane_id() == 0 ? atomicAdd(counter, 1) : 0, 0);
}

struct Place {
  int phase;  // 0: past the last ticket
  int window;
  int index;  // within the phase and window
};

// Locates a warp's GEMM tickets, which only grow. Each lane remembers one of 32 steps, so most cost no load.
template <class T, int kPhases, int kPushing>
class Steps {
 public:
  EP_INLINE explicit Steps(const Pass& pass) : pass_(pass) { read(); }

  EP_INLINE Place locate(int ticket) {
    u32 beyond;
    while (!(beyond = __ballot_sync(kAllLanes, ticket < ends_[kPhases - 1]))) {
      first_ += 32;
      if (first_ >= control<T>().windows + phase_of<T>(kPhases - 1).lag) return {};
      read();
    }
    const int lane = __ffs(beyond) - 1;
    if constexpr (T::kLinked) ticket = in_phase_order(ticket, lane);
    int phase = 0, begin = 0;
#pragma unroll
    for (int p = 1; p < kPhases; ++p) {
      const int start = __shfl_sync(kAllLanes, ends_[p - 1], lane);
      if (ticket >= start) phase = p, begin = start;
    }
    return {phase, first_ + lane - phase_of<T>(phase).lag, ticket - begin};
  }

 private:
  // The ticket that has this one's task when phases follow each other. `lane` remembers its step.
  EP_INLINE int in_phase_order(int ticket, int lane) const {
    const int start = __shfl_sync(kAllLanes, ends_[0], lane), first = __shfl_sync(kAllLanes, ends_[kPushing - 1], lane);
    const u32 all = __shfl_sync(kAllLanes, ends_[kPhases - 1], lane) - start;
    const u32 pushing = __shfl_sync(kAllLanes, ends_[kPushing], lane) - first;
    if (all >> 16) return ticket;  // The next product would overflow, and so long a step has no hurry to push.
    const u32 share = (ticket - start) * pushing, pushed = share / all;
    if (share - pushed * all + pushing >= all) return first + pushed;
    return ticket - pushed + (ticket - int(pushed) < first ? 0 : pushing);
  }

  EP_INLINE void read() {
    int start = 0;
    ends_[0] = 0;
#pragma unroll
    for (int p = 1; p < kPhases; ++p) {
      const int w = first_ + lane_id() - phase_of<T>(p).lag, windows = control<T>().windows;
      const int before = tickets_before<T>(pass_, p, min(max(w, 0), windows));
      ends_[p] = ends_[p - 1] + tickets_before<T>(pass_, p, min(max(w + 1, 0), windows)) - before;
      start += before;
      if (kPhases > 5 && p == 3) __syncwarp();  // or ptxas begins all phases at once, and spills
    }
#pragma unroll
    for (int p = 0; p < kPhases; ++p) ends_[p] += start;
  }

  const Pass& pass_;
  int first_ = 0;
  int ends_[kPhases];  // where this lane's step begins, then where each of its phases ends
};

}  // namespace ep
