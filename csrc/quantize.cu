// Publishes tokens as FP8: a row is its H bytes, then a float32 scale for every 128 of them.
#include "comm/row_mover.cuh"
#include "ptx/narrow.cuh"

namespace ep {

EP_INLINE void quantize_rows(const QuantizeParams& p) {
  constexpr int kLoads = 4, kSpan = kLoads * 256;
  const int spans = EP_CEIL_DIV(p.hidden, kSpan);
  for (i64 item = warp_in_grid(); item < i64(p.tokens) * spans; item += warps_in_grid()) {
    const i64 token = item / spans;
    const int first = item % spans * kSpan + lane_id() * 8;
    Vector data[kLoads];
#pragma unroll
    for (int j = 0; j < kLoads; ++j) {
      const int column = first + j * 256;
      data[j] = column < p.hidden ? load_streaming(p.copy.source + token * p.copy.stride + column * 2) : Vector{};
    }
    char* row = p.copy.target + token * p.row_bytes;
#pragma unroll
    for (int j = 0; j < kLoads; ++j) {
      float values[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = element(data[j], i);
      const Fp8Scale scale(values);
      const int column = first + j * 256;
      if (column >= p.hidden) continue;
      *reinterpret_cast<uint2*>(row + column) = {scale.quantize_four(values), scale.quantize_four(values + 4)};
      if (column % 128 == 0) reinterpret_cast<float*>(row + p.hidden)[column / 128] = scale.value;
    }
  }
}

extern "C" __global__ void __launch_bounds__(kRoutingThreads, 1)
    ep_quantize(const __grid_constant__ Context context, const __grid_constant__ QuantizeParams p) {
  run_beside_previous(context, p.in_group, [&] { quantize_rows(p); });
}

}  // namespace ep
