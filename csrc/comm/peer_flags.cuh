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

  template <class T>
  EP_INLINE T* on(int peer, Region region) const {
    return reinterpret_cast<T*>((peer == threadIdx.x ? nearest : workspace_of(context, peer)) + region);
  }

  // Release: what earlier kernels of this rank wrote, here or on a peer, is visible before the flag is.
  EP_INLINE void put(int peer, int word, u32 value) const { store_release_system(on<u32>(peer, flags) + word, value); }

  // Acquire: later kernels of this rank see what the peer wrote before its flag.
  EP_INLINE u32 load(int word) const { return load_acquire_system(own + word); }

  // Another thread's fault ends the wait too.
  EP_INLINE bool expired() const { return faulted(context) || nanoseconds() > deadline; }
};

// The word after a rank's status keeps changing while the rank waits for its rail, and is 0 otherwise.
// If the rank dies there, it stands still.
EP_INLINE u32* pulse_of(FaultRecord* status) { return reinterpret_cast<u32*>(status + 1); }

// How long a late peer gets, past the timeout, to show that it is only waiting for another. Three end before the
// timeout of a peer that has just arrived.
EP_INLINE i64 grace_of(i64 timeout_ns) {
  constexpr i64 kSecond = 1000000000;
  return timeout_ns < 4 * kSecond ? timeout_ns / 4 : kSecond;
}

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

// Whether the peer `rank`, which counts within the whole group, makes the same call. If not, that is a fault.
EP_INLINE bool check_signature(const Context& context, int rank, const Signature& own,
                               const volatile Signature& received) {
  const Signature theirs = {received.tag, received.code};  // volatile: past L1, as another device wrote it
  if (theirs.tag == own.tag && theirs.code == own.code) return true;
  const int reporter = context.first_rank + context.rank;
  record_fault(context, {theirs.tag, own.tag, rank, reporter, context.op, own.code, theirs.code, kOtherSignature});
  return false;
}

}  // namespace ep
