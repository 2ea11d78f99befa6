// Brings the adapters, whatever their dtype and strides, into the form that adapters/packed.cuh describes.
#include "adapters/packed.cuh"
#include "adapters/params.cuh"

namespace ep {

// The feature that `store_for_fp4` puts in this place of a row.
EP_INLINE int fp4_feature(int place) { return place / 32 * 32 + place / 2 % 4 * 8 + place / 8 % 4 + place % 2 * 4; }

// The feature that a GEMM has in this line of a tile, or one past all if it has none there.
EP_INLINE int tile_feature(const Factor& factor, int tile, int line) {
  if (!factor.paired) return tile * factor.tile + line;
  const int part = factor.tile / 2, half = factor.features / 2, within = tile * part + line % part;
  return within < half ? line / part * half + within : factor.features;
}

EP_INLINE Vector pack_fragment(const Factor& factor, int expert, u32 fragment) {
  const u32 along = factor.tile ? factor.tile / 16 : narrowing_steps(factor.features);
  const u32 outer = fragment / along, inner = fragment - outer * along, slices = EP_CEIL_DIV(factor.rank, kSliceRanks);
  const int lane = lane_id(), tile = outer / slices, slice = outer - tile * slices;
  float values[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int line = fragment_line(lane, i / 2), place = narrowing_feature(inner, lane, i / 2) + i % 2;
    const int rank = factor.tile ? widening_rank(slice, lane, i / 2) + i % 2 : slice * kSliceRanks + line;
    const int feature = factor.tile        ? tile_feature(factor, tile, inner * 16 + line)
                        : factor.fp4_order ? fp4_feature(place)
                                           : place;
    const i64 at = expert * factor.expert_stride + feature * factor.feature_stride + rank * factor.rank_stride;
    values[i] = feature < factor.features && rank < factor.rank ? load(factor.source, at) : 0.f;
  }
  return pack(values);
}

extern "C" __global__ void __launch_bounds__(kRoutingThreads, 1)
    ep_pack_adapters(const __grid_constant__ Context context, const __grid_constant__ PackAdaptersParams p) {
  run_beside_previous(context, p.in_group, [&] {
    for (const Factor& factor : p.factors) {
      // Experts change fastest. PEFT interleaves them in memory, and then a block's warps share their reads in L1.
#pragma unroll 2
      for (u32 item = blockIdx.x * (kRoutingThreads / 32) + threadIdx.x / 32; item < p.experts * factor.fragments;
           item += gridDim.x * (kRoutingThreads / 32)) {
        const u32 fragment = item / p.experts, expert = item - fragment * p.experts;
        Vector* target = reinterpret_cast<Vector*>(p.packed + expert * p.stride + factor.offset);
        target[fragment * 32 + lane_id()] = pack_fragment(factor, expert, fragment);
      }
    }
  });
}

}  // namespace ep
