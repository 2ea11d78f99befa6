// The network of ranks that are threads of one process, where every workspace is mapped.
#pragma once

#include "rails/exchange.cuh"

namespace ep {

struct Mapped {
  static constexpr int kThreads = kBarrierThreads;

  const ExchangeParams& p;

  EP_INLINE u32* at(int peer, Region region) const { return reinterpret_cast<u32*>(p.peers[peer] + region); }

  EP_INLINE u32* signal_of(int peer) const { return &reinterpret_cast<RailState*>(at(peer, p.state))->signal; }

  EP_INLINE void put_value(int peer, Region target, u32 value, Region) const {
    store_release_system(at(peer, target), value);
  }

  EP_INLINE void put(int peer, Region target, Region source, i64 bytes, bool signalled) const {
    u32* to = at(peer, target);
    const u32* from = at(p.domain, source);
    for (i64 i = threadIdx.x; i < bytes / 4; i += kThreads) to[i] = from[i];
    // Every thread's words are out before the signal is.
    __threadfence_system();
    __syncthreads();
    if (signalled && threadIdx.x == 0) atomicAdd(signal_of(peer), 1);
  }

  EP_INLINE u32 signal() const { return load_acquire_system(signal_of(p.domain)); }
};

}  // namespace ep
