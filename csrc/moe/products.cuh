// The gradients of matrices, biases and adapters: sums over an expert's rows of outer products.
//
// An expert with several windows carries float32 sums from each to the next, so its bits depend on the counts alone.
// A call in chunks carries them from one launch to the next in the same way.
#pragma once

#include "moe/steps.cuh"

namespace ep {

template <class T>
struct Products {
  static constexpr int kIndexMask = (T::kAdapted ? kMostProducts : 4) - 1;  // in a task's flags, beside its window's

  const Context& context;
  const BackwardParams& p;

  EP_INLINE void describe(Task& task, const Window& window, int index) const {
    int which = 0;
#pragma unroll
    for (int i = 1; i <= kIndexMask; ++i) which += index >= p.products[i].first_task;
    const Product& product = p.products[which];
    index -= product.first_task;
    // The shorter side changes fastest: it is the one that stays in L2 while the other streams past.
    const int ms = tickets_for(p.pass, EP_CEIL_DIV(product.m, kTileFeatures)), ns = EP_CEIL_DIV(product.n, kTileRows);
    const bool m_fastest = product.m <= product.n;
    const int lap = m_fastest ? ms : ns, slow = u32(index) / lap, fast = index - slow * lap;
    task.m = m_fastest ? fast : slow;
    task.n = (m_fastest ? slow : fast) * kTileRows;
    task.width = min(kTileRows, EP_CEIL_DIV(product.n - task.n, kBox) * kBox);
    task.first_row = window.first_row;
    task.rows = window.rows;
    task.stages = max(EP_CEIL_DIV(window.rows, kBox), 1);
    task.flags = which | window.flags;
  }

  // The last stage ends at the last row. So the first begins before row 0, where TMA reads zeros, and no ring is
  // padded.
  EP_INLINE Operands<T> operands(const Task& task) const {
    Operands<T> operands = Operands<T>::of(task, kTransposedBoth, of(task).a_map, of(task).b_map);
    operands.first_depth = task.rows - task.stages * kBox;
    return operands;
  }

  EP_INLINE void run(const Multiplier<T>& multiplier, const Task& task, int number, Warpgroup warpgroup) const {
    if ((task.flags & (kOpens | kCloses)) == kCloses && inside(task)) prefetch_carry(task, warpgroup);
    Accumulators<T> acc;
    multiplier.template multiply<kTransposedBoth>(acc, task, [&] { return operands(task); }, number);
    if (!inside(task)) return;
    if (!(task.flags & kCloses)) {
      if (task.flags & kOpens) {
        return each_carried(acc, task, warpgroup,
                            [](float* carried, float* sums) { store_streaming(carried, as_vector(sums)); });
      }
      return each_carried(acc, task, warpgroup, [](float* carried, float* sums) { add_four_to(carried, sums); });
    }
    if (!(task.flags & kOpens)) {
      each_carried(acc, task, warpgroup, [](float* carried, float* sums) {
        const Vector earlier = load_shared_by_sms(carried);
#pragma unroll
        for (int i = 0; i < 4; ++i) sums[i] += __uint_as_float(earlier.word[i]);
      });
    }
    const Product& product = of(task);
    if (is_borrowed<T>(p.pass, task.expert)) return send_to_lender(acc, task, warpgroup);
    if (product.sums) return add_to_sums(acc, task, warpgroup);
    const int m = task.m * kTileFeatures, stride = product.m;
    u16* out = product.out + (i64(task.expert) * product.n + task.n) * stride + m;
    Output<T>(warpgroup, acc).write(min(kTileRows, product.n - task.n), stride - m, [&](int row) {
      return out + row * stride;
    });
  }

  EP_INLINE const Product& of(const Task& task) const { return p.products[task.flags & kIndexMask]; }

 private:
  EP_INLINE void send_to_lender(const Accumulators<T>& acc, const Task& task, Warpgroup warpgroup) const {
    const Product& product = of(task);
    const Loan& loan = p.pass.spares.loans->borrowed[task.expert - p.pass.spares.first];
    const int across = patches_across(product), first = task.m * kTileFeatures / kPatchFeatures + warpgroup.warp();
    float* patch = inbox_of(context, p, loan, product) + (i64(task.n / kPatchLines) * across + first) * kPatchFloats +
                   warpgroup.lane() * 4;
#pragma unroll
    for (int j = 0; j < kTileRows / kPatchLines; ++j, patch += across * kPatchFloats) {
      if (task.n + j * kPatchLines >= product.n) break;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float* sums = &acc.sum[half][4 * j];
        const int further = half * kBox / kPatchFeatures;
        if (first + further >= across) continue;
        store_streaming(patch + further * kPatchFloats, as_vector(sums));
      }
    }
  }

  // Each sum gets one term in a call, so their order is that of the calls.
  EP_INLINE void add_to_sums(Accumulators<T>& acc, const Task& task, Warpgroup warpgroup) const {
    if (task.rows == 0 && task.flags & kOpens) return;
    const Product& product = of(task);
    const int m = task.m * kTileFeatures + warpgroup.warp() * 16 + warpgroup.lane() / 4;
    const int n = task.n + warpgroup.lane() % 4 * 2, features = product.m - m;
    float* line = product.sums + (i64(task.expert) * product.n + n) * product.m + m;
#pragma unroll
    for (int j = 0; j < kTileRows / 8; ++j, line += 8 * product.m) {
      if (n + 8 * j >= product.n) break;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int half = i / 2 % 2, q = i % 2, c = i / 4, feature = half * kBox + q * 8;
        if (feature < features) add_to(line + c * product.m + feature, acc.sum[half][4 * j + 2 * q + c]);
      }
    }
  }

  // With an odd number of tiles, the second block of the last cluster has none.
  EP_INLINE bool inside(const Task& task) const { return task.m * kTileFeatures < of(task).m; }

  EP_INLINE float* carry(const Task& task) const {
    const int first = min(task.expert, p.own_carries) * p.carry_tiles;
    return carry_tile(p.carries, first, of(task), task.n, task.m * kTileFeatures);
  }

  // Calls `use(carried, sums)` on every four of this thread's sums.
  template <class Use>
  EP_INLINE void each_carried(Accumulators<T>& acc, const Task& task, Warpgroup warpgroup, Use use) const {
    float* first = carry(task) + 4 * warpgroup.thread;
    acc.pin_all();  // or ptxas copies some of them aside, and spills
#pragma unroll
    for (int j = 0; j < kTileRows / 8; ++j) {
#pragma unroll
      for (int half = 0; half < 2; ++half) use(first + (2 * j + half) * 4 * kWarpgroupThreads, &acc.sum[half][4 * j]);
    }
  }

  // Before the main loop, so that the epilogue does not wait on device memory.
  EP_INLINE void prefetch_carry(const Task& task, Warpgroup warpgroup) const {
    constexpr int kLine = 32;  // floats
    const float* carried = carry(task);
#pragma unroll 1
    for (int i = warpgroup.thread * kLine; i < kTileFeatures * kTileRows; i += kWarpgroupThreads * kLine)
      prefetch_l2(carried + i);
  }
};

}  // namespace ep
