// Where the stages of a task come from. Each tensor map is (contiguous, strided, expert or ring slot).
#pragma once

#include "gemm/shared.cuh"

namespace ep {

// Which operands are strided along the depth.
enum Layout { kPlain, kTransposedA, kTransposedBoth };

// One of a tile's two parts, in one stage.
struct Box {
  int map;
  int column;  // along the contiguous dimension
  int line;
};

template <class T>
struct Operands {
  Layout layout;
  int a_map[2];  // per part
  int a_m[2];
  int b_map;
  int first_depth = 0;
  // The depth may run over two matrices. After this stage, A is the next map from its start, and B is `b_skip` further
  // on.
  int last = 0x7fffffff;
  int b_skip = 0;

  // The usual case: a tile's worth of lines of one matrix.
  static EP_INLINE Operands of(const Task& task, Layout layout, int a_map, int b_map) {
    return {layout, {a_map, a_map}, {2 * task.m * T::kPart, (2 * task.m + 1) * T::kPart}, b_map};
  }

  EP_INLINE int a_depth(int stage) const {
    return first_depth + (stage > last ? stage - last - 1 : stage) * T::kStageDepth;
  }

  EP_INLINE int b_depth(int stage) const { return a_depth(stage) + (stage > last ? b_skip : 0); }

  EP_INLINE Box a(int stage, int part) const {
    // Selected, since an array with an index that varies would live in local memory.
    const int map = (part ? a_map[1] : a_map[0]) + (stage > last), m = part ? a_m[1] : a_m[0];
    return layout == kPlain ? Box{map, a_depth(stage), m} : Box{map, m, a_depth(stage)};
  }
};

template <class T>
EP_INLINE bool is_borrowed(const Pass& pass, int expert) {
  return T::kBorrows && expert >= pass.spares.first;
}

// Of the matrix that `map` reads.
template <class T>
EP_INLINE const Scales& scales_of(const Pass& pass, int expert, int map) {
  return pass.scales[map + (is_borrowed<T>(pass, expert) ? kDown + 1 : 0)];
}

// Whether an operand skips its ring.
template <class T>
EP_INLINE bool is_gathered(int map) {
  constexpr int kPulled = 1 << kTokenRing | 1 << kGradRing | 1 << kTokenDeep | 1 << kGradDeep;
  return T::kGathers && kPulled >> map & 1;
}

}  // namespace ep
