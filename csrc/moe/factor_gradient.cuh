// The gradient of an adapter's factor: a product of a ring's rows with their `low`, as a thin task.
//
// A stage holds kBox rows by kThinFeatures, and their `low`. A task *sweeps* over its window's rows up to kThinSweeps
// times, for other features each time, since one sweep can be over sooner than the scheduler finds the next task.
// Its `n` is the cluster's first feature, `m` the block, and `width` its first slice.
#pragma once

#include "adapters/thin.cuh"
#include "comm/spares.cuh"

namespace ep {

template <class T>
class FactorGradient {
 public:
  EP_INLINE FactorGradient(const Context& context, const BackwardParams& p, const Task& task, const Product& product)
      : context_(context), p_(p), task_(task), product_(product) {}

  // Changes a task that was described as any product's. Slices change fastest, so their tasks find the rows in L2.
  static EP_INLINE void describe(const Pass& pass, Task& task, const Product& product, u32 index) {
    index -= product.first_task;
    const u32 groups = EP_CEIL_DIV(product.n, kThinSlices * kSliceRanks), sweep = pass.cluster_blocks * kThinFeatures;
    task.m = 0;
    task.n = index / groups * kThinSweeps * sweep;
    task.width = index % groups * kThinSlices;
    task.stages *= min(int(EP_CEIL_DIV(u32(product.m - task.n), sweep)), kThinSweeps);
  }

  // The last stage ends at the last row, as in any product.
  EP_INLINE void load(Loader<T>& loader) const {
    const int stages = uniform(sweep_stages()), slices = uniform(own_slices()), first_row = task_.rows - stages * kBox;
    const int features_map = uniform(product_.a_map), low_map = uniform(product_.b_map);
    const int bytes = kBoxes * kBoxBytes + slices * kSliceBytes;
#pragma unroll 1
    for (int left = uniform(task_.stages), first = first_feature(); left > 0; left -= stages, first += sweep_stride()) {
      loader.fill(stages, bytes, [&](const Stage<T>& stage, int i, const Maps& maps) {
        const int row = first_row + i * kBox;
#pragma unroll
        for (int box = 0; box < kBoxes; ++box) {
          tensor_load(stage.a() + box * kBoxBytes, maps.map[features_map], first + box * kBox, row, task_.ring_slot,
                      stage.full(), kEvictNormally);
        }
#pragma unroll
        for (int slice = 0; slice < kThinSlices; ++slice) {
          if (slice >= slices) break;
          tensor_load(low_address(stage, slice), maps.map[low_map], (task_.width + slice) * kSliceRanks, row,
                      task_.ring_slot, stage.full(), kEvictNormally);
        }
      });
    }
  }

  EP_INLINE void run(const Multiplier<T>& multiplier, int number, int warpgroup_index) const {
    // Made anew, or ptxas works this thread's addresses out before the loop over tasks, and spills to keep them.
    const Warpgroup warpgroup(warpgroup_index);
    ThinStages<T> stages(multiplier, task_, number);
    by_slices(own_slices(), [&](auto slices) {
#pragma unroll 1
      for (int first = first_feature() + warpgroup.warp() * 16; stages.left() > 0; first += sweep_stride()) {
        float sums[2 * slices.kValue][kBoxes][4] = {};
        stages.read(uniform(sweep_stages()), [&](const Stage<T>& stage) { multiply(sums, stage, warpgroup); });
        finish(sums, first, warpgroup.lane());
      }
    });
  }

 private:
  static constexpr int kBoxes = kThinFeatures / kBox;
  static constexpr int kSliceBytes = kBox * kSliceRanks * 2;  // of `low`, in a stage
  static_assert(kBoxes * kBoxBytes + kThinSlices * kSliceBytes <= T::kStageBytes);

  // Entry [j][box] is the warp's patch of lines from 8 * j on, in that box of features.
  template <int kEights>
  using Sums = float[kEights][kBoxes][4];

  EP_INLINE int sweep_stages() const { return max(EP_CEIL_DIV(u32(task_.rows), kBox), 1u); }
  EP_INLINE int own_slices() const { return min(EP_CEIL_DIV(product_.n, kSliceRanks) - task_.width, kThinSlices); }
  EP_INLINE int first_feature() const { return task_.n + task_.m * kThinFeatures; }
  EP_INLINE int sweep_stride() const { return p_.pass.cluster_blocks * kThinFeatures; }

  static EP_INLINE u32 low_address(const Stage<T>& stage, int slice) {
    return stage.a() + kBoxes * kBoxBytes + slice * kSliceBytes;
  }

  // TMA has swizzled both operands, the features in lines of 128 bytes and `low` in lines of 32.
  template <int kEights>
  static EP_INLINE void multiply(Sums<kEights>& sums, const Stage<T>& stage, Warpgroup warpgroup) {
    const u32 lane = warpgroup.lane();
    const u32 features =
        stage.a() + (lane / 16 * 8 + lane % 8) * kLineBytes + ((warpgroup.warp() * 2 + lane / 8 % 2) ^ lane % 8) * 16;
    const u32 low = low_address(stage, 0) + lane % 16 * 32 + (lane / 16 ^ lane / 4 % 2) * 16;
#pragma unroll
    for (int row = 0; row < kBox; row += 16) {
      u32 a[kBoxes][4], b[kEights / 2][4];
#pragma unroll
      for (int slice = 0; slice < kEights / 2; ++slice)
        load_matrices_transposed(b[slice], low + slice * kSliceBytes + row * 32);
#pragma unroll
      for (int box = 0; box < kBoxes; ++box)
        load_matrices_transposed(a[box], features + box * kBoxBytes + row * kLineBytes);
#pragma unroll
      for (int i = 0; i < kBoxes * kEights; ++i) {
        const int box = i / kEights, j = i % kEights;
        mma(sums[j][box], a[box], b[j / 2][j % 2 * 2], b[j / 2][j % 2 * 2 + 1]);
      }
    }
  }

  // `first` is the warp's first feature. A factor's carry is made of patches, like its place in an inbox.
  template <int kEights>
  EP_INLINE void finish(Sums<kEights>& sums, int first, int lane) const {
    const Pass& pass = p_.pass;
    const int flags = uniform(task_.flags), first_line = task_.width * kSliceRanks, across = patches_across(product_);
    const auto each_patch = [&](float* patches, auto use) {
      patches += (first_line / kPatchLines * across + first / kPatchFeatures) * kPatchFloats + lane * 4;
#pragma unroll
      for (int i = 0; i < kEights * kBoxes; ++i) {
        const int j = i / kBoxes, box = i % kBoxes;
        if (first_line + j * kPatchLines < product_.n && first + box * kBox < product_.m)
          use(j, box, patches + (j * across + box * kBox / kPatchFeatures) * kPatchFloats);
      }
    };
    float* carry = carry_tile(p_.carries, min(task_.expert, p_.own_carries) * p_.carry_tiles, product_, 0, 0);
    if (!(flags & kOpens)) {
      Vector earlier[kEights][kBoxes] = {};
      each_patch(carry, [&](int j, int box, const float* patch) { earlier[j][box] = load_shared_by_sms(patch); });
#pragma unroll
      for (int i = 0; i < kEights * kBoxes * 4; ++i) {
        const int j = i / 4 / kBoxes, box = i / 4 % kBoxes;
        sums[j][box][i % 4] += __uint_as_float(earlier[j][box].word[i % 4]);
      }
    }
    if (flags & kCloses) {
      if (!is_borrowed<T>(pass, task_.expert)) {
        const int feature = first + lane / 4, line = first_line + lane % 4 * 2;
        return product_.thin.wide ? write<float>(sums, feature, line) : write<u16>(sums, feature, line);
      }
      const Loan& loan = pass.spares.loans->borrowed[task_.expert - pass.spares.first];
      carry = inbox_of(context_, p_, loan, product_);
    }
    each_patch(carry, [&](int j, int box, float* patch) { store(patch, as_vector(sums[j][box])); });
  }

  // A lane's sums begin at this feature and line. They are too few to be worth turning through shared memory.
  template <class Value, int kEights>
  EP_INLINE void write(const Sums<kEights>& sums, int feature, int line) const {
    const int features = product_.m - feature, lines = product_.n - line;
    const int feature_step = product_.thin_transposed ? product_.n : 1;
    const int line_step = product_.thin_transposed ? 1 : product_.m;
    Value* target = static_cast<Value*>(product_.thin.data) + thin_place(product_, task_.expert, line, feature);
#pragma unroll
    for (int i = 0; i < kEights * kBoxes * 4; ++i) {
      const int box = i / 4 / kEights, q = i / 2 / kEights % 2, j = i / 2 % kEights, c = i % 2;
      const int m = box * kBox + 8 * q, n = 8 * j + c;
      const float sum = sums[j][box][2 * q + c];
      const Value value = sizeof(Value) == 4 ? Value(sum) : Value(pack(sum, 0.f));
      if (m < features && n < lines) target[m * feature_step + n * line_step] = value;
    }
  }

  const Context& context_;
  const BackwardParams& p_;
  const Task& task_;
  const Product& product_;
};

}  // namespace ep
