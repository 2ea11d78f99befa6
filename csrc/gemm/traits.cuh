// What tells one variant of the GEMM pipeline from another. Each kernel chooses its own, and passes it on as `T`.
//
// A GEMM multiplies an expert's matrix by routed rows. Its depth is the dimension that it sums over.
#pragma once

#include "layout/params.cuh"
#include "ptx/memory.cuh"

namespace ep {

constexpr int kLineBytes = kBox * 2;
constexpr int kBoxBytes = kBox * kLineBytes;

// A kernel derives its choices from these and from `FusedLayer`, which has the host's.
struct Defaults {
  // A tile of a matrix has two parts. As a rule one warpgroup multiplies both, and the two warpgroups take turns by
  // task. If they cooperate instead, they share every task, and its parts and stages are twice the size.
  static constexpr bool kCooperative = false;

  // No rows are pulled into rings: the GEMMs read them where they are, each `kGatheredColumns` long.
  static constexpr bool kGathers = false;
  static constexpr int kGatheredColumns = 0;

  // Of one value, as TMA loads it.
  static constexpr int kMatrixBits = 16;
  static constexpr int kRowBits = 16;

  // An `Expander<T, Locate>` widens each stage's matrix to 16 bits, in place, before the tensor cores read it.
  static constexpr bool kExpands = false;

  // What a stage holds beside its operands. If anything, every lane of the loader copies some of it.
  static constexpr bool kHasExtras = false;
  struct Extras {};

  // Stores the eight values of a ring's `row` from `feature` on, where the main loop expects them.
  static EP_INLINE void store_piece(u16* row, int feature, const Vector& piece) { store(row + feature, piece); }
};

// The choices, and the sizes that follow. A stage is two parts of a matrix, then the rows, in slabs one line deep.
template <class Choices>
struct Traits : Choices {
  static constexpr int kWarpgroupsPerTask = Choices::kCooperative ? 2 : 1;
  static constexpr int kPart = kWarpgroupsPerTask * kBox;                             // lines of a matrix
  static constexpr int kRows = Choices::kCooperative ? kCooperativeRows : kTileRows;  // routed rows, at most
  static constexpr int kStageDepth = kWarpgroupsPerTask * kBox;                       // values

  static constexpr int kPackedBytes = kPart * kStageDepth * Choices::kMatrixBits / 8;  // of a part, as it is loaded
  static constexpr int kPartBytes = Choices::kExpands ? kBoxBytes : kPackedBytes;
  static constexpr int kRowSlabs = kStageDepth * Choices::kRowBits / 8 / kLineBytes;
  static constexpr int kSlabBytes = kRows * kLineBytes;
  static constexpr int kStageBytes = 2 * kPartBytes + kRowSlabs * kSlabBytes;
};

}  // namespace ep
