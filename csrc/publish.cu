// Copies this rank's tokens to where peers can read them.
#include "comm/context.cuh"

namespace ep {

// A warp copies 2 KB of a row at a time, with all of its loads in flight together.
EP_INLINE void copy_rows(const RowCopy& copy, int tokens, int row_bytes) {
  constexpr int kLoads = 4, kPiece = kLoads * 512, kWarps = kRoutingThreads / 32;
  const int pieces = EP_CEIL_DIV(row_bytes, kPiece);
  for (i64 i = blockIdx.x + i64(gridDim.x) * warp_id(); i < i64(tokens) * pieces; i += gridDim.x * kWarps) {
    const i64 token = i / pieces;
    const int first = int(i % pieces) * kPiece + lane_id() * 16;
    Vector data[kLoads];
#pragma unroll
    for (int j = 0; j < kLoads; ++j) {
      if (first + j * 512 < row_bytes) data[j] = load_streaming(copy.source + token * copy.stride + first + j * 512);
    }
#pragma unroll
    for (int j = 0; j < kLoads; ++j) {
      if (first + j * 512 < row_bytes) store(copy.target + token * row_bytes + first + j * 512, data[j]);
    }
  }
}

extern "C" __global__ void __launch_bounds__(kRoutingThreads, 1)
    ep_publish(const __grid_constant__ Context context, const __grid_constant__ PublishParams p) {
  run_beside_previous(context, true, [&] {
    for (const RowCopy& copy : p.copies) {
      if (copy.source) copy_rows(copy, p.tokens, p.row_bytes);
    }
  });
}

}  // namespace ep
