// What the *thin tasks* share: those that narrow rows, and those that sum the factors' gradients.
//
// They take the stages and their turn like any other task, but they do so little arithmetic for each byte that loading
// bounds them. So each block loads only what it uses itself, and the warps multiply with `mma`, which has the tensor
// cores to itself during their turn.
#pragma once

#include "gemm/loader.cuh"
#include "gemm/multiply.cuh"
#include "ptx/mma.cuh"

namespace ep {

// Calls `use(slices)`, with a number of slices that the compiler knows.
template <class Use>
EP_INLINE void by_slices(int slices, Use use) {
  at_width<1, 1, 1, kThinSlices>(uniform(slices), use);
}

// A warpgroup's way through the stages of a thin task. Making one waits for the turn.
template <class T>
class ThinStages {
 public:
  EP_INLINE ThinStages(const Multiplier<T>& multiplier, const Task& task, int number)
      : multiplier_(multiplier), stage_(first_stage<T>(task)), left_(uniform(task.stages)) {
    if constexpr (!T::kCooperative) multiplier.await_turn(number);
  }

  EP_INLINE int left() const { return left_; }

  // Calls `use(stage)` on each of the next `count` stages, of which there is at least one.
  template <class Use>
  EP_INLINE void read(int count, Use use) {
#pragma unroll 1
    do {
      multiplier_.await(stage_);
      if (--left_ == 0 && !T::kCooperative) multiplier_.pass_turn();
      use(stage_);
      multiplier_.release_after_loads(stage_.empty());
      stage_.advance();
    } while (--count > 0);
  }

 private:
  const Multiplier<T>& multiplier_;
  Stage<T> stage_;
  int left_;
};

}  // namespace ep
