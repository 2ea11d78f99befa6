// The main loop for MXFP4 matrices and FP8 rows. Both warpgroups work on every stage, one part each.
//
// A matrix is expanded in registers to e5m2, which has the range to hold each value times its scale exactly, in units
// of the largest scale that the warp has in that stage. The stage's products are then multiplied by that unit and by
// the rows' scales, and added in float32.
#pragma once

#include "gemm/multiply.cuh"
#include "quantized/exponents.cuh"

namespace ep {

// A lane expands a run of this many neighbouring words of a line, which share an exponent, and the lanes of a quad have
// neighbouring runs. Those are not the values that wgmma expects of them, so rows are stored in the matching order.
constexpr int kRunWords = (kHidden | kIntermediate) % 128 == 0 ? 4 : (kHidden | kIntermediate) % 64 == 0 ? 2 : 1;

// Where a word of a row goes. wgmma gives lane q of a quad every fourth word from q on.
EP_INLINE u32 word_place(u32 word) {
  constexpr u32 kOwn = 2 * kRunWords;
  return word / (4 * kOwn) * (4 * kOwn) + word % kOwn * 4 + word / kOwn % 4;
}

struct Fp4Fp8Choices : Defaults {
  static constexpr bool kCooperative = true;
  static constexpr int kMatrixBits = 4;
  static constexpr int kRowBits = 8;
  static constexpr bool kHasExtras = true;
  struct alignas(16) Extras {
    float rows[kCooperativeRows];  // their scales
    StageExponents<4> exponents;
  };

  // Of every 16 rows a lane has four, whose scales it reads with one load.
  static EP_INLINE int scale_place(int row) { return (row & ~14) | (row & 6) << 1 | (row & 8) >> 2; }
};

// A thread's share of a stage's matrix: two lines, eight apart, of each half of its warpgroup's part.
template <class T>
class Fp4AsFp8 {
  static constexpr int kRuns = 4 / kRunWords, kPackedLine = T::kStageDepth / 2;

 public:
  // Its lines begin `before` bytes into their words of exponents.
  EP_INLINE Fp4AsFp8(Warpgroup warpgroup, u32 before) {
    const u32 line = warpgroup.index * T::kPart + warpgroup.warp() * 16 + warpgroup.lane() / 4;
    const u32 first_word = warpgroup.lane() % 4 * kRunWords;
    own_ = line * kPackedLine + (first_word * 4 ^ line / 2 % 4 * 16);  // through TMA's 64-byte swizzle
    own_exponents_ = line * 4 * kScaleWords + before + first_word / 4;
  }

  struct Expanded {
    u32 a[4][4];  // [step], as wgmma takes it
  };

  // Of the warp's exponents.
  EP_INLINE int largest(const Stage<T>& stage) const {
    u32 most = 0;
#pragma unroll
    for (int i = 0; i < 4 * kRuns; ++i) most = max(most, exponent(stage, i / 2 % 2, i % 2, i / 4));
    return __reduce_max_sync(kAllLanes, most);
  }

  // It reads the exponents again, since there are no registers to keep them in.
  EP_INLINE Expanded expand(const Stage<T>& stage, int largest, int half) const {
    struct alignas(4 * kRunWords) Run {
      u32 word[kRunWords];
    };
    Expanded expanded;
#pragma unroll
    for (int i = 0; i < 2 * kRuns; ++i) {
      const int q = i % 2, run = i / 2;
      const char* line = shared<T>().stages[stage.index] + (half * kBox + q * 8) * kPackedLine;
      const Run nibbles = *reinterpret_cast<const Run*>(line + (own_ ^ run * kRunWords * 16));
      const Fp4Table table(exponent(stage, half, q, run), largest);
#pragma unroll
      for (int j = 0; j < kRunWords; ++j) {
        const uint2 eight = table.look_up(nibbles.word[j]);
        u32* step = expanded.a[run * kRunWords + j];
        step[q] = eight.x, step[2 + q] = eight.y;
        pin(step[q]), pin(step[2 + q]);
      }
    }
    return expanded;
  }

 private:
  EP_INLINE u32 exponent(const Stage<T>& stage, int half, int q, int run) const {
    const unsigned char* bytes = reinterpret_cast<const unsigned char*>(exponents_in(stage)) + own_exponents_;
    return bytes[(half * kBox + q * 8) * 4 * kScaleWords + run * kRunWords];
  }

  u32 own_;
  u32 own_exponents_;
};

// While the tensor cores work on one half of the matrix, the other is expanded.
template <int kWidth, class T>
EP_INLINE void fp4_fp8_loop(const Multiplier<T>& multiplier, const Fp4AsFp8<T>& matrix, Warpgroup warpgroup,
                            Accumulators<T>& acc, Stage<T> stage, int stages) {
  // Beside the sums of a wide tile, there are registers for the products of only some of its rows.
  constexpr int kFirstRows = kWidth < kBox ? kWidth : kBox;
  // Few rows wait for memory, so they free a stage before they wait for the next. Many hide the next one's latencies.
  constexpr bool kLooksAhead = kWidth > 32;
  int largest;
  typename Fp4AsFp8<T>::Expanded halves[2];
  const auto begin_stage = [&] {
    multiplier.await(stage);
    largest = matrix.largest(stage);
  };
  if constexpr (kLooksAhead) begin_stage(), halves[0] = matrix.expand(stage, largest, 0);
#pragma unroll 1
  do {
    if constexpr (!kLooksAhead) begin_stage(), halves[0] = matrix.expand(stage, largest, 0);
    const Stage<T> current = stage;
    const float unit = Fp4Table::unit(largest);
    // This loop ends at once, and serves as `part_schedule`, with which this kernel would spill.
    const auto hold_back_wait = [&] { multiplier.await(current); };
    const auto multiply = [&](auto first, auto count) {
      constexpr int kFirst = first.kValue, kCount = count.kValue;
      constexpr bool kLast = kFirst + kCount == kWidth;
      float products[kBox / 2] = {};  // Left undefined, they make ptxas serialise every wgmma.
      float scales[kCount / 4];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        wgmma_fence();
        wgmma_fp8_from_registers<kCount>(products, halves[half].a, describe_operand(current.b() + kFirst * kLineBytes));
        wgmma_commit();
        if (half == 0) {
          if (kFirst == 0) halves[1] = matrix.expand(current, largest, 1);
#pragma unroll
          for (int i = 0; i < kCount / 16; ++i) {
            const Vector four =
                reinterpret_cast<const Vector*>(current.extras().rows + kFirst)[4 * i + warpgroup.lane() % 4];
#pragma unroll
            for (int j = 0; j < 4; ++j) scales[4 * i + j] = __uint_as_float(four.word[j]) * unit;
          }
          // After the last stage this reads the same again, which is cheaper than a branch.
          if (kLast && --stages > 0) stage.advance();
          if (kLooksAhead && kLast) begin_stage();
          if (kFirst == 0 && !kLast) hold_back_wait();
        } else if (kLast && kLooksAhead) {
          halves[0] = matrix.expand(stage, largest, 0);
          hold_back_wait();
        }
        wgmma_wait<0>();
        if (kLast && half == 1) multiplier.release(current.empty());
#pragma unroll
        for (int i = 0; i < kCount / 2; ++i) {
          float& sum = acc.sum[half][kFirst / 2 + i];
          pin(products[i]);
          sum = fmaf(products[i], scales[i / 4 * 2 + i % 2], sum);
        }
      }
    };
    multiply(Width<0>{}, Width<kFirstRows>{});
    if constexpr (kFirstRows < kWidth) multiply(Width<kFirstRows>{}, Width<kWidth - kFirstRows>{});
  } while (stages > 0);
}

}  // namespace ep
