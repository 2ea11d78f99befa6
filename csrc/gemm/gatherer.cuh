// For a rank alone, the pull warps copy its rows straight into the stages. With narrow experts a ring would cost more
// in device-memory traffic than the GEMMs' other operands together.
#pragma once

#include "gemm/operands.cuh"

namespace ep {

struct RowSource {
  Region rows;
  i64 stride;  // bytes
  int width;
};

class Gatherer {
 public:
  EP_INLINE Gatherer(const Context& context, const Stream& stream, int warp)
      : context_(context), stream_(stream), warp_(warp) {}

  // Every stage counts on these warps, so that they cannot run laps ahead of it or behind.
  template <class SourceOf>
  EP_INLINE void load(const Task& task, const Operands& operands, SourceOf source_of) {
    const bool is_a = is_gathered(stream_, operands.a_map[0]);
    const int map = is_a ? operands.a_map[0] : operands.b_map;
    if (!is_gathered(stream_, map)) {
      each_stage(task, [](int) {});
    } else if (operands.layout == kTransposedBoth) {
      load_deep(task, operands.first_k, source_of(map), is_a, is_a ? operands.a_m[0] : task.n);
    } else {
      load_rows(task, source_of(map));
    }
  }

 private:
  static constexpr u32 kNoRow = ~0u;

  template <class Copy>
  EP_INLINE void each_stage(const Task& task, Copy copy) {
#pragma unroll 1
    for (int i = 0; i < task.depth; ++i) {
      mbarrier_wait(context_, stage_.empty(), stage_.parity ^ 1);
      copy(i);
      mbarrier_arrive_after_copies(stage_.full());
      stage_.advance();
    }
  }

  EP_INLINE int origin(const Task& task, int row) const {
    return u32(row) < u32(task.rows) ? stream_.origins[task.first_row + row] : -1;
  }

  // Of a row's token, in units of 16 bytes.
  EP_INLINE u32 offset(const RowSource& source, int origin) const {
    return origin < 0 ? kNoRow : u32(origin) / stream_.top_k * u32(source.stride / 16);
  }

  // The same rows in every stage, 64 columns further on.
  EP_INLINE void load_rows(const Task& task, const RowSource& source) {
    constexpr int kEach = kRows / 32 / kPullWarps;
    u32 offsets[kEach];
#pragma unroll
    for (int j = 0; j < kEach; ++j) offsets[j] = offset(source, origin(task, (j * kPullWarps + warp_) * 32 + lane_id()));
    each_stage(task, [&](int i) {
#pragma unroll
      for (int j = 0; j < kEach; ++j) {
        const int first = (j * kPullWarps + warp_) * 32;
        if (first < task.rows) copy_lines(stage_.b() + first * kLineBytes, source, offsets[j], i * kBox);
      }
    });
  }

  // The same columns in every stage, of the next 64 rows.
  EP_INLINE void load_deep(const Task& task, int first_row, const RowSource& source, bool is_a, int column) {
    static_assert(kPullWarps * 32 == kBox);
    const int boxes = is_a ? 2 : task.width / kBox, row = first_row + warp_ * 32 + lane_id();
    int next = origin(task, row);
    each_stage(task, [&](int i) {
      const u32 own = offset(source, next), target = (is_a ? stage_.a() : stage_.b()) + warp_ * 32 * kLineBytes;
      next = origin(task, row + (i + 1) * kBox);
#pragma unroll 1
      for (int box = 0; box < boxes; ++box) copy_lines(target + box * kBoxBytes, source, own, column + box * kBox);
    });
  }

  // Lane l has the offset of line l. Eight lanes copy each line, swizzled as TMA would, with zeros where there is none.
  static EP_INLINE void copy_lines(u32 target, const RowSource& source, u32 offset, int column) {
    const int piece = lane_id() % 8, first = lane_id() / 8;
    const Vector* base = reinterpret_cast<const Vector*>(source.rows) + (column / 8 + piece);
    const bool inside = column + piece * 8 < source.width;
#pragma unroll
    for (int i = 0; i < 32; i += 4) {
      const u32 at = __shfl_sync(kAllLanes, offset, first + i);
      copy_or_zero(target + (first + i) * kLineBytes + (piece ^ (first + i % 8)) * 16, base + at, inside && at != kNoRow);
    }
  }

  const Context& context_;
  const Stream& stream_;
  int warp_;
  Stage stage_ = {0, 0};
};

}  // namespace ep
