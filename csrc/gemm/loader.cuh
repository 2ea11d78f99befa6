// The warp that fills the stages by TMA.
//
// It has to issue a stage faster than the tensor cores use one, and beside them a branch or a load of a constant costs
// it tens of cycles. So whatever a task's stages have in common is worked out once, and rows come in few boxes.
#pragma once

#include "gemm/operands.cuh"

namespace ep {

template <class T>
class Loader {
 public:
  EP_INLINE Loader(const Context& context, const Pass& pass, const Maps& maps)
      : context_(context), pass_(pass), maps_(maps) {}

  // `more(stage, i)`, in all lanes, may add `more_bytes` of its own to the i-th stage.
  template <class More>
  EP_INLINE void load(const Task& task, const Operands<T>& operands, int more_bytes, More more) {
    const bool deep = operands.layout == kTransposedBoth;
    const bool has_a = !is_gathered<T>(operands.a_map[0]), has_b = !is_gathered<T>(operands.b_map);
    const int a_bytes = deep ? has_a * kBoxBytes : T::kPackedBytes, a_offset = T::kExpands && !deep ? kBoxBytes : 0;
    const bool spare = !deep && is_borrowed<T>(pass_, task.expert);
    const int a_z = deep ? task.ring_slot : task.expert - (spare ? pass_.spares.first : 0);
    const TensorMap* a_maps = maps_.map + (spare ? kSpareGate : kGate);
    const int lines = deep ? kBox : pass_.row_box, stride = pass_.cluster_blocks * lines;
    const int b_lines = uniform(has_b * EP_CEIL_DIV(u32(deep ? task.width : task.rows), u32(lines)) * lines);
    const int bytes = 2 * a_bytes + T::kRowSlabs * b_lines * kLineBytes + more_bytes;
    const int first_line = block_in_cluster() * lines;
    const Eviction eviction = pass_.read_once && !deep ? kEvictFirst : kEvictNormally;
#pragma unroll 1
    for (int i = 0; i < task.stages; ++i) {
      mbarrier_wait(context_, stage_.empty(), stage_.parity ^ 1);
      if (elect()) {
        mbarrier_expect(stage_.full(), bytes);
        // Tensor maps count in 16-bit words, whatever those hold.
#pragma unroll
        for (int part = 0; part < 2 && has_a; ++part) {
          const Box box = operands.a(i, part);
          const int x = deep ? box.column : box.column / (16 / T::kMatrixBits);
          tensor_load(stage_.a() + a_offset + part * a_bytes, a_maps[box.map], x, box.line, a_z, stage_.full(),
                      eviction);
        }
#pragma unroll 1
        for (int line = first_line; line < b_lines; line += stride) {
#pragma unroll
          for (int slab = 0; slab < T::kRowSlabs; ++slab) {
            const int n = task.n + line, depth = operands.b_depth(i) / (16 / T::kRowBits) + slab * kBox;
            tensor_load_shared(stage_.b() + slab * T::kSlabBytes + line * kLineBytes, maps_.map[operands.b_map],
                               deep ? n : depth, deep ? depth : n, task.ring_slot, stage_.full(), pass_.cluster_blocks);
          }
        }
        *const_cast<volatile int*>(&control<T>().issued) = issued_ + 1;
      }
      __syncwarp();
      more(stage_, i);
      ++issued_;
      stage_.advance();
    }
  }

  EP_INLINE void load(const Task& task, const Operands<T>& operands) {
    load(task, operands, 0, [](const Stage<T>&, int) {});
  }

  // For a task with loads of its own: `issue(stage, i, maps)`, in one lane, brings `bytes` into the i-th of `stages`.
  template <class Issue>
  EP_INLINE void fill(int stages, int bytes, Issue issue) {
#pragma unroll 1
    for (int i = 0; i < stages; ++i) {
      mbarrier_wait(context_, stage_.empty(), stage_.parity ^ 1);
      if constexpr (T::kHasExtras) mbarrier_arrive(stage_.full());
      if (elect()) {
        mbarrier_expect(stage_.full(), bytes);
        issue(stage_, i, maps_);
        *const_cast<volatile int*>(&control<T>().issued) = issued_ + 1;
      }
      ++issued_;
      stage_.advance();
    }
  }

 private:
  const Context& context_;
  const Pass& pass_;
  const Maps& maps_;
  Stage<T> stage_ = {0, 0};
  int issued_ = 0;
};

}  // namespace ep
