// The epilogues of a forward pass whose rows have 16 bits.
#pragma once

#include "moe/forward_order.cuh"

namespace ep {

template <class T>
struct ForwardRows : ForwardOrder<T> {
  using ForwardOrder<T>::context, ForwardOrder<T>::p, ForwardOrder<T>::kGateUp;

  // `m` is this warpgroup's first feature in GEMM 2.
  EP_INLINE void write(const Output<T>& output, const Task& task, const RowWords<T>& origins, int m) const {
    if (task.phase == kGateUp) {
      write_activations(origins.warpgroup, output, task);
    } else {
      push_results(context, p.pass, output, task, origins, m);
    }
  }

 private:
  EP_INLINE void write_activations(Warpgroup warpgroup, const Output<T>& output, const Task& task) const {
    const Pass& pass = p.pass;
    u16* ring =
        p.activation_ring + (i64(task.window % p.activation_windows) * pass.window_rows + task.n) * kIntermediate;
    u16* saved = pass.saved + i64(task.first_row) * T::kPreWidth;
    const int kept = this->p.saved_rows - task.first_row;
    read_gate_up<T>(warpgroup, output, task, [&](int row, int feature, bool inside, const GateUp<T>& pre) {
      if (!inside) return;
      float values[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = pre.activate(pass.activation, i).value;
      T::store_piece(ring + row * kIntermediate, feature, pack(values));
      if (row >= kept) return;
#pragma unroll
      for (int i = 0; i < T::kProjections; ++i)
        store_streaming(saved + row * T::kPreWidth + GateUp<T>::column(feature, i), pre.piece[i]);
    });
  }
};

}  // namespace ep
