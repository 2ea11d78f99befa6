// The FP8 forward's epilogues. A warp has all features of its 16 rows, so it needs no other warp.
#pragma once

#include "moe/steps.cuh"
#include "ptx/narrow.cuh"

namespace ep {

template <class T>
class WarpOutput {
 public:
  EP_INLINE WarpOutput(Warpgroup warpgroup, const Task& task)
      : lane_(warpgroup.lane()),
        first_row_(warpgroup.index * kBox + warpgroup.warp() * 16),
        rows_(task.rows - first_row_),
        staging_(shared<T>().transposed[warpgroup.index] + warpgroup.warp() * 16 * kLineBytes) {}

  EP_INLINE int first_row() const { return first_row_; }
  EP_INLINE int rows() const { return rows_; }

  // Lane r has the `target` of row r, where `features` remain.
  EP_INLINE void write_sums(const Accumulators<T>& acc, u16* target, int features) const {
    char* targets[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      targets[i] = reinterpret_cast<char*>(__shfl_sync(kAllLanes, reinterpret_cast<i64>(target), row_read(i)));
#pragma unroll
    for (int line = 0; line < 2 * T::kPart / kBox; ++line) {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float* s = &acc.sum[line / 2][line % 2 * 32 + j * 8];
        store_matrices(shared_address(at(lane_ % 16, 2 * j + lane_ / 16)), pack(s[0], s[1]), pack(s[2], s[3]),
                       pack(s[4], s[5]), pack(s[6], s[7]));
      }
      read(2 * (features - line * kBox), [&](int i, int byte, const Vector& piece) {
        store_streaming(targets[i] + line * kLineBytes + byte, piece);
      });
    }
  }

  // A tile is exactly this many blocks of 128 activations.
  static constexpr int kBlocks = 2 / T::kProjections;

  // Writes one `block`, of which a quad of lanes holds a row's values. The addresses are row 0's.
  EP_INLINE void write_activations(const Accumulators<T>& acc, int block, const Activation& activation, char* target,
                                   float* scales, int features) const {
    constexpr int kValues = T::kPart / 4;
#pragma unroll
    for (int q = 0; q < 2; ++q) {
      float values[kValues];
#pragma unroll
      for (int n = 0; n < kValues; ++n) {
        const int i = (T::kInterleaved ? n % 16 * 4 : n / 2 * 4 + n % 2) + 2 * q;
        const Vector rounded = {{T::kInterleaved ? pack(acc.sum[n / 16][i], acc.sum[n / 16][i + 1])
                                                 : pack(acc.sum[block][i], acc.sum[T::kGated ? 1 : block][i])}};
        values[n] = T::Functor::of(activation, element(rounded, 0), element(rounded, 1)).value;
      }
      const Fp8Scale scale(values);
      const int row = lane_ / 4 + 8 * q;
      if (lane_ % 4 == 0 && row < rows_ && features > 0) scales[row] = scale.value;
#pragma unroll
      for (int n = 0; n < kValues; n += 2) {
        const u16 pair = scale.quantize(values[n], values[n + 1]);
        char* eight = at(row, n / 4) + n % 4 * 4;
        if constexpr (T::kInterleaved) {
          eight[lane_ % 4] = char(pair), eight[lane_ % 4 + 4] = char(pair >> 8);
        } else {
          reinterpret_cast<u16*>(eight)[lane_ % 4] = pair;
        }
      }
    }
    read(features,
         [&](int i, int byte, const Vector& piece) { store(target + row_read(i) * kIntermediate + byte, piece); });
  }

 private:
  // Staging is a line per row. Swizzled, so that neither eight rows nor a row's eight pieces share a bank.
  EP_INLINE char* at(int row, int piece) const { return staging_ + row * kLineBytes + (piece ^ row % 8) * 16; }

  EP_INLINE int row_read(int i) const { return lane_ / 8 + 4 * i; }

  // Calls `use(i, byte, piece)` on this lane's piece of each of its four rows, within the first `bytes` of the line.
  template <class Use>
  EP_INLINE void read(int bytes, Use use) const {
    Vector pieces[4];
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 4; ++i) pieces[i] = *reinterpret_cast<const Vector*>(at(row_read(i), lane_ % 8));
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (row_read(i) < rows_ && int(lane_ % 8 * 16) < bytes) use(i, lane_ % 8 * 16, pieces[i]);
    }
  }

  u32 lane_;
  int first_row_;
  int rows_;
  char* staging_;
};

}  // namespace ep
