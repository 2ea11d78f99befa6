// The pull warps' other job: copying local tokens straight into the stages. With narrow experts, writing them
// to a ring and reading them back is most of the traffic between the two halves of L2, which is what bounds the kernel.
#pragma once

#include "gemm/operands.cuh"

namespace ep {

// Eight lanes copy each line, swizzled as TMA would.
template <class T>
class Gatherer {
 public:
  EP_INLINE Gatherer(const Context& context, const Pass& pass, int warp)
      : context_(context), pass_(pass), warp_(warp) {}

  // `tokens_of(map)` gives the Tokens that a ring would have held.
  template <class TokensOf>
  EP_INLINE void load(const Task& task, const Operands<T>& operands, TokensOf tokens_of) {
    const bool is_a = uniform(is_gathered<T>(operands.a_map[0]));
    const int map = uniform(is_a ? operands.a_map[0] : operands.b_map);
    if (!is_gathered<T>(map)) {
      skip(uniform(task.stages));
    } else if (uniform(operands.layout == kTransposedBoth)) {
      load_deep(task, operands.first_depth, tokens_of(map), is_a, is_a ? operands.a_m[0] : task.n);
    } else {
      load_rows(task, tokens_of(map), uniform(task.stages));
    }
  }

  // The same rows in every stage, 64 columns further on. Past the last row, token 0 stands in.
  EP_INLINE void load_rows(const Task& task, const Tokens& tokens, int stages) {
    // The token of row 16 * b + 4 * j + q is word j of [q][b]. Reads of the table are slow, so several go together.
    auto& table = reinterpret_cast<Vector(&)[4][kOwnRows / 16]>(shared<T>().pull_staging[warp_]);
    constexpr int kAhead = kOwnRows / 16 % 3 ? 4 : 3;
    int origins[kOwnRows / 32];
#pragma unroll
    for (int j = 0; j < kOwnRows / 32; ++j) origins[j] = origin(task, warp_ * kOwnRows + j * 32 + lane_id());
    __syncwarp();
#pragma unroll
    for (int j = 0; j < kOwnRows / 32; ++j)
      table[lane_id() % 4][2 * j + lane_id() / 16].word[lane_id() / 4 % 4] = u32(max(origins[j], 0)) / pass_.top_k;
    __syncwarp();
    const int rows = uniform(task.rows) - warp_ * kOwnRows;
    const u32 stride = tokens.stride;
    const char* source = reinterpret_cast<const char*>(tokens.region) + lane_id() % 8 * 16;
    each_stage(stages, [&](int) {
      const u32 box = stage_.b() + warp_ * kOwnRows * kLineBytes;
      const u32 targets[2] = {line_address(box, lane_id() / 8), line_address(box, lane_id() / 8 + 4)};
      Vector batches[kAhead];
#pragma unroll
      for (int b = 0; b < kOwnRows / 16; ++b) {
        if (16 * b >= rows) break;
#pragma unroll
        for (int i = 0; i < kAhead && b % kAhead == 0; ++i) batches[i] = table[lane_id() / 8][b + i];
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const u32 target = targets[j % 2] + (16 * b + j / 2 * 8) * kLineBytes;
          copy_piece(target, source + u64(batches[b % kAhead].word[j]) * stride, true);
        }
      }
      source += kLineBytes;
    });
  }

  // For stages that hold no gathered rows.
  EP_INLINE void skip(int stages) {
    each_stage(stages, [](int) {});
  }

 private:
  static constexpr int kOwnRows = T::kRows / kPullWarps;

  // Every stage counts on these warps, so that they cannot run laps ahead of it or behind.
  template <class Copy>
  EP_INLINE void each_stage(int stages, Copy copy) {
#pragma unroll 1
    for (int i = 0; i < stages; ++i) {
      mbarrier_wait(context_, stage_.empty(), stage_.parity ^ 1);
      copy(i);
      mbarrier_arrive_after_copies(stage_.full());
      stage_.advance();
    }
  }

  EP_INLINE int origin(const Task& task, int row) const {
    return u32(row) < u32(task.rows) ? pass_.origins[task.first_row + row] : -1;
  }

  EP_INLINE u32 line_address(u32 box, int line) const {
    return box + line * kLineBytes + (lane_id() % 8 ^ line % 8) * 16;
  }

  // The same columns in every stage, of the next 64 rows. Zeros stand in before the first row.
  EP_INLINE void load_deep(const Task& task, int first_row, const Tokens& tokens, bool is_a, int column) {
    static_assert(kPullWarps * 32 == kBox);
    const int boxes = uniform(min(is_a ? 2 : 3, (T::kGatheredColumns - column) / kBox)),
              row = first_row + warp_ * 32 + lane_id();
    const u32 stride = tokens.stride;
    const char* source = reinterpret_cast<const char*>(tokens.region) + column * 2 + lane_id() % 8 * 16;
    int next = origin(task, row);
    each_stage(uniform(task.stages), [&](int i) {
      const int own = next < 0 ? -1 : int(u32(next) / pass_.top_k);
      const u32 box = (is_a ? stage_.a() : stage_.b()) + warp_ * 32 * kLineBytes;
      const u32 targets[2] = {line_address(box, lane_id() / 8), line_address(box, lane_id() / 8 + 4)};
      next = origin(task, row + (i + 1) * kBox);
      int token[8];
#pragma unroll
      for (int j = 0; j < 8; ++j) token[j] = __shfl_sync(kAllLanes, own, 4 * j + lane_id() / 8);
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        const char* line = source + u64(u32(max(token[j], 0))) * stride;
#pragma unroll
        for (int b = 0; b < 3; ++b) {
          if (b < boxes)
            copy_piece(targets[j % 2] + j / 2 * 8 * kLineBytes + b * kBoxBytes, line + b * kLineBytes, token[j] >= 0);
        }
      }
    });
  }

  const Context& context_;
  const Pass& pass_;
  int warp_;
  Stage<T> stage_ = {0, 0};
};

}  // namespace ep
