// What a rank hears from its rail besides flags. Each peer has kAlarmWords words here, and writes each at most once.
#pragma once

#include "comm/context.cuh"
#include "rails/params.cuh"

namespace ep {

// An alarm is a fault record, 16 bits to a word. Every word is marked, so it needs no order to be seen whole.
constexpr u32 kAlarmMark = 1 << 16;
constexpr int kFaultWords = sizeof(FaultRecord) / 2;
constexpr int kOverdueWord = kFaultWords;  // the peer's timeout has passed, and it has yet to say whose fault that is
static_assert(kOverdueWord < kAlarmWords);

union Alarm {
  FaultRecord fault;
  u16 halves[kFaultWords];
};

struct Alarms {
  const u32* words;  // [D][kAlarmWords]

  EP_INLINE bool is_overdue(int peer) const { return load_acquire_system(words + peer * kAlarmWords + kOverdueWord); }

  EP_INLINE bool read(int peer, Alarm& alarm) const {
#pragma unroll
    for (int i = 0; i < kFaultWords; ++i) {
      const u32 word = load_acquire_system(words + peer * kAlarmWords + i);
      if (!(word & kAlarmMark)) return false;
      alarm.halves[i] = u16(word);
    }
    return true;
  }

  EP_INLINE bool has_faulted(int peer) const {
    Alarm alarm;
    return read(peer, alarm);
  }

  // If `peer` has faulted, its fault becomes this rank's.
  EP_INLINE void heed(const Context& context, int peer) const {
    Alarm alarm;
    if (read(peer, alarm)) record_fault(context, alarm.fault);
  }
};

}  // namespace ep
