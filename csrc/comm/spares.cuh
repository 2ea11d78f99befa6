// Where a loan's data lies: the expert on its lender's shelf and in its borrower's spare, and its gradients.
#pragma once

#include "comm/row_mover.cuh"

namespace ep {

// Calls `use(shelf, index of its first loan)` for each expert that this rank lends. Shelves are numbered in that order.
template <class Use>
EP_INLINE void each_shelf(const Loans* const& loans, Use use) {
  for (int i = 0, shelf = 0; i < loans->made; ++i) {
    if (loans->lent[i].shelf != shelf) continue;
    use(shelf, i);
    ++shelf;
  }
}

EP_INLINE int pieces_to_fetch(const Spares& spares) { return spares.loans->taken * spares.pieces; }

// The whole warp copies one piece of a borrowed expert from its lender's shelf.
EP_INLINE void fetch_piece(const Context& context, const Spares& spares, RowMover& mover, int piece) {
  const int spare = u32(piece) / spares.pieces;
  const Loan& loan = spares.loans->borrowed[spare];
  const i64 done = i64(piece - spare * spares.pieces) * kFetchBytes;
  mover.scatter(on_rank<const char>(context, loan.lender, spares.shelves) + loan.shelf * spares.stride + done,
                lane_id() == 0 ? spares.experts + spare * spares.stride + done : nullptr,
                int(min(spares.stride - done, i64(kFetchBytes))));
}

// In an inbox, a gradient [n][m] is *patches* of 8 lines by 16 features, in the order of a warp's accumulators, so that
// each store over the link is 512 contiguous bytes. Word 2 * q + c of lane l is feature l / 4 + 8 * q of line
// 2 * (l % 4) + c. Patches run along m first.
constexpr int kPatchFloats = kPatchLines * kPatchFeatures;

EP_INLINE int patches_across(const Product& product) { return EP_CEIL_DIV(product.m, kPatchFeatures); }

// Where a borrowed expert's share of this gradient goes, in its lender's memory.
EP_INLINE float* inbox_of(const Context& context, const BackwardParams& p, const Loan& loan, const Product& product) {
  return on_rank<float>(context, loan.lender, p.inboxes) + loan.inbox * p.inbox_floats + product.first_owed;
}

// Of line n and feature m, in `product.thin`.
EP_INLINE i64 thin_place(const Product& product, int expert, int n, int m) {
  return i64(expert) * (product.n * product.m) + (product.thin_transposed ? m * product.n + n : n * product.m + m);
}

// The tile of a carry that has line n and feature m of a gradient. The expert's carry begins at tile `first`.
// A tile is [8 lines][half][thread][4], where a thread's four are as it has them in `Accumulators`.
EP_INLINE float* carry_tile(float* carries, int first, const Product& product, int n, int m) {
  const int tile = product.first_tile + n / kTileRows * EP_CEIL_DIV(product.m, kTileFeatures) + m / kTileFeatures;
  return carries + i64(first + tile) * kTileFeatures * kTileRows;
}

}  // namespace ep
