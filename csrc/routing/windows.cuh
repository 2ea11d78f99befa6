// Cuts each expert's rows into tiles, and the tiles into windows. Both depend on the counts alone.
#pragma once

#include "routing/scan.cuh"

namespace ep {

// Tiles are as even as multiples of `row_step` rows allow, so an expert wastes under one step of tensor-core work.
struct Cut {
  int tiles;
  int windows;

  EP_INLINE Cut(const PlanParams& p, int rows)
      : tiles(EP_CEIL_DIV(rows, p.tile_rows)), windows(max(p.least_windows, EP_CEIL_DIV(tiles, p.window_tiles))) {}
};

// `first_row` has an entry past the last expert. `shared` has room for 3 * (experts + 1) words. Every window gets
// `flags`, but kRecalled only with kSaved.
EP_INLINE void write_windows(const PlanParams& p, const int* first_row, int experts, int saved_rows, int flags,
                             int* shared) {
  const auto cut = [&](int l) { return Cut(p, first_row[l + 1] - first_row[l]); };
  int* first_tile = shared;
  int* first_window = first_tile + experts + 1;
  int* first_carry = first_window + experts + 1;
  exclusive_sums(first_tile, experts, [&](int l) { return cut(l).tiles; });
  exclusive_sums(first_window, experts, [&](int l) { return cut(l).windows; });
  const auto opens = [&](int l) { return !p.carries_in || l >= p.local_experts; };
  const auto closes = [&](int l) { return !p.carries_out || l >= p.local_experts; };
  const auto carries = [&](int l) { return cut(l).windows > 1 || !opens(l) || !closes(l); };
  if (p.backward) exclusive_sums(first_carry, experts, [&](int l) { return carries(l) ? cut(l).windows : 0; });

  const int windows = first_window[experts], total = first_row[experts];
  for (int w = threadIdx.x; w < windows; w += blockDim.x) {
    const int l = find_run(first_window, experts, w), i = w - first_window[l];
    const int rows = first_row[l + 1] - first_row[l];
    const Cut c = cut(l);
    const int tile_rows = EP_CEIL_DIV(rows, max(c.tiles, 1) * p.row_step) * p.row_step,
              tiles = EP_CEIL_DIV(c.tiles, c.windows);
    const int skipped = i * tiles * tile_rows;
    Window window = {l,
                     first_row[l] + skipped,
                     min(rows - skipped, tiles * tile_rows),
                     first_tile[l] + i * tiles,
                     tile_rows,
                     p.backward && carries(l) ? first_carry[l] + i : -1,
                     (i == 0 && opens(l)) * kOpens | (i == c.windows - 1 && closes(l)) * kCloses};
    window.flags |= window.first_row + window.rows <= saved_rows ? flags | kSaved : flags & ~kRecalled;
    p.windows[w] = window;
    for (int j = 0; j < kCounters; ++j) p.counters[w * kCounters + j] = 0;
    if (u32(saved_rows - window.first_row) < u32(window.rows)) p.summary->saved_tiles = window.first_tile;
  }
  if (threadIdx.x == 0) {
    p.windows[windows] = {0, total, 0, first_tile[experts]};  // marks the end
    Summary& summary = *p.summary;
    summary.windows = windows;
    summary.own_windows = first_window[p.local_experts];
    summary.rows = total;
    summary.tickets[0] = summary.tickets[1] = summary.tickets[2] = summary.copies = summary.carried = 0;
    if (saved_rows >= total) summary.saved_tiles = first_tile[experts];
  }
}

}  // namespace ep
