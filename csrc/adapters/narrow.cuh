// A term's first product: one slice of `low = scale * rows @ factor.T`, for one tile of rows.
//
// It is too thin for the stages, whose tensor cores would wait on its rows. It is a side task: each warpgroup of the
// cluster reads its share of the rows straight from L2, while the other has the main loop. The four warps split the
// depth in a fixed way, so a row's bits depend on that row alone.
#pragma once

#include "adapters/packed.cuh"
#include "gemm/warpgroup.cuh"
#include "ptx/narrow.cuh"

namespace ep {

// A tile's rows in a ring. `fetch` loads eight features, and `expand` makes elements of them once they have come.
struct ElementRows {
  const u16* first;
  int features;

  EP_INLINE Vector fetch(int row, int feature) const { return load_shared_by_sms(first + row * features + feature); }
  static EP_INLINE Vector expand(const Vector& fetched) { return fetched; }
};

struct Fp8Rows {
  const char* first;
  int features;
  const float* scales;  // for every 128 features, a line with each row's
  int scale_stride;

  EP_INLINE Vector fetch(int row, int feature) const {
    const uint2 values = load_pair_shared_by_sms(first + row * features + feature);
    return {
        {values.x, values.y, __float_as_uint(load_float_shared_by_sms(scales + feature / 128 * scale_stride + row))}};
  }
  static EP_INLINE Vector expand(const Vector& fetched) {
    return expand_fp8(fetched.word[0], fetched.word[1], __uint_as_float(fetched.word[2]));
  }
};

template <class T>
class Narrowing {
 public:
  EP_INLINE Narrowing(const Pass& pass, const Task& task, Warpgroup warpgroup, const Term& term, int slice)
      : pass_(pass), task_(task), warpgroup_(warpgroup), term_(term), slice_(slice) {}

  template <class Rows>
  EP_INLINE void run(const Rows& rows) const {
    const int share = EP_CEIL_DIV(u32(task_.rows), 16u * pass_.cluster_blocks) * 8;
    const int begin = (block_in_cluster() * 2 + warpgroup_.index) * share, end = min(begin + share, task_.rows);
#pragma unroll 1
    for (int first = begin; first < end; first += kGroups * 8) {
      float sums[kGroups][4] = {};
      multiply(sums, rows, first, end);
      write(sums, first, end);
    }
  }

 private:
  static constexpr int kGroups = T::kRows / 32;  // of 8 rows: a quarter of a tile
  static constexpr int kBoxes = 2;               // of depth, that a warp has in flight
  static constexpr int kWarps = kWarpgroupThreads / 32;

  // Entry [j][2 * q + c] of the sums is rank lane / 4 + 8 * q of row first + 8 * j + 2 * (lane % 4) + c.
  template <class Rows>
  EP_INLINE void multiply(float (&sums)[kGroups][4], const Rows& rows, int first, int end) const {
    const int steps = narrowing_steps(rows.features), lane = warpgroup_.lane();
    const Vector* factor = packed_factor<T>(pass_, task_.expert, term_.narrowing) + slice_ * steps * 32 + lane;
#pragma unroll 1
    for (int box = warpgroup_.warp(); box * 4 < steps; box += kBoxes * kWarps) {
      Vector fragments[4 * kBoxes] = {}, pieces[2 * kBoxes][kGroups] = {};
#pragma unroll
      for (int i = 0; i < 2 * kBoxes; ++i) {
        const int step = (box + i / 2 * kWarps) * 4 + i % 2 * 2, feature = narrowing_feature(step, lane, 0);
#pragma unroll
        for (int k = 0; k < 2; ++k) {
          if (step < steps) fragments[2 * i + k] = load_shared_by_sms(factor + (step + k) * 32);
        }
#pragma unroll
        for (int j = 0; j < kGroups; ++j) {
          const int row = first + 8 * j + lane / 4;
          if (row < end && feature < rows.features) pieces[i][j] = rows.fetch(row, feature);
        }
      }
#pragma unroll
      for (int i = 0; i < 2 * kBoxes; ++i) {
#pragma unroll
        for (int j = 0; j < kGroups; ++j) pieces[i][j] = Rows::expand(pieces[i][j]);
#pragma unroll
        for (int k = 0; k < 2 * kGroups; ++k) {
          const u32* words = pieces[i][k % kGroups].word + k / kGroups * 2;
          mma(sums[k % kGroups], fragments[2 * i + k / kGroups].word, words[0], words[1]);
        }
      }
    }
  }

  // The warps' sums meet in shared memory, which has room for half of them.
  EP_INLINE void write(const float (&sums)[kGroups][4], int first, int end) const {
    constexpr int kHalf = kGroups / 2, kFloats = kHalf * 8 * kSliceRanks;
    static_assert(kWarps * kFloats * 4 <= Shared<T>::kTransposeBytes);
    float* parts = reinterpret_cast<float*>(shared<T>().transposed[warpgroup_.index]);
    const int lane = warpgroup_.lane(), thread = warpgroup_.thread, width = term_.slices * kSliceRanks;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int i = 0; i < 4 * kHalf; ++i) {
        const int row = i / 4 * 8 + lane % 4 * 2 + i % 2, rank = lane / 4 + i / 2 % 2 * 8;
        parts[warpgroup_.warp() * kFloats + row * kSliceRanks + rank] = sums[half * kHalf + i / 4][i % 4];
      }
      warpgroup_.sync();
      const int row = first + half * kHalf * 8 + thread / 2;
      if (thread < kFloats / 8 && row < end) {
        float low[8] = {};
#pragma unroll
        for (int i = 0; i < 8 * kWarps; ++i) low[i % 8] += parts[i / 8 * kFloats + thread * 8 + i % 8];
#pragma unroll
        for (int i = 0; i < 8; ++i) low[i] *= term_.scale;
        store(low_rows(pass_, term_, task_) + row * width + slice_ * kSliceRanks + thread % 2 * 8, pack(low));
      }
      warpgroup_.sync();
    }
  }

  const Pass& pass_;
  const Task& task_;
  Warpgroup warpgroup_;
  const Term& term_;
  int slice_;
};

// Side tasks of a tile are numbered like tiles of features, and both blocks of a cluster work on each.
EP_INLINE int side_task_number(const Pass& pass, const Task& task) { return task.m >> (pass.cluster_blocks - 1); }

}  // namespace ep
