// The activation between the grouped GEMMs, and its backward, on as many rows as arrived.
#include "moe/layer.cuh"
#include "portable/params.cuh"
#include "ptx/narrow.cuh"

namespace ep {

constexpr int kWarpFeatures = 32 * 8;
constexpr int kFp8Block = 128;

EP_INLINE i64 first_item() { return (i64(blockIdx.x) * kActivateThreads + threadIdx.x) / 32; }

EP_INLINE i64 item_step() { return i64(gridDim.x) * (kActivateThreads / 32); }

EP_INLINE Activation settings_of(const ActivateParams& p) {
  Activation settings = {};
  settings.alpha = p.alpha, settings.limit = p.limit, settings.up_offset = p.up_offset;
  return settings;
}

EP_INLINE GateUp<Layer> read_pre(const ActivateParams& p, i64 row, int feature) {
  GateUp<Layer> pre;
#pragma unroll
  for (int i = 0; i < Layer::kProjections; ++i)
    pre.piece[i] = load_streaming(p.pre + row * Layer::kPreWidth + pre.column(feature, i));
  return pre;
}

// A warp takes 256 features of a row.
extern "C" __global__ void __launch_bounds__(kActivateThreads) ep_activate(const __grid_constant__ ActivateParams p) {
  constexpr int kSpans = EP_CEIL_DIV(kIntermediate, kWarpFeatures);
  for (i64 item = first_item(), items = i64(*p.rows) * kSpans; item < items; item += item_step()) {
    const i64 row = item / kSpans;
    const int feature = item % kSpans * kWarpFeatures + lane_id() * 8;
    const bool inside = feature < kIntermediate;
    float values[8] = {};
    if (inside) {
      const GateUp<Layer> pre = read_pre(p, row, feature);
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = pre.activate(settings_of(p), i).value;
    }
    if (!p.scales) {
      if (inside) store(static_cast<u16*>(p.hidden) + row * kIntermediate + feature, pack(values));
      continue;
    }
    const Fp8Scale scale(values);
    if (!inside) continue;
    if (feature % kFp8Block == 0)
      p.scales[row * EP_CEIL_DIV(kIntermediate, kFp8Block) + feature / kFp8Block] = scale.value;
    u64 bytes = 0;
#pragma unroll
    for (int i = 0; i < 8; i += 2) bytes |= u64(scale.quantize(values[i], values[i + 1])) << 8 * i;
    static_cast<u64*>(p.hidden)[(row * kIntermediate + feature) / 8] = bytes;
  }
}

// A warp takes a whole row, since the router weight's gradient is a sum over it.
extern "C" __global__ void __launch_bounds__(kActivateThreads)
    ep_activate_backward(const __grid_constant__ ActivateParams p) {
  for (i64 row = first_item(), rows = *p.rows; row < rows; row += item_step()) {
    const float weight = p.weights[row];
    float dot = 0.f;
    for (int feature = lane_id() * 8; feature < kIntermediate; feature += kWarpFeatures) {
      const Vector grad = load_streaming(p.d_hidden + row * kIntermediate + feature);
      const GateUp<Layer> pre = read_pre(p, row, feature);
      float d_gate[8], d_up[8], weighted[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const auto [value, by_gate, by_up] = pre.activate(settings_of(p), i);
        const float d_value = element(grad, i);
        dot = fmaf(d_value, value, dot);
        d_gate[i] = weight * d_value * by_gate, d_up[i] = weight * d_value * by_up, weighted[i] = weight * value;
      }
      const auto d_pre = GateUp<Layer>::of(d_gate, d_up);
#pragma unroll
      for (int i = 0; i < Layer::kProjections; ++i)
        store(p.d_pre + row * Layer::kPreWidth + d_pre.column(feature, i), d_pre.piece[i]);
      if (p.hidden) store(static_cast<u16*>(p.hidden) + row * kIntermediate + feature, pack(weighted));
    }
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2) dot += __shfl_xor_sync(kAllLanes, dot, distance);
    if (lane_id() == 0) p.d_weights[row] = dot;
  }
}

}  // namespace ep
