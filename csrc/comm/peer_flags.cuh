// The flag barrier on peer memory, and what becomes of a peer that does not arrive.
#pragma once

#include "comm/context.cuh"
#include "comm/flag_barrier.cuh"

namespace ep {

struct PeerMemory {
  const Context& context;
  Region flags;
  const u32* own;
  i64 nearest;  // the workspace of the peer with this thread's number, which is most often the only one that it serves
  i64 deadline = 0;

  EP_INLINE PeerMemory(const Context& context, Region flags, const u32* own)
      : context(context), flags(flags), own(own), nearest(workspace_of(context, min(threadIdx.x, context.ranks - 1))) {}

  // Release: what earlier kernels of this rank wrote, here or on a peer, is visible before the flag is.
  EP_INLINE void put(int peer, int word, u32 value) const {
    const i64 workspace = peer == threadIdx.x ? nearest : workspace_of(context, peer);
    store_release_system(reinterpret_cast<u32*>(workspace + flags) + word, value);
  }

  // Acquire: later kernels of this rank see what the peer wrote before its flag.
  EP_INLINE u32 load(int word) const { return load_acquire_system(own + word); }

  // Another thread's fault ends the wait too.
  EP_INLINE bool expired() const { return faulted(context) || nanoseconds() > deadline; }
};

// The word after a rank's status is 1 while the rank waits for its rail.
EP_INLINE u32* on_rail_word(FaultRecord* status) { return reinterpret_cast<u32*>(status + 1); }

// The whole block calls it, once this rank's status holds its fault.
EP_INLINE void alarm_domain(const Context& context, Region flags) {
  PeerMemory transport(context, flags, nullptr);
  const FlagBarrier<PeerMemory> barrier{transport, context.rank, context.ranks, 0, 0};
  for (int peer = threadIdx.x; peer < context.ranks; peer += blockDim.x) {
    if (peer != context.rank) barrier.alarm(peer);
  }
}

// For a peer that is absent or elsewhere. `rank` counts within the whole group.
EP_INLINE void record_sighting(const Context& context, int rank, int tag, u32 round, Sighting seen, i64 timeout_ns) {
  const FaultKind kind = seen.state == Peer::kWaiting ? kTimeout : kOutOfStep;
  const int reporter = context.first_rank + context.rank;
  record_fault(context, {tag, timeout_ns / 1000000, rank, reporter, context.op, round & kRoundMask, seen.word, kind});
}

}  // namespace ep
