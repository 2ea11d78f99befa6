// The activations and their derivatives, one functor for each record of `meta/_activations.py`.
#pragma once

#include "ptx/element.cuh"

namespace ep {

struct Activated {
  float value;
  float by_gate;  // derivatives: 0 where a clamp holds
  float by_up;
};

// g * sigmoid(alpha * g) * (u + up_offset), where g and u are the gate and up after their clamps.
struct SwiGlu {
  static constexpr bool kGated = true;

  static EP_INLINE Activated of(const Activation& a, float gate, float up) {
    const float g = at_most(gate, a.limit), u = at_least(at_most(up, a.limit), -a.limit) + a.up_offset;
    const float s = sigmoid(g * a.alpha), f = g * s, slope = fmaf(f * (1.f - s), a.alpha, s);
    return {f * u, gate > a.limit ? 0.f : slope * u, fabsf(up) > a.limit ? 0.f : f};
  }
};

// The tanh GELU of the gate, times up. 0.5 * (1 + tanh(z)) is sigmoid(2 * z).
struct GeGlu {
  static constexpr bool kGated = true;
  static constexpr float kLinear = 1.5957691216057308;  // 2 * sqrt(2 / pi)
  static constexpr float kCubic = 1.5957691216057308 * 0.044715;

  static EP_INLINE Activated of(const Activation&, float gate, float up) {
    const float cubic = kCubic * gate * gate, s = sigmoid(gate * (kLinear + cubic)), f = gate * s;
    const float slope = fmaf(f * (1.f - s), fmaf(3.f, cubic, kLinear), s);
    return {f * up, slope * up, f};
  }
};

struct Relu2 {
  static constexpr bool kGated = false;

  static EP_INLINE Activated of(const Activation&, float, float up) {
    const float positive = at_least(up, 0.f);
    return {positive * positive, 0.f, 2.f * positive};
  }
};

}  // namespace ep
