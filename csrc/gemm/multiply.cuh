// The main loop. Two warpgroups take turns at the tensor cores, so one's epilogue hides behind the other's loop.
#pragma once

#include "gemm/operands.cuh"
#include "gemm/warpgroup.cuh"
#include "ptx/wgmma.cuh"

namespace ep {

// A thread's four features: 64 * half + 16 * warp + lane / 4 + 8 * q.
struct PerFeature {
  float value[2][2];

  // From `of(half, feature within the half)`.
  template <class Of>
  EP_INLINE PerFeature(Warpgroup warpgroup, Of of) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      value[i / 2][i % 2] = of(i / 2, warpgroup.warp() * 16 + warpgroup.lane() / 4 + i % 2 * 8);
  }
};

// Entry [half][4 * j + 2 * q + c] is that feature of row 8 * j + 2 * (lane % 4) + c.
template <class T>
struct Accumulators {
  static constexpr int kEach = T::kRows / 2;
  float sum[2][kEach];

  // Always from zero: started from anything else, such as a bias, ptxas serialises every wgmma.
  EP_INLINE Accumulators() : sum{} {}

  // Calls `visit(sum, i)` on each of the 2 * kEach sums.
  template <class Visit>
  EP_INLINE void each(Visit visit) {
#pragma unroll
    for (int i = 0; i < 2 * kEach; ++i) visit(sum[i / kEach][i % kEach], i);
  }

  // Those of the j-th eight rows, as `mma` takes them.
  using Four = float[4];
  EP_INLINE Four& four(int half, int j) { return *reinterpret_cast<Four*>(&sum[half][4 * j]); }

  EP_INLINE void add(const PerFeature& terms) {
    each([&](float& sum, int i) { sum += terms.value[i / kEach][i / 2 % 2]; });
  }

  EP_INLINE void pin_all() {
    each([](float& sum, int) { pin(sum); });
  }
};

template <int kWidth>
struct Width {
  static constexpr int kValue = kWidth;
};

// Widths are `kGrain` apart or, up to 128 rows, `kNarrowGrain` or, up to 32, `kFewGrain`.
template <int kGrain, int kNarrowGrain, int kFewGrain, int kWidth, class Loop>
EP_INLINE void at_width(int width, Loop loop) {
  constexpr int kNarrower = kWidth - (kWidth <= 32 ? kFewGrain : kWidth <= 128 ? kNarrowGrain : kGrain);
  if constexpr (kNarrower > 0) {
    if (width <= kNarrower) return at_width<kGrain, kNarrowGrain, kFewGrain, kNarrower>(width, loop);
  }
  loop(Width<kWidth>{});
}

// N is part of the instruction, so each width has a loop of its own: `loop(width, first stage, stages)`.
template <class T, int kGrain, int kNarrowGrain, int kFewGrain = kNarrowGrain, class Loop>
EP_INLINE void by_width(const Task& task, Loop loop) {
  const int stages = uniform(task.stages);
  const Stage<T> stage = first_stage<T>(task);
  const int needed = uniform(kFewGrain < 16 ? task.rows : task.width);
  at_width<kGrain, kNarrowGrain, kFewGrain, T::kRows>(needed, [&](auto width) { loop(width, stage, stages); });
}

// A thread that gives up first lets its steps finish. Left to insert that wait, ptxas serialises every wgmma.
template <class T>
EP_INLINE void await_full(const Context& context, const Stage<T>& stage) {
  spin_until(context, [&] { return mbarrier_try<false>(stage.full(), stage.parity); }, [] { wgmma_wait<0>(); });
}

template <class T>
class Multiplier {
 public:
  EP_INLINE Multiplier(const Context& context, const Pass& pass, Warpgroup warpgroup)
      : context_(context), pass_(pass), warpgroup_(warpgroup) {}

  EP_INLINE const Pass& pass() const { return pass_; }

  // Runs the cluster's `number`-th task, whose Operands are `locate()`.
  template <Layout kLayout, class Locate>
  EP_INLINE void multiply(Accumulators<T>& acc, const Task& task, Locate locate, int number) const {
    if constexpr (kLayout == kTransposedBoth) {
      // Steps that lie wholly before the start of the depth are zeros.
      const int skipped = uniform(min(-locate().first_depth, kBox - 1) / 16);
      run<kLayout, kBox>(acc, task, number, skipped, [](const Stage<T>&, int) {});
    } else if constexpr (T::kExpands) {
      const auto laid_out = [&] {
        Operands<T> operands = locate();
        operands.layout = kLayout;  // as it is already, but now the compiler knows
        return operands;
      };
      typename T::template Expander<T, decltype(laid_out)> expander(pass_, task, laid_out, warpgroup_);
      run<kLayout, 32>(acc, task, number, 0, [&](const Stage<T>& stage, int i) { expander.expand(stage, i); });
    } else {
      run<kLayout, 16>(acc, task, number, 0, [](const Stage<T>&, int) {});
    }
  }

  // The turn for the cluster's `number`-th task. It may be passed on once that task's last stage has been awaited.
  EP_INLINE void await_turn(int number) const {
    mbarrier_wait(context_, shared_address(&control<T>().turn[warpgroup_.index]),
                  (number / 2 + 1 + warpgroup_.index) & 1);
  }

  EP_INLINE void pass_turn() const {
    if (warpgroup_.lane() == 0) mbarrier_arrive(shared_address(&control<T>().turn[warpgroup_.index ^ 1]));
  }

  // Waits for a stage, and returns its descriptor.
  EP_INLINE u32 await(const Stage<T>& stage) const {
    const u32 operands = describe_operand(stage.a());
    await_full(context_, stage);
    if constexpr (T::kGathers) fence_shared_proxy();  // gathered rows are ordinary writes
    return operands;
  }

  // Both blocks load into a stage, so both hear that it is free.
  EP_INLINE void release(u32 empty) const {
    if (empty && warpgroup_.lane() < pass_.cluster_blocks)
      mbarrier_arrive_in_cluster(in_block(empty, warpgroup_.lane()));
  }

  // The same, after loads from the stage whose values have not been used yet. An arrival can overtake those, and the
  // copy engine would then overwrite what they read.
  EP_INLINE void release_after_loads(u32 empty) const {
    fence_shared_proxy();
    __syncwarp();
    release(empty);
  }

 private:
  template <Layout kLayout, int kGrain, class Prepare>
  EP_INLINE void run(Accumulators<T>& acc, const Task& task, int number, int skipped, Prepare prepare) const {
    acc.pin_all();
    await_turn(number);
    // Up to 128 rows, a stage takes as long as its matrix takes to arrive. A finer grain would only cost compile time.
    by_width<T, kGrain, (kGrain < 32 ? 32 : kGrain)>(task, [&](auto width, Stage<T> stage, int stages) {
      loop<kLayout, width.kValue>(acc, stage, stages, skipped, prepare);
    });
    acc.pin_all();
  }

  // Queues `kSteps` steps of a stage, from step `first` on.
  template <Layout kLayout, int kWidth, int kSteps>
  static EP_INLINE void queue(Accumulators<T>& acc, u32 operands, int first) {
    constexpr bool kA = kLayout != kPlain, kB = kLayout == kTransposedBoth;
    const u32 a = operands + first * step_of(kA), b = operands + 2 * kBoxBytes / 16 + first * step_of(kB);
    wgmma_fence();
    wgmma<kWidth, kSteps, kA, kB>(acc.sum[0], a, b);
    wgmma<kWidth, kSteps, kA, kB>(acc.sum[1], a + kBoxBytes / 16, b);
    wgmma_commit();
  }

  template <Layout kLayout, int kWidth, class Prepare>
  EP_INLINE void loop(Accumulators<T>& acc, Stage<T> stage, int stages, int skipped, Prepare prepare) const {
    u32 previous = 0;
    int i = 0;
    const auto next = [&] {
      previous = stage.empty();
      stage.advance();
      return ++i < stages;
    };
    if constexpr (kLayout == kTransposedBoth) {
      const u32 operands = await(stage);
#pragma unroll 1
      do {
        queue<kLayout, kWidth, 1>(acc, operands, skipped);
      } while (++skipped < kBox / 16);
    }
    if (kLayout != kTransposedBoth || next()) {
#pragma unroll 1
      do {
        const u32 operands = await(stage);
        prepare(stage, i);
        queue<kLayout, kWidth, kBox / 16>(acc, operands, 0);
        wgmma_wait<1>();
        release(previous);
      } while (next());
    }
    // The other warpgroup may queue its first steps behind these last ones.
    pass_turn();
    wgmma_wait<0>();
    release(previous);
  }

  const Context& context_;
  const Pass& pass_;
  Warpgroup warpgroup_;
};

}  // namespace ep
