// Numbers the tiles of the experts that have rows, from offsets that the host never sees.
#pragma once

#include "portable/params.cuh"
#include "ptx/memory.cuh"

namespace ep {

struct RowTile {
  int expert;  // -1: past the last tile
  int row;
  int end;  // of the expert's rows
  int column;
};

// Locates a warp's tile numbers, which only grow. Each lane remembers one of 32 experts, so most cost no load.
template <class Size>
class RowTiles {
 public:
  EP_INLINE explicit RowTiles(const GroupedParams& p) : p_(p) { read(); }

  // Rows change fastest, so that the tiles which share columns of a matrix run together and find them in L2.
  EP_INLINE RowTile locate(int number) {
    u32 beyond;
    while (!(beyond = __ballot_sync(kAllLanes, number < tiles_through_))) {
      first_expert_ += 32;
      if (first_expert_ >= p_.experts) return {-1};
      read();
    }
    const int lane = __ffs(beyond) - 1, start = __shfl_sync(kAllLanes, start_, lane),
              end = __shfl_sync(kAllLanes, end_, lane);
    const int index = number - __shfl_sync(kAllLanes, tiles_through_ - own_tiles(), lane);
    const int down = EP_CEIL_DIV(end - start, Size::kRows);
    return {first_expert_ + lane, start + index % down * Size::kRows, end, index / down * Size::kColumns};
  }

 private:
  EP_INLINE int own_tiles() const {
    return EP_CEIL_DIV(end_ - start_, Size::kRows) * EP_CEIL_DIV(p_.columns, Size::kColumns);
  }

  EP_INLINE int end_of(int expert) const {
    return max(expert < 0 ? 0 : p_.offsets[min(expert, p_.experts - 1)], p_.first_row);
  }

  EP_INLINE void read() {
    start_ = end_of(first_expert_ + lane_id() - 1), end_ = end_of(first_expert_ + lane_id());
    int tiles = own_tiles();
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const int before = __shfl_sync(kAllLanes, tiles, max(lane_id() - distance, 0));
      if (lane_id() >= distance) tiles += before;
    }
    tiles_through_ = __shfl_sync(kAllLanes, tiles_through_, 31) + tiles;
  }

  const GroupedParams& p_;
  int first_expert_ = 0;
  int start_;  // of this lane's expert's rows
  int end_;
  int tiles_through_ = 0;  // of that expert and all before it
};

}  // namespace ep
