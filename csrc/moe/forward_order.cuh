// The tickets of a forward pass, and what each waits for, whatever the matrices' format.
#pragma once

#include "moe/steps.cuh"

namespace ep {

template <class T>
struct ForwardOrder {
  enum { kGateUp = 1 + T::kAdapted, kDownward = 2 * kGateUp, kPhases, kPushingPhase = kDownward };
  static constexpr Layout kDownLayout = T::kDownTransposed ? kTransposedA : kPlain;
  static constexpr int kIntermediateStages = EP_CEIL_DIV(kIntermediate, T::kStageDepth);

  const Context& context;
  const ForwardParams& p;

  EP_INLINE const Pass& pass() const { return p.pass; }

  EP_INLINE const Tokens& tokens_of(int) const { return p.pass.tokens; }

  // With adapters, a phase before each GEMM narrows its rows, for the term `phase / 2`.
  static EP_INLINE bool narrows(int phase) { return T::kAdapted && phase % 2; }

  // Whether a phase reads tokens, and not activations.
  static EP_INLINE bool reads_tokens(int phase) { return T::kAdapted ? phase <= kGateUp : phase == kGateUp; }

  EP_INLINE TermOfGemm term_of(int phase) const {
    return {p.pass.terms[reads_tokens(phase) ? kIntoGateUp : kIntoDown],
            reads_tokens(phase) ? kGateUpTiles<T> : kHiddenTiles<T>};
  }

  EP_INLINE Phase phase(int i) const {
    const int lag = (i > kGateUp ? p.lag : 0) + (T::kAdapted ? i / 2 * p.pass.narrow_lag : 0);
    return {tickets_for(p.pass, narrows(i) ? Narrowing<T>::parts(p.pass, i / 2) : term_of(i).tiles), 0, 0, lag};
  }

  EP_INLINE Goal pull_goal(int w, int lane) const {
    return finished<T>(p.pass, kGateUp, lane == 0 ? w - p.pass.ring_windows : -1);
  }

  // Lane 0 waits for the phase before. Where that only narrows a GEMM's rows, lane 2 waits for the rows themselves.
  // Lane 1 waits until GEMM 1's place in the activation ring has been read.
  EP_INLINE Goal goal(const Place& place, const Window&, int lane) const {
    const int back = lane == 0 ? 1 : T::kAdapted && lane == 2 && !narrows(place.phase) ? 2 : 0;
    const int overwritten = lane == 1 && place.phase == kGateUp ? place.window - p.activation_windows : -1;
    return finished<T>(p.pass, back ? place.phase - back : kDownward, back ? place.window : overwritten);
  }

  EP_INLINE void describe(Task& task, const Window& window, int index) const {
    const bool first = reads_tokens(task.phase);
    describe_rows(task, window, index, first ? kHiddenStages<T> : kIntermediateStages);
    if (narrows(task.phase)) task.stages = Narrowing<T>::stages(p.pass, task.phase / 2, task.m);
    task.ring_slot = u32(task.window) % (first ? p.pass.ring_windows : p.activation_windows);
  }

  EP_INLINE Narrowing<T> narrowing(const Task& task) const { return {p.pass, task, task.phase / 2}; }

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
