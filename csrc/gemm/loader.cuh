// The thread that fills the stages by TMA.
#pragma once

#include "gemm/operands.cuh"

namespace ep {

class Loader {
 public:
  EP_INLINE Loader(const Context& context, const Stream& stream, const Maps& maps)
      : context_(context), stream_(stream), maps_(maps) {}

  // `more(stage, i)` may add `more_bytes` of its own to the i-th stage.
  template <class More>
  EP_INLINE void load(const Task& task, const Operands& operands, int more_bytes, More more) {
    const bool deep = operands.layout == kTransposedBoth;
    const int a_bytes = deep ? kBoxBytes : kPackedBytes, a_offset = kExpands && !deep ? kBoxBytes : 0;
    const int a_z = deep ? task.ring_slot : task.expert;
    const int lines = deep ? kBox : kRowBox, b_lines = (task.width + lines - 1) & -lines;
    for (int i = 0; i < task.depth; ++i) {
      mbarrier_wait(context_, stage_.empty(), stage_.parity ^ 1);
      mbarrier_expect(stage_.full(), 2 * a_bytes + kRowSlabs * b_lines * kLineBytes + more_bytes);
      // Tensor maps count in 16-bit words, whatever those hold.
#pragma unroll
      for (int part = 0; part < 2; ++part) {
        const Box box = operands.a(i, part);
        const int x = deep ? box.column : box.column / (16 / kWeightBits);
        tensor_load(stage_.a() + a_offset + part * a_bytes, maps_.map[box.map], x, box.line, a_z, stage_.full());
      }
#pragma unroll 1
      for (int line = block_in_cluster() * lines; line < b_lines; line += stream_.blocks * lines) {
#pragma unroll
        for (int slab = 0; slab < kRowSlabs; ++slab) {
          const int n = task.n + line, k = operands.b_k(i) / (16 / kRowBits) + slab * kBox;
          const int x = deep ? n : k, y = deep ? k : n;
          const u32 target = stage_.b() + slab * kSlabBytes + line * kLineBytes;
          if (stream_.blocks == 2) {
            tensor_load_pair(target, maps_.map[operands.b_map], x, y, task.ring_slot, stage_.full());
          } else {
            tensor_load(target, maps_.map[operands.b_map], x, y, task.ring_slot, stage_.full());
          }
        }
      }
      more(stage_, i);
      stage_.advance();
      *const_cast<volatile int*>(&control().issued) = ++issued_;
    }
  }

  EP_INLINE void load(const Task& task, const Operands& operands) {
    load(task, operands, 0, [](const Stage&, int) {});
  }

 private:
  const Context& context_;
  const Stream& stream_;
  const Maps& maps_;
  Stage stage_ = {0, 0};
  int issued_ = 0;
};

}  // namespace ep
