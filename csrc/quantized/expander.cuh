// For the backward, which needs the matrices' transposes, and only 16-bit wgmma reads those.
// Turns a stage's packed values into 16-bit ones, in place, while the tensor cores work on the stage before.
//
// TMA leaves both packed boxes where the second 16-bit box will be. A thread expands half a line of each.
#pragma once

#include "gemm/operands.cuh"
#include "gemm/warpgroup.cuh"
#include "quantized/formats.cuh"

namespace ep {

// `locate()` gives the task's Operands. It is called for every stage, since there are few registers to keep them in.
template <class T, class Locate>
class StageExpander {
 public:
  EP_INLINE StageExpander(const Pass& pass, const Task& task, Locate locate, Warpgroup warpgroup)
      : pass_(pass), locate_(locate), warpgroup_(warpgroup), expert_(task.expert) {
    fetch_scales(0);
  }

  EP_INLINE void expand(const Stage<T>& stage, int i) {
    char* boxes = shared<T>().stages[stage.index];
    const u32 line = warpgroup_.thread / 2;
#pragma unroll
    for (int part = 0; part < 2; ++part) {
      Vector packed[kVectors];
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        packed[v] = reinterpret_cast<const Vector*>(boxes + kBoxBytes +
                                                    part * T::kPackedBytes)[warpgroup_.thread * kVectors + v];
      }
      if (part == 1) warpgroup_.sync();  // all packed values have been read
      Vector* target = reinterpret_cast<Vector*>(boxes + part * kBoxBytes + line * kLineBytes);
#pragma unroll
      for (int j = 0; j < 4; ++j)
        target[(warpgroup_.thread % 2 * 4 + j) ^ line % 8] = F::expand(packed, j, scales_[part]);
    }
    fence_shared_proxy();
    fetch_scales(i + 1);
    warpgroup_.sync();
  }

 private:
  using F = Format<T::kMatrixBits>;
  static constexpr int kVectors = 32 * T::kMatrixBits / 8 / sizeof(Vector);

  EP_INLINE const typename F::Scale* scale_of(int i, int part) const {
    const Box box = locate_().a(i, part);
    return scale_address<F>(scales_of<T>(pass_, expert_, box.map), expert_, box.line + warpgroup_.thread / 2,
                            box.column + warpgroup_.thread % 2 * 32);
  }

  EP_INLINE void fetch_scales(int i) { scales_[0] = __ldg(scale_of(i, 0)), scales_[1] = __ldg(scale_of(i, 1)); }

  const Pass& pass_;
  Locate locate_;
  Warpgroup warpgroup_;
  int expert_;
  u32 scales_[2];
};

// The choices of a kernel whose matrices have `kBits`, and whose main loop takes 16.
template <int kBits>
struct Expanding : Defaults {
  static constexpr int kMatrixBits = kBits;
  static constexpr bool kExpands = kBits < 16;
  template <class T, class Locate>
  using Expander = StageExpander<T, Locate>;
};

}  // namespace ep
