// Version 11 of NCCL's binary interface to network plugins, which its wheel does not declare.
// Only the order and the sizes matter. Trailing arguments that the plugin ignores are left out.
#pragma once

#include <cstddef>
#include <cstdint>

#include "nccl_device/net_device.h"

constexpr int kSuccess = 0, kInvalidUsage = 5;
constexpr int kHostMemory = 1, kDeviceMemory = 2;
constexpr uint32_t kSignalIncrement = 1;

struct Properties {
  const char *name, *pci_path;
  uint64_t guid;
  int memory_kinds, global_registration, force_flush, speed, port;
  float latency;
  int max_comms, max_receives;
  ncclNetDeviceType device_type;
  int device_version, merged_count, merged[4];
  size_t max_p2p_bytes, max_collective_bytes;
  int max_multi_request;
};

struct NetPlugin {
  const char* name;
  int (*init)(void** context);
  int (*devices)(int* count);
  int (*properties)(int device, Properties*);
  int (*listen)();
  int (*connect)();
  void* unused[14];  // from accepting a connection to merging devices
  int (*finalize)(void* context);
  void* set_attributes;
};

struct GinPlugin {
  const char* name;
  int (*init)(void** context);
  int (*devices)(int* count);
  int (*properties)(int device, Properties*);
  int (*listen)(void* context, int device, void* handle, void** listener);
  int (*connect)(void* context, void* handles[], int ranks, int rank, void* listener, void** comm);
  int (*create_context)(void* comm, int signals, int counters, void** context, ncclNetDeviceHandle_v11_t**);
  int (*register_region)(void* comm, void* base, size_t size, int kind, uint64_t flags, void** handle, void** device);
  void* register_dma_buffer;
  int (*deregister_region)(void* comm, void* handle);
  int (*destroy_context)(void* context);
  int (*close)(void* comm);
  int (*close_listener)(void* listener);
  int (*put)(void* comm, uint64_t source_offset, void* source, size_t bytes, uint64_t offset, void* target,
             uint32_t peer, void** request);
  int (*put_and_signal)(void* comm, uint64_t source_offset, void* source, size_t bytes, uint64_t offset, void* target,
                        uint32_t peer, uint64_t signal_offset, void* signals, uint64_t add, uint32_t op,
                        void** request);
  int (*test)(void* comm, void* request, int* done);
  int (*progress)(void* comm);
  int (*last_error)(void* context, bool* error);
  int (*finalize)(void* context);
};
