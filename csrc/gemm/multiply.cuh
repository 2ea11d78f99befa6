// The main loop. Two warpgroups take turns at the tensor cores, so one's epilogue hides behind the other's loop.
#pragma once

#include "gemm/shared.cuh"
#include "ptx/wgmma.cuh"

namespace ep {

// A thread of one of the two warpgroups.
struct Group {
  int index;
  u32 thread;

  // The shuffle hides where `thread` came from. Otherwise ptxas rereads it, into a low register, and spills to free
  // one.
  EP_INLINE explicit Group(int index)
      : index(index), thread(__shfl_sync(kAllLanes, threadIdx.x, lane_id()) % kGroupThreads) {}

  EP_INLINE int warp() const { return thread / 32; }
  EP_INLINE int lane() const { return thread % 32; }
  EP_INLINE void sync() const { sync_threads(1 + index, kGroupThreads); }
};

// A thread's four features: 64 * half + 16 * warp + lane / 4 + 8 * q.
struct PerFeature {
  float value[2][2];

  // From `of(half, feature within the half)`.
  template <class Of>
  EP_INLINE PerFeature(Group group, Of of) {
#pragma unroll
    for (int i = 0; i < 4; ++i) value[i / 2][i % 2] = of(i / 2, group.warp() * 16 + group.lane() / 4 + i % 2 * 8);
  }
};

// Entry [half][4 * j + 2 * q + c] is that feature of row 8 * j + 2 * (lane % 4) + c.
struct Accumulators {
  static constexpr int kEach = kTileRows / 2;
  float sum[2][kEach];

  // Always from zero: started from anything else, such as a bias, ptxas serialises every wgmma.
  EP_INLINE Accumulators() : sum{} {}

  // Calls `visit(sum, i)` on each of the 2 * kEach sums.
  template <class Visit>
  EP_INLINE void each(Visit visit) {
#pragma unroll
    for (int i = 0; i < 2 * kEach; ++i) visit(sum[i / kEach][i % kEach], i);
  }

  EP_INLINE void add(const PerFeature& terms) {
    each([&](float& sum, int i) { sum += terms.value[i / kEach][i / 2 % 2]; });
  }

  EP_INLINE void pin_all() {
    each([](float& sum, int) { pin(sum); });
  }
};

class Multiplier {
 public:
  EP_INLINE Multiplier(const Context& context, Group group, int blocks)
      : context_(context), group_(group), blocks_(blocks) {}

  // Runs the cluster's `number`-th task. The first `skipped` 16-deep steps are known to be zero.
  template <Layout kLayout>
  EP_INLINE void multiply(Accumulators& acc, const Task& task, int number, int skipped = 0) const {
    const int width = uniform(task.width), depth = uniform(task.depth), first = uniform(task.first_stage);
    acc.pin_all();
    mbarrier_wait(context_, shared_address(&control().turn[group_.index]), (number / 2 + 1 + group_.index) & 1);
    by_width<kLayout, kTileRows>(acc, width, {first % kStages, u32(first / kStages)}, depth, uniform(skipped));
    acc.pin_all();
  }

 private:
  // Tells the compiler that all lanes agree, so that loops and descriptors live in uniform registers.
  static EP_INLINE int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

  // N is part of the instruction, so each width has a loop of its own.
  template <Layout kLayout, int kWidth>
  EP_INLINE void by_width(Accumulators& acc, int width, Stage stage, int depth, int skipped) const {
    constexpr int kStep = kLayout == kTransposedBoth ? kBox : 16;
    if constexpr (kWidth > kStep) {
      if (width < kWidth) return by_width<kLayout, kWidth - kStep>(acc, width, stage, depth, skipped);
    }
    loop<kLayout, kWidth>(acc, stage, depth, skipped);
  }

  // Queues `kSteps` steps of a stage, from step `k` on.
  template <Layout kLayout, int kWidth, int kSteps>
  static EP_INLINE void queue(Accumulators& acc, u32 operands, int k) {
    constexpr bool kA = kLayout != kPlain, kB = kLayout == kTransposedBoth;
    const u32 a = operands + k * step_of(kA), b = operands + 2 * kBoxBytes / 16 + k * step_of(kB);
    wgmma_fence();
    wgmma<kWidth, kSteps, kA, kB>(acc.sum[0], a, b);
    wgmma<kWidth, kSteps, kA, kB>(acc.sum[1], a + kBoxBytes / 16, b);
    wgmma_commit();
  }

  template <Layout kLayout, int kWidth>
  EP_INLINE void loop(Accumulators& acc, Stage stage, int depth, int skipped) const {
    u32 previous = 0;
    const auto next = [&] {
      previous = stage.empty();
      stage.advance();
      return --depth > 0;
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
        queue<kLayout, kWidth, kBox / 16>(acc, await(stage), 0);
        wgmma_wait<1>();
        release(previous);
      } while (next());
    }
    // The other group may queue its first steps behind these last ones.
    if (group_.lane() == 0) mbarrier_arrive(shared_address(&control().turn[group_.index ^ 1]));
    wgmma_wait<0>();
    release(previous);
  }

  // Waits for a stage, and returns its descriptor.
  EP_INLINE u32 await(const Stage& stage) const {
    const u32 operands = describe_operand(stage.a());
    // A thread that gives up first lets its steps finish. Left to insert that wait, ptxas serialises every wgmma.
    spin_until(context_, [&] { return mbarrier_try<false>(stage.full(), stage.parity); }, [] { wgmma_wait<0>(); });
    return operands;
  }

  // Both blocks load into a stage, so both hear that it is free.
  EP_INLINE void release(u32 empty) const {
    if (empty && group_.lane() < blocks_) mbarrier_arrive_in_cluster(in_block(empty, group_.lane()));
  }

  const Context& context_;
  Group group_;
  int blocks_;
};

}  // namespace ep
