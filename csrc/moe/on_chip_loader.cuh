// The warp that streams both of an expert's matrices through the stages. A cluster's blocks load every other box each.
#pragma once

#include "moe/on_chip.cuh"

namespace ep {

template <class T>
class OnChipLoader {
 public:
  EP_INLINE OnChipLoader(const Context& context, const Pass& pass, const Maps& maps)
      : context_(context), pass_(pass), maps_(maps) {}

  EP_INLINE void load(int expert) {
#pragma unroll
    for (int first = 0; first < T::kBoxes; first += T::kSweepBoxes) {
      const int boxes = T::boxes_from(first, T::kSweepBoxes);
#pragma unroll 1
      for (int depth = 0; depth < kHidden; depth += kBox) {
        fill(expert, boxes * T::kProjections, [&](int i) {
          return box_at(i < boxes ? kGate : kUp, (first + i % boxes) * kBox, depth, T::kGateUpTransposed);
        });
      }
    }
#pragma unroll 1
    for (int feature = 0; feature < kHidden; feature += kTileFeatures) {
#pragma unroll
      for (int first = 0; first < T::kBoxes; first += 2) {
        fill(expert, 2 * T::boxes_from(first, 2),
             [&](int i) { return box_at(kDown, feature + i % 2 * kBox, (first + i / 2) * kBox, T::kDownTransposed); });
      }
    }
  }

 private:
  static EP_INLINE Box box_at(int map, int feature, int depth, bool transposed) {
    return transposed ? Box{map, feature, depth} : Box{map, depth, feature};
  }

  // The next stage, whose i-th box is `locate(i)`.
  template <class Locate>
  EP_INLINE void fill(int expert, int boxes, Locate locate) {
    mbarrier_wait(context_, stage_.empty(), stage_.parity ^ 1);
    ++issued_;
    if (elect()) {
      mbarrier_expect(stage_.full(), boxes * kBoxBytes);
#pragma unroll
      for (int i = 0; i < boxes; ++i) {
        if ((i & pass_.cluster_blocks - 1) != block_in_cluster()) continue;
        const Box box = locate(i);
        tensor_load_shared(stage_.a() + i * kBoxBytes, maps_.map[box.map], box.column, box.line, expert, stage_.full(),
                           pass_.cluster_blocks);
      }
      *const_cast<volatile int*>(&control<T>().issued) = issued_;
    }
    stage_.advance();
  }

  const Context& context_;
  const Pass& pass_;
  const Maps& maps_;
  Stage<T> stage_ = {0, 0};
  u32 issued_ = 0;
};

}  // namespace ep
