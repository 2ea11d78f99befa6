// One side of a GEMM's tile, on its way from device memory through the stages to the tensor cores.
#pragma once

#include "portable/params.cuh"
#include "ptx/mma.cuh"
#include "quantized/formats.cuh"

namespace ep {

// What an operand holds: `kBits` to a value and, below 16, scales as `Scaled` lays them out.
template <int kValueBits, class Scaled = Format<kValueBits>>
struct Values {
  static constexpr int kBits = kValueBits;
  using F = Scaled;
};

// Rows in FP8 have scales of their own.
struct Fp8Rows : Format<8> {
  static constexpr u32 kBlockLines = 1;
};

// A stage has `kSide` rows or columns of the tile, by `kDepth`. Lines run along the depth or, if `kTransposed`, across.
// A thread copies pieces of 16 bytes. Quantised ones wait in the stage beside their scales, and that thread expands
// them.
template <class V, int kSide, int kDepth, bool kTransposed, int kThreads>
class Operand {
  static constexpr int kLines = kTransposed ? kDepth : kSide, kWidth = kTransposed ? kSide : kDepth;
  static constexpr int kPieceValues = 128 / V::kBits, kLinePieces = kWidth / kPieceValues;
  static constexpr int kPieces = kLines * kLinePieces;
  static_assert(kWidth % 64 == 0 && kPieces % kThreads == 0);

 public:
  static constexpr bool kExpands = V::kBits < 16;
  static constexpr int kStageBytes = kPieces * (kExpands ? 16 + 4 : 16);
  static constexpr int kExpandedBytes = kExpands ? kLines * kWidth * 2 : 0;

  // The tile begins at `side` and at `depth`. Lines from `end` on read as zeros.
  EP_INLINE Operand(const Lines& lines, int expert, int side, int depth, int end)
      : lines_(lines),
        expert_(expert),
        first_line_(kTransposed ? depth : side),
        first_column_(kTransposed ? side : depth),
        end_(end) {}

  // Starts to copy the `step`-th stage's worth.
  EP_INLINE void copy(char* stage, int step) const {
    const u32 target = shared_address(stage);
#pragma unroll
    for (int i = 0; i < kPieces / kThreads; ++i) {
      const u32 piece = i * kThreads + threadIdx.x;
      const auto [line, column] = place(piece, step);
      const bool inside = line < end_ && column < lines_.width;
      const char* source = lines_.data + expert_ * lines_.expert_stride + line * lines_.stride + column / 8 * V::kBits;
      copy_piece(target + (kExpands ? piece * 16 : offset(piece / kLinePieces, piece % kLinePieces)), source, inside);
      if constexpr (kExpands) {
        // The least that can be copied is the word that holds the scale.
        const u64 word = inside ? scale_at(line, column) / 4 * 4 : reinterpret_cast<u64>(lines_.data);
        copy_word(target + kPieces * 16 + piece * 4, reinterpret_cast<const void*>(word), inside * 4);
      }
    }
  }

  // Where the stage's 16-bit values are, once all threads have called this.
  EP_INLINE u32 expand(const char* stage, int step, char* expanded) const {
    if constexpr (kExpands) {
#pragma unroll
      for (int i = 0; i < kPieces / kThreads; ++i) {
        const u32 piece = i * kThreads + threadIdx.x;
        const auto [line, column] = place(piece, step);
        const Vector packed = reinterpret_cast<const Vector*>(stage)[piece];
        const u32 word = reinterpret_cast<const u32*>(stage + kPieces * 16)[piece];
        const u32 scale = typename V::F::Scale(word >> scale_at(line, column) % 4 * 8);
#pragma unroll
        for (int j = 0; j < kPieceValues / 8; ++j) {
          const u32 at = offset(piece / kLinePieces, piece % kLinePieces * (kPieceValues / 8) + j);
          *reinterpret_cast<Vector*>(expanded + at) = V::F::expand(&packed, j, scale);
        }
      }
    }
    return shared_address(kExpands ? expanded : stage);
  }

  // Sixteen rows or columns of the tile from `side` on, by 16 of depth, as `mma` takes its `a`.
  static EP_INLINE void read(u32 (&words)[4], u32 values, u32 side, u32 depth) {
    const u32 lane = lane_id();
    side += lane / 8 % 2 * 8, depth += lane / 16 * 8;
    if constexpr (kTransposed) {
      load_matrices_transposed(words, values + offset(depth + lane % 8, side / 8));
    } else {
      load_matrices(words, values + offset(side + lane % 8, depth / 8));
    }
  }

 private:
  struct Place {
    int line;
    int column;
  };

  EP_INLINE Place place(u32 piece, int step) const {
    return {first_line_ + int(piece / kLinePieces) + (kTransposed ? step * kDepth : 0),
            first_column_ + int(piece % kLinePieces) * kPieceValues + (kTransposed ? 0 : step * kDepth)};
  }

  EP_INLINE u64 scale_at(u32 line, u32 column) const {
    using F = typename V::F;
    const i64 first = expert_ * lines_.scale_expert_stride + line / F::kBlockLines * lines_.scale_stride;
    return reinterpret_cast<u64>(static_cast<const typename F::Scale*>(lines_.scales) + first +
                                 column / F::kBlockColumns);
  }

  // Swizzled, so that no bank is shared by a piece's eight lines, nor by eight threads that expand.
  static EP_INLINE u32 offset(u32 line, u32 piece) {
    return line * kWidth * 2 + (piece ^ line % 8 ^ piece / 8 * 3) * 16;
  }

  const Lines& lines_;
  int expert_;
  int first_line_;
  int first_column_;
  int end_;
};

}  // namespace ep
