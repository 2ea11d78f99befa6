// The layer that a kernel is compiled for, and how its pre-activations lie in a row.
#pragma once

#include "moe/activations.cuh"

namespace ep {

constexpr int kHidden = EP_HIDDEN;
constexpr int kIntermediate = EP_INTERMEDIATE;

// Every kernel's choices include these.
struct Layer {
  using Functor = EP_ACTIVATION;
  static constexpr bool kGated = Functor::kGated;
  static constexpr bool kInterleaved = EP_INTERLEAVED;  // gates and ups alternate
  static constexpr bool kGateUpTransposed = EP_GATE_UP_TRANSPOSED;
  static constexpr bool kDownTransposed = EP_DOWN_TRANSPOSED;
  static_assert(kGated || !kInterleaved);

  static constexpr int kProjections = kGated ? 2 : 1;
  static constexpr int kPreWidth = kProjections * kIntermediate;  // pre-activations in a row
  // Gates and ups have a tensor map each. Otherwise kGate has all of `gate_up`.
  static constexpr bool kTwoMaps = kGated && !kInterleaved;
};

// The pre-activations of eight features, as they lie in a row: eight ups, and their eight gates if there are any.
template <class T>
struct GateUp {
  Vector piece[T::kProjections];

  // Where piece `i` of the features from `feature` on lies in its row.
  static EP_INLINE int column(int feature, int i) {
    return T::kInterleaved ? 2 * feature + 8 * i : feature + i * kIntermediate;
  }

  EP_INLINE Activated activate(const Activation& settings, int i) const {
    if constexpr (T::kInterleaved) {
      return T::Functor::of(settings, element(piece[i / 4], i % 4 * 2), element(piece[i / 4], i % 4 * 2 + 1));
    } else {
      return T::Functor::of(settings, element(piece[0], i), element(piece[T::kProjections - 1], i));
    }
  }

  static EP_INLINE GateUp of(const float (&gate)[8], const float (&up)[8]) {
    if constexpr (T::kGated) {
      GateUp result = {{pack(gate), pack(up)}};
      if constexpr (T::kInterleaved) {
#pragma unroll
        for (int i = 0; i < 8; ++i) result.piece[i / 4].word[i % 4] = pack(gate[i], up[i]);
      }
      return result;
    } else {
      return {{pack(up)}};
    }
  }
};

}  // namespace ep
