// The matrix instruction of one warp, which every GPU from Ampere on has, and its companions.
#pragma once

#include "ptx/async.cuh"
#include "ptx/wgmma.cuh"

namespace ep {

// d[16][8] += a[16][16] * b[8][16]. Lane l has columns 2 * (l % 4) and the next, of line l / 4, of each 8 by 8 matrix.
// Those of `d` are its upper and lower one, those of `a` go down and then across, and those of `b` across.
EP_INLINE void mma(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." EP_ELEMENT "." EP_ELEMENT
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// As `load_matrices`, with each matrix transposed.
EP_INLINE void load_matrices_transposed(u32 (&words)[4], u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(address)
               : "memory");
}

// Makes one batch of this thread's words and pieces since the last.
EP_INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// All but this thread's latest `kPending` batches have landed.
template <int kPending>
EP_INLINE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

EP_INLINE char* dynamic_shared() {
  extern __shared__ __align__(128) char dynamic_memory[];
  return dynamic_memory;
}

}  // namespace ep
