// Stands in for `csrc/ptx/`, so that the portable kernels run on a CPU. It follows the PTX manual's fragment layouts.
//
// Threads are coroutines. A warp runs alone until its next `__syncthreads`, and a copy spoils its target at once but
// lands only when it is awaited. So a missing barrier or wait gives wrong values.
#include <math.h>
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include "layout/params.cuh"

#define __global__
#define __grid_constant__
#define __launch_bounds__(...)

namespace ep {

struct alignas(16) Vector {
  u32 word[4];
};

struct Copy {
  u32 target;
  const void* source;
  int bytes, filled, batch;
};

enum Stop { kNew, kAtWarpOp, kAtBarrier, kDone };

struct Thread {
  jmp_buf place;
  Stop stop;
  int turn, batches, issued, landed;
  Copy copies[256];
  char stack[32768];
};

static struct {
  u32 x;
} threadIdx, blockIdx, gridDim;
static Thread threads[256];
static jmp_buf scheduler;
static char* shared_memory;
static u32 shared_bytes;

inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline int __ffs(u32 bits) { return __builtin_ffs(bits); }
inline float __uint_as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
inline int lane_id() { return threadIdx.x % 32; }

[[gnu::noinline]] inline void stop(Stop why) {
  threads[threadIdx.x].stop = why;
  if (!_setjmp(threads[threadIdx.x].place)) _longjmp(scheduler, 1);
}

inline void __syncthreads() { stop(kAtBarrier); }

// Every lane's `value`.
template <class T>
const T* exchange(const T& value) {
  static T slots[2][32];
  T* all = slots[threads[threadIdx.x].turn ^= 1];
  all[lane_id()] = value;
  stop(kAtWarpOp);
  return all;
}

template <class T>
T __shfl_sync(u32, T value, int lane) {
  return exchange(value)[lane];
}

inline float __shfl_xor_sync(u32, float value, int mask) { return exchange(value)[lane_id() ^ mask]; }

inline u32 __ballot_sync(u32, bool vote) {
  const bool* votes = exchange(vote);
  u32 bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= u32(votes[lane]) << lane;
  return bits;
}

// Elements are bfloat16.
inline float widen(u16 element) { return __uint_as_float(u32(element) << 16); }
inline float element(const Vector& v, int i) { return widen(v.word[i / 2] >> i % 2 * 16); }

inline u32 narrow(float value) {
  const u32 bits = __builtin_bit_cast(u32, value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline u32 pack(float low, float high) { return narrow(low) | narrow(high) << 16; }

inline Vector pack(const float (&v)[8]) {
  Vector packed;
  for (int i = 0; i < 4; ++i) packed.word[i] = pack(v[2 * i], v[2 * i + 1]);
  return packed;
}

template <class T>
T* aligned(T* address, int bytes) {
  if (u64(address) % bytes) abort();
  return address;
}

inline float load(const Scalars& s, i64 i) { return s.wide ? ((float*)s.data)[i] : widen(((u16*)s.data)[i]); }
inline Vector load_streaming(const void* address) { return *(const Vector*)aligned(address, 16); }
inline void store(void* address, const Vector& v) { *(Vector*)aligned(address, 16) = v; }
inline float at_most(float value, float limit) { return value > limit ? limit : value; }
inline float at_least(float value, float limit) { return value < limit ? limit : value; }
inline float sigmoid(float z) { return 1 / (1 + expf(-z)); }

// A sign, an exponent and a mantissa.
inline float minifloat(u32 code, int exponent_bits, int mantissa_bits) {
  const int exponent = code >> mantissa_bits & ((1 << exponent_bits) - 1), one = 1 << mantissa_bits;
  const float size = ldexpf(code % one + (exponent ? one : 0), max(exponent, 1) + 1 - (1 << (exponent_bits - 1)));
  return (code >> (exponent_bits + mantissa_bits) & 1 ? -size : size) / one;
}

inline Vector expand_fp8(u32 low, u32 high, float scale) {
  float values[8];
  for (int i = 0; i < 8; ++i) values[i] = minifloat((i < 4 ? low : high) >> i % 4 * 8, 4, 3) * scale;
  return pack(values);
}

inline Vector expand_fp4(u32 nibbles, u32 exponent) {
  float values[8];
  for (int i = 0; i < 8; ++i) values[i] = ldexpf(minifloat(nibbles >> 4 * i, 2, 1), int(exponent) - 127);
  return pack(values);
}

struct Fp8Scale {
  float value = 1e-30f;

  explicit Fp8Scale(const float (&values)[8]) {
    for (float each : values) value = fmaxf(value, fabsf(each));
    for (int distance = 8; distance > 0; distance /= 2) value = fmaxf(value, __shfl_xor_sync(0, value, distance));
    value /= 448;
  }

  u16 quantize(float low, float high) const { return nearest(low / value) | nearest(high / value) << 8; }

  static int nearest(float scaled) {
    int code = 0;
    while (code < 126 && minifloat(code, 4, 3) + minifloat(code + 1, 4, 3) < 2 * fabsf(scaled)) ++code;
    return code | (scaled < 0) << 7;
  }
};

inline char* dynamic_shared() { return shared_memory; }
inline u32 shared_address(const void* pointer) { return (const char*)pointer - shared_memory; }

inline char* in_shared(u32 address, int bytes) {
  if (address + bytes > shared_bytes) abort();
  return aligned(shared_memory + address, bytes);
}

inline void start_copy(u32 target, const void* source, int bytes, int filled) {
  Thread& own = threads[threadIdx.x];
  memset(in_shared(target, bytes), 0xff, bytes);
  own.copies[own.issued++ % 256] = {target, aligned(source, bytes), bytes, filled, own.batches};
}

inline void copy_piece(u32 target, const void* source, bool valid) { start_copy(target, source, 16, 16 * valid); }
inline void copy_word(u32 target, const void* source, int bytes) { start_copy(target, source, 4, bytes); }
inline void commit_copies() { ++threads[threadIdx.x].batches; }

template <int kPending>
void await_copies() {
  for (Thread& own = threads[threadIdx.x]; own.landed < own.issued; ++own.landed) {
    const Copy& copy = own.copies[own.landed % 256];
    if (copy.batch >= own.batches - kPending) return;
    memcpy(memset(shared_memory + copy.target, 0, copy.bytes), copy.source, copy.filled);
  }
}

template <bool kTransposed = false>
void load_matrices(u32 (&words)[4], u32 address) {
  const u32* lines = exchange(address);
  for (int i = 0; i < 8; ++i) {
    const int along = lane_id() % 4 * 2 + i % 2, across = lane_id() / 4;
    const u16* line = (const u16*)in_shared(lines[i / 2 * 8 + (kTransposed ? along : across)], 16);
    const u32 value = line[kTransposed ? across : along];
    words[i / 2] = i % 2 ? words[i / 2] | value << 16 : value;
  }
}

inline void load_matrices_transposed(u32 (&words)[4], u32 address) { load_matrices<true>(words, address); }

struct Fragments {
  Vector a, b;
};

inline void mma(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  const Fragments* all = exchange(Fragments{{{a[0], a[1], a[2], a[3]}}, {{b0, b1}}});
  for (int i = 0; i < 4; ++i) {
    const int column = lane_id() % 4 * 2 + i % 2;
    for (int k = 0; k < 16; ++k) {
      d[i] += element(all[lane_id() / 4 * 4 + k % 8 / 2].a, k / 8 * 4 + i / 2 * 2 + k % 2) *
              element(all[column * 4 + k % 8 / 2].b, k / 8 * 2 + k % 2);
    }
  }
}

static void (*kernel)(const void*);
static const void* arguments;

[[gnu::noinline]] inline Stop resume(int thread) {
  Thread& own = threads[threadIdx.x = thread];
  if (_setjmp(scheduler)) return own.stop;
  if (own.stop != kNew) _longjmp(own.place, 1);
  static ucontext_t start;
  getcontext(&start);
  start.uc_stack = {.ss_sp = own.stack, .ss_size = sizeof(own.stack)};
  makecontext(&start, [] { kernel(arguments), stop(kDone); }, 0);
  setcontext(&start);
  abort();
}

template <class Params>
void launch(void (*entry)(Params), int blocks, int count, int shared, const void* params) {
  static void (*typed)(Params);
  typed = entry, arguments = params, kernel = [](const void* p) { typed(*(const Params*)p); };
  shared_memory = (char*)aligned_alloc(128, (shared_bytes = shared) + 128), gridDim.x = blocks;
  for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) {
    memset(shared_memory, 0xff, shared);
    for (Thread& each : threads) each.stop = kNew, each.turn = each.batches = each.issued = each.landed = 0;
    while (threads[0].stop != kDone) {
      for (int warp = 0; warp < count; warp += 32) {
        do {
          for (int lane = 0; lane < 32; ++lane) {
            if (resume(warp + lane) != threads[warp].stop) abort();  // The lanes have diverged.
          }
        } while (threads[warp].stop == kAtWarpOp);
        if (threads[warp].stop != threads[0].stop) abort();
      }
    }
  }
  free(shared_memory);
}

}  // namespace ep

#define EXPORT(name)                                                                    \
  extern "C" void run_##name(int blocks, int threads, int shared, const void* params) { \
    ep::launch(ep::name, blocks, threads, shared, params);                              \
  }
