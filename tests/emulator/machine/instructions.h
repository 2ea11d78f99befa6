// The PTX instructions. `_translate.py` turns each one in an `asm` statement into a call of the function of its name.
//
// A name is the opcode with underscores, less the modifiers that mean nothing here (ordering, scope, caching).
// The arguments are the operands in order, with vectors and addresses flattened. Destinations are references.
#pragma once

#include "device.h"

namespace emu {

enum Type { bf16, f16, e4m3, e5m2 };

struct Types {
  Type a, b;
};

// One wgmma, as one thread issues it.
struct Wgmma {
  int n;
  Types types;
  float* d;
  bool a_in_registers;
  u32 a_words[4];
  u64 a, b;
  bool accumulates;
  int scale;
  bool a_transposed, b_transposed;
};

#pragma GCC visibility push(default)
float widen(Type type, u32 bits);
u32 narrow(Type type, float value);
void issue(const Wgmma& wgmma);
void multiply_fragments(Type type, float* const (&d)[4], const u32 (&a)[4], const u32 (&b)[2]);
void move_matrices(bool store, bool transposed, u32 address, u32* const (&words)[4]);
void copy_async(u32 target, u64 source, u32 bytes, u32 filled);
void load_tensor(u32 target, u64 map, int x, int y, int z, u32 barrier, u32 blocks);  // no blocks: the target's own
void arrive(u32 barrier, int expected_bytes);

namespace special {
u32 cluster_ctarank(), dynamic_smem_size(), smid();
u64 globaltimer();
inline u32 globaltimer_hi() { return 1; }  // It stands still, so that a stall is reported as the deadlock that it is.
}  // namespace special

namespace ptx {
[[noreturn]] void exit();
void barrier_cluster_arrive(), barrier_cluster_wait();
void mbarrier_init_b64(u32 barrier, u32 arrivals);
void mbarrier_try_wait_parity_b64(bool& done, u32 barrier, u32 parity);
void st_async_mbarrier_complete_tx_bytes_v4_b32(u32 target, u32 a, u32 b, u32 c, u32 d, u32 barrier);
void cp_async_commit_group(), cp_async_wait_group(int pending);
void cp_async_mbarrier_arrive_noinc_b64(u32 barrier);
void cp_async_bulk_global_mbarrier_complete_tx_bytes(u32 target, u64 source, u32 bytes, u32 barrier);
void cp_async_bulk_global_bulk_group(u64 target, u32 source, u32 bytes);
void cp_async_bulk_commit_group(), cp_async_bulk_wait_group_read(int pending), cp_async_bulk_wait_group(int pending);
void wgmma_commit_group(), wgmma_wait_group(int pending);
}  // namespace ptx
#pragma GCC visibility pop

// clang-format off
namespace ptx {

// Registers.
inline void mov_u32(u32& d, u32 a) { d = a; }
inline void mov_u64(u64& d, u64 a) { d = a; }
inline void mov_b32(u32& d, u32 a) { d = a; }
inline void mov_b32(u32& d, u16 low, u16 high) { d = u32(high) << 16 | low; }
inline void mov_b32(u16& low, u16& high, u32 a) { low = a, high = a >> 16; }
inline void mov_b64(u64& d, u32 low, u32 high) { d = u64(high) << 32 | low; }
inline void add_u32(u32& d, u32 a, u32 b) { d = a + b; }
inline void selp_u32(u32& d, u32 a, u32 b, bool first) { d = first ? a : b; }
inline void setp_eq_u32(bool& d, u32 a, u32 b) { d = a == b; }
inline void lop3_b32(u32& d, u32 a, u32 b, u32 c, u32 table) {
  d = 0;
  for (int i = 0; i < 8; ++i) {
    if (table >> i & 1) d |= (i & 4 ? a : ~a) & (i & 2 ? b : ~b) & (i & 1 ? c : ~c);
  }
}
inline void prmt_b32(u32& d, u32 a, u32 b, u32 selectors) {
  d = __byte_perm(a, b, selectors);
  for (int i = 0; i < 4; ++i) {
    if (selectors >> 4 * i & 8) d = (d & ~(0xffu << 8 * i)) | (d >> (8 * i + 7) & 1) * 0xffu << 8 * i;
  }
}

// Floating point.
inline u32 narrow_pair(Type type, float high, float low) { return narrow(type, high) << (type == e4m3 ? 8 : 16) | narrow(type, low); }
inline u32 multiply_pair(Type t, u32 a, u32 b) { return narrow_pair(t, widen(t, a >> 16) * widen(t, b >> 16), widen(t, u16(a)) * widen(t, u16(b))); }
inline float flushed(float a) { return fabsf(a) < 0x1p-126f ? a * 0.f : a; }

inline void cvt_rn_bf16x2_f32(u32& d, float high, float low) { d = narrow_pair(bf16, high, low); }
inline void cvt_rn_f16x2_f32(u32& d, float high, float low) { d = narrow_pair(f16, high, low); }
inline void cvt_rn_satfinite_e4m3x2_f32(u16& d, float high, float low) { d = narrow_pair(e4m3, high, low); }
inline void cvt_rn_f16x2_e4m3x2(u32& d, u16 a) { d = narrow_pair(f16, widen(e4m3, a >> 8), widen(e4m3, u8(a))); }
inline void cvt_f32_f16(float& d, u16 a) { d = widen(f16, a); }
inline void mul_rn_bf16x2(u32& d, u32 a, u32 b) { d = multiply_pair(bf16, a, b); }
inline void mul_rn_f16x2(u32& d, u32 a, u32 b) { d = multiply_pair(f16, a, b); }
inline void min_NaN_f32(float& d, float a, float b) { d = a != a || a < b ? a : b; }
inline void max_NaN_f32(float& d, float a, float b) { d = a != a || a > b ? a : b; }
inline void ex2_approx_ftz_f32(float& d, float a) { d = flushed(__builtin_exp2f(a)); }
inline void rcp_approx_ftz_f32(float& d, float a) { d = flushed(1.f / flushed(a)); }

// Global memory. Only a load with a scope can be part of a wait, and the translation puts a `poll()` before those.
inline void ld_global_u32(u32& d, u64 address) { d = *aligned<u32>(address); }
inline void ld_global_s32(u32& d, u64 address) { d = *aligned<u32>(address); }
inline void ld_global_f32(float& d, u64 address) { d = *aligned<float>(address); }
inline void ld_global_v2_u32(u32& a, u32& b, u64 address) {
  const uint2 v = *aligned<uint2>(address);
  a = v.x, b = v.y;
}
inline void ld_global_v4_u32(u32& a, u32& b, u32& c, u32& d, u64 address) {
  const uint4 v = *aligned<uint4>(address);
  a = v.x, b = v.y, c = v.z, d = v.w;
}
inline void st_global_u32(u64 address, u32 a) { *aligned<u32>(address) = a; }
inline void st_global_s32(u64 address, u32 a) { *aligned<u32>(address) = a; }
inline void st_global_v4_u32(u64 address, u32 a, u32 b, u32 c, u32 d) { *aligned<uint4>(address) = {a, b, c, d}; }
inline void red_global_add_s32(u64 address, u32 a) { atomicAdd(aligned<u32>(address), a); }
inline void red_global_add_f32(u64 address, float a) { atomicAdd(aligned<float>(address), a); }
inline void red_global_add_v4_f32(u64 address, float a, float b, float c, float d, u64) {
  struct alignas(16) Four {
    float value[4];
  };
  float* sums = aligned<Four>(address)->value;
  sums[0] += a, sums[1] += b, sums[2] += c, sums[3] += d;
}

// Barriers and clusters.
inline void elect(bool& elected, u32 mask) { elected = __ffs(ballot(mask, true)) - 1 == threadIdx.x % 32; }
inline void bar(u32 barrier, u32 threads) { sync_block(barrier, threads, false); }
inline void mapa_u32(u32& d, u32 address, u32 block) { d = block << 24 | (address & 0xffffff); }
inline void mbarrier_arrive_b64(u32 barrier) { arrive(barrier, 0); }
inline void mbarrier_arrive_expect_tx_b64(u32 barrier, u32 bytes) { arrive(barrier, bytes); }

// Asynchronous copies.
inline void cp_async_global(u32 target, u64 source, u32 bytes, u32 filled) { copy_async(target, source, bytes, filled); }
inline void cp_async_global(u32 target, u64 source, u32 bytes, bool zeros) { copy_async(target, source, bytes, zeros ? 0 : bytes); }
inline void cp_async_bulk_tensor_3d_global_mbarrier_complete_tx_bytes(u32 target, u64 map, int x, int y, int z, u32 barrier, u64 = 0) {
  load_tensor(target, map, x, y, z, barrier, 0);
}
inline void cp_async_bulk_tensor_3d_global_mbarrier_complete_tx_bytes_multicast_cluster(u32 target, u64 map, int x, int y, int z, u32 barrier, u16 blocks) {
  load_tensor(target, map, x, y, z, barrier, blocks);
}

// Matrices.
inline void ldmatrix_m8n8_x4_b16(u32& a, u32& b, u32& c, u32& d, u32 address) { move_matrices(false, false, address, {&a, &b, &c, &d}); }
inline void ldmatrix_m8n8_x4_trans_b16(u32& a, u32& b, u32& c, u32& d, u32 address) { move_matrices(false, true, address, {&a, &b, &c, &d}); }
inline void stmatrix_m8n8_x4_b16(u32 address, u32 a, u32 b, u32 c, u32 d) { move_matrices(true, false, address, {&a, &b, &c, &d}); }
inline void stmatrix_m8n8_x4_trans_b16(u32 address, u32 a, u32 b, u32 c, u32 d) { move_matrices(true, true, address, {&a, &b, &c, &d}); }

inline void mma(Type type, float& d0, float& d1, float& d2, float& d3, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1, float c0, float c1, float c2, float c3) {
  d0 = c0, d1 = c1, d2 = c2, d3 = c3;
  multiply_fragments(type, {&d0, &d1, &d2, &d3}, {a0, a1, a2, a3}, {b0, b1});
}
template <class... Operands> void mma_m16n8k16_row_col_f32_bf16_bf16_f32(Operands&... operands) { mma(bf16, operands...); }
template <class... Operands> void mma_m16n8k16_row_col_f32_f16_f16_f32(Operands&... operands) { mma(f16, operands...); }

// These two serve every shape and type: those come first, and then the address of the first accumulator.
inline void wgmma(int n, Types types, float* d, u64 a, u64 b, bool adds, int scale_a, int scale_b, bool a_transposed = false, bool b_transposed = false) {
  issue({n, types, d, false, {}, a, b, adds, scale_a * scale_b, a_transposed, b_transposed});
}
inline void wgmma(int n, Types types, float* d, u32 a0, u32 a1, u32 a2, u32 a3, u64 b, bool adds, int scale_a, int scale_b, bool b_transposed = false) {
  issue({n, types, d, true, {a0, a1, a2, a3}, 0, b, adds, scale_a * scale_b, false, b_transposed});
}
inline void wgmma_fence() { sync_warp(~0u); }

}  // namespace ptx
// clang-format on
}  // namespace emu
