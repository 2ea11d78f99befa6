// Shared-memory barriers, clusters and the bulk copy engine. A `u32` address is one in shared memory.
#pragma once

#include "ptx/memory.cuh"

namespace ep {

struct alignas(64) TensorMap {
  char opaque[128];
};

EP_INLINE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// True in one lane of a converged warp.
EP_INLINE bool elect() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

EP_INLINE void sync_threads(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

EP_INLINE int block_in_cluster() {
  int block;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(block));
  return block;
}

EP_INLINE void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// The same address in another block of the cluster.
EP_INLINE u32 in_block(u32 address, int block) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(block));
  return address;
}

// Stores 16 bytes, and counts them on that block's `barrier` with a release. Unlike an arrival's, it costs no fence.
EP_INLINE void send_in_cluster(u32 address, u32 barrier, int a, int b, int c, int d) {
  asm volatile(
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%2, %3, %4, %5}, [%1];" ::"r"(address),
      "r"(barrier), "r"(a), "r"(b), "r"(c), "r"(d)
      : "memory");
}

EP_INLINE void mbarrier_init(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// Shows new barriers to the copy engine and, after the next sync, to the cluster.
EP_INLINE void fence_mbarrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;" ::: "memory");
}

EP_INLINE void mbarrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Publishes no writes, so it costs no fence.
EP_INLINE void mbarrier_arrive_in_cluster(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}

EP_INLINE void mbarrier_expect_in_cluster(u32 barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

EP_INLINE void mbarrier_expect(u32 barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

template <bool kAcquireCluster>
EP_INLINE bool mbarrier_try(u32 barrier, u32 parity) {
  u32 done;
  if constexpr (kAcquireCluster) {
    asm volatile(
        "{ .reg .pred p; mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
        : "=r"(done)
        : "r"(barrier), "r"(parity)
        : "memory");
  } else {
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(done)
                 : "r"(barrier), "r"(parity)
                 : "memory");
  }
  return done;
}

// Orders this thread's ordinary accesses to global memory against the copy engine's.
EP_INLINE void fence_global_proxy() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

// The same for shared memory, which the tensor cores also read through that proxy.
EP_INLINE void fence_shared_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// A kernel may be launched before the one ahead of it in its op has ended. This waits for that, and for its writes.
EP_INLINE void await_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

EP_INLINE void let_next_kernel_launch() { asm volatile("griddepcontrol.launch_dependents;"); }

// From sm_120 on, a bulk copy that may target another block of the cluster becomes a system call.
#if __CUDA_ARCH__ >= 1200
#define EP_OWN_SHARED "shared::cta"
#else
#define EP_OWN_SHARED "shared::cluster"
#endif

EP_INLINE void bulk_load(u32 target, const void* source, int bytes, u32 barrier) {
  asm volatile("cp.async.bulk." EP_OWN_SHARED
               ".global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(target),
               "l"(source), "r"(bytes), "r"(barrier)
               : "memory");
}

EP_INLINE void bulk_store(void* target, u32 source, int bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2; cp.async.bulk.commit_group;" ::"l"(target),
               "r"(source), "r"(bytes)
               : "memory");
}

// Copies the first `bytes` of a word, from 0 to 4, and zeroes the rest. A miss in L2 brings its neighbours too.
EP_INLINE void copy_word(u32 target, const void* source, int bytes) {
  asm volatile("cp.async.ca.shared.global.L2::256B [%0], [%1], 4, %2;" ::"r"(target), "l"(source), "r"(bytes)
               : "memory");
}

// Copies 16 bytes, or writes zeros.
EP_INLINE void copy_piece(u32 target, const void* source, bool valid) {
  asm volatile(
      "{ .reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global.L2::256B [%0], [%1], 16, p; }" ::"r"(target),
      "l"(source), "r"(u32(valid))
      : "memory");
}

// Arrives once this thread's words and pieces have landed.
EP_INLINE void mbarrier_arrive_after_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// This thread's bulk stores have read their source.
EP_INLINE void bulk_wait_read() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// This thread's bulk stores are written.
EP_INLINE void bulk_wait() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

// Elements outside the tensor arrive as zeros.
EP_INLINE void tensor_load(u32 target, const TensorMap& map, int x, int y, int z, u32 barrier, Eviction eviction) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(target),
      "l"(&map), "r"(x), "r"(y), "r"(z), "r"(barrier), "l"(u64(eviction))
      : "memory");
}

// The same, into every block of a cluster of one or two.
EP_INLINE void tensor_load_shared(u32 target, const TensorMap& map, int x, int y, int z, u32 barrier, int blocks) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(target),
      "l"(&map), "r"(x), "r"(y), "r"(z), "r"(barrier), "h"(u16(2 * blocks - 1))
      : "memory");
}

}  // namespace ep
