// The thread that fills the stages by TMA.
#pragma once

#include "gemm/shared.cuh"

namespace ep {

// Where a stage's operands are. Each tensor map is (contiguous, strided, expert or ring slot).
struct Boxes {
  int a_map[2];  // per half of the tile
  int a_m[2];
  int a_k;
  int b_map;
  int b_k;
};

class Loader {
 public:
  EP_INLINE Loader(const Context& context, const Maps& maps, int blocks)
      : context_(context), maps_(maps), blocks_(blocks) {}

  // Loads every stage of `task`; `boxes(i)` locates the i-th.
  template <Layout kLayout, class Locate>
  EP_INLINE void load(const Task& task, Locate boxes) {
    constexpr int kLines = kLayout == kTransposedBoth ? kBox : kRowBox;
    const int b_boxes = EP_CEIL_DIV(task.width, kLines), depth = task.depth;
    const int a_z = kLayout == kTransposedBoth ? task.ring_slot : task.expert;
    for (int i = 0; i < depth; ++i) {
      const Boxes at = boxes(i);
      mbarrier_wait(context_, stage_.empty(), stage_.parity ^ 1);
      mbarrier_expect(stage_.full(), 2 * kBoxBytes + b_boxes * kLines * kLineBytes);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int x = kLayout == kPlain ? at.a_k : at.a_m[half], y = kLayout == kPlain ? at.a_m[half] : at.a_k;
        tensor_load(stage_.a() + half * kBoxBytes, maps_.map[at.a_map[half]], x, y, a_z, stage_.full());
      }
#pragma unroll 1
      for (int box = block_in_cluster(); box < b_boxes; box += blocks_) {
        const int n = task.n + box * kLines;
        const int x = kLayout == kTransposedBoth ? n : at.b_k, y = kLayout == kTransposedBoth ? at.b_k : n;
        const u32 target = stage_.b() + box * kLines * kLineBytes;
        if (blocks_ == 2) {
          tensor_load_pair(target, maps_.map[at.b_map], x, y, task.ring_slot, stage_.full());
        } else {
          tensor_load(target, maps_.map[at.b_map], x, y, task.ring_slot, stage_.full());
        }
      }
      stage_.advance();
      *const_cast<volatile int*>(&control().issued) = ++issued_;
    }
  }

  // The usual case: kTileFeatures rows of one weight, by the rows of one ring.
  template <Layout kLayout>
  EP_INLINE void load(const Task& task, int weight, int ring) {
    const int m = task.m * kTileFeatures;
    load<kLayout>(task, [&](int i) { return Boxes{{weight, weight}, {m, m + kBox}, i * kBox, ring, i * kBox}; });
  }

 private:
  const Context& context_;
  const Maps& maps_;
  int blocks_;
  Stage stage_ = {0, 0};
  int issued_ = 0;
};

}  // namespace ep
