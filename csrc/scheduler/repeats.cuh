// A peer's token crosses the link once, however many of this rank's rows it has. The pull of its first row also leaves
// a *copy* here, and its rows in later windows, the *repeats*, are pulled from that copy.
//
// A repeat waits for an earlier pull ticket, which waits for nothing that the repeat's own does not.
#pragma once

#include "comm/row_mover.cuh"
#include "scheduler/tickets.cuh"

namespace ep {

// The row that one lane of a pull has, if it has any.
template <class T>
class PulledRow {
 public:
  // The whole warp constructs it. `row` is -1 in a lane that has none, which then points at this rank.
  EP_INLINE PulledRow(const Context& context, const Pass& pass, const Window& window, int row)
      : context_(context), pass_(pass), origin_(row < 0 ? context.rank * pass.rank_slots : pass.origins[row]) {
    if (!T::kLinked || Origin(origin_, pass.rank_slots).rank == context.rank) return;
    const int first_slot = token() * pass.top_k, rows = pass.summary->rows;
    int first = row, last = row;
#pragma unroll 4
    for (int slot = first_slot; slot < first_slot + pass.top_k; ++slot) {
      const int other = find_row(pass.repeats.row_of, pass.origins, rows, slot);
      if (other >= 0) first = min(first, other), last = max(last, other);
    }
    if (first < window.first_row) {
      role_ = kRepeat;
    } else if (first == row && last >= window.first_row + window.rows) {
      role_ = kFirst, copy_ = atomicAdd(&pass.summary->copies, 1);
    }
  }

  // The whole warp calls it, before it reads.
  EP_INLINE void await_copy() {
    if (!T::kLinked || !__any_sync(kAllLanes, role_ == kRepeat)) return;
    const int* left = pass_.repeats.copy_of + (role_ == kRepeat ? token() : 0);
    await(context_, {left, role_ == kRepeat ? 1 : -0x7fffffff - 1});
    if (role_ == kRepeat) copy_ = load_relaxed(left) - 1;
    fence_global_proxy();
  }

  // Once the room for copies has run out, a repeat crosses the link too.
  EP_INLINE RowSource source(const Tokens& tokens, bool use_copies = true) const {
    if constexpr (!T::kLinked) return {reinterpret_cast<const char*>(tokens.region) + token() * tokens.stride, nullptr};
    char* copy =
        role_ != kOnly && use_copies && copy_ < pass_.repeats.room ? tokens.copies + copy_ * tokens.stride : nullptr;
    if (copy && role_ == kRepeat) return {copy, nullptr};
    const Origin from(origin_, pass_.rank_slots);
    if (context_.crossed && from.rank != context_.rank) atomicAdd(context_.crossed, u64(tokens.stride));
    return {on_rank<const char>(context_, from.rank, tokens.region) + from.slot / pass_.top_k * tokens.stride, copy};
  }

  // After the warp has read.
  EP_INLINE void leave_copy(const RowMover& mover) const {
    if (role_ != kFirst) return;
    mover.complete();
    store_release(pass_.repeats.copy_of + token(), copy_ + 1);
  }

 private:
  enum Role { kOnly, kFirst, kRepeat };

  EP_INLINE int token() const { return u32(origin_) / u32(pass_.top_k); }  // among the domain's

  const Context& context_;
  const Pass& pass_;
  int origin_;
  int copy_ = 0;
  Role role_ = kOnly;
};

}  // namespace ep
