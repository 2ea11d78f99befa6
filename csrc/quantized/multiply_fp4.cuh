// The MXFP4 main loop. Weights are expanded in registers, which is where wgmma then takes them from.
// Both warpgroups work on every stage, one part each, since expanding costs more than multiplying a few rows.
#pragma once

#include "gemm/multiply.cuh"

namespace ep {

// The four lanes of a quad share four lines: two in each half of the part. Each fetches the exponents of one.
class QuadScales {
 public:
  static constexpr int kBlocks = kDepth / 32;  // per line and stage

  EP_INLINE QuadScales(const Stream& stream, int expert, Box box, Group group) {
    const int own = group.lane() % 4, line = own / 2 * kBox + group.warp() * 16 + own % 2 * 8 + group.lane() / 4;
    line_ = static_cast<const unsigned char*>(scale_address(stream, expert, box.map, box.line + line, 0));
    last_ = stream.scales[box.map].columns / 32 - 1;
    fetch(0);
  }

  // This lane's exponents for stage `i`, a byte each. The next stage's are then on their way.
  EP_INLINE u32 take(int i) {
    const u32 word = next_[0] | next_[1] << 8 | next_[2] << 16 | next_[3] << 24;
    fetch(i + 1);
    return word;
  }

 private:
  EP_INLINE void fetch(int i) {
#pragma unroll
    for (int j = 0; j < kBlocks; ++j) next_[j] = __ldg(line_ + min(i * kBlocks + j, last_));
  }

  const unsigned char* line_;
  int last_;
  u32 next_[kBlocks];
};

// Of a block of 32 weights, the pairs that wgmma expects from this lane: bytes q, q + 4, q + 8 and q + 12.
EP_INLINE u32 own_nibbles(const Vector& block, int lane) {
  const u32 selector = 0x40 + lane % 4 * 0x11;
  return __byte_perm(__byte_perm(block.word[0], block.word[1], selector),
                     __byte_perm(block.word[2], block.word[3], selector), 0x5410);
}

template <int kWidth>
EP_INLINE void fp4_loop(const Context& context, const Multiplier& multiplier, Group group, Accumulators& acc,
                        Stage stage, int depth, QuadScales& scales) {
  constexpr int kBlocks = QuadScales::kBlocks;
  const int first_line = group.index * kPart + group.warp() * 16 + group.lane() / 4;
#pragma unroll 1
  for (int i = 0; i < depth; ++i, stage.advance()) {
    const u32 own_exponents = scales.take(i), b = describe_operand(stage.b());
    mbarrier_wait(context, stage.full(), stage.parity);
    const Vector* packed = reinterpret_cast<const Vector*>(shared().stages[stage.index]) + first_line * kBlocks;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      u32 a[2 * kBlocks][4];
#pragma unroll
      for (int q = 0; q < 2; ++q) {
        const u32 exponents = __shfl_sync(kAllLanes, own_exponents, 2 * half + q, 4);
#pragma unroll
        for (int block = 0; block < kBlocks; ++block) {
          const u32 nibbles = own_nibbles(packed[(half * kBox + q * 8) * kBlocks + block], group.lane());
          const Vector pairs = expand_fp4(nibbles, exponents >> 8 * block & 0xff);
#pragma unroll
          for (int j = 0; j < 4; ++j) a[2 * block + j / 2][j % 2 * 2 + q] = pairs.word[j];
        }
      }
      wgmma_fence();
#pragma unroll
      for (int slab = 0; slab < kRowSlabs; ++slab)
        wgmma_from_registers<kWidth>(acc.sum[half], &a[4 * slab], b + slab * kSlabBytes / 16);
      wgmma_commit();
    }
    wgmma_wait<0>();
    multiplier.release(stage.empty());
  }
}

}  // namespace ep
