// What every kernel does with its Context: reach peers, record faults, and wait with a deadline.
#pragma once

#include "layout/params.cuh"
#include "ptx/async.cuh"
#include "ptx/memory.cuh"

namespace ep {

// A wait on the kernel's own blocks ends by construction. Should one not, this is when it gives up: about a minute.
#ifndef EP_STALL_TICKS
#define EP_STALL_TICKS 14
#endif

EP_INLINE i64 workspace_of(const Context& context, int rank) { return context.peers ? context.peers[rank] : 0; }

template <class T>
EP_INLINE T* on_rank(const Context& context, int rank, Region region) {
  return reinterpret_cast<T*>(workspace_of(context, rank) + region);
}

EP_INLINE bool faulted(const Context& context) { return load_relaxed(&context.status->kind) != 0; }

EP_INLINE void trace_sm(const Context& context) {
  if (context.sm_trace && threadIdx.x == 0) context.sm_trace[sm_id()] = 1;
}

// Every thread of a block calls this before it reads anything. False if the group has faulted, and then the kernel does
// nothing.
EP_INLINE bool enter(const Context& context) {
  await_previous_kernel();
  trace_sm(context);
  if (context.fresh && blockIdx.x == 0 && threadIdx.x == 0) context.status->kind = 0;
  return !__syncthreads_or(!context.fresh && threadIdx.x == 0 && faulted(context));
}

// In place of `enter`, for a kernel that needs none of the results of the one before, such as the sort.
// A call with no group has no status until the sort has run, and nothing that a fault could make unsafe to write.
template <class Work>
EP_INLINE void run_beside_previous(const Context& context, bool in_group, Work work) {
  let_next_kernel_launch();
  trace_sm(context);
  if (!in_group || !faulted(context)) work();
  await_previous_kernel();  // since the next kernel waits for this one alone
}

// The first fault wins.
EP_INLINE void record_fault(const Context& context, FaultRecord fault) {
  const int kind = fault.kind;
  if (atomicCAS(&context.status->kind, 0, kind) != 0) return;
  *context.status = fault;
  fault.kind = 0;
  *context.record = fault;
  // Release: a host that sees the kind sees the rest.
  store_release_system(&context.record->kind, kind);
}

EP_INLINE void record_own_fault(const Context& context, FaultKind kind, i64 value, i64 limit) {
  const int rank = context.first_rank + context.rank;
  record_fault(context, {value, limit, rank, rank, context.op, 0, 0, kind});
}

// At offsets from the record's address: given an address per field, the compiler keeps those in registers throughout.
EP_INLINE void store_stall(FaultRecord* record, int rank, int op) {
  constexpr int kRank = 16, kOp = 24, kKind = 36;
  static_assert(sizeof(FaultRecord) == kKind + 4, "the offsets are those of this layout");
  store_at<kRank>(record, rank);
  store_at<kOp>(record, op);
  store_at<kKind>(record, kStalled);
}

// Spins until `ready()`. Past the deadline the thread exits: a trap would take the CUDA context with it.
// A whole warp calls it, and decides by votes. So the compiler knows that it stays together, and can keep what its
// lanes have in common in uniform registers, which is where wgmma and TMA need their operands.
template <class Ready, class Leave>
EP_INLINE void spin_until(const Context& context, Ready ready, Leave leave) {
  u32 spins = 0, start = 0;
  while (!__all_sync(kAllLanes, ready())) {
    if (++spins % 64 != 0) continue;
    const u32 now = coarse_clock();
    if (start == 0) start = now | 1;
    if (__any_sync(kAllLanes, int(now - start) > EP_STALL_TICKS)) {
      // As few instructions as will do, since this is inlined into the main loops.
      const int rank = context.first_rank + context.rank;
      store_stall(context.status, rank, context.op);
      store_stall(context.record, rank, context.op);
      leave();
      exit_thread();
    }
  }
}

template <class Ready>
EP_INLINE void spin_until(const Context& context, Ready ready) {
  spin_until(context, ready, [] {});
}

template <bool kAcquireCluster = false>
EP_INLINE void mbarrier_wait(const Context& context, u32 barrier, u32 parity) {
  spin_until(context, [&] { return mbarrier_try<kAcquireCluster>(barrier, parity); });
}

// Where a row came from.
struct Origin {
  int rank;
  int slot;  // token * K + k

  EP_INLINE Origin(int origin, int rank_slots)
      : rank(u32(origin) / u32(rank_slots)), slot(origin - rank * rank_slots) {}
};

}  // namespace ep
