// The rail's barrier and exchange. Like the domain's barrier it is one small block, and every wait has a deadline.
//
// A network writes into peers' workspaces. Writes may land late and in any order. It has
//   kThreads                                                how many threads call each `put` together
//   void put_value(int peer, Region target, u32 value, Region source)    `source` holds the value too
//   void put(int peer, Region target, Region source, i64 bytes, bool signalled)
//   u32 signal()                                            how many signalled puts have landed here, ever
//
// A barrier is one round of flags, and uses no signal. An exchange is three:
//   ready   my boxes may be written. Ranks in different ops find out here, before any row moves
//   sent    I have issued my puts. It proves nothing about them, but tells who is absent, which a count cannot
//   done    my signal has counted them all, so your boxes may be reused
// One signal serves any number of peers, since nobody puts for the next exchange before this rank is ready for it.
#pragma once

#include "comm/peer_flags.cuh"
#include "rails/params.cuh"

namespace ep {

// An alarm is a fault record, 16 bits to a word. Every word is marked, so it needs no order to be seen whole.
constexpr u32 kAlarmMark = 1 << 16;
static_assert(sizeof(FaultRecord) <= 2 * kAlarmWords && sizeof(RailState::alarm) == 4 * kAlarmWords);
static_assert(sizeof(RailState::rounds) == 4 * kTags && sizeof(RailState::flags) == 8 * kTags);

union Alarm {
  FaultRecord fault;
  u16 halves[kAlarmWords];
};

template <class Network>
class Exchange {
 public:
  EP_INLINE Exchange(const Context& context, const ExchangeParams& p, Network& network)
      : context_(context), p_(p), network_(network), state_(*own<RailState>(p.state)) {}

  // Step s waits for round s - 1 and arrives at round s. Ranks that share a stream launch the steps one by one.
  EP_INLINE void run() {
    if (p_.first_step < 0) {
      if (threadIdx.x == 0) state_.signal = network_.signal();
      return;
    }
    bool well = enter(context_);
    if (threadIdx.x == 0) store_release_system(on_rail_word(context_.status), 1);
    const int rounds = p_.piece_count ? 3 : 1;
    for (int step = p_.first_step; well && step <= p_.last_step; ++step) {
      // A peer that is held up inside its domain, or by lost rows, has a deadline of its own, which must pass first.
      const bool patient = step == 3 || (step == 1 && p_.homeward);
      if (step > 0 && !(well = wait(p_.timeout_ns << patient))) break;
      if (step == 1 && p_.piece_count) put_pieces();
      if (step == 2) count_puts();
      if (step == 3) well = judge_puts();
      if (step < rounds) arrive();
    }
    if (!well) raise_alarm();
    __syncthreads();
    if (threadIdx.x == 0) store_release_system(on_rail_word(context_.status), 0);
  }

 private:
  // The flag barrier's transport, as seen by the thread that deals with `peer`.
  struct Flags {
    const Exchange& owner;
    int peer;
    Region source;
    i64 deadline;

    EP_INLINE void put(int, int word, u32 value) const {
      owner.network_.put_value(peer, owner.p_.flags + 4 * word, value, source);
    }

    // Each peer has an alarm of its own. Were they to share a word, `reset()` could not tell when all had landed.
    EP_INLINE u32 load(int word) const {
      Alarm alarm;
      if (word == FlagBarrier<Flags>::kAlarmWord) return owner.read_alarm(peer, alarm) ? peer + 1 : 0;
      return load_acquire_system(owner.template own<u32>(owner.p_.flags) + word);
    }

    EP_INLINE bool expired() const { return faulted(owner.context_) || nanoseconds() > deadline; }
  };

  template <class T>
  EP_INLINE T* own(Region region) const {
    return reinterpret_cast<T*>(p_.workspace + region);
  }

  EP_INLINE Region region_of(const void* address) const { return static_cast<const char*>(address) - p_.workspace; }

  EP_INLINE FlagBarrier<Flags> barrier(Flags& flags) const {
    return {flags, p_.domain, p_.domains, p_.tag, u32(context_.op + p_.homeward * kHomeward)};
  }

  template <int kThreads = 1, class Visit>
  EP_INLINE void for_peers(Visit visit) const {
    for (int peer = threadIdx.x / kThreads; peer < p_.domains; peer += kBarrierThreads / kThreads) {
      if (peer != p_.domain) visit(peer);
    }
  }

  // The network reads what this block wrote, and every thread is past the previous round.
  EP_INLINE void publish() const {
    __threadfence_system();
    __syncthreads();
  }

  EP_INLINE void arrive() {
    const u32 round = state_.rounds[p_.tag] + 1;
    u32* source = &state_.flags[2 * p_.tag + (round & 1)];  // free again, by the argument for two phases
    Flags flags{*this, 0, region_of(source), 0};
    __syncthreads();
    if (threadIdx.x == 0) state_.rounds[p_.tag] = round, *source = barrier(flags).flag(round);
    publish();
    for_peers([&](int peer) { barrier(flags).arrive(flags.peer = peer, round); });
  }

  EP_INLINE bool wait(i64 patience) {
    const u32 round = state_.rounds[p_.tag];
    Flags flags{*this, 0, 0, nanoseconds() + patience};
    bool failed = false;
    for_peers([&](int peer) {
      const Sighting sighting = barrier(flags).wait(flags.peer = peer, round);
      if (sighting.state == Peer::kArrived) return;
      failed = true;
      Alarm alarm;
      if (sighting.state == Peer::kAlarmed && read_alarm(peer, alarm)) return record_fault(context_, alarm.fault);
      record_sighting(context_, peer * context_.ranks + context_.rank, p_.tag, round, sighting, p_.timeout_ns);
    });
    return !__syncthreads_or(failed);
  }

  // Outward, the count goes too: it sizes the way home. An empty piece still signals, so every peer sends as many.
  EP_INLINE int puts_per_peer() const { return p_.piece_count + !p_.homeward; }

  EP_INLINE void put_pieces() {
    const int* near = own<int>(p_.counts);
    const int* counts = p_.homeward ? near : near + p_.domains;
    for_peers<Network::kThreads>([&](int peer) {
      if (!p_.homeward) network_.put(peer, region_of(near + p_.domain), region_of(counts + peer), 4, true);
      for (int i = 0; i < p_.piece_count; ++i) {
        const Piece& piece = p_.pieces[i];
        const i64 block = p_.max_tokens * piece.token_bytes, bytes = counts[peer] * piece.token_bytes;
        network_.put(peer, piece.target + p_.domain * block, piece.source + peer * block, bytes, true);
      }
    });
    if (threadIdx.x == 0) state_.puts += puts_per_peer();
  }

  // If puts are missing, the next round still runs: whoever is absent from it was the sender.
  EP_INLINE void count_puts() {
    if (threadIdx.x != 0) return;
    const u32 expected = state_.expected += (p_.domains - 1) * puts_per_peer();
    const i64 deadline = nanoseconds() + p_.timeout_ns;
    bool last, missing;
    do {
      last = nanoseconds() > deadline;
      missing = int(network_.signal() - expected) < 0;
    } while (missing && !last);
    state_.starved = missing;
  }

  EP_INLINE bool judge_puts() {
    const bool starved = state_.starved;
    if (starved && threadIdx.x == 0) record_own_fault(context_, kStalled, 0, p_.timeout_ns / 1000000);
    return !starved;
  }

  EP_INLINE bool read_alarm(int peer, Alarm& alarm) const {
    const u32* words = own<u32>(p_.alarms) + peer * kAlarmWords;
#pragma unroll
    for (int i = 0; i < kAlarmWords; ++i) {
      const u32 word = load_acquire_system(words + i);
      if (!(word & kAlarmMark)) return false;
      alarm.halves[i] = u16(word);
    }
    return true;
  }

  // Tells the domain and the rail, once. They tell theirs, which reaches every rank.
  EP_INLINE void raise_alarm() {
    if (__syncthreads_or(state_.alarm[0] != 0)) return;
    if (threadIdx.x < kAlarmWords) {
      const bool inside = 2 * threadIdx.x < sizeof(FaultRecord);
      state_.alarm[threadIdx.x] = kAlarmMark | (inside ? reinterpret_cast<u16*>(context_.status)[threadIdx.x] : 0);
    }
    publish();
    alarm_domain(context_, p_.domain_flags);
    const Region target = p_.alarms + p_.domain * sizeof(state_.alarm);
    for_peers<Network::kThreads>(
        [&](int peer) { network_.put(peer, target, region_of(state_.alarm), sizeof(state_.alarm), false); });
  }

  const Context& context_;
  const ExchangeParams& p_;
  Network& network_;
  RailState& state_;
};

}  // namespace ep
