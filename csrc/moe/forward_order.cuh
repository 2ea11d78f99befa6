// The tickets of a forward pass, and what each waits for, whatever the matrices' format.
#pragma once

#include "moe/steps.cuh"

namespace ep {

// With adapters, a phase of side tasks narrows the rows before each GEMM.
template <bool kWithAdapters, class Base>
struct ForwardChoices : Base {
  static constexpr bool kAdapted = kWithAdapters;
  static constexpr u32 kSidePhases = kAdapted ? 1 << 1 | 1 << 3 : 0;
};

template <class T>
struct ForwardOrder {
  enum { kGateUp = 1 + T::kAdapted, kDownward = 2 * kGateUp, kPhases, kPushingPhase = kDownward };
  static constexpr Layout kDownLayout = T::kDownTransposed ? kTransposedA : kPlain;
  static constexpr int kIntermediateStages = EP_CEIL_DIV(kIntermediate, T::kStageDepth);

  const Context& context;
  const ForwardParams& p;

  EP_INLINE const Pass& pass() const { return p.pass; }

  EP_INLINE const Tokens& tokens_of(int) const { return p.pass.tokens; }

  // Whether a phase reads tokens, and not activations.
  static EP_INLINE bool reads_tokens(int phase) { return T::kAdapted ? phase <= kGateUp : phase == kGateUp; }

  EP_INLINE TermOfGemm term_of(int phase) const {
    return {p.pass.terms[reads_tokens(phase) ? kIntoGateUp : kIntoDown],
            reads_tokens(phase) ? kGateUpTiles<T> : kHiddenTiles<T>};
  }

  EP_INLINE Phase phase(int i) const {
    const int lag = (i > kGateUp ? p.lag : 0) + (T::kAdapted ? i / 2 * p.pass.narrow_lag : 0);
    return {T::is_side(i) ? term_of(i).term.slices : tickets_for(p.pass, term_of(i).tiles), 0, 0, lag};
  }

  EP_INLINE Goal pull_goal(int w, int lane) const {
    return finished<T>(p.pass, kGateUp, lane == 0 ? w - p.pass.ring_windows : -1);
  }

  // Lane 0 waits for the phase before. Where that only narrows a GEMM's rows, lane 2 waits for the rows themselves.
  // Lane 1 waits until GEMM 1's place in the activation ring has been read.
  EP_INLINE Goal goal(const Place& place, const Window&, int lane) const {
    const int back = lane == 0 ? 1 : T::kAdapted && lane == 2 && !T::is_side(place.phase) ? 2 : 0;
    const int overwritten = lane == 1 && place.phase == kGateUp ? place.window - p.activation_windows : -1;
    return finished<T>(p.pass, back ? place.phase - back : kDownward, back ? place.window : overwritten);
  }

  EP_INLINE void describe(Task& task, const Window& window, int index) const {
    const bool first = reads_tokens(task.phase);
    describe_rows(task, window, index, first ? kHiddenStages<T> : kIntermediateStages);
    task.ring_slot = u32(task.window) % (first ? p.pass.ring_windows : p.activation_windows);
  }

  // For a side task: its ring, the features of a row there, and its own first row.
  struct RowsToNarrow {
    const u16* ring;
    int features;
    i64 first;
  };

  EP_INLINE RowsToNarrow rows_to_narrow(const Task& task) const {
    const bool first = reads_tokens(task.phase);
    return {first ? p.pass.token_ring : p.activation_ring, first ? kHidden : kIntermediate,
            i64(task.ring_slot) * p.pass.window_rows + task.n};
  }

  EP_INLINE Narrowing<T> narrowing(const Task& task, Warpgroup warpgroup) const {
    return {p.pass, task, warpgroup, term_of(task.phase).term, side_task_number(p.pass, task)};
  }

  EP_INLINE Operands<T> operands(const Task& task) const {
    return task.phase == kGateUp ? gate_up_operands<T>(task) : Operands<T>::of(task, kDownLayout, kDown, kHiddenRing);
  }

  EP_INLINE float bias(const Task& task, int part, int feature) const {
    if (task.phase == kGateUp) return gate_up_bias<T>(p.pass, task, part, feature);
    feature += (2 * task.m + part) * T::kPart;
    return p.pass.down_bias && feature < kHidden ? widen(down_bias_of<T>(p.pass, task.expert)[feature]) : 0.f;
  }

  // GEMM 2 only frees a ring slot: its results are published by the barrier that follows the kernel.
  EP_INLINE void signal(const Task& task) const {
    int* done = counter(p.pass, task.phase, task.window);
    task.phase != kDownward ? count_release(done) : count_relaxed(done);
  }
};

}  // namespace ep
