// The exchange on a model of a network, for ranks that take turns on one GPU. Each rank's puts leave one after
// another, at a set rate, and are counted when that rate says so. Their bytes are copied as late as they may be.
#include "rails/mapped.cuh"
#include "rails/paced.cuh"

namespace ep {

struct Paced : Mapped {
  Port* rail;  // the port of its rank in domain 0
  int ranks;   // in a domain

  EP_INLINE Port& port(int peer) const { return rail[peer * ranks]; }

  EP_INLINE void put(int peer, Region target, Region source, i64 bytes, bool signalled) const {
    if (!signalled) return Mapped::put(peer, target, source, bytes, false);
    if (threadIdx.x > 0) return;
    Port& own = port(p.domain);
    own.parcels[own.waiting++] = {at(p.domain, source), at(peer, target), bytes};
    own.sent_bytes += bytes;
    own.busy_until = max(own.busy_until, nanoseconds()) + i64(bytes * own.ns_per_byte);
    port(peer).due = max(port(peer).due, own.busy_until);
    atomicAdd(signal_of(peer), 1);
  }

  EP_INLINE u32 signal() const { return Mapped::signal() - (nanoseconds() < port(p.domain).due); }
};

extern "C" __global__ void __launch_bounds__(kBarrierThreads)
    ep_paced_exchange(const __grid_constant__ Context context, const __grid_constant__ ExchangeParams p,
                      const __grid_constant__ Ports ports) {
  Paced network{{p}, ports.of_rank + context.rank, context.ranks};
  if (p.first_step == kPut && threadIdx.x == 0) network.port(p.domain).waiting = 0;
  Exchange<Paced>(context, p, network).run();
}

// It runs before the rank says `sent`, and so before any peer reads its signal.
extern "C" __global__ void __launch_bounds__(kDeliveryThreads)
    ep_deliver(const __grid_constant__ Context context, const __grid_constant__ Ports ports) {
  if (!enter(context)) return;
  const Port& port = ports.of_rank[context.first_rank + context.rank];
  const i64 thread = blockIdx.x * kDeliveryThreads + threadIdx.x, threads = gridDim.x * kDeliveryThreads;
  for (int i = 0; i < port.waiting; ++i) {
    const Parcel parcel = port.parcels[i];
    const bool aligned = (reinterpret_cast<i64>(parcel.source) | reinterpret_cast<i64>(parcel.target)) % 16 == 0;
    const i64 vectors = aligned ? parcel.bytes / 16 : 0;
    for (i64 j = thread; j < vectors; j += threads) store(parcel.target + 4 * j, load_streaming(parcel.source + 4 * j));
    for (i64 j = 4 * vectors + thread; j < parcel.bytes / 4; j += threads) parcel.target[j] = parcel.source[j];
  }
}

}  // namespace ep
