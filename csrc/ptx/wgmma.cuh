// Hopper's warpgroup matrix instructions, and their companions.
#pragma once

#include "ptx/element.cuh"

namespace ep {

template <int kRegisters>
EP_INLINE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
EP_INLINE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

EP_INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

EP_INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
EP_INLINE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving a use of `value` across the neighbouring instructions.
EP_INLINE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }

template <int kCount>
EP_INLINE void pin(float (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) pin(values[i]);
}

// ptxas spreads other work between the steps of a wgmma, which holds the later steps up, or moves the wait for them
// ahead of the work that should fill it. But it moves nothing across this loop, which ends at once for a `count` of 0
// or more. Without the sleep, or written in C++, the loop has no such effect.
EP_INLINE void part_schedule(int count) {
  asm volatile("{ .reg .pred p; setp.lt.s32 p, %0, 0; again: @p nanosleep.u32 0; @p bra.uni again; }" ::"r"(count)
               : "memory");
}

// An operand is 128-byte swizzled boxes of 64 lines. The low word of its descriptor holds the address and the 8192
// bytes between boxes; the high word, which never changes, the swizzle and the 1024 bytes between groups of 8 lines.
EP_INLINE u32 describe_operand(u32 address) { return (8192 >> 4) << 16 | (address & 0x3ffff) >> 4; }

constexpr u32 kDescriptorHigh = 1u << 30 | 1024 >> 4;

// The accumulators of an instruction that is N wide.
#define EP_D16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define EP_D32 EP_D16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define EP_D48 EP_D32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define EP_D64 EP_D48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define EP_D80 EP_D64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define EP_D96 EP_D80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define EP_D112 EP_D96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define EP_D128 EP_D112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define EP_D144 EP_D128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define EP_D160 EP_D144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define EP_D176 EP_D160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define EP_D192 EP_D176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define EP_D224 EP_D192 ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111"
#define EP_D256 \
  EP_D224 ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"

#define EP_BIND4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define EP_BIND16(i) EP_BIND4(i), EP_BIND4(i + 4), EP_BIND4(i + 8), EP_BIND4(i + 12)
#define EP_BIND32(i) EP_BIND16(i), EP_BIND16(i + 16)
#define EP_STEP(N)                                                                         \
  "mov.b64 a, {x, %100}; mov.b64 b, {y, %100}; add.u32 x, x, %101; add.u32 y, y, %102;"    \
  "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." EP_ELEMENT "." EP_ELEMENT " {" EP_D##N \
      "}, a, b, 1, 1, 1, %98, %99;"
#define EP_STEPS(steps)                                                                              \
  asm volatile("{ .reg .b64 a, b; .reg .b32 x, y; mov.b32 x, %96; mov.b32 y, %97;" steps "}"         \
               : EP_BIND32(0), EP_BIND32(32), EP_BIND32(64)                                          \
               : "r"(a), "r"(b), "n"(int(kTransposeA)), "n"(int(kTransposeB)), "n"(kDescriptorHigh), \
                 "n"(step_of(kTransposeA)), "n"(step_of(kTransposeB)))
#define EP_WGMMA(N)                                           \
  if constexpr (kN == N && kSteps == 1) EP_STEPS(EP_STEP(N)); \
  if constexpr (kN == N && kSteps == 4) EP_STEPS(EP_STEP(N) EP_STEP(N) EP_STEP(N) EP_STEP(N))

// The widest instruction binds more accumulators, so its other operands have other numbers.
#define EP_WIDEST_STEP                                                                  \
  "mov.b64 a, {x, %132}; mov.b64 b, {y, %132}; add.u32 x, x, %133; add.u32 y, y, %134;" \
  "wgmma.mma_async.sync.aligned.m64n256k16.f32." EP_ELEMENT "." EP_ELEMENT " {" EP_D256 \
  "}, a, b, 1, 1, 1, %130, %131;"

// How far a descriptor moves for 16 of depth, in its units of 16 bytes: 32 bytes of a line or, transposed, 16 lines.
constexpr u32 step_of(bool transposed) { return transposed ? 128 : 2; }

// d[64][kN] += a[64][16 * kSteps] * b[kN][16 * kSteps]. A transposed operand has its 64 or kN dimension contiguous.
// The steps are one statement, since compile time grows with the operands bound.
template <int kN, int kSteps, bool kTransposeA, bool kTransposeB>
EP_INLINE void wgmma(float* d, u32 a, u32 b) {
  static_assert(kSteps == 1 || kSteps == 4);
  static_assert(kN % 16 == 0 && kN >= 16 && (kN <= 192 || (kN == 256 && kSteps == 4)));
  EP_WGMMA(16);
  EP_WGMMA(32);
  EP_WGMMA(48);
  EP_WGMMA(64);
  EP_WGMMA(80);
  EP_WGMMA(96);
  EP_WGMMA(112);
  EP_WGMMA(128);
  EP_WGMMA(144);
  EP_WGMMA(160);
  EP_WGMMA(176);
  EP_WGMMA(192);
  if constexpr (kN == 256) {
    asm volatile("{ .reg .b64 a, b; .reg .b32 x, y; mov.b32 x, %128; mov.b32 y, %129;" EP_WIDEST_STEP EP_WIDEST_STEP
                     EP_WIDEST_STEP EP_WIDEST_STEP "}"
                 : EP_BIND32(0), EP_BIND32(32), EP_BIND32(64), EP_BIND32(96)
                 : "r"(a), "r"(b), "n"(int(kTransposeA)), "n"(int(kTransposeB)), "n"(kDescriptorHigh),
                   "n"(step_of(kTransposeA)), "n"(step_of(kTransposeB)));
  }
}

#define EP_FP8_STEP(add)                                                        \
  "mov.b64 a, {x, %66}; mov.b64 b, {y, %66}; add.u32 x, x, 2; add.u32 y, y, 2;" \
  "wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3 {" EP_D128 "}, a, b, " #add ", 1, 1;"

// d[64][128] = a[64][128] * b[128][128], in FP8.
EP_INLINE void wgmma_fp8(float* d, u32 a, u32 b) {
  asm volatile("{ .reg .b64 a, b; .reg .b32 x, y; mov.b32 x, %64; mov.b32 y, %65;" EP_FP8_STEP(0) EP_FP8_STEP(1)
                   EP_FP8_STEP(1) EP_FP8_STEP(1) "}"
               : EP_BIND32(0), EP_BIND32(32)
               : "r"(a), "r"(b), "n"(kDescriptorHigh));
}

#define EP_PASS4(i) "r"(a[i][0]), "r"(a[i][1]), "r"(a[i][2]), "r"(a[i][3])
#define EP_REGISTER_STEP(N, a)                                                                      \
  "mov.b64 b, {y, %81}; add.u32 y, y, %83;"                                                         \
  "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." EP_ELEMENT "." EP_ELEMENT " {" EP_D##N "}, {" a \
                                                                                           "}, b, 1, 1, 1, %82;"
#define EP_WGMMA_REGISTERS(N)                                                                          \
  if constexpr (kN == N)                                                                               \
  asm volatile("{ .reg .b64 b; .reg .b32 y; mov.b32 y, %80;" EP_REGISTER_STEP(N, "%64, %65, %66, %67") \
                   EP_REGISTER_STEP(N, "%68, %69, %70, %71") EP_REGISTER_STEP(N, "%72, %73, %74, %75") \
                       EP_REGISTER_STEP(N, "%76, %77, %78, %79") "}"                                   \
               : EP_BIND32(0), EP_BIND32(32)                                                           \
               : EP_PASS4(0), EP_PASS4(1), EP_PASS4(2), EP_PASS4(3), "r"(b), "n"(kDescriptorHigh),     \
                 "n"(int(kTransposeB)), "n"(step_of(kTransposeB)))

// d[64][kN] += a[64][64] * b[kN][64], with `a` as this thread's fragments of four steps.
template <int kN, bool kTransposeB = false>
EP_INLINE void wgmma_from_registers(float* d, const u32 (*a)[4], u32 b) {
  static_assert(kN % 16 == 0 && kN >= 16 && kN <= 128);
  EP_WGMMA_REGISTERS(16);
  EP_WGMMA_REGISTERS(32);
  EP_WGMMA_REGISTERS(48);
  EP_WGMMA_REGISTERS(64);
  EP_WGMMA_REGISTERS(80);
  EP_WGMMA_REGISTERS(96);
  EP_WGMMA_REGISTERS(112);
  EP_WGMMA_REGISTERS(128);
}

// d[64][192] += a[64][16] * b[192][16], with `a` as this thread's fragment, and `b` in swizzled lines of 32 bytes.
EP_INLINE void wgmma_one_step(float (&d)[96], const u32 (&a)[4], u32 b) {
  asm volatile("{ .reg .b64 b; mov.b64 b, {%100, %101}; wgmma.mma_async.sync.aligned.m64n192k16.f32." EP_ELEMENT
               "." EP_ELEMENT " {" EP_D192 "}, {%96, %97, %98, %99}, b, 1, 1, 1, 0; }"
               : EP_BIND32(0), EP_BIND32(32), EP_BIND32(64)
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b), "n"(3u << 30 | 256 >> 4));
}

#define EP_FP8_REGISTER_STEP(N, a, add)   \
  "mov.b64 b, {y, %49}; add.u32 y, y, 2;" \
  "wgmma.mma_async.sync.aligned.m64n" #N "k32.f32.e5m2.e4m3 {" EP_D##N "}, {" a "}, b, " #add ", 1, 1;"
#define EP_FP8_REGISTERS(N)                                                                                          \
  if constexpr (kN == N)                                                                                             \
  asm volatile("{ .reg .b64 b; .reg .b32 y; mov.b32 y, %48;" EP_FP8_REGISTER_STEP(N, "%32, %33, %34, %35", 0)        \
                   EP_FP8_REGISTER_STEP(N, "%36, %37, %38, %39", 1) EP_FP8_REGISTER_STEP(N, "%40, %41, %42, %43", 1) \
                       EP_FP8_REGISTER_STEP(N, "%44, %45, %46, %47", 1) "}"                                          \
               : EP_BIND32(0)                                                                                        \
               : EP_PASS4(0), EP_PASS4(1), EP_PASS4(2), EP_PASS4(3), "r"(b), "n"(kDescriptorHigh))

// d[64][kN] = a[64][128] * b[kN][128], with `b` in e4m3, and `a` in e5m2 as this thread's fragments of four steps.
template <int kN>
EP_INLINE void wgmma_fp8_from_registers(float* d, const u32 (*a)[4], u32 b) {
  static_assert(kN % 16 == 0 && kN >= 16 && kN <= 64);
  EP_FP8_REGISTERS(16);
  EP_FP8_REGISTERS(32);
  EP_FP8_REGISTERS(48);
  EP_FP8_REGISTERS(64);
}

// These move four matrices of 8 lines of 16 bytes. Lane l gives the address of line l % 8 of matrix l / 8, and has word
// l % 4 of line l / 4 of each.
EP_INLINE void load_matrices(u32 (&words)[4], u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(address)
               : "memory");
}

EP_INLINE void store_matrices(u32 address, u32 a, u32 b, u32 c, u32 d) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(a), "r"(b),
               "r"(c), "r"(d)
               : "memory");
}

EP_INLINE void store_matrices_transposed(u32 address, u32 a, u32 b, u32 c, u32 d) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(a), "r"(b),
               "r"(c), "r"(d)
               : "memory");
}

}  // namespace ep
