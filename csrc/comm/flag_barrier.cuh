// The flag barrier, between one rank and one peer at a time. Plain C++, so that it can be tested on a host.
//
// A transport gives each rank an array of 32-bit words, and has
//   void put(int peer, int word, u32 value)   writes a peer's word; puts may land late and in any order
//   u32 load(int word)                        reads this rank's own word
//   bool expired()                            whether to stop waiting
//
// A rank arrives by putting the round into the word that it owns on each peer, and waits until each of its own words
// equals the round. Overwrites do not commute, so consecutive rounds use different words. Two are enough: a rank puts
// round k + 2 only after every peer has put k + 1, which each did only after reading its k.
#pragma once

#include "layout/types.cuh"

namespace ep {

constexpr u32 kRoundMask = 0xffffff;  // the top 8 bits of a flag name the op, which is never 0

enum class Peer { kWaiting, kArrived, kOtherOp, kOtherRound, kAlarmed };

struct Sighting {
  Peer state;
  u32 word;  // the peer's flag; for kAlarmed, the rank that raised the alarm
};

template <class Transport>
struct FlagBarrier {
  Transport& transport;
  int rank;
  int ranks;
  int tag;
  u32 op;

  // Word 0 is the alarm. The flags follow, as [tag][phase][sender].
  static constexpr int kAlarmWord = 0;

  EP_INLINE int word(u32 round, int sender) const { return 1 + (tag * 2 + int(round & 1)) * ranks + sender; }

  EP_INLINE u32 flag(u32 round) const { return op << 24 | (round & kRoundMask); }

  EP_INLINE void arrive(int peer, u32 round) const { transport.put(peer, word(round, rank), flag(round)); }

  // Tells `peer` that this rank has faulted, and will arrive no more.
  EP_INLINE void alarm(int peer) const { transport.put(peer, kAlarmWord, u32(rank) + 1); }

  EP_INLINE Sighting poll(int peer, u32 round) const {
    // The alarm is read first and judged last: a peer that arrived and then faulted has still arrived.
    const u32 alarm = transport.load(kAlarmWord);
    const u32 seen = transport.load(word(round, peer));
    if (seen == flag(round)) return {Peer::kArrived, seen};
    const u32 behind = (round - seen) & kRoundMask;
    if (seen != 0 && behind != 2) return {behind == 0 ? Peer::kOtherOp : Peer::kOtherRound, seen};
    if (alarm != 0) return {Peer::kAlarmed, alarm - 1};
    return {Peer::kWaiting, seen};
  }

  // kWaiting means that the transport expired.
  EP_INLINE Sighting wait(int peer, u32 round) const {
    for (;;) {
      // Read before the poll, so that a rank which was itself suspended past its deadline still takes one look.
      const bool last = transport.expired();
      const Sighting sighting = poll(peer, round);
      if (sighting.state != Peer::kWaiting || last) return sighting;
    }
  }
};

}  // namespace ep
