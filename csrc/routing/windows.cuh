// Cuts each expert's rows into tiles, and the tiles into windows. Both depend on the counts alone.
#pragma once

#include "routing/scan.cuh"

namespace ep {

// Tiles are as even as multiples of `row_step` rows allow, so an expert wastes under one step of tensor-core work.
struct Cut {
  int rows;
  int tiles;
  int windows;

  EP_INLINE Cut(const PlanParams& p, int rows)
      : rows(rows),
        tiles(EP_CEIL_DIV(rows, p.tile_rows)),
        windows(max(p.least_windows, EP_CEIL_DIV(tiles, p.window_tiles))) {}

  // The `i`-th of an expert whose rows and tiles begin at these. It follows no window, and has no flags.
  EP_INLINE Window window(const PlanParams& p, int expert, int first_row, int first_tile, int i) const {
    const int tile_rows = EP_CEIL_DIV(rows, max(tiles, 1) * p.row_step) * p.row_step;
    const int each = EP_CEIL_DIV(tiles, windows), skipped = i * each * tile_rows;
    return {expert, first_row + skipped, min(rows - skipped, each * tile_rows), first_tile + i * each, tile_rows, -1};
  }
};

EP_INLINE void open_window(const PlanParams& p, int w, const Window& window) {
  p.windows[w] = window;
  for (int j = 0; j < kCounters; ++j) p.counters[w * kCounters + j] = 0;
}

// One thread marks the end of the windows, and sums them up.
EP_INLINE void close_windows(const PlanParams& p, int windows, int own_windows, int rows, int tiles) {
  p.windows[windows] = {0, rows, 0, tiles};
  Summary& summary = *p.summary;
  summary.windows = windows, summary.own_windows = own_windows, summary.rows = rows;
  summary.tickets[0] = summary.tickets[1] = summary.tickets[2] = summary.copies = 0;
}

// `first_row` has an entry past the last expert. `shared` has room for 3 * (experts + 1) words. Every window gets
// `flags`, but kRecalled only with kSaved.
EP_INLINE void write_windows(const PlanParams& p, const int* first_row, int experts, int saved_rows, int flags,
                             int* shared) {
  const auto cut = [&](int l) { return Cut(p, first_row[l + 1] - first_row[l]); };
  int* first_tile = shared;
  int* first_window = first_tile + experts + 1;
  int* sharers_before = first_window + experts + 1;
  exclusive_sums(first_tile, experts, [&](int l) { return cut(l).tiles; });
  exclusive_sums(first_window, experts, [&](int l) { return cut(l).windows; });
  const auto opens = [&](int l) { return !p.carries_in || l >= p.local_experts; };
  const auto closes = [&](int l) { return !p.carries_out || l >= p.local_experts; };
  // Experts that go on in another chunk have a carry each. The rest share one, if they have several windows.
  const auto shares = [&](int l) { return cut(l).windows > 1 && opens(l) && closes(l); };
  if (p.backward) exclusive_sums(sharers_before, experts, shares);
  const auto follows = [&](int l, int w) {
    if (w > first_window[l]) return w - 1;
    if (!p.backward || !shares(l) || sharers_before[l] == 0) return -1;
    return first_window[find_run(sharers_before, experts, sharers_before[l] - 1) + 1] - 1;
  };

  const int windows = first_window[experts], total = first_row[experts];
  for (int w = threadIdx.x; w < windows; w += blockDim.x) {
    const int l = find_run(first_window, experts, w), i = w - first_window[l];
    const Cut c = cut(l);
    Window window = c.window(p, l, first_row[l], first_tile[l], i);
    window.follows = follows(l, w);
    window.flags = (i == 0 && opens(l)) * kOpens | (i == c.windows - 1 && closes(l)) * kCloses;
    window.flags |= window.first_row + window.rows <= saved_rows ? flags | kSaved : flags & ~kRecalled;
    open_window(p, w, window);
    if (u32(saved_rows - window.first_row) < u32(window.rows)) p.summary->saved_tiles = window.first_tile;
  }
  if (threadIdx.x == 0) {
    close_windows(p, windows, first_window[p.local_experts], total, first_tile[experts]);
    if (saved_rows >= total) p.summary->saved_tiles = first_tile[experts];
  }
}

}  // namespace ep
