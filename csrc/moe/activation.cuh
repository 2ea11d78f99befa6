// The gated activation and its derivative, on eight features at a time.
#pragma once

#include "ptx/element.cuh"

namespace ep {

constexpr int kHidden = EP_HIDDEN;
constexpr int kIntermediate = EP_INTERMEDIATE;
constexpr bool kInterleaved = EP_INTERLEAVED;

// Eight gates and their eight ups, as they lie in a row of 2I pre-activations.
struct GateUp {
  Vector piece[2];

  // Where piece `i` of the features from `feature` on lies in its row.
  static EP_INLINE int column(int feature, int i) {
    return kInterleaved ? 2 * feature + 8 * i : feature + i * kIntermediate;
  }

  EP_INLINE float gate(int i) const { return kInterleaved ? element(piece[i / 4], i % 4 * 2) : element(piece[0], i); }
  EP_INLINE float up(int i) const { return kInterleaved ? element(piece[i / 4], i % 4 * 2 + 1) : element(piece[1], i); }

  static EP_INLINE GateUp of(const float (&gate)[8], const float (&up)[8]) {
    GateUp result = {{pack(gate), pack(up)}};
    if constexpr (kInterleaved) {
#pragma unroll
      for (int i = 0; i < 8; ++i) result.piece[i / 4].word[i % 4] = pack(gate[i], up[i]);
    }
    return result;
  }
};

struct Activated {
  float value;
  float by_gate;  // derivatives: 0 where a clamp holds
  float by_up;
};

EP_INLINE Activated activate(const Activation& a, float gate, float up) {
  const float g = at_most(gate, a.limit), clamped = at_least(at_most(up, a.limit), -a.limit), u = clamped + a.up_offset;
  const float cubic = a.cubic * g * g, s = sigmoid(g * (a.alpha + cubic)), f = g * s;
  const float slope = fmaf(f * (1.f - s), fmaf(3.f, cubic, a.alpha), s);
  return {f * u, gate > a.limit ? 0.f : slope * u, fabsf(up) > a.limit ? 0.f : f};
}

}  // namespace ep
