// The exchange on NCCL's GPU-initiated networking, with the host code that connects and launches it.
// NCCL's device structs change between releases, so nvcc builds this file against the NCCL that is loaded.
#include <nccl.h>
#include <nccl_device.h>

#include <algorithm>

#include "rails/exchange.cuh"

namespace ep {

// A weak signal says only that its own put has landed, which every network can offer.
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 30, 7)
using SignalInc = ncclGin_WeakSignalInc;
#else
using SignalInc = ncclGin_SignalInc;
#endif

struct GinParams {
  ncclDevComm comm;
  ncclWindow_t window;
  i64 lead;   // bytes of the window before the workspace
  int cards;  // network cards that serve this GPU. GIN's context c sends through card c
  bool put_value;
};

// A small put goes through the first card. A large one is cut into a part for each, and has landed when all parts have.
struct Gin {
  static constexpr int kThreads = 1;
  static constexpr int kMostCards = 4;                     // NCCL connects no more
  static constexpr ncclGinSignal_t kWhole = 0, kPart = 1;  // count small puts, and one card's parts
  static constexpr i64 kLargePut = 256 << 10;              // 20 us at 100 Gb/s, against a few to issue its parts

  const GinParams& p;

  EP_INLINE void put_value(int peer, Region target, u32 value, Region source) const {
    if (!p.put_value) return put(peer, target, source, sizeof(value), false);
    ncclGin(p.comm, 0).putValue(rail(), peer, p.window, p.lead + target, value);
  }

  EP_INLINE void put(int peer, Region target, Region source, i64 bytes, bool signalled) const {
    if (!signalled) {
      return ncclGin(p.comm, 0).put(rail(), peer, p.window, p.lead + target, p.window, p.lead + source, bytes);
    }
    if (!bytes) return ncclGin(p.comm, 0).signal(rail(), peer, SignalInc{kWhole});
    const int parts = bytes < kLargePut ? 1 : p.cards;
    const i64 share = bytes / parts & ~i64(127);
    for (int card = 0; card < parts; ++card) {
      const i64 start = p.lead + card * share, size = card < parts - 1 ? share : bytes - card * share;
      ncclGin(p.comm, card)
          .put(rail(), peer, p.window, start + target, p.window, start + source, size,
               SignalInc{parts > 1 ? kPart : kWhole});
    }
  }

  // Right in its low kSignalBits bits.
  EP_INLINE u32 signal() const {
    u32 large = p.cards > 1 ? read(0, kPart) : 0;
    for (int card = 1; card < p.cards; ++card) {
      const u32 parts = read(card, kPart);
      if (int((parts - large) << (32 - kSignalBits)) < 0) large = parts;  // The slowest card counts.
    }
    return (read(0, kWhole) + large) & ((1 << kSignalBits) - 1);
  }

 private:
  EP_INLINE ncclTeam rail() const { return ncclTeamWorld(p.comm); }

  EP_INLINE u32 read(int card, ncclGinSignal_t signal) const {
    return u32(ncclGin(p.comm, card).readSignal(signal, kSignalBits));
  }
};

__global__ void __launch_bounds__(kBarrierThreads)
    ep_gin_exchange(const __grid_constant__ Context context, const __grid_constant__ ExchangeParams p,
                    const __grid_constant__ GinParams gin) {
  Gin network{gin};
  Exchange<Gin>(context, p, network).run();
}

struct Connection {
  ncclComm_t comm;
  GinParams params;
  bool has_device_comm;
};

static const char* failure(ncclResult_t result) {
  if (result == ncclSuccess) return nullptr;
  const char* last = ncclGetLastError(nullptr);
  return last && *last ? last : ncclGetErrorString(result);
}

static const char* failure(cudaError_t error) { return error == cudaSuccess ? nullptr : cudaGetErrorString(error); }

static ncclDevCommRequirements requirements(ncclComm_t comm) {
#ifdef NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER
  ncclDevCommRequirements needs = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
#else
  ncclDevCommRequirements needs = {};
#endif
  needs.ginContextCount = Gin::kMostCards;
  needs.ginSignalCount = 2;
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 29, 7)
  // A network that joins only cards of one index (NCCL_CROSS_NIC=0) refuses a full connection. The communicator is one
  // of our rails, so NCCL's rail is the whole of it, unless NCCL takes some of its ranks for one domain.
  ncclCommProperties offer = NCCL_COMM_PROPERTIES_INITIALIZER;
  const bool only_rails = ncclCommQueryProperties(comm, &offer) == ncclSuccess && offer.ginType == NCCL_GIN_TYPE_NONE;
  needs.ginConnectionType =
      only_rails && offer.nLsaTeams == offer.nRanks ? NCCL_GIN_CONNECTION_RAIL : NCCL_GIN_CONNECTION_FULL;
#else
  needs.ginForceEnable = true;
#endif
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 30, 7)
  needs.ginStrongSignalsRequired = needs.ginVaSignalsRequired = false;
#endif
  return needs;
}

// Each of NCCL's connections is on the next of the GPU's cards, in turn.
static int count_cards(const ncclDevComm& comm) {
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 29, 7)
  const int contexts = std::min<int>(comm.ginContextCount, comm.ginConnectionCount);
#else
  const int contexts = comm.ginContextCount;
#endif
  return std::clamp(contexts, 1, +Gin::kMostCards);
}

// Functions that return a string return null on success. Those that take no device expect it to be current.
extern "C" {

int ep_gin_header_version() { return NCCL_VERSION_CODE; }

int ep_gin_connection_bytes() { return sizeof(Connection); }

// Also loads the kernel, which would otherwise wait for running kernels at its first launch.
const char* ep_gin_prepare(ncclUniqueId* id) {
  cudaFuncAttributes attributes;
  if (const char* error = failure(cudaFuncGetAttributes(&attributes, ep_gin_exchange))) return error;
  return id ? failure(ncclGetUniqueId(id)) : nullptr;
}

const char* ep_gin_connect(Connection* c, int device, const ncclUniqueId* id, int domain, int domains) {
  if (const char* error = failure(cudaSetDevice(device))) return error;
  if (const char* error = failure(ncclCommInitRank(&c->comm, domains, *id, domain))) return error;
  const ncclDevCommRequirements needs = requirements(c->comm);
  const char* error = failure(ncclDevCommCreate(c->comm, &needs, &c->params.comm));
  c->has_device_comm = !error;
  c->params.cards = count_cards(c->params.comm);
  return error;
}

const char* ep_gin_register(Connection* c, int device, char* workspace, i64 bytes) {
  if (const char* error = failure(cudaSetDevice(device))) return error;
  const i64 lead = c->params.lead = reinterpret_cast<u64>(workspace) % NCCL_WIN_REQUIRED_ALIGNMENT;
  ncclWindow_t& window = c->params.window;
  const char* error =
      failure(ncclCommWindowRegister(c->comm, workspace - lead, lead + bytes, &window, NCCL_WIN_DEFAULT));
  return error || window ? error : "it made no window, as NCCL_WIN_ENABLE=0 or this system rules them out";
}

// Before 2.29.7, NCCL's proxy writes the value of a `putValue` to a wild address.
bool ep_gin_put_value_works(const Connection* c) {
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 29, 7)
  return true;
#elif NCCL_VERSION_CODE >= NCCL_VERSION(2, 29, 0)
  return c->params.comm.ginNetDeviceTypes[0] != NCCL_NET_DEVICE_GIN_PROXY;
#else
  return c->params.comm.ginTypes[0] != NCCL_NET_DEVICE_GIN_PROXY;
#endif
}

const char* ep_gin_launch(Connection* c, bool put_value, cudaStream_t stream, Context* context, ExchangeParams* p) {
  c->params.put_value = put_value;
  void* arguments[] = {context, p, &c->params};
  return failure(cudaLaunchKernel(ep_gin_exchange, 1, kBarrierThreads, arguments, 0, stream));
}

// None of these waits for a peer.
void ep_gin_close(Connection* c) {
  if (c->params.window) ncclCommWindowDeregister(c->comm, c->params.window);
  if (c->has_device_comm) ncclDevCommDestroy(c->comm, &c->params.comm);
  if (c->comm) ncclCommAbort(c->comm);
  *c = {};
}

}  // extern "C"

}  // namespace ep
