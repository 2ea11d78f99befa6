// Global memory with stated ordering, clocks and special registers.
#pragma once

#include "layout/types.cuh"

namespace ep {

struct alignas(16) Vector {
  u32 word[4];
};

// What L2 does with a line that it has loaded: the values that `createpolicy` gives.
enum Eviction : u64 { kEvictNormally = 0x1000000000000000, kEvictFirst = 0x12f0000000000000 };

EP_INLINE u32 load_acquire_system(const u32* address) {
  u32 value;
  asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
  return value;
}

EP_INLINE void store_release_system(void* address, u32 value) {
  asm volatile("st.release.sys.global.u32 [%0], %1;" ::"l"(address), "r"(value) : "memory");
}

EP_INLINE void store_relaxed_system(u32* address, u32 value) {
  asm volatile("st.relaxed.sys.global.u32 [%0], %1;" ::"l"(address), "r"(value) : "memory");
}

EP_INLINE int load_acquire(const int* address) {
  int value;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
  return value;
}

EP_INLINE int load_relaxed(const int* address) {
  int value;
  asm volatile("ld.relaxed.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
  return value;
}

EP_INLINE void store_release(int* address, int value) {
  asm volatile("st.release.gpu.global.u32 [%0], %1;" ::"l"(address), "r"(value) : "memory");
}

EP_INLINE void count_release(int* counter) {
  asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(counter) : "memory");
}

EP_INLINE void count_relaxed(int* counter) {
  asm volatile("red.relaxed.gpu.global.add.s32 [%0], 1;" ::"l"(counter) : "memory");
}

// Nothing comes back, so it does not wait for the old value.
EP_INLINE void add_to(float* sum, float value) {
  asm volatile("red.relaxed.gpu.global.add.f32 [%0], %1;" ::"l"(sum), "f"(value));
}

// The sums are first out of L2.
EP_INLINE void add_four_to(float* sums, const float* values) {
  asm volatile("red.relaxed.gpu.global.add.L2::cache_hint.v4.f32 [%0], {%1, %2, %3, %4}, %5;" ::"l"(sums),
               "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]), "l"(u64(kEvictFirst)));
}

// Past L1, which is not coherent: for data that another SM wrote during this kernel.
EP_INLINE Vector load_shared_by_sms(const void* address) {
  Vector v;
  asm volatile("ld.global.cg.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.word[0]), "=r"(v.word[1]), "=r"(v.word[2]), "=r"(v.word[3])
               : "l"(address)
               : "memory");
  return v;
}

EP_INLINE float load_float_shared_by_sms(const float* address) {
  float value;
  asm volatile("ld.global.cg.f32 %0, [%1];" : "=f"(value) : "l"(address) : "memory");
  return value;
}

// For data that is read once.
EP_INLINE Vector load_streaming(const void* address) {
  Vector v;
  asm volatile("ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.word[0]), "=r"(v.word[1]), "=r"(v.word[2]), "=r"(v.word[3])
               : "l"(address));
  return v;
}

EP_INLINE void store(void* address, const Vector& v) {
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(v.word[0]), "r"(v.word[1]),
               "r"(v.word[2]), "r"(v.word[3]));
}

template <int kOffset>
EP_INLINE void store_at(void* address, int value) {
  asm volatile("st.global.s32 [%0 + %1], %2;" ::"l"(address), "n"(kOffset), "r"(value) : "memory");
}

// For data that this kernel never reads: first out of L2, which leaves the operands there.
EP_INLINE void store_streaming(void* address, const Vector& v) {
  asm volatile("st.global.cs.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(v.word[0]), "r"(v.word[1]),
               "r"(v.word[2]), "r"(v.word[3]));
}

EP_INLINE void prefetch_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

EP_INLINE i64 nanoseconds() {
  i64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// Ticks every 4.3 s.
EP_INLINE u32 coarse_clock() {
  u32 now;
  asm volatile("mov.u32 %0, %%globaltimer_hi;" : "=r"(now));
  return now;
}

EP_INLINE int sm_id() {
  int id;
  asm volatile("mov.u32 %0, %%smid;" : "=r"(id));
  return id;
}

EP_INLINE int dynamic_shared_bytes() {
  int bytes;
  asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(bytes));
  return bytes;
}

EP_INLINE int lane_id() { return threadIdx.x % 32; }

// Tells the compiler that all lanes agree.
EP_INLINE int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

EP_INLINE int warp_id() { return uniform(threadIdx.x / 32); }

EP_INLINE void exit_thread() { asm volatile("exit;"); }

}  // namespace ep
