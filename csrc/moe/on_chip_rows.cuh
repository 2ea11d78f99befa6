// A warpgroup that takes its 64 rows through GEMM 1, the activation and GEMM 2.
#pragma once

#include "moe/on_chip.cuh"

namespace ep {

// A thread's share of 64 features of its warp's 16 rows, in the order of wgmma's sums, which is that of its A too.
// Word `2 * j + q` of a step has features `8 * j + 2 * (lane % 4)` and the next, of row `8 * q + lane / 4`.
struct Fragments {
  static constexpr int kSums = kBox / 2;
  u32 steps[4][4];

  static EP_INLINE Fragments rounded(const float* sums) {
    Fragments result;
#pragma unroll
    for (int i = 0; i < kSums / 2; ++i) result.steps[i / 4][i % 4] = pack(sums[2 * i], sums[2 * i + 1]);
    return result;
  }

  EP_INLINE Vector step(int i) const { return {{steps[i][0], steps[i][1], steps[i][2], steps[i][3]}}; }
};

template <class T>
class OnChipRows {
 public:
  EP_INLINE OnChipRows(const Context& context, const ForwardParams& p, Warpgroup warpgroup)
      : context_(context), p_(p), warpgroup_(warpgroup) {}

  EP_INLINE void run(const Task& task) {
    if (uniform(task.rows) <= warpgroup_.index * kBox) return stand_by();
    int origins[kOwnRows];
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) origins[i] = row(i) < task.rows ? p_.pass.origins[task.first_row + row(i)] : -1;
    Fragments activations[T::kBoxes];
    sweep<0>(task, activations);
    multiply_down(activations, origins);
  }

 private:
  static constexpr int kOwnRows = 4;  // of which a thread stores 16 bytes in each box

  EP_INLINE int row(int i) const {
    return warpgroup_.index * kBox + warpgroup_.warp() * 16 + warpgroup_.lane() / 8 + 4 * i;
  }

  // With no rows, it only lets the stages pass.
  EP_INLINE void stand_by() {
#pragma unroll 1
    for (int i = 0; i < T::kTaskStages; ++i) {
      await();
      release(next());
    }
  }

  // GEMM 1 and the activation, for the boxes from `kFirst` on.
  template <int kFirst>
  EP_INLINE void sweep(const Task& task, Fragments (&activations)[T::kBoxes]) {
    constexpr int kCount = T::boxes_from(kFirst, T::kSweepBoxes);
    float sums[4 * Fragments::kSums] = {};
    pin(sums);
    u32 previous = 0;
#pragma unroll 1
    for (int i = 0; i < kHiddenStages<T>; ++i) {
      const u32 matrix = await();
      fence_shared_proxy();  // gathered rows are ordinary writes
      wgmma_fence();
      wgmma<kCount * T::kProjections * kBox, 4, false, T::kGateUpTransposed>(
          sums, matrix + (2 * T::kPartBytes + warpgroup_.index * kBoxBytes) / 16, matrix);
      wgmma_commit();
      wgmma_wait<1>();
      release(previous);
      previous = next();
    }
    wgmma_wait<0>();
    release(previous);
    pin(sums);

#pragma unroll
    for (int box = 0; box < kCount; ++box) {
      Fragments pre[T::kProjections];
#pragma unroll
      for (int i = 0; i < T::kProjections; ++i)
        pre[i] = pre_activations(task, sums + (i * kCount + box) * Fragments::kSums, (kFirst + box) * kBox, i);
      activations[kFirst + box] = activate(pre);
    }
    if constexpr (kFirst + kCount < T::kBoxes) sweep<kFirst + kCount>(task, activations);
  }

  // Adds the bias to a box of one projection's sums, rounds them, and saves them if the backward is to find them.
  EP_INLINE Fragments pre_activations(const Task& task, float* sums, int feature, int projection) const {
    const int column = GateUp<T>::column(feature, projection), features = kIntermediate - feature;
    if (p_.pass.gate_up_bias) {
      const u16* bias = p_.pass.gate_up_bias + i64(task.expert) * T::kPreWidth + column + warpgroup_.lane() % 4 * 2;
#pragma unroll
      for (int i = 0; i < Fragments::kSums; ++i) {
        if (i / 4 * 8 < features) sums[i] += widen(bias[i / 4 * 8 + i % 2]);
      }
    }
    const Fragments pre = Fragments::rounded(sums);
    const int kept = uniform(min(task.rows, p_.saved_rows - task.first_row));
    if (kept > 0) {
      u16* saved = p_.pass.saved + i64(task.first_row) * T::kPreWidth + column;
      store(pre, features, [&](int i) { return row(i) < kept; }, [&](int i) { return saved + row(i) * T::kPreWidth; });
    }
    return pre;
  }

  EP_INLINE Fragments activate(const Fragments (&pre)[T::kProjections]) const {
    float values[Fragments::kSums];
#pragma unroll
    for (int i = 0; i < Fragments::kSums; ++i) {
      const float gate = element(pre[0].step(i / 8), i % 8), up = element(pre[T::kProjections - 1].step(i / 8), i % 8);
      values[i] = T::Functor::of(p_.pass.activation, gate, up).value;
    }
    return Fragments::rounded(values);
  }

  // GEMM 2. A tile's results go to their slots while the tensor cores work on the next.
  EP_INLINE void multiply_down(const Fragments (&activations)[T::kBoxes], const int (&origins)[kOwnRows]) {
    u16* slots[kOwnRows];
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) slots[i] = result_address(context_, p_.pass, max(origins[i], 0));
    Fragments results[2] = {};
    const auto push = [&](int tile, int half) {
      const int feature = tile * kTileFeatures + half * kBox;
      if (u32(feature) >= kHidden) return;
      store(results[half], kBox, [&](int i) { return origins[i] >= 0; }, [&](int i) { return slots[i] + feature; });
    };
#pragma unroll 1
    for (int tile = 0; tile < T::kTiles; ++tile) {
      float sums[2 * Fragments::kSums] = {};
      pin(sums);
      u32 previous = 0;
#pragma unroll
      for (int i = 0; i < T::kTileStages; ++i) {
        const u32 matrix = await();
        wgmma_fence();
#pragma unroll
        for (int box = 0; box < T::boxes_from(2 * i, 2); ++box) {
          wgmma_from_registers<kTileFeatures, T::kDownTransposed>(sums, activations[2 * i + box].steps,
                                                                  matrix + box * T::kPartBytes / 16);
        }
        wgmma_commit();
        wgmma_wait<1>();
        release(previous);
        previous = next();
#pragma unroll
        for (int half = i; half < 2; half += T::kTileStages) push(tile - 1, half);
      }
      wgmma_wait<0>();
      release(previous);
      pin(sums);
#pragma unroll
      for (int half = 0; half < 2; ++half) results[half] = Fragments::rounded(sums + half * Fragments::kSums);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) push(T::kTiles - 1, half);
  }

  // Turns a box through this warp's shared memory into 16-byte pieces. If `wanted(i)`, the first `features` of `row(i)`
  // go to `target(i)`.
  template <class Wanted, class Target>
  EP_INLINE void store(const Fragments& box, int features, Wanted wanted, Target target) const {
    char* lines = shared<T>().transposed[warpgroup_.index] + warpgroup_.warp() * 16 * kLineBytes;
    const auto at = [&](int line, int piece) { return lines + line * kLineBytes + (piece ^ line % 8) * 16; };
    const u32 lane = warpgroup_.lane();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u32* words = box.steps[i];
      store_matrices(shared_address(at(lane % 16, 2 * i + lane / 16)), words[0], words[1], words[2], words[3]);
    }
    __syncwarp();
    Vector pieces[kOwnRows];
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) pieces[i] = *reinterpret_cast<const Vector*>(at(lane / 8 + 4 * i, lane % 8));
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      if (wanted(i) && lane % 8 * 8 < features) store_streaming(target(i) + lane % 8 * 8, pieces[i]);
    }
  }

  // Waits for the stage, and returns its descriptor.
  EP_INLINE u32 await() const {
    await_full(context_, stage_);
    return describe_operand(stage_.a());
  }

  // Moves on, and returns what `release` takes to free the stage that it leaves.
  EP_INLINE u32 next() {
    const u32 empty = stage_.empty();
    stage_.advance();
    return empty;
  }

  EP_INLINE void release(u32 empty) const { Multiplier<T>(context_, p_.pass, warpgroup_).release(empty); }

  const Context& context_;
  const ForwardParams& p_;
  Warpgroup warpgroup_;
  Stage<T> stage_ = {0, 0};
};

}  // namespace ep
