// The steps that forward and backward share: pulling rows, the gate-and-up GEMM, and pushing results home.
#pragma once

#include "moe/activation.cuh"
#include "scheduler/roles.cuh"

namespace ep {

constexpr bool kGateUpTransposed = EP_GATE_UP_TRANSPOSED;
constexpr bool kBiased = EP_BIASED;  // either bias may be given
constexpr bool kDownTransposed = EP_DOWN_TRANSPOSED;
constexpr Layout kGateUpLayout = kGateUpTransposed ? kTransposedA : kPlain;

constexpr int kHiddenDepth = EP_CEIL_DIV(kHidden, kBox);
constexpr int kHiddenTiles = EP_CEIL_DIV(kHidden, kTileFeatures);
constexpr int kGateUpTiles = EP_CEIL_DIV(kIntermediate, kBox);  // a tile is 64 gates and their ups

EP_INLINE int tickets_for(const Stream& stream, int tiles) { return EP_CEIL_DIV(tiles, stream.blocks); }

// Row tiles change fastest, so that the tasks which share a weight tile run together and find it in L2.
EP_INLINE void describe_rows(Task& task, const Window& window, int index, int depth) {
  const int tiles = EP_CEIL_DIV(window.rows, window.tile_rows);
  task.m = index / tiles;
  task.n = (index - task.m * tiles) * window.tile_rows;
  task.first_row = window.first_row + task.n;
  task.rows = min(window.tile_rows, window.rows - task.n);
  task.width = EP_CEIL_DIV(task.rows, 16) * 16;
  task.depth = depth;
}

EP_INLINE void pull_into(const Context& context, const Stream& stream, RowMover& mover, int origin, Region region,
                         i64 stride, u16* target, int rows) {
  const Origin from(origin, stream.rank_slots);
  const char* source = on_rank<const char>(context, from.rank, region) + from.slot / stream.top_k * stride;
  mover.gather(source, reinterpret_cast<char*>(target), rows, kHidden * 2);
}

EP_INLINE void load_gate_up(Loader& loader, const Task& task) {
  const int m = task.m * (kInterleaved ? kTileFeatures : kBox);
  loader.load<kGateUpLayout>(task, [&](int i) {
    return Boxes{{kGate, kInterleaved ? kGate : kUp}, {m, kInterleaved ? m + kBox : m}, i * kBox, kTokenRing, i * kBox};
  });
}

EP_INLINE float gate_up_bias(const Stream& stream, const Task& task, int half, int feature) {
  const int within = kInterleaved ? task.m * kTileFeatures + half * kBox + feature : task.m * kBox + feature;
  if (!stream.gate_up_bias || within >= (kInterleaved ? 2 : 1) * kIntermediate) return 0.f;
  return widen(stream.gate_up_bias[(i64(task.expert) * 2 + (kInterleaved ? 0 : half)) * kIntermediate + within]);
}

// Calls `use(row, feature, gate_up)` on every eight features of the tile's real rows.
template <class Use>
EP_INLINE void read_gate_up(Group group, const Output& output, const Task& task, Use use) {
  const int line = group.thread / 8, piece = group.thread % 8;
  const int feature = task.m * kBox + piece * 8, rows = task.rows;
#pragma unroll 1
  for (int first = 0; first < rows; first += kChunkRows) {
    Vector pieces[Output::kPieces];
    output.read(first, pieces,
                [&](int i) { return int2{line + i / 2 * 16, kInterleaved ? 2 * piece + i % 2 : piece + i % 2 * 8}; });
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = first + line + i * 16;
      if (row < rows && feature < kIntermediate) use(row, feature, GateUp{{pieces[2 * i], pieces[2 * i + 1]}});
    }
  }
}

// Writes a tile of H features into its rows' slots, on the ranks that they came from.
EP_INLINE void push_results(const Context& context, const Stream& stream, const Output& output, const Task& task,
                            const RowWords& origins) {
  const int m = task.m * kTileFeatures;
  const i64* targets = origins.share(task, [&](int, int origin) {
    const Origin to(origin, stream.rank_slots);
    return reinterpret_cast<i64>(on_rank<u16>(context, to.rank, stream.results) + i64(to.slot) * kHidden + m);
  });
  output.write(task.rows, kHidden - m, [&](int row) { return reinterpret_cast<u16*>(targets[row]); });
}

// A GEMM of weights by rows, in the first layout or the second. GEMMs of one layout share their twelve main loops.
template <Layout kFirst, Layout kSecond>
EP_INLINE Output multiply_rows(const Multiplier& multiplier, const Task& task, int number, Group group, bool first,
                               const PerFeature& bias) {
  Accumulators acc;
  if (kFirst == kSecond || first) {
    multiplier.multiply<kFirst>(acc, task, number);
  } else {
    multiplier.multiply<kSecond>(acc, task, number);
  }
  if constexpr (kBiased) acc.add(bias);
  return {group, acc};
}

}  // namespace ep
