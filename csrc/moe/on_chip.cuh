// The traits of the forward that keeps its activations on chip, and the order of a task's stages.
//
// Here rows are the M of wgmma, so that the sums of GEMM 1 lie in the registers as GEMM 2 takes them. Each warpgroup
// has 64 rows, and all warpgroups of a cluster share each stage's matrix, which is up to four boxes.
#pragma once

#include "moe/steps.cuh"

namespace ep {

struct OnChip : FusedLayer, Defaults {
  static constexpr bool kGathers = true;
  static constexpr int kWarpgroupsPerTask = 2;
  static constexpr int kRows = kCooperativeRows;
  static constexpr int kStageDepth = kBox;
  static constexpr int kPartBytes = 2 * kBoxBytes;
  static constexpr int kStageBytes = 2 * kPartBytes + kRows * kLineBytes;

  static constexpr int kBoxes = EP_CEIL_DIV(kIntermediate, kBox);  // of a row's activations
  static_assert(kBoxes <= 4 && kHidden % kBox == 0 && !kInterleaved);

  // GEMM 1 runs in *sweeps* over H. A sweep's stages hold the gates of so many boxes of activations, then their ups.
  static constexpr int kSweepBoxes = 4 / kProjections;
  static constexpr int kSweeps = EP_CEIL_DIV(kBoxes, kSweepBoxes);

  // GEMM 2 runs over I for one tile of H after another. A stage is two boxes deep, and each has both halves of the
  // tile.
  static constexpr int kTiles = EP_CEIL_DIV(kHidden, kTileFeatures);
  static constexpr int kTileStages = EP_CEIL_DIV(kBoxes, 2);

  static constexpr int kDownStages = kTiles * kTileStages;
  static constexpr int kTaskStages = kSweeps * kHidden / kBox + kDownStages;

  // How many boxes of activations there are from `first` on, up to `most`.
  static constexpr EP_INLINE int boxes_from(int first, int most) {
    return kBoxes - first < most ? kBoxes - first : most;
  }
};

}  // namespace ep
