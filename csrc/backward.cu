// The fused backward, on the forward's pipeline and under its rules. For each window it pulls x and dy, recomputes
// the pre-activations if they were not kept, finds their gradient, pushes dx home, and sums the matrices' gradients.
#include "moe/factor_gradient.cuh"
#include "moe/hidden_gradient.cuh"
#include "moe/products.cuh"
#include "quantized/expander.cuh"

namespace ep {

struct Choices : FusedLayer, Expanding<EP_MATRIX_BITS> {
  static constexpr bool kGathers = EP_GATHERS;
  static constexpr int kGatheredColumns = kHidden;
};
using T = Traits<Choices>;

struct Backward {
  // With adapters, phase 1 narrows the rows that were pulled, and phase 4 those that the hidden gradient wrote.
  enum { kRecompute = 1 + T::kAdapted, kHiddenGrad, kTokenGrad = kHiddenGrad + 1 + T::kAdapted, kProducts, kPhases };
  static constexpr int kPushingPhase = kTokenGrad;
  // Backward multiplies by each matrix's transpose.
  static constexpr Layout kDownLayout = T::kDownTransposed ? kPlain : kTransposedA;
  static constexpr Layout kTokenLayout = T::kGateUpTransposed ? kPlain : kTransposedA;
  static constexpr int kGateStages = EP_CEIL_DIV(T::kTwoMaps ? kIntermediate : T::kPreWidth, kBox);

  const Context& context;
  const BackwardParams& p;

  EP_INLINE const Pass& pass() const { return p.pass; }

  static EP_INLINE bool narrows(int phase) {
    return T::kAdapted && (phase == kRecompute - 1 || phase == kTokenGrad - 1);
  }

  // The first of the two terms that such a phase narrows for.
  static EP_INLINE TermName narrowed(int phase) { return phase < kRecompute ? kIntoGateUp : kIntoDown; }

  EP_INLINE TermOfGemm term_of(const Task& task) const {
    if (task.phase == kRecompute) return {p.pass.terms[kIntoGateUp], kGateUpTiles<T>};
    if (task.phase == kHiddenGrad) return {p.pass.terms[kFromDown], kIntermediateTiles};
    return {p.pass.terms[kFromGateUp], kHiddenTiles<T>};
  }

  EP_INLINE Phase phase(int i) const {
    const Summary& summary = *p.pass.summary;
    const int narrow_lag = T::kAdapted ? p.pass.narrow_lag : 0, hidden_lag = narrow_lag + p.recompute_lag;
    const int last_lag = hidden_lag + p.lag + narrow_lag;
    if (narrows(i)) {
      return {tickets_for(p.pass, Narrowing<T>::parts(p.pass, narrowed(i))), 0, 0,
              i < kRecompute ? 0 : hidden_lag + p.lag};
    }
    if (i == kRecompute) return {tickets_for(p.pass, kGateUpTiles<T>), summary.saved_tiles, 0, narrow_lag};
    if (i == kHiddenGrad) return {tickets_for(p.pass, kIntermediateTiles), 0, 0, hidden_lag};
    // The first tile also sends the router weights' gradients, so it runs even if no rank needs dx.
    if (i == kTokenGrad) return {summary.any_dx ? tickets_for(p.pass, kHiddenTiles<T>) : 1, 0, 0, last_lag};
    return {0, 0, p.product_tasks, last_lag};
  }

  // All rings share their slots, so a pull waits for every phase of the window that had its slot.
  EP_INLINE Goal pull_goal(int w, int lane) const {
    return finished<T>(p.pass, min(lane, kPhases - 1), lane < kPhases ? w - p.pass.ring_windows : -1);
  }

  // Lane i waits for phase i of the same window, if it makes an input. Without pulls, the lanes of the last two phases
  // wait for the ring slot instead. Every window has such tasks, so that covers the slot's earlier users too.
  // Lane 31 waits for the products that used this window's carry before it.
  EP_INLINE Goal goal(const Place& place, const Window& window, int lane) const {
    const bool for_slot = T::kGathers && lane >= kTokenGrad && lane < kPhases;
    const int own = lane < min(place.phase, int(kTokenGrad)) ? place.window : -1;
    const int input = for_slot ? place.window - p.pass.ring_windows : own;
    return finished<T>(p.pass, min(lane, kPhases - 1), lane == 31 && place.phase == kProducts ? window.follows : input);
  }

  EP_INLINE void describe(Task& task, const Window& window, int index) const {
    task.ring_slot = u32(task.window) % p.pass.ring_windows;
    if (task.phase == kProducts) {
      const Products<T> products{context, p};
      products.describe(task, window, index);
      if (is_thin(task)) FactorGradient<T>::describe(p.pass, task, products.of(task), index);
      return;
    }
    const int stages = task.phase == kTokenGrad ? (T::kTwoMaps ? 2 : 1) * kGateStages : kHiddenStages<T>;
    // A task whose sums nobody reads runs for its epilogue. One stage keeps its turn like any other's.
    const int unread = task.phase == kTokenGrad ? kWithoutDx : task.phase == kHiddenGrad ? kRecalled : 0;
    describe_rows(task, window, index, window.flags & unread ? 1 : stages);
    if (narrows(task.phase)) task.stages = Narrowing<T>::stages(p.pass, narrowed(task.phase), task.m);
    task.flags = window.flags;
  }

  EP_INLINE const Tokens& tokens_of(int map) const {
    return map == kTokenRing || map == kTokenDeep ? p.pass.tokens : p.grads;
  }

  EP_INLINE void pull(RowMover& mover, const Window& window, const PulledRow<T>& row, int ring_row, int rows) const {
    const Pass& pass = p.pass;
    if (uniform(p.needs_tokens || !(window.flags & kSaved))) {
      // A first row whose window was saved may have left no copy of its token.
      const bool copied = p.needs_tokens || pass.summary->saved_tiles == 0;
      pull_into(mover, row.source(pass.tokens, copied), pass.token_ring, ring_row, rows);
    }
    pull_into(mover, row.source(p.grads), p.grad_ring, ring_row, rows);
  }

  EP_INLINE Operands<T> row_operands(const Task& task) const {
    if (task.phase == kRecompute) return gate_up_operands<T>(task);
    if (task.phase == kHiddenGrad) return Operands<T>::of(task, kDownLayout, kDown, kGradRing);
    // Gates, then ups. Where the last box of gates reaches into the ups, the matrix reads as zeros.
    Operands<T> operands = Operands<T>::of(task, kTokenLayout, kGate, kHiddenRing);
    if (T::kTwoMaps) operands.last = kGateStages - 1, operands.b_skip = kIntermediate;
    return operands;
  }

  EP_INLINE Operands<T> operands(const Task& task) const {
    return task.phase == kProducts ? Products<T>{context, p}.operands(task) : row_operands(task);
  }

  EP_INLINE void load(Loader<T>& loader, const Task& task) const {
    if (narrows(uniform(task.phase))) return narrowing(task).load(loader);
    if constexpr (T::kAdapted) {
      if (uniform(task.phase == kProducts && is_thin(task))) return factor_gradient(task).load(loader);
    }
    loader.load(task, operands(task));
  }

  EP_INLINE void run(const Multiplier<T>& multiplier, const Task& task, int number, Warpgroup warpgroup) const {
    if (narrows(uniform(task.phase))) return narrowing(task).run(multiplier, number, warpgroup.index);
    if constexpr (T::kAdapted) {
      if (uniform(task.phase == kProducts && is_thin(task)))
        return factor_gradient(task).run(multiplier, number, warpgroup.index);
    }
    if (task.phase == kProducts) return Products<T>{context, p}.run(multiplier, task, number, warpgroup);
    const HiddenGradient<T> hidden{p, task};
    RowWords<T> words{warpgroup};
    const void* word_source = task.phase == kHiddenGrad ? static_cast<const void*>(p.row_weights) : p.pass.origins;
    if (task.phase == kHiddenGrad) hidden.prefetch(warpgroup);
    const auto bias = [&](int part, int feature) {
      return task.phase == kRecompute ? gate_up_bias<T>(p.pass, task, part, feature) : 0.f;
    };
    const Output<T> output = multiply_rows<kPlain, kTransposedA>(
        multiplier, task, number, warpgroup, [&] { return row_operands(task); }, [&] { return term_of(task); }, bias,
        words, word_source);
    if (task.phase == kHiddenGrad) {
      hidden.write(output, words);
    } else if (task.phase == kTokenGrad) {
      if (!(task.flags & kWithoutDx)) push_results(context, p.pass, output, task, words, task.m * kTileFeatures);
      if (task.m == 0) push_weight_gradients(hidden, task, words);
    } else {
      u16* ring = p.hidden_ring + hidden.ring_row() * T::kPreWidth;
      read_gate_up<T>(warpgroup, output, task, [&](int row, int feature, bool inside, const GateUp<T>& value) {
        if (!inside) return;
#pragma unroll
        for (int i = 0; i < T::kProjections; ++i)
          store(ring + row * T::kPreWidth + GateUp<T>::column(feature, i), value.piece[i]);
      });
    }
  }

  // The last two phases only free a ring slot, unless they have used a carry.
  EP_INLINE void signal(const Task& task) const {
    int* done = counter(p.pass, task.phase, task.window);
    const bool carried = task.phase == kProducts && ~task.flags & (kOpens | kCloses);
    task.phase < kTokenGrad || carried ? count_release(done) : count_relaxed(done);
  }

 private:
  EP_INLINE Narrowing<T> narrowing(const Task& task) const { return {p.pass, task, narrowed(task.phase)}; }

  // Whether a product is the gradient of a factor.
  EP_INLINE bool is_thin(const Task& task) const { return T::kAdapted && Products<T>{context, p}.of(task).thin.data; }

  EP_INLINE FactorGradient<T> factor_gradient(const Task& task) const {
    return {context, p, task, Products<T>{context, p}.of(task)};
  }

  EP_INLINE void push_weight_gradients(const HiddenGradient<T>& hidden, const Task& task,
                                       const RowWords<T>& origins) const {
#pragma unroll
    for (int i = 0; i < RowWords<T>::kEach; ++i) {
      if (origins.row(i) >= task.rows) continue;
      float sum = 0.f;
#pragma unroll 16
      for (int m = 0; m < kIntermediateTiles; ++m) sum += load_float_shared_by_sms(hidden.dots(m) + origins.row(i));
      const Origin to(origins.word[i], p.pass.rank_slots);
      on_rank<float>(context, to.rank, p.scalars)[to.slot] = sum;
    }
  }
};

extern "C" __global__ void __launch_bounds__(kGemmThreads, 1)
    ep_backward(const __grid_constant__ Context context, const __grid_constant__ BackwardParams p,
                const __grid_constant__ Maps maps) {
  run_program<T>(context, Backward{context, p}, maps);
}

}  // namespace ep
