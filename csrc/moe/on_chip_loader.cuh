// The warp that streams both of an expert's matrices through the stages. A cluster's blocks load every other box each.
#pragma once

#include "moe/on_chip.cuh"

namespace ep {

template <class T>
class OnChipLoader {
 public:
  EP_INLINE OnChipLoader(const Context& context, const Pass& pass, const Maps& maps)
      : loader_(context, pass, maps), pass_(pass) {}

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
    loader_.fill(1, boxes * kBoxBytes, [&](const Stage<T>& stage, int, const Maps& maps) {
#pragma unroll
      for (int i = 0; i < boxes; ++i) {
        if ((i & pass_.cluster_blocks - 1) != block_in_cluster()) continue;
        const Box box = locate(i);
        tensor_load_shared(stage.a() + i * kBoxBytes, maps.map[box.map], box.column, box.line, expert, stage.full(),
                           pass_.cluster_blocks);
      }
    });
  }

  Loader<T> loader_;
  const Pass& pass_;
};

}  // namespace ep
