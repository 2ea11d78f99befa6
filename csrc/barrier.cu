// The only kernel that waits on the domain's peers. It is one small block, so it starves nobody, and owns the
// deadlines.
#include "comm/peer_flags.cuh"

namespace ep {

// A peer that waits for its rail is not the one to blame. It gets up to this many more timeouts to say who is.
constexpr int kReprieves = 4;

EP_INLINE Sighting wait_for(const BarrierParams& p, const FlagBarrier<PeerMemory>& barrier, int peer, u32 round) {
  // Most peers are microseconds away, and a bare look at the flag takes a third of the time of a full poll.
#pragma unroll 1
  for (int look = 0; look < 64; ++look) {
    if (barrier.transport.load(barrier.word(round, peer)) == barrier.flag(round)) return {Peer::kArrived};
  }
  const Context& context = barrier.transport.context;
  // One deadline for all of this thread's peers.
  if (barrier.transport.deadline == 0) barrier.transport.deadline = nanoseconds() + p.timeout_ns;
  const i64 last_deadline = barrier.transport.deadline + kReprieves * p.timeout_ns;
  for (u32 before = 0;;) {
    const Sighting sighting = barrier.wait(peer, round);
    if (sighting.state != Peer::kWaiting || nanoseconds() > last_deadline || faulted(context)) return sighting;
    // A peer sends its alarm before it clears its pulse, so one more look will find it.
    const u32 pulse = load_acquire_system(pulse_of(on_rank<FaultRecord>(context, peer, p.status)));
    if (pulse == 0 || pulse == before) return barrier.poll(peer, round);
    before = pulse;
    barrier.transport.deadline = nanoseconds() + grace_of(p.timeout_ns);
  }
}

extern "C" __global__ void __launch_bounds__(kBarrierThreads)
    ep_barrier(const __grid_constant__ Context context, const __grid_constant__ BarrierParams p) {
  if (p.refusal.kind && threadIdx.x == 0) record_fault(context, p.refusal);
  // A barrier's time is its trips to L2, so these loads make one, together with that of `enter`.
  // They need not wait for the kernel before: only barriers write rounds, and nothing is launched early behind one.
  u32* rounds = p.rounds + 2 * p.tag;
  const u32 sent = rounds[0] + 1, received = rounds[1] + 1;
  PeerMemory transport(context, p.flags, p.own_flags);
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
      const Sighting sighting = wait_for(p, barrier, peer, received);
      if (sighting.state == Peer::kArrived) continue;
      if (sighting.state == Peer::kAlarmed) {
        // The alarm was released after its sender's record, so every rank gives the same cause.
        record_fault(context, *on_rank<const FaultRecord>(context, sighting.word, p.status));
      } else {
        record_sighting(context, context.first_rank + peer, p.tag, received, sighting, p.timeout_ns);
      }
      failed = true;
    }
    if (!__syncthreads_or(failed)) return;
  }
  alarm_domain(context, p.flags);
}

}  // namespace ep
