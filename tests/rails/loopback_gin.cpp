// An NCCL plugin that gives GIN to processes of one machine with no RDMA card, over loopback TCP. For tests only.
//
// Every write waits for a random time before its source is even read, so writes land late and out of order, and a
// source that is reused too early shows. A signal follows its own payload and says nothing about any other.
// It has no transport for collectives: use gloo for those.
//
// Two modes. By default NCCL's own proxy drives it, bugs included. In direct mode it poses as a network card that
// needs no proxy, and reads the kernels' descriptors itself, which is the only way to run `putValue` on NCCL 2.28.
#include <dlfcn.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <deque>
#include <list>
#include <map>
#include <mutex>
#include <random>
#include <string>
#include <vector>

#include "nccl_device/gin/proxy/gin_proxy_device_host_common.h"
#include "nccl_device/net_device.h"
#include "plugin_abi.h"

namespace {

using Clock = std::chrono::steady_clock;

std::atomic<bool> direct{false}, refusing{false};
std::atomic<int> least_delay_us{0}, most_delay_us{0}, signalled_delay_us{0};
std::atomic<uint64_t> counts[4];
enum Count { kBytes, kValues, kSignals, kOvertakes };

void require(bool condition, const char* what) {
  if (condition) return;
  std::fprintf(stderr, "loopback GIN: %s failed\n", what);
  std::abort();
}

template <class... Arguments>
int driver(const char* name, Arguments... arguments) {
  static void* library = dlopen("libcuda.so.1", RTLD_NOW);
  require(library, "loading the CUDA driver");
  return reinterpret_cast<int (*)(Arguments...)>(dlsym(library, name))(arguments...);
}

void* pinned(size_t bytes) {
  constexpr unsigned kPortableAndMapped = 3;
  void* memory;
  require(driver("cuMemHostAlloc", &memory, bytes, kPortableAndMapped) == 0, "cuMemHostAlloc");
  return std::memset(memory, 0, bytes);
}

void* zeros_on_device(size_t bytes) {
  void* memory;
  require(driver("cuMemAlloc_v2", &memory, bytes) == 0, "cuMemAlloc");
  require(driver("cuMemcpyHtoD_v2", memory, pinned(bytes), bytes) == 0, "cuMemcpyHtoD");
  return memory;
}

// Copies to and from the device in a context of its own. In the caller's they would queue behind the waiting kernel.
class Copier {
 public:
  static Copier& get() {
    static Copier* copier = new Copier;
    return *copier;
  }

  // Errors are ignored, since the driver shuts down before NCCL's thread does.
  void copy(char* to, const char* from, size_t bytes, bool to_device) {
    const std::lock_guard lock(mutex_);
    driver("cuCtxPushCurrent_v2", context_);
    for (size_t done = 0; done < bytes; done += kStaging) {
      const size_t part = std::min(kStaging, bytes - done);
      if (to_device) std::memcpy(staging_, from + done, part);
      to_device ? driver("cuMemcpyHtoDAsync_v2", to + done, staging_, part, stream_)
                : driver("cuMemcpyDtoHAsync_v2", staging_, from + done, part, stream_);
      driver("cuStreamSynchronize", stream_);
      if (!to_device) std::memcpy(to + done, staging_, part);
    }
    leave();
  }

 private:
  static constexpr size_t kStaging = 1 << 20;

  Copier() {
    int device = 0;
    driver("cuCtxGetDevice", &device);
    const int error = driver("cuCtxCreate_v2", &context_, 0u, device);
    require(!error, ("making one more context on this GPU (error " + std::to_string(error) + ")").c_str());
    require(driver("cuStreamCreate", &stream_, 1u) == 0, "cuStreamCreate");
    staging_ = pinned(kStaging);
    leave();
  }

  void leave() {
    void* popped;
    driver("cuCtxPopCurrent_v2", &popped);
  }

  std::mutex mutex_;
  void *context_, *stream_, *staging_;
};

// Ranks register regions in the same order, so a number names one everywhere.
struct Region {
  char* base;
  size_t size;
  bool on_device;
  int number;
  std::map<uint64_t, uint64_t> signals;  // by offset: the values, which only this plugin changes

  void read(uint64_t offset, char* data, size_t bytes) const {
    require(base && offset + bytes <= size, "reading inside a live region");
    if (on_device) return Copier::get().copy(data, base + offset, bytes, false);
    std::memcpy(data, base + offset, bytes);
  }

  void write(uint64_t offset, const void* data, size_t bytes) const {
    if (!base) return;  // Its group has been closed.
    require(offset + bytes <= size, "writing inside a region");
    if (on_device) return Copier::get().copy(base + offset, static_cast<const char*>(data), bytes, true);
    std::memcpy(base + offset, data, bytes);
  }
};

// On the wire, followed by its payload.
struct Header {
  uint64_t offset, bytes, signal_offset, add;
  int region, signal_region;  // -1: none
};

struct Write {
  int peer;
  Header header;
  const Region* source;  // null: the payload is `value`
  uint64_t source_offset, value;
  bool* done;
  Clock::time_point due;
};

struct Peer {
  int socket = -1;
  std::string in, out;
};

struct Comm {
  std::recursive_mutex mutex;
  std::vector<Peer> peers;
  std::deque<Region> regions;
  std::list<Write> waiting;
  std::mt19937 random{std::random_device{}()};
  // Direct mode
  ncclGinProxyGpuCtx_t* queues = nullptr;
  ncclNetDeviceHandle_v11_t handle;
  int signal_region;

  Region* add_region(void* base, size_t size, bool on_device) {
    const std::lock_guard lock(mutex);
    if (on_device) Copier::get();  // Making a context could wait for a running kernel.
    return &regions.emplace_back(Region{static_cast<char*>(base), size, on_device, int(regions.size()), {}});
  }

  void post(Write write) {
    const std::lock_guard lock(mutex);
    const int delay = std::uniform_int_distribution<int>(least_delay_us, most_delay_us)(random);
    write.due =
        Clock::now() + std::chrono::microseconds(delay + (write.header.signal_region < 0 ? 0 : +signalled_delay_us));
    waiting.push_back(write);
    counts[kBytes] += write.header.bytes;
    counts[kSignals] += write.header.signal_region >= 0;
  }

  void send_due(Clock::time_point now) {
    for (auto write = waiting.begin(); write != waiting.end();) {
      if (write->due > now) {
        ++write;
        continue;
      }
      counts[kOvertakes] += std::any_of(waiting.begin(), write, [&](const Write& w) { return w.peer == write->peer; });
      std::string& out = peers[write->peer].out;
      const size_t bytes = write->header.bytes;
      out.append(reinterpret_cast<char*>(&write->header), sizeof(Header)).append(bytes, '\0');
      if (write->source) write->source->read(write->source_offset, &out[out.size() - bytes], bytes);
      if (!write->source) std::memcpy(&out[out.size() - bytes], &write->value, bytes);
      if (write->done) *write->done = true;
      write = waiting.erase(write);
    }
    for (Peer& peer : peers) {
      if (peer.out.empty()) continue;
      const ssize_t sent = send(peer.socket, peer.out.data(), peer.out.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
      peer.out.erase(0, sent >= 0 ? sent : errno == EAGAIN ? 0 : std::string::npos);  // A dead peer's are lost.
    }
  }

  void receive(Peer& peer) {
    char buffer[1 << 16];
    for (ssize_t got; (got = recv(peer.socket, buffer, sizeof(buffer), MSG_DONTWAIT)) > 0;) peer.in.append(buffer, got);
    for (Header h; peer.in.size() >= sizeof(h); peer.in.erase(0, sizeof(h) + h.bytes)) {
      std::memcpy(&h, peer.in.data(), sizeof(h));
      if (peer.in.size() < sizeof(h) + h.bytes) return;
      if (h.bytes) regions.at(h.region).write(h.offset, &peer.in[sizeof(h)], h.bytes);
      if (h.signal_region < 0) continue;
      Region& region = regions.at(h.signal_region);
      region.write(h.signal_offset, &(region.signals[h.signal_offset] += h.add), sizeof(uint64_t));
    }
  }

  // A descriptor is whole once the low bit of each of its words is set.
  void take_descriptor(int peer) {
    auto* slot = reinterpret_cast<volatile uint64_t*>(queues->queues + peer * queues->queueSize +
                                                      queues->cis[peer] % queues->queueSize);
    ncclGinProxyQword_t w[ncclGinProxyGfdQwords];
    for (int i = 0; i < ncclGinProxyGfdQwords; ++i) {
      if (!((w[i].raw = slot[i]) & 1)) return;
    }
    for (int i = 0; i < ncclGinProxyGfdQwords; ++i) slot[i] = 0;
    __atomic_add_fetch(&queues->cis[peer], 1, __ATOMIC_RELEASE);

    const int op = w[ncclGinProxyGfdHeader].header.op;
    require(!(op & (ncclGinProxyOpWithCounter | ncclGinProxyOpWithSignalAdd)), "a put with no counter and no add");
    const auto* target = reinterpret_cast<const Region*>(uint64_t(w[ncclGinProxyGfdDstHandle].dstHandle.dstHandle));
    Write write{peer,
                {w[ncclGinProxyGfdDstOff].dstOff.dstOff, w[ncclGinProxyGfdHeader].header.size,
                 w[ncclGinProxyGfdCompletion].completion.signalId * sizeof(uint64_t), 1, target ? target->number : -1,
                 op & ncclGinProxyOpWithSignalInc ? signal_region : -1}};
    if (op & ncclGinProxyOpWithInline) {
      require(write.header.bytes <= 4, "a value of at most 4 bytes");
      write.value = w[ncclGinProxyGfdInlineLow].inlineLow.inlineValLow;
      ++counts[kValues];
    } else {
      write.source = reinterpret_cast<const Region*>(uint64_t(w[ncclGinProxyGfdSrcHandle].srcHandle.srcHandle));
      write.source_offset = w[ncclGinProxyGfdSrcOff].srcOff.srcOff;
    }
    post(write);
  }

  void progress(Clock::time_point now) {
    const std::lock_guard lock(mutex);
    for (size_t peer = 0; queues && peer < peers.size(); ++peer) take_descriptor(peer);
    send_due(now);
    for (Peer& peer : peers) receive(peer);
  }
};

Comm& comm_of(void* comm) { return *static_cast<Comm*>(comm); }

int succeed(void*) { return kSuccess; }

int init(void** context) {
  *context = &direct;
  return kSuccess;
}

int one_device(int* count) {
  *count = 1;
  return kSuccess;
}

int describe(Properties* properties, int memory, ncclNetDeviceType type) {
  *properties = {};
  properties->name = "loopback";
  properties->memory_kinds = memory;
  properties->speed = 10000;
  properties->max_comms = 1 << 16;
  properties->max_receives = properties->max_multi_request = 1;
  properties->device_type = type;
  properties->max_p2p_bytes = properties->max_collective_bytes = size_t(1) << 30;
  return kSuccess;
}

int describe_gin(int, Properties* properties) {
  return describe(properties, kHostMemory | kDeviceMemory,
                  direct ? NCCL_NET_DEVICE_GIN_GDAKI : NCCL_NET_DEVICE_GIN_PROXY);
}

int listen_for_peers(void*, int, void* handle, void** listener) {
  sockaddr_in address{AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
  socklen_t length = sizeof(address);
  const int fd = socket(AF_INET, SOCK_STREAM, 0);
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  require(!bind(fd, generic, length) && !listen(fd, SOMAXCONN) && !getsockname(fd, generic, &length), "listening");
  std::memcpy(handle, &address, sizeof(address));
  *listener = new int(fd);
  return kSuccess;
}

int close_listener(void* listener) {
  close(*static_cast<int*>(listener));
  delete static_cast<int*>(listener);
  return kSuccess;
}

// Each rank calls those before it, and answers those after.
int connect_mesh(void*, void* handles[], int ranks, int rank, void* listener, void** out) {
  auto* comm = new Comm;
  comm->peers.resize(ranks);
  for (int i = 0; i < ranks; ++i) {
    if (i == rank) continue;
    int peer = i, on = 1;
    const int fd = i < rank ? socket(AF_INET, SOCK_STREAM, 0) : accept(*static_cast<int*>(listener), nullptr, nullptr);
    if (i < rank) require(!connect(fd, static_cast<sockaddr*>(handles[i]), sizeof(sockaddr_in)), "connecting");
    require((i < rank ? send(fd, &rank, 4, 0) : recv(fd, &peer, 4, MSG_WAITALL)) == 4, "greeting");
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
    comm->peers.at(peer).socket = fd;
  }
  *out = comm;
  return kSuccess;
}

int close_mesh(void* comm) {
  for (Peer& peer : comm_of(comm).peers) {
    if (peer.socket >= 0) close(peer.socket);
  }
  delete &comm_of(comm);
  return kSuccess;
}

// Direct mode. The memory is never freed, since freeing it would wait for the device.
int create_queues(void* raw, int signals, int, void** context, ncclNetDeviceHandle_v11_t** handle) {
  Comm& comm = comm_of(raw);
  const size_t ranks = comm.peers.size();
  auto* queues = comm.queues = static_cast<ncclGinProxyGpuCtx_t*>(pinned(sizeof(ncclGinProxyGpuCtx_t)));
  queues->nranks = ranks;
  queues->queueSize = 32;
  queues->queues = static_cast<ncclGinProxyGfd_t*>(pinned(ranks * queues->queueSize * sizeof(ncclGinProxyGfd_t)));
  queues->pis = static_cast<uint32_t*>(zeros_on_device(ranks * 4));  // Only kernels use these, with atomics.
  queues->cis = static_cast<uint32_t*>(pinned(ranks * 4));
  queues->signals = static_cast<uint64_t*>(pinned(signals * 8));
  comm.signal_region = comm.add_region(queues->signals, signals * 8, false)->number;
  comm.handle = {NCCL_NET_DEVICE_GIN_PROXY, NCCL_GIN_PROXY_VERSION, queues, 0, 1};
  *context = raw;
  *handle = &comm.handle;
  return kSuccess;
}

int register_region(void* comm, void* base, size_t size, int kind, uint64_t, void** handle, void** device_handle) {
  if (refusing) return kInvalidUsage;
  *handle = *device_handle = comm_of(comm).add_region(base, size, kind == kDeviceMemory);
  return kSuccess;
}

// The delays are this plugin's own invention, so what it has accepted still goes out.
int deregister_region(void* comm, void* region) {
  const std::lock_guard lock(comm_of(comm).mutex);
  comm_of(comm).send_due(Clock::time_point::max());
  static_cast<Region*>(region)->base = nullptr;
  return kSuccess;
}

int put_and_signal(void* comm, uint64_t source_offset, void* source, size_t bytes, uint64_t offset, void* target,
                   uint32_t peer, uint64_t signal_offset, void* signals, uint64_t add, uint32_t op, void** request) {
  const auto number = [](void* region) { return region ? static_cast<Region*>(region)->number : -1; };
  const Header header{offset, bytes, signal_offset, op == kSignalIncrement ? 1 : add, number(target), number(signals)};
  bool* done = new bool(false);
  comm_of(comm).post({int(peer), header, static_cast<Region*>(source), source_offset, 0, done});
  *request = done;
  return kSuccess;
}

int put(void* comm, uint64_t source_offset, void* source, size_t bytes, uint64_t offset, void* target, uint32_t peer,
        void** request) {
  return put_and_signal(comm, source_offset, source, bytes, offset, target, peer, 0, nullptr, 0, 0, request);
}

int test(void* comm, void* request, int* done) {
  const std::lock_guard lock(comm_of(comm).mutex);
  if ((*done = *static_cast<bool*>(request))) delete static_cast<bool*>(request);
  return kSuccess;
}

int progress(void* comm) {
  comm_of(comm).progress(Clock::now());
  return kSuccess;
}

int no_error(void*, bool* error) {
  *error = false;
  return kSuccess;
}

int refuse() { return kInvalidUsage; }

}  // namespace

extern "C" {

NetPlugin ncclNetPlugin_v11 = {
    .name = "loopback",
    .init = init,
    .devices = one_device,
    .properties = [](int, Properties* properties) { return describe(properties, kHostMemory, NCCL_NET_DEVICE_HOST); },
    .listen = refuse,
    .connect = refuse,
    .finalize = succeed,
};

GinPlugin ncclGinPlugin_v11 = {
    .name = "loopback",
    .init = init,
    .devices = one_device,
    .properties = describe_gin,
    .listen = listen_for_peers,
    .connect = connect_mesh,
    .create_context = create_queues,
    .register_region = register_region,
    .deregister_region = deregister_region,
    .destroy_context = succeed,
    .close = close_mesh,
    .close_listener = close_listener,
    .put = put,
    .put_and_signal = put_and_signal,
    .test = test,
    .progress = progress,
    .last_error = no_error,
    .finalize = succeed,
};

// The mode applies to later connections, and the delays to later writes.
void loopback_set_direct(bool on) { direct = on; }

void loopback_set_delay(int least_us, int most_us) { least_delay_us = least_us, most_delay_us = most_us; }

void loopback_hold_signalled(int more_us) { signalled_delay_us = more_us; }

void loopback_refuse_regions(bool on) { refusing = on; }

uint64_t loopback_count(int which) { return counts[which]; }

}  // extern "C"
