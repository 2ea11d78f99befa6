// The shared memory of the GEMM kernels, and the task that their warps pass along.
//
// As a rule the matrix is the 64-row operand of wgmma and routed rows are its N, so a tile is as wide as its rows need.
// The two blocks of a cluster take neighbouring tiles of the matrix, and each loads half of a ring's rows for both.
#pragma once

#include "comm/context.cuh"
#include "gemm/traits.cuh"

namespace ep {

constexpr int kWarpgroupThreads = 128;
constexpr int kChunkRows = 32;  // rows that the epilogue transposes at a time
constexpr int kPullWarps = 2;

// The scheduler stays this many stages ahead of the loader: enough to hide a ticket's latency, and too few to hoard.
constexpr int kLookahead = 7;

constexpr int kQueue = 16;  // tasks that a block has room for

struct alignas(16) Task {
  int phase;  // 0: there are no more
  int window;
  int expert;
  int first_stage;  // stages of all earlier tasks, modulo two laps
  int m;            // this block's tile of features
  int n;            // the tile's first row within the window (for a product, its first column)
  int width;        // N of the wgmma
  int stages;       // that its main loop takes
  int first_row;    // the tile's first row on this rank
  int rows;         // real rows in the tile (for a product, in the window)
  int ring_slot;
  int flags;  // the program's own
};

template <class T>
struct SharedControl {
  static_assert(kLookahead + T::kStages + 4 <= kQueue,
                "a task is overwritten only when no warp can still be reading it");

  Task tasks[kQueue];
  typename T::Extras extras[T::kStages];
  i64 row_info[2][T::kRows];
  u64 full[T::kStages];
  u64 empty[T::kStages];
  u64 task_ready[kQueue];
  u64 turn[2];
  u64 pulled[kGemmThreads / 32 + kPullWarps];
  int issued;  // stages that the loader has begun
  int windows;
  int4 phases[kCounters];
};

template <class T>
struct Shared {
  static constexpr int kTransposeBytes = kChunkRows * kTileFeatures * 2;
  static constexpr int kSpare =
      kGemmShared - T::kStages * T::kStageBytes - 2 * kTransposeBytes - sizeof(SharedControl<T>);
  static constexpr int kPullBytes = kSpare / kPullWarps / 128 * 128;
  static_assert(kPullBytes >= 1024, "too many stages");

  char stages[T::kStages][T::kStageBytes];
  char transposed[2][kTransposeBytes];
  char pull_staging[kPullWarps][kPullBytes];
  SharedControl<T> control;
};

template <class T>
EP_INLINE Shared<T>& shared() {
  extern __shared__ __align__(1024) char memory[];
  return *reinterpret_cast<Shared<T>*>(memory);
}

template <class T>
EP_INLINE SharedControl<T>& control() {
  return shared<T>().control;
}

// The cluster's i-th task. Acquire: what the scheduler waited for is visible here too.
template <class T>
EP_INLINE const Task& await_task(const Context& context, int i) {
  mbarrier_wait<true>(context, shared_address(&control<T>().task_ready[i % kQueue]), i / kQueue & 1);
  return control<T>().tasks[i % kQueue];
}

// A position in the ring of stages.
template <class T>
struct Stage {
  int index;
  u32 parity;

  EP_INLINE void advance() {
    if (++index == T::kStages) index = 0, parity ^= 1;
  }

  EP_INLINE u32 a() const { return shared_address(shared<T>().stages[index]); }
  EP_INLINE u32 b() const { return a() + 2 * T::kPartBytes; }
  EP_INLINE typename T::Extras& extras() const { return control<T>().extras[index]; }
  EP_INLINE u32 full() const { return shared_address(&control<T>().full[index]); }
  EP_INLINE u32 empty() const { return shared_address(&control<T>().empty[index]); }
};

template <class T>
EP_INLINE Stage<T> first_stage(const Task& task) {
  const int first = uniform(task.first_stage);
  return {first % T::kStages, u32(first / T::kStages)};
}

struct Maps {
  TensorMap map[kMaps];
};

}  // namespace ep
