// The MXFP4 main loop. Matrices are expanded in registers, which is where wgmma then takes them from.
// Both warpgroups work on every stage, one part each, since expanding costs more than multiplying a few rows.
//
// A lane expands the eight values of one word, which are not the eight that wgmma expects of it. Rather than move
// values between lanes, the rows are stored in the matching order: see `store_for_fp4`.
#pragma once

#include "gemm/multiply.cuh"
#include "ptx/mma.cuh"
#include "quantized/exponents.cuh"

namespace ep {

struct Fp4Choices : Defaults {
  static constexpr bool kCooperative = true;
  static constexpr int kMatrixBits = 4;
  static constexpr bool kHasExtras = true;
  struct alignas(16) Extras {
    // Copying stages together pays only for long lines. Two sets of two words for each line would leave pulls no room.
    StageExponents<(kHidden > 2560 && kScaleWords == 1) ? 4 : 1> exponents;
  };

  static EP_INLINE void store_piece(u16* row, int feature, const Vector& piece) {
    store_for_fp4(row + feature / 32 * 32, feature / 8 % 4, piece);
  }
};

// A thread's share of a stage's matrix.
template <class T>
class Fp4Matrix {
 public:
  // Its lines begin `shift` bits into their words of exponents.
  EP_INLINE Fp4Matrix(Warpgroup warpgroup, u32 shift) : shift_(shift) {
    const u32 first_line = warpgroup.index * T::kPart + warpgroup.warp() * 16, lane = warpgroup.lane();
    // Lanes point at 16 lines of two blocks of 32 values, through TMA's 64-byte swizzle.
    own_ = (first_line + lane % 16) * kPackedLine + (lane / 16 ^ lane / 2 % 4) * 16;
    own_exponents_ = (first_line + lane / 4) * kScaleWords;
  }

  // One slab's worth, and then as wgmma takes it: [half][step].
  struct Packed {
    u32 nibbles[2][4];
    u32 exponents[2][2];
  };
  struct Expanded {
    u32 a[2][4][4];
  };

  EP_INLINE Packed read(const Stage<T>& stage, int slab) const {
    Packed packed;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      load_matrices(packed.nibbles[half], stage.a() + (own_ ^ slab * 32) + half * kBox * kPackedLine);
#pragma unroll
      for (int q = 0; q < 2; ++q) {
        const u32* words = exponents_in(stage) + own_exponents_ + (half * kBox + q * 8) * kScaleWords;
        packed.exponents[half][q] = kScaleWords == 1 ? words[0] : __funnelshift_r(words[0], words[1], shift_);
      }
    }
    return packed;
  }

  static EP_INLINE Expanded expand(const Packed& packed, int slab) {
    Expanded expanded;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int half = i / 4, block = i / 2 % 2, q = i % 2;
      const Vector pairs = expand_fp4_quickly(packed.nibbles[half][i % 4], packed.exponents[half][q], 2 * slab + block);
#pragma unroll
      for (int j = 0; j < 4; ++j) expanded.a[half][2 * block + j / 2][j % 2 * 2 + q] = pairs.word[j];
    }
    return expanded;
  }

 private:
  static constexpr int kPackedLine = T::kStageDepth / 2;

  u32 shift_;
  u32 own_;
  u32 own_exponents_;
};

// With few rows, each warp multiplies by itself, and waits for no other. Its instruction sums 16 values of depth
// exactly as wgmma does.
template <int kWidth, class T>
EP_INLINE void fp4_loop_by_warps(const Multiplier<T>& multiplier, const Fp4Matrix<T>& matrix, Accumulators<T>& acc,
                                 Stage<T> stage, int stages) {
  // Lanes point at 8 rows of four pieces, which are two steps, through TMA's 128-byte swizzle.
  const u32 own = lane_id() % 8 * kLineBytes + (lane_id() / 8 ^ lane_id() % 8) * 16;
#pragma unroll 1
  do {
    multiplier.await(stage);
    typename Fp4Matrix<T>::Packed packed[2];
    u32 rows[2][2][kWidth / 8][4];  // [slab][two steps][8 rows]
#pragma unroll
    for (int slab = 0; slab < 2; ++slab) {
      packed[slab] = matrix.read(stage, slab);
      const u32 first = stage.b() + slab * T::kSlabBytes;
#pragma unroll
      for (int i = 0; i < kWidth / 4; ++i)
        load_matrices(rows[slab][i % 2][i / 2], first + i / 2 * 8 * kLineBytes + (own ^ i % 2 * 64));
    }
#pragma unroll
    for (int slab = 0; slab < 2; ++slab) {
      const auto expanded = matrix.expand(packed[slab], slab);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        const int half = i % 2, j = i / 2 % (kWidth / 8), step = i / (kWidth / 4);
        const u32* words = rows[slab][step / 2][j] + step % 2 * 2;
        mma(acc.four(half, j), expanded.a[half][step], words[0], words[1]);
      }
    }
    multiplier.release_after_loads(stage.empty());
    stage.advance();
  } while (--stages > 0);
}

// A slab of the matrix is read before the steps of the one before it are queued, and expanded after.
template <int kWidth, class T>
EP_INLINE void fp4_loop_by_warpgroups(const Multiplier<T>& multiplier, const Fp4Matrix<T>& matrix, Accumulators<T>& acc,
                                      Stage<T> stage, int stages) {
  const auto queue = [&](const typename Fp4Matrix<T>::Expanded& expanded, u32 rows) {
    wgmma_fence();
    wgmma_from_registers<kWidth>(acc.sum[0], expanded.a[0], rows);
    wgmma_from_registers<kWidth>(acc.sum[1], expanded.a[1], rows);
    wgmma_commit();
    part_schedule(stages);
  };
  multiplier.await(stage);
  auto first = matrix.expand(matrix.read(stage, 0), 0);
#pragma unroll 1
  do {
    const u32 rows = describe_operand(stage.b()), empty = stage.empty();
    auto packed = matrix.read(stage, 1);
    queue(first, rows);
    const auto second = matrix.expand(packed, 1);
    // After the last stage this reads the same again, which is cheaper than a branch.
    if (--stages > 0) stage.advance();
    multiplier.await(stage);
    packed = matrix.read(stage, 0);
    queue(second, rows + T::kSlabBytes / 16);
    wgmma_wait<0>();
    multiplier.release(empty);
    first = matrix.expand(packed, 0);
  } while (stages > 0);
}

template <int kWidth, class T>
EP_INLINE void fp4_loop(const Multiplier<T>& multiplier, const Fp4Matrix<T>& matrix, Accumulators<T>& acc,
                        Stage<T> stage, int stages) {
  if constexpr (kWidth < 32) {
    fp4_loop_by_warps<kWidth>(multiplier, matrix, acc, stage, stages);
  } else {
    fp4_loop_by_warpgroups<kWidth>(multiplier, matrix, acc, stage, stages);
  }
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    float& sum = acc.sum[i % 2][i / 2];
    pin(sum);
    sum *= kFp4Shortfall;
  }
}

}  // namespace ep
