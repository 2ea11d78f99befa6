// The steps that forward and backward share: pulling rows, the gate-and-up GEMM, and pushing results home.
#pragma once

#include "adapters/narrow.cuh"
#include "adapters/widen.cuh"
#include "moe/layer.cuh"
#include "scheduler/roles.cuh"

namespace ep {

// What the host chooses for every fused kernel.
struct FusedLayer : Layer {
  static constexpr int kStages = EP_STAGES;     // in shared memory
  static constexpr bool kLinked = EP_LINKED;    // Rows come from peers too, and results go home to them.
  static constexpr bool kBorrows = EP_BORROWS;  // Experts from L on are borrowed, and lie in the spares.
  static constexpr bool kAdapted = EP_ADAPTED;  // Adapters add their terms to the GEMMs.
};

template <class T>
constexpr Layout kGateUpLayout = T::kGateUpTransposed ? kTransposedA : kPlain;

template <class T>
constexpr int kHiddenStages = EP_CEIL_DIV(kHidden, T::kStageDepth);

template <class T>
constexpr int kHiddenTiles = EP_CEIL_DIV(kHidden, 2 * T::kPart);

// A tile is one part's worth of gates, and their ups. With no gate, both parts are ups.
template <class T>
constexpr int kGateUpTiles = EP_CEIL_DIV(T::kPreWidth, 2 * T::kPart);

EP_INLINE int tickets_for(const Pass& pass, int tiles) { return pass.cluster_blocks == 2 ? (tiles + 1) / 2 : tiles; }

// Row tiles change fastest, so that the tasks which share a tile of a matrix run together and find it in L2.
EP_INLINE void describe_rows(Task& task, const Window& window, int index, int stages) {
  const u32 tiles = EP_CEIL_DIV(u32(window.rows), window.tile_rows);
  task.m = index / tiles;
  task.n = (index - task.m * tiles) * window.tile_rows;
  task.first_row = window.first_row + task.n;
  task.rows = min(window.tile_rows, window.rows - task.n);
  task.width = EP_CEIL_DIV(task.rows, 16) * 16;
  task.stages = stages;
}

EP_INLINE void pull_into(RowMover& mover, const RowSource& source, u16* ring, int ring_row, int rows) {
  mover.gather(source, reinterpret_cast<char*>(ring + i64(ring_row) * kHidden), rows, kHidden * 2);
}

template <class T>
EP_INLINE Operands<T> gate_up_operands(const Task& task) {
  if (!T::kTwoMaps) return Operands<T>::of(task, kGateUpLayout<T>, kGate, kTokenRing);
  return {kGateUpLayout<T>, {kGate, kUp}, {task.m * T::kPart, task.m * T::kPart}, kTokenRing};
}

// Decided at run time: behind a branch, ptxas adds a bias in place, and otherwise it spills.
EP_INLINE bool has_bias(const Pass& pass) { return pass.gate_up_bias || pass.down_bias; }

// An expert's line of a bias, which is `own` among this rank's experts, and `spare` in the first spare.
template <class T>
EP_INLINE const u16* bias_of(const Pass& pass, int expert, const u16* own, const u16* spare, int width) {
  if (!is_borrowed<T>(pass, expert)) return own + i64(expert) * width;
  return spare + (expert - pass.spares.first) * (pass.spares.stride / 2);
}

template <class T>
EP_INLINE const u16* down_bias_of(const Pass& pass, int expert) {
  return bias_of<T>(pass, expert, pass.down_bias, pass.spares.down_bias, kHidden);
}

template <class T>
EP_INLINE float gate_up_bias(const Pass& pass, const Task& task, int part, int feature) {
  const int within = (T::kTwoMaps ? task.m : 2 * task.m + part) * T::kPart + feature;
  if (!pass.gate_up_bias || within >= (T::kTwoMaps ? kIntermediate : T::kPreWidth)) return 0.f;
  const u16* bias = bias_of<T>(pass, task.expert, pass.gate_up_bias, pass.spares.gate_up_bias, T::kPreWidth);
  return widen(bias[(T::kTwoMaps ? part : 0) * kIntermediate + within]);
}

// Calls `use(row, feature, inside, gate_up)`, in all lanes, on every eight features of the tile.
template <class T, class Use>
EP_INLINE void read_gate_up(Warpgroup warpgroup, const Output<T>& output, const Task& task, Use use) {
  constexpr u32 kPieces = T::kPart / 8;
  const u32 thread = T::kCooperative * warpgroup.index * kWarpgroupThreads + warpgroup.thread;
  const u32 line = thread / kPieces, piece = thread % kPieces;
  const int feature = task.m * (2 * T::kPart / T::kProjections) + piece * 8, rows = task.rows;
#pragma unroll 1
  for (int first = 0; first < rows; first += kChunkRows) {
    Vector pieces[Output<T>::kPieces];
    output.template read<T::kCooperative>(first, pieces, [&](int i) {
      return uint2{line + i / 2 * 16, T::kInterleaved ? 2 * piece + i % 2 : piece + i % 2 * kPieces};
    });
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = first + line + i * 16;
      if constexpr (T::kGated) {
        use(row, feature, row < rows && feature < kIntermediate, GateUp<T>{{pieces[2 * i], pieces[2 * i + 1]}});
      } else {
#pragma unroll
        for (int part = 0; part < 2; ++part) {
          const int own = feature + part * T::kPart;
          use(row, own, row < rows && own < kIntermediate, GateUp<T>{{pieces[2 * i + part]}});
        }
      }
    }
  }
}

// A row's slot, on the rank that it came from.
EP_INLINE u16* result_address(const Context& context, const Pass& pass, int origin) {
  const Origin to(origin, pass.rank_slots);
  return on_rank<u16>(context, to.rank, pass.results) + i64(to.slot) * kHidden;
}

// Writes the features from `m` on into its rows' slots.
template <class T>
EP_INLINE void push_results(const Context& context, const Pass& pass, const Output<T>& output, const Task& task,
                            const RowWords<T>& origins, int m) {
  const i64* targets = origins.share(
      task, [&](int, int origin) { return reinterpret_cast<i64>(result_address(context, pass, origin) + m); });
  output.write(task.rows, kHidden - m, [&](int row) { return reinterpret_cast<u16*>(targets[row]); });
}

// A GEMM of a matrix by rows, in the first layout or the second. GEMMs of one layout share their main loops.
template <Layout kFirst, Layout kSecond, class T, class Locate, class LocateTerm, class Bias>
EP_INLINE Output<T> multiply_rows(const Multiplier<T>& multiplier, const Task& task, int number, Warpgroup warpgroup,
                                  Locate locate, LocateTerm locate_term, Bias bias, RowWords<T>& words,
                                  const void* word_source) {
  // The expander has no registers to spare, and then the words wait until after the loop.
  if constexpr (!T::kExpands) words.load(word_source, task);
  auto term = widening<T>(multiplier.pass(), task, warpgroup, locate_term);
  Accumulators<T> acc;
  if (kFirst == kSecond || locate().layout == kFirst) {
    multiplier.template multiply<kFirst>(acc, task, locate, number);
  } else {
    multiplier.template multiply<kSecond>(acc, task, locate, number);
  }
  term.add_to(acc);
  if (has_bias(multiplier.pass())) acc.add(PerFeature(warpgroup, bias));
  const Output<T> output(warpgroup, acc);
  if constexpr (T::kExpands) words.load(word_source, task);
  return output;
}

}  // namespace ep
