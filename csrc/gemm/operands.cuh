// Where the stages of a task come from. Each tensor map is (contiguous, strided, expert or ring slot).
#pragma once

#include "gemm/shared.cuh"

namespace ep {

// Which operands have their K dimension strided.
enum Layout { kPlain, kTransposedA, kTransposedBoth };

// One of a tile's two parts, in one stage.
struct Box {
  int map;
  int column;  // along the contiguous dimension
  int line;
};

struct Operands {
  Layout layout;
  int a_map[2];  // per part
  int a_m[2];
  int b_map;
  int first_k = 0;
  // K may run over two matrices. From this stage on, A is the next map from its start, and B is `b_skip` further on.
  int second = 1 << 30;
  int b_skip = 0;

  // The usual case: a tile's worth of lines of one matrix.
  static EP_INLINE Operands of(const Task& task, Layout layout, int a_map, int b_map) {
    return {layout, {a_map, a_map}, {2 * task.m * kPart, (2 * task.m + 1) * kPart}, b_map};
  }

  EP_INLINE int a_k(int stage) const { return first_k + (stage >= second ? stage - second : stage) * kBox; }

  EP_INLINE int b_k(int stage) const { return a_k(stage) + (stage >= second ? b_skip : 0); }

  EP_INLINE Box a(int stage, int part) const {
    const int map = a_map[part] + (stage >= second);
    return layout == kPlain ? Box{map, a_k(stage), a_m[part]} : Box{map, a_m[part], a_k(stage)};
  }
};

// Whether an operand skips its ring, and is gathered straight from the caller's tensor.
EP_INLINE bool is_gathered(const Stream& stream, int map) {
  constexpr u32 kPulled = 1 << kTokenRing | 1 << kGradRing | 1 << kTokenDeep | 1 << kGradDeep;
  return !kCooperative && stream.gather && kPulled >> map & 1;
}

}  // namespace ep
