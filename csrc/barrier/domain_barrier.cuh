// The only code that waits on the domain's peers. It runs as one small block, so it starves nobody, and it owns the
// deadlines.
#pragma once

#include "comm/peer_flags.cuh"
#include "rails/alarms.cuh"

namespace ep {

// A peer that waits for its rail is not the one to blame. It gets up to this many more timeouts to say who is.
constexpr int kReprieves = 4;

// Takes over a fault from this rank's rail. Returns whether a rank there has run out of time.
EP_INLINE bool heed_rail(const Context& context, const BarrierParams& p) {
  const Alarms alarms{p.rail_alarms};
  bool overdue = false;
#pragma unroll 1
  for (int peer = 0; peer < p.domains; ++peer) {
    alarms.heed(context, peer);
    overdue |= alarms.is_overdue(peer);
  }
  return overdue;
}

// `start` is when this thread first had to wait, or 0: all of its peers have one deadline.
EP_INLINE Sighting wait_for(const BarrierParams& p, const FlagBarrier<PeerMemory>& barrier, int peer, u32 round,
                            i64& start) {
  // Most peers are microseconds away, and a bare look at the flag takes a third of the time of a full poll.
#pragma unroll 1
  for (int look = 0; look < 64; ++look) {
    if (barrier.transport.load(barrier.word(round, peer)) == barrier.flag(round)) return {Peer::kArrived};
  }
  const Context& context = barrier.transport.context;
  const i64 grace = grace_of(p.timeout_ns);
  if (start == 0) start = nanoseconds();
  for (u32 before = 0;;) {
    barrier.transport.deadline = nanoseconds() + (before ? grace : grace / 4);
    const Sighting sighting = barrier.wait(peer, round);
    if (sighting.state != Peer::kWaiting) return sighting;
    // This kernel cannot answer the rail's roll call. So it gives its verdict then, and the next exchange passes it on.
    const bool called = heed_rail(context, p);
    const i64 waited = nanoseconds() - start;
    if (faulted(context) || waited > (1 + kReprieves) * p.timeout_ns) return barrier.poll(peer, round);
    if (waited < p.timeout_ns && !called) continue;
    // A peer sends its alarm before it clears its pulse, so one more look will find it.
    const u32 pulse = load_acquire_system(pulse_of(on_rank<FaultRecord>(context, peer, p.status)));
    if (pulse == 0 || pulse == before) return barrier.poll(peer, round);
    before = pulse;
  }
}

// [R]. Like flags, signatures alternate between two places.
EP_INLINE const Signature* signatures_heard(const Context& context, const BarrierParams& p, u32 round) {
  return p.own_signatures + (round & 1) * context.ranks;
}

// The whole block calls it. Returns whether all peers have arrived, and `received` is then the round.
EP_INLINE bool run_barrier(const Context& context, const BarrierParams& p, u32& received) {
  if (p.refusal.kind && threadIdx.x == 0) record_fault(context, p.refusal);
  // A barrier's time is its trips to L2, so these loads make one, together with that of `enter`.
  // They need not wait for the kernel before: only barriers write rounds, and none that does lets the next kernel
  // launch.
  u32* rounds = p.rounds + 2 * p.tag;
  const u32 sent = rounds[0] + 1;
  received = rounds[1] + 1;
  PeerMemory transport(context, p.flags, p.own_flags);
  const FlagBarrier<PeerMemory> barrier{transport, context.rank, context.ranks, p.tag, u32(context.op)};
  const Region signatures = p.signatures + (sent & 1) * context.ranks * sizeof(Signature);
  const Signature* heard = signatures_heard(context, p, received);

  if (enter(context)) {
    if (p.first_step == 0) {
      for (int peer = threadIdx.x; peer < context.ranks; peer += blockDim.x) {
        if (p.signatures)
          transport.on<Signature>(peer, signatures)[context.rank] = p.signature;  // The flag releases it.
        barrier.arrive(peer, sent);
      }
      if (threadIdx.x == 0) rounds[0] = sent;
    }
    if (p.last_step == 0) return false;
    if (threadIdx.x == 0) rounds[1] = received;
    bool failed = false;
    i64 start = 0;
    for (int peer = threadIdx.x; peer < context.ranks; peer += blockDim.x) {
      const Sighting sighting = wait_for(p, barrier, peer, received, start);
      if (sighting.state == Peer::kArrived) {
        if (p.signatures) failed |= !check_signature(context, context.first_rank + peer, p.signature, heard[peer]);
        continue;
      }
      if (sighting.state == Peer::kAlarmed) {
        // The alarm was released after its sender's record, so every rank gives the same cause.
        record_fault(context, *on_rank<const FaultRecord>(context, sighting.word, p.status));
      } else {
        record_sighting(context, context.first_rank + peer, p.tag, received, sighting, p.timeout_ns);
      }
      failed = true;
    }
    if (!__syncthreads_or(failed)) return true;
  }
  alarm_domain(context, p.flags);
  return false;
}

}  // namespace ep
