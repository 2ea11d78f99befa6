// The rail's barrier and exchange. Like the domain's barrier it is one small block, and every wait has a deadline.
//
// A network writes into peers' workspaces. Writes may land late and in any order. It has
//   kThreads                                                how many threads call each `put` together
//   void put_value(int peer, Region target, u32 value, Region source)    `source` holds the value too
//   void put(int peer, Region target, Region source, i64 bytes, bool signalled)
//   u32 signal()                                            how many signalled puts have landed here, ever; right in
//   kSignalBits bits
//
// A barrier is one round of flags, and uses no signal. An exchange is three:
//   ready   my boxes may be written. Ranks in different ops find out here, before any row moves
//   sent    I have issued my puts. It proves nothing about them, but tells who is absent, which a count cannot
//   done    my signal has counted them all, so your boxes may be reused
// One signal serves any number of peers, since nobody puts for the next exchange before this rank is ready for it.
// Puts need no kernel once they are issued, so an *overlapped* exchange lets the GEMMs run before it says `sent`.
//
// A rank that dies may have reached some peers and not others, so the peer that is missed may itself be waiting. Hence
// a roll call: a rank whose timeout passes tells its rail that it is *overdue*, and blames only a peer that does not.
#pragma once

#include "comm/peer_flags.cuh"
#include "rails/alarms.cuh"

namespace ep {

static_assert(sizeof(RailState::flags) == 8 * kTags);

template <class Network>
class Exchange {
 public:
  EP_INLINE Exchange(const Context& context, const ExchangeParams& p, Network& network)
      : context_(context), p_(p), network_(network), state_(*own<RailState>(p.state)) {}

  // Ranks that share a stream launch the steps one by one.
  EP_INLINE void run() {
    if (p_.first_step < 0) {
      if (threadIdx.x == 0) state_.signal = network_.signal();
      return;
    }
    bool well = enter(context_);
    for (int step = p_.first_step; well && step <= p_.last_step; ++step) well = take(step);
    if (!well) raise_alarm();
    __syncthreads();
    if (threadIdx.x == 0) store_release_system(pulse_of(context_.status), 0);
  }

 private:
  // Returns whether all is well.
  EP_INLINE bool take(int step) {
    // `sent`, the puts and `done` have one deadline, so that the rail is overdue together however long its puts take.
    if (step != kAwaitDone || !deadline_) deadline_ = nanoseconds() + p_.timeout_ns;
    // A peer that is held up inside its domain answers a roll call with its verdict, which may take a grace itself.
    const bool after_domain = step == kPut ? p_.later : step == kCountPuts && p_.overlapped;
    if (step != kSayReady && step != kSaySent && !wait(deadline_, 1 + after_domain)) return false;
    if (step == kSayReady && p_.headers) sign_headers();
    if (step == kPut && p_.piece_count) put_pieces();
    if (step == kCountPuts) {
      if (p_.overlapped) deadline_ = nanoseconds() + p_.timeout_ns;  // Its ranks came together only in that round.
      if (!count_puts(deadline_) || (p_.headers && !check_signatures())) return false;
    }
    if (step != kPut && step != kAwaitDone) arrive();
    return true;
  }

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
      if (word == FlagBarrier<Flags>::kAlarmWord) return owner.alarms().has_faulted(peer) ? peer + 1 : 0;
      return load_acquire_system(owner.template own<u32>(owner.p_.flags) + word);
    }

    EP_INLINE bool expired() const { return owner.expired(deadline); }
  };

  // Every wait asks this, so it beats the pulse too.
  EP_INLINE bool expired(i64 deadline) const {
    const i64 now = nanoseconds();
    store_relaxed_system(pulse_of(context_.status), u32(now) | 1);  // Relaxed: it vouches for nothing else.
    return faulted(context_) || now > deadline;
  }

  template <class T>
  EP_INLINE T* own(Region region) const {
    return reinterpret_cast<T*>(p_.workspace + region);
  }

  EP_INLINE int rank_of(int peer) const { return peer * context_.ranks + context_.rank; }

  EP_INLINE Region region_of(const void* address) const { return static_cast<const char*>(address) - p_.workspace; }

  EP_INLINE FlagBarrier<Flags> barrier(Flags& flags) const {
    return {flags, p_.domain, p_.domains, p_.tag, u32(context_.op + p_.later * kHomeward)};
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

  EP_INLINE bool wait(i64 deadline, int graces) {
    Flags flags{*this, 0, 0, deadline};
    Sighting seen{Peer::kArrived};
    // A thread stops at the first peer that fails it: if that one is only waiting, its alarm will give the cause.
    for_peers([&](int peer) {
      if (seen.state == Peer::kArrived) seen = barrier(flags).wait(flags.peer = peer, state_.rounds[p_.tag]);
    });
    const bool missed = seen.state == Peer::kWaiting, failed = seen.state != Peer::kArrived;
    if (failed && !missed) blame(flags.peer, seen);
    if (!__syncthreads_or(failed)) return true;
    if (__syncthreads_or(faulted(context_))) return false;

    const i64 start = open_roll_call(), grace = grace_of(p_.timeout_ns);
    if (!missed) return false;
    if (is_alive(flags.peer, start + graces * grace)) {
      while (!expired(start + 3 * grace) && !alarms().has_faulted(flags.peer)) continue;
    }
    blame(flags.peer, seen);
    return false;
  }

  // The whole block calls it, and faults soon after. Returns the time.
  EP_INLINE i64 open_roll_call() {
    if (threadIdx.x == 0) state_.alarm[kOverdueWord] = kAlarmMark;
    publish();
    send_alarm_words(kOverdueWord, 1);
    return nanoseconds();
  }

  EP_INLINE bool is_alive(int peer, i64 deadline) const {
    for (;;) {
      const bool last = expired(deadline);
      if (alarms().is_overdue(peer) || alarms().has_faulted(peer)) return true;
      if (last) return false;
    }
  }

  // A peer that has faulted gives its own cause, and the first fault wins.
  EP_INLINE void blame(int peer, Sighting seen) const {
    if (seen.state == Peer::kWaiting || seen.state == Peer::kAlarmed) alarms().heed(context_, peer);
    record_sighting(context_, rank_of(peer), p_.tag, state_.rounds[p_.tag], seen, p_.timeout_ns);
  }

  // Outward, a header goes too. An empty piece still signals, so every peer sends as many.
  EP_INLINE int puts_per_peer() const { return p_.piece_count + bool(p_.headers); }

  EP_INLINE void sign_headers() const {
    for_peers([&](int peer) { own<Header>(p_.headers)[p_.domains + peer].signature = p_.signature; });
  }

  // Rows of another kind have landed by now. They fit the boxes, and nothing will read them.
  EP_INLINE bool check_signatures() const {
    bool differs = false;
    for_peers([&](int peer) {
      differs |= !check_signature(context_, rank_of(peer), p_.signature, own<Header>(p_.headers)[peer].signature);
    });
    return !__syncthreads_or(differs);
  }

  EP_INLINE void put_pieces() {
    const Header* near = own<Header>(p_.headers);
    for_peers<Network::kThreads>([&](int peer) {
      if (p_.headers)
        network_.put(peer, region_of(near + p_.domain), region_of(near + p_.domains + peer), sizeof(Header), true);
      for (int i = 0; i < p_.piece_count; ++i) {
        const Piece& piece = p_.pieces[i];
        const i64 block = p_.max_tokens * piece.token_bytes;
        const i64 bytes = own<Header>(piece.headers)[peer].tokens * piece.token_bytes;
        network_.put(peer, piece.target + p_.domain * block, piece.source + peer * block, bytes, true);
      }
    });
    if (threadIdx.x == 0) state_.puts += puts_per_peer();
  }

  EP_INLINE bool count_puts(i64 deadline) {
    bool missing = false;
    if (threadIdx.x == 0) {
      const u32 expected = state_.expected += (p_.domains - 1) * puts_per_peer();
      bool last;
      do {
        last = expired(deadline);
        missing = int((network_.signal() - expected) << (32 - kSignalBits)) < 0;
      } while (missing && !last);
    }
    if (!__syncthreads_or(missing)) return true;

    // All that live are waiting for this rank by now, and so overdue too. If none is silent, the network lost the puts.
    const i64 end = open_roll_call() + grace_of(p_.timeout_ns);
    for_peers([&](int peer) {
      if (!is_alive(peer, end)) blame(peer, {Peer::kWaiting, state_.flags[2 * p_.tag + (state_.rounds[p_.tag] & 1)]});
    });
    __syncthreads();
    if (threadIdx.x == 0) record_own_fault(context_, kStalled, 0, p_.timeout_ns / 1000000);
    return false;
  }

  EP_INLINE Alarms alarms() const { return {own<u32>(p_.alarms)}; }

  // Tells the domain and the rail, once. They tell theirs, which reaches every rank.
  EP_INLINE void raise_alarm() {
    if (__syncthreads_or(state_.alarm[0] != 0)) return;
    if (threadIdx.x < kFaultWords) {
      state_.alarm[threadIdx.x] = kAlarmMark | reinterpret_cast<u16*>(context_.status)[threadIdx.x];
    }
    publish();
    alarm_domain(context_, p_.domain_flags);
    send_alarm_words(0, kFaultWords);
  }

  EP_INLINE void send_alarm_words(int first, int count) {
    const Region target = p_.alarms + p_.domain * sizeof(state_.alarm) + 4 * first;
    for_peers<Network::kThreads>(
        [&](int peer) { network_.put(peer, target, region_of(state_.alarm + first), 4 * count, false); });
  }

  const Context& context_;
  const ExchangeParams& p_;
  Network& network_;
  RailState& state_;
  i64 deadline_ = 0;
};

}  // namespace ep
