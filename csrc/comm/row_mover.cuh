// One warp's path through the bulk copy engine: global memory to shared, and on to global.
#pragma once

#include "comm/context.cuh"

namespace ep {

// Where a lane's row is read from, and where else it is to be kept as it was, if anywhere.
struct RowSource {
  const char* address;
  char* keep;
};

class RowMover {
 public:
  // The whole warp constructs it. Each warp has a barrier and `bytes` of staging to itself.
  EP_INLINE RowMover(const Context& context, u32 barrier, u32 staging, int bytes)
      : context_(context), barrier_(barrier), staging_(staging), bytes_(bytes) {
    if (lane_id() == 0) {
      mbarrier_init(barrier, 1);
      fence_mbarrier_init();
    }
    __syncwarp();
  }

  // Reads one row once, and writes it to the `target` of every lane that has one.
  EP_INLINE void scatter(const char* source, char* target, int row_bytes) {
    for (int done = 0; done < row_bytes; done += bytes_) {
      const int bytes = min(bytes_, row_bytes - done);
      expect(bytes);
      if (lane_id() == 0) bulk_load(staging_, source + done, bytes, barrier_);
      await();
      forward(target ? target + done : nullptr, bytes);
    }
  }

  // Reads the `source` row of each of the first `rows` lanes, and writes them end to end.
  // `change(staging, bytes)` may change each part on its way.
  template <class... Change>
  EP_INLINE void gather(const RowSource& source, char* target, int rows, int row_bytes, Change... change) {
    const int total = rows * row_bytes, own = lane_id() * row_bytes;
    for (int done = 0; done < total; done += bytes_) {
      const int bytes = min(bytes_, total - done);
      const int begin = max(own, done), end = min(own + row_bytes, done + bytes);
      expect(bytes);
      if (begin < end) bulk_load(staging_ + (begin - done), source.address + (begin - own), end - begin, barrier_);
      await();
      if (begin < end && source.keep) bulk_store(source.keep + (begin - own), staging_ + (begin - done), end - begin);
      if constexpr (sizeof...(change) > 0) {
        bulk_wait_read();
        __syncwarp();
        (change(staging_, bytes), ...);
      }
      forward(lane_id() == 0 ? target + done : nullptr, bytes);
    }
  }

  // Everything is written, and ordered before this lane's next release.
  EP_INLINE void complete() const {
    bulk_wait();
    fence_global_proxy();
  }

 private:
  EP_INLINE void expect(int bytes) const {
    bulk_wait_read();
    if (lane_id() == 0) mbarrier_expect(barrier_, bytes);
    __syncwarp();
  }

  EP_INLINE void await() {
    mbarrier_wait(context_, barrier_, parity_);
    parity_ ^= 1;
  }

  EP_INLINE void forward(char* target, int bytes) const {
    if (target) bulk_store(target, staging_, bytes);
    __syncwarp();
  }

  const Context& context_;
  u32 barrier_;
  u32 staging_;
  int bytes_;
  u32 parity_ = 0;
};

// A `change` for `gather`. `put(pieces, i, piece)` stores the i-th staged piece anew, within its own 512 bytes.
template <class Put>
EP_INLINE void reorder_staged(u32 staging, int bytes, Put put) {
  constexpr int kBatch = 2;  // as many as a pull warp has the registers for
  Vector* pieces = static_cast<Vector*>(__cvta_shared_to_generic(staging));
#pragma unroll 1
  for (u32 first = lane_id(); first - lane_id() < bytes / 16; first += 32 * kBatch) {
    Vector batch[kBatch];
#pragma unroll
    for (int j = 0; j < kBatch; ++j) batch[j] = first + 32 * j < bytes / 16 ? pieces[first + 32 * j] : Vector{};
    __syncwarp();
#pragma unroll
    for (int j = 0; j < kBatch; ++j) {
      if (first + 32 * j < bytes / 16) put(pieces, first + 32 * j, batch[j]);
    }
  }
  fence_shared_proxy();
  __syncwarp();
}

// For the kernels that only copy.
EP_INLINE RowMover make_row_mover(const Context& context) {
  extern __shared__ __align__(128) char staging[];
  __shared__ u64 barriers[kCopyThreads / 32];
  const int warp = warp_id(), bytes = dynamic_shared_bytes() / (kCopyThreads / 32);  // as much as this GPU has
  return {context, shared_address(&barriers[warp]), shared_address(staging) + warp * bytes, bytes};
}

// This warp's number in the grid. Neighbours are on different SMs, so that little work still spreads over all.
EP_INLINE i64 warp_in_grid() { return blockIdx.x + i64(gridDim.x) * warp_id(); }

EP_INLINE int warps_in_grid() { return gridDim.x * (blockDim.x / 32); }

// Calls `visit(row)` for this warp's share of `count` rows. An expert's rows are in the order of their senders, so
// ranks that all walked them in order would queue at one peer's link. Among peers, the grid walks many strands at once.
template <class Visit>
EP_INLINE void walk_rows(const Context& context, u32 count, Visit visit) {
  constexpr u32 kStrands = 251;  // a prime above any grid's blocks, so that each warp has its share of the padding
  const bool alone = context.ranks == 1;
  const u32 length = EP_CEIL_DIV(count, kStrands), steps = alone ? count : kStrands * length;
  for (u32 step = warp_in_grid(); step < steps; step += warps_in_grid()) {
    const u32 row = alone ? step : step % kStrands * length + step / kStrands;
    if (row < count) visit(i64(row));
  }
}

// The row of `origin`, or -1. `row_of` is never cleared: an entry counts only if its row points back at it.
EP_INLINE int find_row(const int* row_of, const int* origins, int rows, int origin) {
  const int row = row_of[origin];
  return u32(row) < u32(rows) && origins[row] == origin ? row : -1;
}

// Handles come from the user, so an origin is checked before it becomes an address.
EP_INLINE bool is_origin(const Context& context, const RowsParams& p, int origin) {
  return u32(origin) < u32(context.ranks * p.rank_slots);
}

}  // namespace ep
