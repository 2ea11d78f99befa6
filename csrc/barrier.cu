// The only kernel that waits on peers. It is one small block, so it starves nobody, and it owns their deadlines.
#include "comm/context.cuh"
#include "comm/flag_barrier.cuh"

namespace ep {

struct PeerMemory {
  const Context& context;
  Region flags;
  const u32* own;
  i64 deadline;

  // Release: what earlier kernels of this rank wrote, here or on a peer, is visible before the flag is.
  EP_INLINE void put(int peer, int word, u32 value) const {
    store_release_system(on_rank<u32>(context, peer, flags) + word, value);
  }

  // Acquire: later kernels of this rank see what the peer wrote before its flag.
  EP_INLINE u32 load(int word) const { return load_acquire_system(own + word); }

  // Another thread's fault ends the wait too.
  EP_INLINE bool expired() const { return faulted(context) || nanoseconds() > deadline; }
};

EP_INLINE void report(const Context& context, const BarrierParams& p, int peer, u32 round, Sighting sighting) {
  if (sighting.state == Peer::kAlarmed) {
    // The alarm was released after its sender's record, so every rank gives the same cause.
    record_fault(context, *on_rank<const FaultRecord>(context, sighting.word, p.status));
  } else {
    const FaultKind kind = sighting.state == Peer::kWaiting ? kTimeout : kOutOfStep;
    const i64 timeout_ms = p.timeout_ns / 1000000;
    const int rank = context.first_rank + peer, reporter = context.first_rank + context.rank;
    record_fault(context, {0, timeout_ms, rank, reporter, context.op, round & kRoundMask, sighting.word, kind});
  }
}

extern "C" __global__ void __launch_bounds__(kBarrierThreads)
    ep_barrier(const __grid_constant__ Context context, const __grid_constant__ BarrierParams p) {
  if (p.refusal.kind && threadIdx.x == 0) record_fault(context, p.refusal);
  u32* rounds = p.rounds + 2 * p.tag;
  const u32 sent = rounds[0] + 1, received = rounds[1] + 1;
  PeerMemory transport{context, p.flags, on_rank<u32>(context, context.rank, p.flags), nanoseconds() + p.timeout_ns};
  const FlagBarrier<PeerMemory> barrier{transport, context.rank, context.ranks, p.tag, u32(context.op)};

  if (enter(context)) {
    if (p.arrive) {
      for (int peer = threadIdx.x; peer < context.ranks; peer += blockDim.x) barrier.arrive(peer, sent);
      if (threadIdx.x == 0) rounds[0] = sent;
    }
    if (!p.wait) return;
    if (threadIdx.x == 0) rounds[1] = received;
    bool failed = false;
    for (int peer = threadIdx.x; peer < context.ranks; peer += blockDim.x) {
      const Sighting sighting = barrier.wait(peer, received);
      if (sighting.state == Peer::kArrived) continue;
      report(context, p, peer, received, sighting);
      failed = true;
    }
    if (!__syncthreads_or(failed)) return;
  }
  for (int peer = threadIdx.x; peer < context.ranks; peer += blockDim.x) {
    if (peer != context.rank) barrier.alarm(peer);
  }
}

}  // namespace ep
