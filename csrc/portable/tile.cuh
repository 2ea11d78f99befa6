// One tile of a GEMM, by one block. Every tile size sums over the depth in the same order, and so gives the same bits.
#pragma once

#include "portable/operand.cuh"

namespace ep {

// Experts with few rows are bound by reading their matrices, which takes many blocks with much depth on its way.
struct SmallTile {
  static constexpr int kRows = kSmallRows, kColumns = kSmallColumns, kDepth = 128;
  static constexpr int kThreads = kSmallThreads, kShared = kSmallShared;
};

struct LargeTile {
  static constexpr int kRows = kLargeRows, kColumns = kLargeColumns, kDepth = 64;
  static constexpr int kThreads = kLargeThreads, kShared = kLargeShared;
};

// `A` gives the tile's rows, and `B` its columns. Four warps lie side by side.
template <class Size, class A, class B>
class Tile {
 public:
  // Only the first `rows` rows are wanted.
  EP_INLINE explicit Tile(int rows) : rows_(rows) {}

  EP_INLINE void multiply(const A& a, const B& b, int depth) {
    const int steps = EP_CEIL_DIV(depth, Size::kDepth);
    const auto stage = [](u32 step) { return dynamic_shared() + kExpandedBytes + step % kStages * kStageBytes; };
    const auto copy = [&](int step) {
      if (step < steps) a.copy(stage(step), step), b.copy(stage(step) + A::kStageBytes, step);
      commit_copies();  // even none, so that a step's copies are always as many batches back
    };
#pragma unroll 1
    for (int step = 0; step < kStages - 1; ++step) copy(step);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      await_copies<kStages - 2>();
      __syncthreads();  // This step's copies have all landed, and the step before has been read.
      copy(step + kStages - 1);
      const u32 of_a = a.expand(stage(step), step, dynamic_shared());
      const u32 of_b = b.expand(stage(step) + A::kStageBytes, step, dynamic_shared() + A::kExpandedBytes);
      if constexpr (kExpandedBytes > 0) __syncthreads();
      // The same loop twice, since a branch for every 16 rows would keep a full tile's loads from running ahead.
      rows_ >= first_row() + 16 * kDown ? accumulate<true>(of_a, of_b) : accumulate<false>(of_a, of_b);
    }
  }

  // Calls `use(row, column, sums)` on every eight columns of the wanted rows. It leaves the shared memory free.
  template <class Use>
  EP_INLINE void each_piece(Use use) const {
    constexpr int kStride = Size::kColumns + 8;  // so that four rows of a warp's pairs fill the banks
    static_assert(Size::kRows * kStride * sizeof(float) <= Size::kShared);
    float* sums = reinterpret_cast<float*>(dynamic_shared());
    float* own = sums + (first_row() + lane_id() / 4) * kStride + first_column() + lane_id() % 4 * 2;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kDown * kAcross * 4; ++i) {
      const int down = i / 4 / kAcross, across = i / 4 % kAcross;
      own[(down * 16 + i / 2 % 2 * 8) * kStride + across * 8 + i % 2] = sums_[down][across][i % 4];
    }
    __syncthreads();
    for (int piece = threadIdx.x; piece < rows_ * (Size::kColumns / 8); piece += Size::kThreads) {
      const int row = piece / (Size::kColumns / 8), column = piece % (Size::kColumns / 8) * 8;
      use(row, column, *reinterpret_cast<const Floats*>(sums + row * kStride + column));
    }
    __syncthreads();
  }

  struct alignas(16) Floats {
    float value[8];
  };

 private:
  static constexpr int kExpandedBytes = A::kExpandedBytes + B::kExpandedBytes;
  static constexpr int kStageBytes = A::kStageBytes + B::kStageBytes;
  static constexpr int kStages = (Size::kShared - kExpandedBytes) / kStageBytes;
  static_assert(kStages >= 3);
  // A warp's share, in the 16 by 8 of one `mma`.
  static constexpr int kDown = Size::kRows / (Size::kThreads / 128) / 16, kAcross = Size::kColumns / 4 / 8;

  static EP_INLINE int first_row() { return threadIdx.x / 128 * kDown * 16; }
  static EP_INLINE int first_column() { return threadIdx.x / 32 % 4 * kAcross * 8; }

  template <bool kFull>
  EP_INLINE void accumulate(u32 of_a, u32 of_b) {
#pragma unroll
    for (int depth = 0; depth < Size::kDepth; depth += 16) {
      u32 columns[kAcross / 2][4], rows[4];
#pragma unroll
      for (int i = 0; i < kAcross / 2; ++i) B::read(columns[i], of_b, first_column() + 16 * i, depth);
#pragma unroll
      for (int down = 0; down < kDown; ++down) {
        if (!kFull && kDown > 1 && first_row() + 16 * down >= rows_) break;
        A::read(rows, of_a, first_row() + 16 * down, depth);
#pragma unroll
        for (int i = 0; i < kAcross; ++i) mma(sums_[down][i], rows, columns[i / 2][i % 2], columns[i / 2][i % 2 + 2]);
      }
    }
  }

  int rows_;
  float sums_[kDown][kAcross][4] = {};
};

}  // namespace ep
