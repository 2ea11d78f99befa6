// How MXFP4's exponents reach the stages. TMA cannot read their lines, which need not be a multiple of 16 bytes apart.
#pragma once

#include "gemm/operands.cuh"
#include "moe/layer.cuh"
#include "quantized/formats.cuh"

namespace ep {

// A stage has four bytes of exponents per line, which lie across two words unless every line begins on one.
constexpr int kScaleWords = kHidden % 128 || kIntermediate % 128 ? 2 : 1;

// A copy costs a trip to L2 for each line, however few bytes it takes, and many at once hold the loader up. So a
// stage copies only a share of the lines, each for `kStagesPerCopy` stages. Those of later stages land while their
// places are still in use, so odd laps have a set of their own.
template <int kStagesPerCopy>
struct StageExponents {
  static constexpr int kTogether = kStagesPerCopy;
  u32 words[kTogether > 1 ? 2 : 1][2 * kTileFeatures * kScaleWords];
  u32 padding[4];  // so that neighbouring stages begin in different banks
};

template <class T>
EP_INLINE u32* exponents_in(const Stage<T>& stage) {
  auto& exponents = stage.extras().exponents;
  return exponents.words[exponents.kTogether > 1 ? stage.parity : 0];
}

// The address of the first exponent of a `line` of the `box`.
template <class T>
EP_INLINE u64 exponents_of(const Pass& pass, const Task& task, const Box& box, int line) {
  const Scales& scales = scales_of<T>(pass, task.expert, box.map);
  return reinterpret_cast<u64>(scale_address<Format<4>>(scales, task.expert, box.line + line, 0));
}

// Each half of the loader's warp copies a part's exponents. Past an edge of the matrix they are zeros.
template <class T>
class ExponentCopier {
 public:
  EP_INLINE ExponentCopier(const Pass& pass, const Task& task, const Operands<T>& operands) : stages_(task.stages) {
    const Box box = operands.a(0, lane_id() / 16);
    const Scales& scales = scales_of<T>(pass, task.expert, box.map);
    const u64 first = exponents_of<T>(pass, task, box, own_line());
    const int before = kScaleWords == 1 ? 0 : first % 4;
    source_ = reinterpret_cast<const char*>(first - before);
    lines_ = scales.lines - box.line - own_line(), stride_ = kStep * scales.stride, end_ = scales.columns / 32 + before;
  }

  // All lanes call it on the `i`-th stage, and then arrive after their copies. The first stage copies every share.
  EP_INLINE void copy(Stage<T> stage, int i) const {
    const int first = i % kTogether * kShare, end = i ? first + kShare : T::kPart, copied = i ? kTogether : 0;
    i += lane_id() % kTogether, stage.index += lane_id() % kTogether;
    if (stage.index >= T::kStages) stage.index -= T::kStages, stage.parity ^= 1;
    if (kTogether > 1 && (i < copied || i >= stages_)) return;
    const u32 target = shared_address(exponents_in(stage) + (lane_id() / 16 * T::kPart + own_line()) * kScaleWords);
    const char* source = source_ + 4 * i + first / kStep * stride_;
#pragma unroll 1
    for (int share = first; share < end; share += kShare) {
#pragma unroll
      for (int j = 0; j < kShare / kStep; ++j, source += stride_) {
        const int line = share + j * kStep;
#pragma unroll
        for (int word = 0; word < kScaleWords; ++word) {
          const int bytes = kScaleWords == 1 ? 4 : min(max(end_ - 4 * (i + word), 0), 4);
          copy_word(target + 4 * (line * kScaleWords + word), source + 4 * word, kRagged && line >= lines_ ? 0 : bytes);
        }
      }
    }
  }

 private:
  static constexpr int kTogether = decltype(T::Extras::exponents)::kTogether;
  static constexpr int kShare = T::kPart / kTogether;  // lines of a part
  static constexpr int kStep = 16 / kTogether;  // between a lane's lines, which must begin alike within their words
  static constexpr bool kRagged = kHidden % (4 * T::kPart) || T::kPreWidth % (4 * T::kPart);  // some pair of tiles
  static_assert(kStep % 4 == 0 && kTogether <= T::kStages);

  static EP_INLINE int own_line() { return lane_id() % 16 / kTogether; }

  const char* source_;
  int stages_;
  int lines_;
  int stride_;
  int end_;
};

}  // namespace ep
