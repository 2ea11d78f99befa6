// Rounds a tile to the element type and turns it, through shared memory, into 16-byte pieces of rows.
#pragma once

#include "gemm/multiply.cuh"

namespace ep {

template <class T>
class Output {
 public:
  static constexpr int kPieces = 4;  // per thread and chunk

  // Packing frees half of the accumulators' registers for the epilogue's own work.
  EP_INLINE Output(Warpgroup warpgroup, const Accumulators<T>& acc) : warpgroup_(warpgroup) {
#pragma unroll
    for (int i = 0; i < 2 * kPairs; ++i) {
      const float* sums = &acc.sum[i / kPairs][i % kPairs * 2];
      pairs_[i / kPairs][i % kPairs] = pack(sums[0], sums[1]);
    }
  }

  // The usual split of a chunk: a thread has 8 features of 4 rows.
  EP_INLINE int feature() const { return warpgroup_.thread % 16 * 8; }
  EP_INLINE int row(int first, int i) const { return first + warpgroup_.thread / 16 + 8 * i; }

  // Reads the chunk that begins at row `first`. `place(i)` is the row in the chunk, and the piece in it, of the i-th.
  // With `kBoth` the two warpgroups read together, and pieces 16 to 31 of a row are the second warpgroup's.
  template <bool kBoth, class Place>
  EP_INLINE void read(int first, Vector (&pieces)[kPieces], Place place) const {
    const u32 base = shared_address(shared<T>().transposed[warpgroup_.index]);
    const int line = warpgroup_.lane() / 16 * 8 + warpgroup_.lane() % 8,
              piece = warpgroup_.warp() * 2 + warpgroup_.lane() / 8 % 2;
#pragma unroll
    for (int chunk = 0; chunk < T::kRows / kChunkRows; ++chunk) {
      if (first != chunk * kChunkRows) continue;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const u32* pairs = &pairs_[i / 2][chunk * 8 + i % 2 * 4];
        store_matrices_transposed(base + offset(line + i % 2 * 16, piece + i / 2 * 8), pairs[0], pairs[1], pairs[2],
                                  pairs[3]);
      }
    }
    kBoth ? Warpgroup::sync_both() : warpgroup_.sync();
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      const uint2 at = place(i);
      pieces[i] = *reinterpret_cast<const Vector*>(shared<T>().transposed[kBoth ? at.y / 16 : warpgroup_.index] +
                                                   offset(at.x, at.y % 16));
    }
    kBoth ? Warpgroup::sync_both() : warpgroup_.sync();
  }

  EP_INLINE void read(int first, Vector (&pieces)[kPieces]) const {
    read<false>(first, pieces, [&](int i) { return uint2{u32(row(0, i)), u32(feature()) / 8}; });
  }

  // Stores the first `rows` rows. `target(row)` is where the tile's first feature goes, and `features` remain there.
  template <class Target>
  EP_INLINE void write(int rows, int features, Target target) const {
#pragma unroll 1
    for (int first = 0; first < rows; first += kChunkRows) {
      Vector pieces[kPieces];
      read(first, pieces);
#pragma unroll
      for (int i = 0; i < kPieces; ++i) {
        if (row(first, i) < rows && feature() < features) store_streaming(target(row(first, i)) + feature(), pieces[i]);
      }
    }
  }

 private:
  static constexpr int kPairs = T::kRows / 4;

  // Swizzled, so that neither the eight rows of a matrix nor eight pieces of a row share a bank.
  static EP_INLINE int offset(int row, int piece) { return row * kTileFeatures * 2 + (piece ^ row % 8) * 16; }

  u32 pairs_[2][kPairs];
  Warpgroup warpgroup_;
};

// One word per row of a tile: loaded before the main loop, which hides the latency, and shared after it.
template <class T>
struct RowWords {
  static constexpr int kEach = EP_CEIL_DIV(T::kRows, kWarpgroupThreads);
  Warpgroup warpgroup;
  int word[kEach];

  EP_INLINE int row(int i) const { return warpgroup.thread + i * kWarpgroupThreads; }

  EP_INLINE void load(const void* words, const Task& task) {
#pragma unroll
    for (int i = 0; i < kEach; ++i)
      word[i] = row(i) < task.rows ? static_cast<const int*>(words)[task.first_row + row(i)] : 0;
  }

  // Sets each row's `row_info` to `info(row, word)`. The first sync of `Output<T>::read` publishes it.
  template <class Info>
  EP_INLINE const i64* share(const Task& task, Info info) const {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (row(i) < task.rows) control<T>().row_info[warpgroup.index][row(i)] = info(row(i), word[i]);
    }
    return control<T>().row_info[warpgroup.index];
  }
};

}  // namespace ep
