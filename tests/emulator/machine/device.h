// What CUDA builds into the language, for g++. It includes no other header, since each would cost every build.
#pragma once

#define __CUDA_ARCH__ 900
#define __device__
#define __forceinline__ inline
#define __global__
#define __launch_bounds__(...)

namespace emu {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

struct Index {
  u32 x;
};

enum Shuffle { kFrom, kUp, kDown, kXor };

#pragma GCC visibility push(default)
extern Index threadIdx, blockIdx, blockDim, gridDim;

// Ends the launch, which raises with this message, the thread and its place in the source.
[[noreturn, gnu::format(printf, 1, 2)]] void fail(const char* format, ...);

void poll();        // This thread may be waiting for another, so the others run.
void progressed();  // It has done something that another may be waiting for.

void* argument(u32 index, u32 bytes);
char* dynamic_shared();
char* static_shared(const void* key, u32 bytes);
u32 shared_address(const void* pointer);
char* in_shared(u32 address, u32 bytes, u32 alignment);

bool sync_block(u32 barrier, u32 threads, bool vote);  // 0 threads are all that live. Returns whether any voted.
void sync_warp(u32 mask);
u32 ballot(u32 mask, bool vote);
u32 match(u32 mask, u64 value);
u32 reduce(u32 mask, u32 value, u32 (*combine)(u32, u32));
u64 shuffle(u32 mask, u64 value, Shuffle how, u32 by, u32 width);
#pragma GCC visibility pop

template <class T>
T* aligned(u64 address, u32 alignment = sizeof(T)) {
  if (address % alignment) fail("the address %#llx is not a multiple of %u", address, alignment);
  return reinterpret_cast<T*>(address);
}

template <class T>
T shuffle_any(u32 mask, T value, Shuffle how, u32 by, u32 width) {
  u64 bits = 0;
  __builtin_memcpy(&bits, &value, sizeof(T));
  bits = shuffle(mask, bits, how, by, width);
  __builtin_memcpy(&value, &bits, sizeof(T));
  return value;
}

// One load and one store, between which no other thread runs.
template <class T, class Change>
T update(T* address, Change change) {
  const T old = *address, value = change(old);
  *address = value;
  if (value != old) progressed();
  return old;
}

struct Argument {
  u32 index;

  template <class T>
  operator T&() const {
    return *static_cast<T*>(argument(index, sizeof(T)));
  }
};

// Calls a kernel on the launch's arguments.
template <class... Parameters, class... Unpacked>
void call(void (*kernel)(Parameters...), Unpacked... unpacked) {
  if constexpr (sizeof...(Unpacked) == sizeof...(Parameters)) {
    kernel(unpacked...);
  } else {
    call(kernel, unpacked..., Argument{sizeof...(Unpacked)});
  }
}

}  // namespace emu

using emu::blockDim, emu::blockIdx, emu::gridDim, emu::threadIdx;

struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(8) int2 {
  int x, y;
};
struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct alignas(16) int4 {
  int x, y, z, w;
};
struct alignas(16) float4 {
  float x, y, z, w;
};

// clang-format off
template <class A, class B> constexpr auto min(A a, B b) { using T = decltype(a + b); return T(a) < T(b) ? T(a) : T(b); }
template <class A, class B> constexpr auto max(A a, B b) { using T = decltype(a + b); return T(a) > T(b) ? T(a) : T(b); }

extern "C" float fabsf(float) noexcept, fmaf(float, float, float) noexcept;
inline float __fdividef(float a, float b) { return a / b; }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline int __float_as_int(float value) { return __builtin_bit_cast(int, value); }

inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline int __clz(unsigned bits) { return bits ? __builtin_clz(bits) : 32; }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned by) { return (emu::u64(high) << 32 | low) >> by % 32; }
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= unsigned(emu::u8((emu::u64(high) << 32 | low) >> (selectors >> 4 * i & 7) * 8)) << 8 * i;
  return result;
}

template <class T> T __ldg(const T* address) { return *address; }
template <class T, class V> T atomicAdd(T* address, V value) { return emu::update(address, [=](T old) { return old + T(value); }); }
template <class T, class V> T atomicOr(T* address, V value) { return emu::update(address, [=](T old) { return old | T(value); }); }
template <class T, class V> T atomicMin(T* address, V value) { return emu::update(address, [=](T old) { return min(old, T(value)); }); }
template <class T, class V> T atomicMax(T* address, V value) { return emu::update(address, [=](T old) { return max(old, T(value)); }); }
template <class T, class V> T atomicExch(T* address, V value) { return emu::update(address, [=](T) { return T(value); }); }
template <class T, class V, class W> T atomicCAS(T* address, V expected, W value) {
  emu::poll();
  return emu::update(address, [=](T old) { return old == T(expected) ? T(value) : old; });
}

// Memory is sequentially consistent.
inline void __threadfence() {}
inline void __threadfence_system() {}
inline void __nanosleep(unsigned) { emu::poll(); }

inline emu::u64 __cvta_generic_to_shared(const void* pointer) { return emu::shared_address(pointer); }
inline void* __cvta_shared_to_generic(unsigned address) { return emu::in_shared(address, 0, 1); }

inline void __syncthreads() { emu::sync_block(0, 0, false); }
inline int __syncthreads_or(int vote) { return emu::sync_block(0, 0, vote); }
inline int __syncthreads_and(int vote) { return !emu::sync_block(0, 0, !vote); }
inline void __syncwarp(unsigned mask = ~0u) { emu::sync_warp(mask); }
inline unsigned __ballot_sync(unsigned mask, int vote) { return emu::ballot(mask, vote); }
inline int __any_sync(unsigned mask, int vote) { return emu::ballot(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return emu::ballot(mask, !vote) == 0; }
inline unsigned __match_any_sync(unsigned mask, emu::u64 value) { return emu::match(mask, value); }
template <class T> T __reduce_add_sync(unsigned mask, T value) { return emu::reduce(mask, value, [](unsigned a, unsigned b) { return a + b; }); }
template <class T> T __reduce_or_sync(unsigned mask, T value) { return emu::reduce(mask, value, [](unsigned a, unsigned b) { return a | b; }); }
template <class T> T __reduce_min_sync(unsigned mask, T value) { return emu::reduce(mask, value, [](unsigned a, unsigned b) { return T(a) < T(b) ? a : b; }); }
template <class T> T __reduce_max_sync(unsigned mask, T value) { return emu::reduce(mask, value, [](unsigned a, unsigned b) { return T(a) > T(b) ? a : b; }); }
template <class T> T __shfl_sync(unsigned mask, T value, int lane, int width = 32) { return emu::shuffle_any(mask, value, emu::kFrom, lane, width); }
template <class T> T __shfl_up_sync(unsigned mask, T value, int by, int width = 32) { return emu::shuffle_any(mask, value, emu::kUp, by, width); }
template <class T> T __shfl_down_sync(unsigned mask, T value, int by, int width = 32) { return emu::shuffle_any(mask, value, emu::kDown, by, width); }
template <class T> T __shfl_xor_sync(unsigned mask, T value, int bits, int width = 32) { return emu::shuffle_any(mask, value, emu::kXor, bits, width); }
// clang-format on
