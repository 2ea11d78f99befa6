// A term's first product, `low = scale * rows @ factor.T`, as a thin task on half a tile of rows.
//
// A stage holds half as many rows as a GEMM's, for twice the depth, and has the factor in the matrix's place. One warp
// sums a row's whole depth in order, so the row's bits depend on that row alone.
#pragma once

#include "adapters/packed.cuh"
#include "adapters/thin.cuh"

namespace ep {

// The rows in a stage. A format's own kind has the same `read`, which gives eight neighbouring features as elements.
template <class T>
struct StagedRows {
  static constexpr int kRows = T::kRows / 2, kSlabBytes = T::kSlabBytes / 2;

  // Through TMA's swizzle.
  template <class Word>
  static EP_INLINE Word at(const Stage<T>& stage, u32 row, u32 byte) {
    const char* slab = shared<T>().stages[stage.index] + 2 * T::kPartBytes + byte / kLineBytes * kSlabBytes;
    return *reinterpret_cast<const Word*>(slab + row * kLineBytes + (byte % kLineBytes ^ row % 8 * 16));
  }

  static EP_INLINE Vector read(const Stage<T>& stage, u32 row, u32 feature) {
    return at<Vector>(stage, row, 2 * feature);
  }
};

// A task narrows for the term `first` and, in a backward, then for the one two further on, whose rows are ready at the
// same time. Its `m` counts the halves of its tile, and then the terms' slices in groups of kThinSlices.
template <class T>
class Narrowing {
 public:
  static constexpr int kDepth = 2 * T::kStageDepth;  // of a stage

  EP_INLINE Narrowing(const Pass& pass, const Task& task, int first) : pass_(pass), task_(task), first_(first) {}

  // How many values `m` takes.
  static EP_INLINE int parts(const Pass& pass, int first) {
    return 2 * EP_CEIL_DIV(max(pass.terms[first].slices, pass.terms[first + 2].slices), kThinSlices);
  }

  // Of the task with the cluster's `m`.
  static EP_INLINE int stages(const Pass& pass, int first, int m) {
    const auto of = [&](const Term& term) { return slices_of(term, m * pass.cluster_blocks) > 0 ? term.stages : 0; };
    return of(pass.terms[first]) + of(pass.terms[first + 2]);
  }

  // Among the window's rows.
  EP_INLINE int first_row() const { return task_.n + task_.m % 2 * share(); }

  // This half has so many rows, or none.
  EP_INLINE int rows() const { return max(min(share(), task_.rows - task_.m % 2 * share()), 0); }

  // `more(stage, i)`, in one lane, may add `more_bytes` of its own to the i-th stage.
  template <class More>
  EP_INLINE void load(Loader<T>& loader, int more_bytes, More more) const {
    constexpr int kSlabs = 2 * T::kRowSlabs;
    const int box = pass_.row_box, lines = EP_CEIL_DIV(u32(rows()), u32(box)) * box, first = first_row();
    each_term([&](const Term& term, int slices) {
      const char* factor = reinterpret_cast<const char*>(packed_factor<T>(pass_, task_.expert, term.narrowing)) +
                           first_slice(task_.m) * term.stages * kSliceBytes;
      const int bytes = slices * kSliceBytes + kSlabs * lines * kLineBytes + more_bytes;
      loader.fill(term.stages, bytes, [&](const Stage<T>& stage, int i, const Maps& maps) {
#pragma unroll 1
        for (int line = 0; line < lines; line += box) {
#pragma unroll
          for (int slab = 0; slab < kSlabs; ++slab) {
            tensor_load(stage.b() + slab * StagedRows<T>::kSlabBytes + line * kLineBytes, maps.map[term.map],
                        (i * kSlabs + slab) * kBox, first + line, task_.ring_slot, stage.full(), kEvictNormally);
          }
        }
#pragma unroll
        for (int slice = 0; slice < kThinSlices; ++slice) {
          if (slice >= slices) break;
          bulk_load(stage.a() + slice * kSliceBytes, factor + (slice * term.stages + i) * kSliceBytes, kSliceBytes,
                    stage.full());
        }
        more(stage, i);
      });
    });
  }

  EP_INLINE void load(Loader<T>& loader) const {
    load(loader, 0, [](const Stage<T>&, int) {});
  }

  template <class Rows = StagedRows<T>>
  EP_INLINE void run(const Multiplier<T>& multiplier, int number, int warpgroup_index) const {
    // Made anew, or ptxas works this thread's addresses out before the loop over tasks, and spills to keep them.
    const Warpgroup warpgroup(warpgroup_index);
    ThinStages<T> stages(multiplier, task_, number);
    // Each warp reads the whole factor, so a second warpgroup would only add to the reads of shared memory.
    if (T::kCooperative && warpgroup.index == 1) return stages.read(stages.left(), [](const Stage<T>&) {});
    each_term([&](const Term& term, int slices) {
      by_slices(slices, [&](auto count) {
        float sums[count.kValue][kGroups][4] = {};
        stages.read(term.stages, [&](const Stage<T>& stage) { multiply<Rows>(sums, stage, warpgroup); });
        write(sums, term, warpgroup);
      });
    });
  }

 private:
  static constexpr int kWarps = kWarpgroupThreads / 32;
  static constexpr int kGroups = EP_CEIL_DIV(StagedRows<T>::kRows, 8 * kWarps);  // of 8 rows, for each warp
  static constexpr int kSliceBytes = kDepth * kSliceRanks * 2;                   // of the factor, in a stage
  static_assert(kThinSlices * kSliceBytes <= 2 * T::kPartBytes && StagedRows<T>::kRows % 16 == 0);

  static EP_INLINE int first_slice(u32 m) { return m / 2 * kThinSlices; }
  static EP_INLINE int slices_of(const Term& term, int m) { return min(term.slices - first_slice(m), kThinSlices); }

  // The first half's rows. FP8 rows keep their scales in runs of 16.
  EP_INLINE int share() const {
    const u32 step = max(pass_.row_box, 16);
    return EP_CEIL_DIV(u32(task_.rows), 2 * step) * step;
  }

  template <class Use>
  EP_INLINE void each_term(Use use) const {
#pragma unroll 1
    for (int name = uniform(first_); name < kTerms; name += 2) {
      const int slices = uniform(slices_of(pass_.terms[name], task_.m));
      if (slices > 0) use(pass_.terms[name], slices);
    }
  }

  // The row in a column of one of a warp's groups. With its bits reversed, lanes that read together share no bank.
  static EP_INLINE u32 row_of(Warpgroup warpgroup, int group, u32 column) {
    return (group * kWarps + warpgroup.warp()) * 8 + (column % 2 * 4 | (column & 2) | column / 4);
  }

  // Rows past the last hold anything, and so do their sums.
  template <class Rows, int kSlices>
  static EP_INLINE void multiply(float (&sums)[kSlices][kGroups][4], const Stage<T>& stage, Warpgroup warpgroup) {
    const u32 lane = warpgroup.lane();
    const Vector* factor = reinterpret_cast<const Vector*>(shared<T>().stages[stage.index]) + lane;
#pragma unroll
    for (int step = 0; step < kDepth / 16; step += 2) {
      Vector pieces[kGroups];
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const u32 row = row_of(warpgroup, group, lane / 4);
        pieces[group] =
            Rows::read(stage, Rows::kRows % (8 * kWarps) ? row % Rows::kRows : row, narrowing_feature(step, lane, 0));
      }
#pragma unroll
      for (int i = 0; i < 2 * kSlices; ++i) {
        const int slice = i % kSlices, second = i / kSlices;
        const Vector fragment = factor[slice * (kSliceBytes / sizeof(Vector)) + (step + second) * 32];
#pragma unroll
        for (int group = 0; group < kGroups; ++group)
          mma(sums[slice][group], fragment.word, pieces[group].word[2 * second], pieces[group].word[2 * second + 1]);
      }
    }
  }

  // Entry [slice][group][2 * q + c] of the sums is rank 2 * (lane / 4) + q, in column 2 * (lane % 4) + c.
  template <int kSlices>
  EP_INLINE void write(const float (&sums)[kSlices][kGroups][4], const Term& term, Warpgroup warpgroup) const {
    const int lane = warpgroup.lane(), width = term.slices * kSliceRanks, own_rows = rows();
    u16* low = low_rows(pass_, term, task_) + (first_row() - task_.n) * width + first_slice(task_.m) * kSliceRanks +
               narrowing_rank(0, lane, 0);
#pragma unroll
    for (int i = 0; i < 2 * kGroups; ++i) {
      const int group = i / 2, c = i % 2, row = row_of(warpgroup, group, lane % 4 * 2 + c);
      if (row >= own_rows) continue;
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        const float* own = sums[slice][group] + c;
        *reinterpret_cast<u32*>(low + row * width + slice * kSliceRanks) =
            pack(own[0] * term.scale, own[2] * term.scale);
      }
    }
  }

  const Pass& pass_;
  const Task& task_;
  int first_;
};

}  // namespace ep
