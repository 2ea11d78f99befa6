// How an expert's adapters lie once they are packed: rounded to the element type, padded with zeros, and in
// *fragments*. A fragment is the 16 by 16 operand `a` of `mma`, as one Vector for each lane, so a warp reads it in 512
// whole bytes.
#pragma once

#include "gemm/operands.cuh"
#include "ptx/mma.cuh"

namespace ep {

// Word `word` of a lane's share of a fragment has two neighbours of depth, in this line.
EP_INLINE int fragment_line(int lane, int word) { return lane / 4 + word % 2 * 8; }

// A factor that narrows is [slice][step of 16 features]. Its lines are ranks, in an order that leaves each lane two
// neighbours of `low`.
EP_INLINE int narrowing_rank(int slice, int lane, int word) { return slice * kSliceRanks + lane / 4 * 2 + word % 2; }

// A sum does not care for the order of its depth, so a lane has 8 neighbouring features in every two steps, which it
// reads from a row at once.
EP_INLINE int narrowing_feature(int step, int lane, int word) {
  return step / 2 * 32 + lane % 4 * 8 + step % 2 * 4 + word / 2 * 2;
}

// A factor that widens is [tile][slice][16 features of the tile]. Its lines are features, and its ranks are in
// their own order, as `low` has them.
EP_INLINE int widening_rank(int slice, int lane, int word) { return slice * kSliceRanks + lane % 4 * 2 + word / 2 * 8; }

template <class T>
EP_INLINE const Vector* packed_factor(const Pass& pass, int expert, int offset) {
  const bool borrowed = is_borrowed<T>(pass, expert);
  const char* own = borrowed ? pass.spares.adapters + (expert - pass.spares.first) * pass.spares.stride
                             : pass.adapters + expert * pass.adapter_stride;
  return reinterpret_cast<const Vector*>(own + offset);
}

// A task's first row of `low`.
EP_INLINE u16* low_rows(const Pass& pass, const Term& term, const Task& task) {
  return term.low_ring + (i64(task.ring_slot) * pass.window_rows + task.n) * (term.slices * kSliceRanks);
}

}  // namespace ep
