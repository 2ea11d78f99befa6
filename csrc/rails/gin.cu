// The exchange on NCCL's GPU-initiated networking, with the host code that connects and launches it.
// NCCL's device structs change between releases, so nvcc builds this file against the NCCL that is loaded.
#include <nccl.h>
#include <nccl_device.h>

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
  i64 lead;  // bytes of the window before the workspace
  bool put_value;
};

struct Gin {
  static constexpr int kThreads = 1;
  static constexpr ncclGinSignal_t kSignal = 0;

  const GinParams& p;
  ncclGin gin;

  EP_INLINE void put_value(int peer, Region target, u32 value, Region source) const {
    if (!p.put_value) return put(peer, target, source, sizeof(value), false);
    gin.putValue(ncclTeamWorld(p.comm), peer, p.window, p.lead + target, value);
  }

  EP_INLINE void put(int peer, Region target, Region source, i64 bytes, bool signalled) const {
    const ncclTeam rail = ncclTeamWorld(p.comm);
    if (!signalled) {
      gin.put(rail, peer, p.window, p.lead + target, p.window, p.lead + source, bytes);
    } else if (bytes) {
      gin.put(rail, peer, p.window, p.lead + target, p.window, p.lead + source, bytes, SignalInc{kSignal});
    } else {
      gin.signal(rail, peer, SignalInc{kSignal});
    }
  }

  EP_INLINE u32 signal() const { return u32(gin.readSignal(kSignal)); }
};

__global__ void __launch_bounds__(kBarrierThreads)
    ep_gin_exchange(const __grid_constant__ Context context, const __grid_constant__ ExchangeParams p,
                    const __grid_constant__ GinParams gin) {
  Gin network{gin, ncclGin(gin.comm, 0)};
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

static ncclDevCommRequirements requirements() {
#ifdef NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER
  ncclDevCommRequirements needs = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
#else
  ncclDevCommRequirements needs = {};
#endif
  needs.ginContextCount = needs.ginSignalCount = 1;
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 29, 7)
  needs.ginConnectionType = NCCL_GIN_CONNECTION_FULL;  // The communicator is one rail already.
#else
  needs.ginForceEnable = true;
#endif
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 30, 7)
  needs.ginStrongSignalsRequired = needs.ginVaSignalsRequired = false;
#endif
  return needs;
}

// Functions that return a string return null on success. The caller has made the device current.
extern "C" {

int ep_gin_header_version() { return NCCL_VERSION_CODE; }

int ep_gin_connection_bytes() { return sizeof(Connection); }

// Also loads the kernel, which would otherwise wait for running kernels at its first launch.
const char* ep_gin_prepare(ncclUniqueId* id) {
  cudaFuncAttributes attributes;
  if (const char* error = failure(cudaFuncGetAttributes(&attributes, ep_gin_exchange))) return error;
  return id ? failure(ncclGetUniqueId(id)) : nullptr;
}

const char* ep_gin_connect(Connection* c, const ncclUniqueId* id, int domain, int domains) {
  if (const char* error = failure(ncclCommInitRank(&c->comm, domains, *id, domain))) return error;
  const ncclDevCommRequirements needs = requirements();
  const char* error = failure(ncclDevCommCreate(c->comm, &needs, &c->params.comm));
  c->has_device_comm = !error;
  return error;
}

const char* ep_gin_register(Connection* c, char* workspace, i64 bytes) {
  const i64 lead = c->params.lead = reinterpret_cast<u64>(workspace) % NCCL_WIN_REQUIRED_ALIGNMENT;
  return failure(ncclCommWindowRegister(c->comm, workspace - lead, lead + bytes, &c->params.window, NCCL_WIN_DEFAULT));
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
