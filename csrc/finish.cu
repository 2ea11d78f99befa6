// The last kernel of an op. It sums each token's rows in slot order or, after a fault, overwrites the outputs.
#include "comm/row_mover.cuh"
#include "ptx/element.cuh"

namespace ep {

// Outputs are 16-byte aligned, and a whole number of 2-byte words.
EP_INLINE void fill(char* data, i64 bytes, u32 word) {
  const i64 thread = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  for (i64 i = thread; i < bytes / 16; i += gridDim.x * blockDim.x) store(data + i * 16, {{word, word, word, word}});
  if (thread < bytes % 16 / 2) reinterpret_cast<u16*>(data + bytes / 16 * 16)[thread] = u16(word);
}

// Lane k holds the row (or -1) and the weight of slot k. The warp sums 512 bytes of those rows.
EP_INLINE void sum_rows(const FinishParams& p, int row, float weight, int byte, char* out) {
  constexpr int kBatch = 8;
  const bool inside = byte < p.row_bytes;
  float sum[8] = {};
  for (int first = 0; first < p.top_k; first += kBatch) {
    Vector data[kBatch];
#pragma unroll
    for (int j = 0; j < kBatch; ++j) {
      const int source = __shfl_sync(kAllLanes, row, first + j);
      data[j] = source >= 0 && inside ? load_streaming(p.rows + source * p.stride + byte) : Vector{};
    }
#pragma unroll
    for (int j = 0; j < kBatch; ++j) {
      const float factor = __shfl_sync(kAllLanes, weight, first + j);
#pragma unroll
      for (int i = 0; i < 8; ++i) sum[i] = fmaf(factor, element(data[j], i), sum[i]);
    }
  }
  if (inside) store(out + byte, pack(sum));
}

extern "C" __global__ void __launch_bounds__(kFinishThreads, 1)
    ep_finish(const __grid_constant__ Context context, const __grid_constant__ FinishParams p) {
  if (!enter(context)) {
    for (const Fill& output : p.fills) fill(static_cast<char*>(output.data), output.bytes, output.value);
    return;
  }
  for (u32 item = warp_in_grid(); item < p.tokens * p.spans; item += warps_in_grid()) {
    const int token = item / p.spans, span = item % p.spans, slot = token * p.top_k + lane_id();
    int row = -1;
    float weight = 1.f;
    if (lane_id() < p.top_k) {
      row = p.slots[slot];
      if (p.row_count < 0) {  // The weight's address is known, so its load need not wait for the row's.
        if (p.weights.data) weight = load(p.weights, slot);
        if (row >= 0) row = slot;
      } else {
        if (row >= p.row_count) row = -1;
        if (row >= 0 && p.weights.data) weight = load(p.weights, row);
      }
    }
    if (p.skips_empty && __all_sync(kAllLanes, row < 0)) continue;
    if (row < 0) weight = 0.f;
    if (p.gathered.data) {
      if (span == 0 && lane_id() < p.top_k) store(p.gathered, slot, weight);
      weight = 1.f;
    }
    if (!p.sums) continue;
    for (int byte = span * 512; byte < p.row_bytes; byte += p.spans * 512) {
      sum_rows(p, row, weight, byte + lane_id() * 16, p.sums + i64(token) * p.row_bytes);
    }
  }
  if (p.saved_rows > 0) {
    const int rows = min(p.summary->rows, p.saved_rows);
    fill(p.saved + rows * p.saved_stride, (p.saved_rows - rows) * p.saved_stride, 0);
  }
}

}  // namespace ep
