// Brings the adapters, whatever their dtype and strides, into the form that adapters/packed.cuh describes.
#include "adapters/packed.cuh"
#include "adapters/params.cuh"

namespace ep {

// The feature that `store_for_fp4` puts in this place of a row.
EP_INLINE int fp4_feature(int place) { return place / 32 * 32 + place / 2 % 4 * 8 + place / 8 % 4 + place % 2 * 4; }

struct Span {
  int first;
  int end;
};

// The features that a GEMM has in a part of a tile, from this line of the tile on.
EP_INLINE Span tile_span(const Factor& factor, int tile, int line) {
  if (!factor.paired) return {tile * factor.tile + line, factor.features};
  const int part = factor.tile / 2, half = factor.features / 2, ups = line >= part;
  return {ups * half + (tile - ups) * part + line, (1 + ups) * half};
}

EP_INLINE Vector rounded(const float (&values)[8]) { return pack(values); }

EP_INLINE Vector rounded(const u16 (&values)[8]) {
  Vector result;
#pragma unroll
  for (int i = 0; i < 4; ++i) result.word[i] = values[2 * i] | u32(values[2 * i + 1]) << 16;
  return result;
}

// Packs one `lane`'s share of the fragments of a slice and a box of features, with all of its loads in flight together.
template <class Value, bool kWidens>
EP_INLINE void pack_box(const Factor& factor, const Value* source, Vector* target, int slice, int box, int lane) {
  constexpr int kFragments = kBox / 16;
  const int slices = EP_CEIL_DIV(factor.rank, kSliceRanks);
  const int tile = kWidens ? u32(box * kBox) / factor.tile : 0, line = box * kBox - tile * factor.tile;
  const Span span = kWidens ? tile_span(factor, tile, line) : Span{box * kBox, factor.features};
  Value values[kFragments][8];
#pragma unroll
  for (int i = 0; i < 8 * kFragments; ++i) {
    const int fragment = i / 8, word = i / 2 % 4, place = narrowing_feature(fragment, lane, word) + i % 2;
    const int rank = kWidens ? widening_rank(slice, lane, word) + i % 2 : narrowing_rank(slice, lane, word);
    const int feature = span.first + (kWidens            ? fragment * 16 + fragment_line(lane, word)
                                      : factor.fp4_order ? fp4_feature(place)
                                                         : place);
    const bool inside = feature < span.end && rank < factor.rank;
    values[fragment][i % 8] = inside ? source[feature * factor.feature_stride + rank * factor.rank_stride] : 0;
  }
  target += (kWidens ? (tile * slices + slice) * factor.tile + line : (slice * factor.boxes + box) * kBox) / 16 * 32;
#pragma unroll
  for (int fragment = 0; fragment < kFragments; ++fragment) target[fragment * 32 + lane] = rounded(values[fragment]);
}

// `item` is this thread's next share, among those of all experts. The count goes on from one factor into the next.
template <class Value>
EP_INLINE void pack_factor(const PackAdaptersParams& p, const Factor& factor, u32& item) {
  const u32 slices = EP_CEIL_DIV(factor.rank, kSliceRanks), each = slices * factor.boxes * 32, experts = p.experts;
  // PEFT interleaves the experts in memory. Then they change fastest, so that a warp still reads whole lines.
  const bool interleaved = factor.expert_stride < max(factor.feature_stride, factor.rank_stride);
#pragma unroll 1
  for (; item < experts * each; item += gridDim.x * kRoutingThreads) {
    const u32 expert = interleaved ? item % experts : item / each, own = interleaved ? item / experts : item % each;
    const Value* source = static_cast<const Value*>(factor.source.data) + expert * factor.expert_stride;
    Vector* target = reinterpret_cast<Vector*>(p.packed + expert * p.stride + factor.offset);
    if (factor.tile) {
      pack_box<Value, true>(factor, source, target, own / 32 % slices, own / 32 / slices, own % 32);
    } else {
      pack_box<Value, false>(factor, source, target, own / 32 % slices, own / 32 / slices, own % 32);
    }
  }
  item -= experts * each;
}

extern "C" __global__ void __launch_bounds__(kRoutingThreads, 1)
    ep_pack_adapters(const __grid_constant__ Context context, const __grid_constant__ PackAdaptersParams p) {
  run_beside_previous(context, p.in_group, [&] {
    u32 item = blockIdx.x * kRoutingThreads + threadIdx.x;
#pragma unroll 1
    for (const Factor& factor : p.factors)
      factor.source.wide ? pack_factor<float>(p, factor, item) : pack_factor<u16>(p, factor, item);
  });
}

}  // namespace ep
