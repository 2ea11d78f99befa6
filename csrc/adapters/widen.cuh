// A term's second product: `low @ factor.T` joins a tile's sums after its main loop, one slice at a time.
//
// The first slice is fetched before the main loop, which hides the latency. It waits in the shared memory that the
// epilogue transposes through.
#pragma once

#include "adapters/packed.cuh"
#include "gemm/multiply.cuh"

namespace ep {

// `kRowsAreA`: the sums lie as the FP8 main loop has them. `locate()` gives the Term and the number of tiles that its
// GEMM has. It is called again after the main loop, which has no registers to keep them in.
template <class T, bool kRowsAreA, class Locate>
class Widening {
 public:
  EP_INLINE Widening(const Pass& pass, const Task& task, Warpgroup warpgroup, Locate locate)
      : pass_(pass), task_(task), warpgroup_(warpgroup), locate_(locate) {
    if constexpr (T::kAdapted) {
      if (locate().term.slices) fetch<true, kKeepsFactor>(0);
    }
  }

  // The whole warpgroup calls it.
  EP_INLINE void add_to(Accumulators<T>& acc) {
    if constexpr (T::kAdapted) {
#pragma unroll 1
      for (int slice = 0; slice < locate_().term.slices; ++slice) {
        if (slice > 0) fetch<true, kKeepsFactor>(slice);
        fetch<false, !kKeepsFactor>(slice);
        await_copies<0>();
        if constexpr (kContended) fence_shared_proxy();
        warpgroup_.sync();
        if constexpr (kStagesFactor) own_[0] = *staged_factor(0), own_[1] = *staged_factor(1);
        if constexpr (kRowsAreA) {
          add_by_rows(acc);
        } else if constexpr (kContended) {
          add_at_once(acc);
        } else {
          add_by_features(acc);
        }
        warpgroup_.sync();
      }
    }
  }

 private:
  static constexpr int kFragments = 2 * T::kPart / 16;  // of a tile and a slice
  // A warp's own operand is fetched before the main loop too, unless that would make ptxas spill. The MXFP4 loops have
  // no register for it, but their few rows leave room behind `low`.
  static constexpr bool kKeepsFactor = !T::kExpands && !(kRowsAreA && T::kBorrows);
  static constexpr bool kStagesFactor = T::kCooperative && !kRowsAreA;
  // The other warpgroup's main loop keeps the tensor cores busy, and every instruction waits for its place there.
  static constexpr bool kContended = !T::kCooperative && !T::kExpands;

  // Where a piece of `low` is staged. A row has two.
  static EP_INLINE int swizzled(int piece) { return piece ^ (piece >> 3 & 1); }

  EP_INLINE char* staging() const { return shared<T>().transposed[warpgroup_.index]; }

  EP_INLINE Vector* staged_factor(int half) const {
    static_assert((T::kRows * 2 + 2 * kWarpgroupThreads) * sizeof(Vector) <= Shared<T>::kTransposeBytes);
    return reinterpret_cast<Vector*>(staging()) + T::kRows * 2 + half * kWarpgroupThreads + warpgroup_.thread;
  }

  // One operand goes to shared memory, since all warps need it. The other is each warp's own.
  template <bool kShared, bool kOwn>
  EP_INLINE void fetch(int slice) {
    const auto [term, tiles] = locate_();
    // With an odd number of tiles, the second block of the last cluster has none.
    const int first = (min(task_.m, tiles - 1) * term.slices + slice) * kFragments;
    const Vector* factor = packed_factor<T>(pass_, task_.expert, term.widening) + first * 32;
    const u16* low = low_rows(pass_, term, task_) + slice * kSliceRanks;
    const int width = term.slices * kSliceRanks, lane = warpgroup_.lane();
    if constexpr (kShared) {
      constexpr int kPieces = kRowsAreA ? kFragments * 32 : T::kRows * 2;
      static_assert(kPieces * sizeof(Vector) <= Shared<T>::kTransposeBytes);
#pragma unroll
      for (int done = 0; done < kPieces; done += kWarpgroupThreads) {
        const int i = done + warpgroup_.thread;
        const bool valid = kRowsAreA || i / 2 < task_.rows;
        const void* source =
            kRowsAreA ? static_cast<const void*>(factor + i) : low + (valid ? i / 2 : 0) * width + i % 2 * 8;
        copy_piece(shared_address(staging()) + (kRowsAreA ? i : swizzled(i)) * sizeof(Vector), source, valid);
      }
    }
    if constexpr (kOwn) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if constexpr (kRowsAreA) {
          const int row =
              min(warpgroup_.index * kBox + warpgroup_.warp() * 16 + fragment_line(lane, i), task_.rows - 1);
#pragma unroll
          for (int word = i; word < 4; word += 2) {
            const u16* ranks = low + row * width + widening_rank(0, lane, word);
            own_[0].word[word] = __float_as_uint(load_float_shared_by_sms(reinterpret_cast<const float*>(ranks)));
          }
        } else {
          const int fragment = T::kCooperative * warpgroup_.index * 8 + i * 4 + warpgroup_.warp();
          if constexpr (kStagesFactor) {
            copy_piece(shared_address(staged_factor(i)), factor + fragment * 32 + lane, true);
          } else {
            own_[i] = load_shared_by_sms(factor + fragment * 32 + lane);
          }
        }
      }
    }
    if constexpr (kShared) commit_copies();
  }

  EP_INLINE void add_at_once(Accumulators<T>& acc) const {
    const u32 low = describe_operand(shared_address(staging()));
    acc.pin_all();
    wgmma_fence();
#pragma unroll
    for (int half = 0; half < 2; ++half) wgmma_one_step(acc.sum[half], own_[half].word, low);
    wgmma_commit();
    wgmma_wait<0>();
    acc.pin_all();
  }

  EP_INLINE void add_by_features(Accumulators<T>& acc) const {
    const int lane = warpgroup_.lane(), rows = uniform(task_.rows);
    const u32 low =
        shared_address(staging()) + swizzled((lane / 16 * 8 + lane % 8) * 2 + lane / 8 % 2) * sizeof(Vector);
#pragma unroll
    for (int j = 0; j < T::kRows / 8; j += 2) {
      if (j % 4 == 0 && 8 * j >= rows) break;
      u32 ranks[4];
      load_matrices(ranks, low + j * 8 * kSliceRanks * 2);
#pragma unroll
      for (int i = 0; i < 4; ++i) mma(acc.four(i % 2, j + i / 2), own_[i % 2].word, ranks[i & 2], ranks[i | 1]);
    }
  }

  EP_INLINE void add_by_rows(Accumulators<T>& acc) const {
    const Vector* factor = reinterpret_cast<const Vector*>(staging()) + warpgroup_.lane();
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      const Vector fragment = factor[i * 32];
#pragma unroll
      for (int q = 0; q < 2; ++q)
        mma(acc.four(i / 8, i % 8 * 2 + q), own_[0].word, fragment.word[q], fragment.word[q + 2]);
    }
  }

  const Pass& pass_;
  const Task& task_;
  Warpgroup warpgroup_;
  Locate locate_;
  Vector own_[2];
};

struct TermOfGemm {
  const Term& term;
  int tiles;
};

template <class T, bool kRowsAreA = false, class Locate>
EP_INLINE Widening<T, kRowsAreA, Locate> widening(const Pass& pass, const Task& task, Warpgroup warpgroup,
                                                  Locate locate) {
  return {pass, task, warpgroup, locate};
}

}  // namespace ep
