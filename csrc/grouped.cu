// Grouped GEMMs for GPUs without wgmma. No block waits for another, and no sum is split between blocks.
#include "portable/row_tiles.cuh"
#include "portable/tile.cuh"

namespace ep {

#if EP_SMALL
using Size = SmallTile;
#else
using Size = LargeTile;
#endif

template <class V, bool kTransposed>
using ForRows = Operand<V, Size::kRows, Size::kDepth, kTransposed, Size::kThreads>;

template <class V, bool kTransposed>
using ForColumns = Operand<V, Size::kColumns, Size::kDepth, kTransposed, Size::kThreads>;

// The tile begins at `first_row` and `first_column` of `out`.
template <class Tile>
EP_INLINE void write(const GroupedParams& p, const Tile& tile, int expert, int first_row, int first_column) {
  using Floats = typename Tile::Floats;
  tile.each_piece([&](int row, int column, Floats sums) {
    column += first_column;
    if (column >= p.columns) return;
    const i64 at = expert * p.out_expert_stride + (first_row + row) * p.out_stride + column;
    const Floats addend = p.addend ? *reinterpret_cast<const Floats*>(p.addend + at) : Floats{};
#pragma unroll
    for (int i = 0; i < 8; ++i) sums.value[i] += addend.value[i];
    if (p.bias) {
      const Scalars bias = {const_cast<void*>(p.bias), p.bias_wide};
#pragma unroll
      for (int i = 0; i < 8; ++i) sums.value[i] += load(bias, i64(expert) * p.columns + column + i);
    }
    if (p.out_wide) {
      *reinterpret_cast<Floats*>(static_cast<float*>(p.out) + at) = sums;
    } else {
      store(static_cast<u16*>(p.out) + at, pack(sums.value));
    }
  });
}

#if EP_PRODUCTS

// For each expert, the transpose of its rows of `a` times its rows of `b`.
EP_INLINE void run(const GroupedParams& p) {
  using A = ForRows<Values<16>, true>;
  using B = ForColumns<Values<16>, true>;
  const int across = EP_CEIL_DIV(p.columns, Size::kColumns), each = across * EP_CEIL_DIV(p.lines, Size::kRows);
  for (int number = blockIdx.x; number < p.experts * each; number += gridDim.x) {
    const int expert = number / each, line = number % each / across * Size::kRows,
              column = number % across * Size::kColumns;
    const int start = expert ? p.offsets[expert - 1] : 0, end = p.offsets[expert];
    if (start == end && p.addend == p.out) continue;
    Tile<Size, A, B> tile(min(Size::kRows, p.lines - line));
    tile.multiply({p.a, 0, line, start, end}, {p.b, 0, column, start, end}, end - start);
    write(p, tile, expert, line, column);
  }
}

#else

// Each row of `a` times its expert's matrix in `b`, whose lines are the columns of `out` unless it is transposed.
EP_INLINE void run(const GroupedParams& p) {
  using A = ForRows<Values<EP_ROW_BITS, Fp8Rows>, false>;
  using B = ForColumns<Values<EP_MATRIX_BITS>, EP_TRANSPOSED>;
  RowTiles<Size> tiles(p);
  for (int number = blockIdx.x;; number += gridDim.x) {
    const RowTile at = tiles.locate(number);
    if (at.expert < 0) return;
    Tile<Size, A, B> tile(min(Size::kRows, at.end - at.row));
    tile.multiply({p.a, 0, at.row, 0, at.end}, {p.b, at.expert, at.column, 0, p.b.count}, p.a.width);
    write(p, tile, at.expert, at.row, at.column);
  }
}

#endif

extern "C" __global__ void __launch_bounds__(Size::kThreads, 2) ep_grouped(const __grid_constant__ GroupedParams p) {
  run(p);
}

}  // namespace ep
