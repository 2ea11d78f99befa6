// Lays out the rows that this rank computes: by expert, then source rank, token and slot. Borrowed experts come last.
// For the fused kernels each domain's source ranks begin with the one on the rail of the expert's owner, so that ranks
// which work in step pull from and push to different peers.
// Every block works the layout out for itself, so none waits for another. The last also writes the tables.
#include "comm/context.cuh"
#include "ptx/element.cuh"
#include "routing/windows.cuh"

namespace ep {

// The rows that were sent to this rank's experts, and to those that it has borrowed. A *run* is the rows of one expert
// from one sender: a rank, and among its tokens those of one source domain.
class Runs {
 public:
  // Words of shared memory.
  static EP_INLINE int words(const Context& context, const PlanParams& p) { return 2 * most(context, p) + 1; }

  // The whole block constructs it.
  EP_INLINE Runs(const Context& context, const PlanParams& p, int* memory, Loans& loans)
      : context_(context),
        p_(p),
        loans_(loans),
        senders_(p.domains * context.ranks),
        first_(memory),
        source_(memory + most(context, p) + 1) {
    if (p.loans && threadIdx.x < sizeof(Loans) / 16) {
      reinterpret_cast<Vector*>(&loans)[threadIdx.x] = reinterpret_cast<const Vector*>(p.loans)[threadIdx.x];
    }
    read(0, p.local_experts, context.rank * p.local_experts);
    if (p.loans) {
      __syncthreads();
      made_ = loans.made, taken_ = loans.taken;
      for (int spare = 0; spare < taken_; ++spare) read(p.local_experts + spare, 1, loans.borrowed[spare].expert);
    }
    exclusive_sums(first_, experts() * senders_, [&](int i) { return first_[i]; });
  }

  EP_INLINE int experts() const { return p_.local_experts + taken_; }

  // The rows that chose the experts before `l`, wherever they are computed.
  EP_INLINE int sent_before(int l) const { return first_[l * senders_]; }

  EP_INLINE int computed(int l) const {
    if (l >= p_.local_experts) return loans_.borrowed[l - p_.local_experts].rows;
    int rows = sent_before(l + 1) - sent_before(l);
    for (int i = 0; i < made_; ++i) {
      if (loans_.lent[i].expert == context_.rank * p_.local_experts + l) rows -= loans_.lent[i].rows;
    }
    return rows;
  }

  // Where the `row`-th of those comes from, with its origin in place of its slot.
  EP_INLINE Sorted find(int l, int row) const {
    if (l >= p_.local_experts) row += loans_.borrowed[l - p_.local_experts].first_row;
    const int position = sent_before(l) + row;
    const int run = l * senders_ + find_run(first_ + l * senders_, senders_, position);
    const int rank = sender(l, run % context_.ranks);
    const Sorted sorted = on_rank<const Sorted>(context_, rank, p_.sorted)[source_[run] + (position - first_[run])];
    return {rank * p_.rank_slots + sorted.slot, sorted.weight};
  }

 private:
  static EP_INLINE int most(const Context& context, const PlanParams& p) {
    return (p.local_experts + p.spare_experts) * p.domains * context.ranks;
  }

  // The rank whose rows have this `turn` in expert `l`. Loans are ranges of rows, so borrowers keep the lender's order.
  EP_INLINE int sender(int l, int turn) const {
    if (!p_.owner_first) return turn;
    const int rank = turn + (l < p_.local_experts ? context_.rank : loans_.borrowed[l - p_.local_experts].lender);
    return rank < context_.ranks ? rank : rank - context_.ranks;
  }

  // The runs of `count` experts from `l` on, which the domain numbers from `expert` on.
  EP_INLINE void read(int l, int count, int expert) {
    const int keys = count * p_.domains;
    for (int i = threadIdx.x; i < keys * context_.ranks; i += blockDim.x) {
      const int turn = i / keys, key = i % keys, run = l * senders_ + key * context_.ranks + turn;
      const int* starts = on_rank<const int>(context_, sender(l, turn), p_.starts) + expert * p_.domains + key;
      source_[run] = starts[0];
      first_[run] = starts[1] - starts[0];
    }
  }

  const Context& context_;
  const PlanParams& p_;
  const Loans& loans_;
  int senders_;
  int* first_;   // [experts][D][R] + 1: where each run begins among all
  int* source_;  // [experts][D][R]: where it begins in the sender's sorted slots
  int made_ = 0;
  int taken_ = 0;
};

EP_INLINE void write_counts(const PlanParams& p, const Runs& runs, const int* first_row) {
  const int total = first_row[runs.experts()];
  if (p.total && threadIdx.x == 0) *p.total = total;
  // With loans nothing is padded.
  if (p.computed && threadIdx.x == 0) atomicAdd(p.computed, u64(p.loans ? total : runs.sent_before(p.local_experts)));
  for (int l = threadIdx.x; l < p.local_experts; l += blockDim.x) {
    const int rows = runs.sent_before(l + 1) - runs.sent_before(l);
    if (p.counts) p.counts[l] = rows, p.offsets[l] = first_row[l + 1];
    if (p.load) atomicAdd(&p.load[l], u64(rows));
  }
}

extern "C" __global__ void __launch_bounds__(kRoutingThreads, 1)
    ep_plan(const __grid_constant__ Context context, const __grid_constant__ PlanParams p) {
  let_next_kernel_launch();
  if (!enter(context)) return;
  extern __shared__ int shared[];
  __shared__ Loans loans;
  const Runs runs(context, p, shared, loans);
  const int experts = runs.experts();
  int* first_row = shared + Runs::words(context, p);  // [experts + 1], after padding
  exclusive_sums(first_row, experts, [&](int l) { return EP_CEIL_DIV(runs.computed(l), p.align) * p.align; });
  const int total = first_row[experts];
  if (p.capacity >= 0 && total > p.capacity) {
    if (threadIdx.x == 0) record_own_fault(context, kCapacity, total, p.capacity);
    return;
  }

  const int rows = !p.origins ? 0 : p.capacity >= 0 ? p.capacity : total;
  for (i64 row = i64(blockIdx.x) * blockDim.x + threadIdx.x; row < rows; row += gridDim.x * blockDim.x) {
    const int l = find_run(first_row, experts, row), within = row - first_row[l];
    const Sorted found = within < runs.computed(l) ? runs.find(l, within) : Sorted{-1, 0.f};
    if (p.row_of && found.slot >= 0) p.row_of[found.slot] = row;
    if (p.copy_of) p.copy_of[found.slot / p.top_k] = 0;
    p.origins[row] = found.slot;
    if (p.weights.data) store(p.weights, row, found.weight);
  }

  if (blockIdx.x != gridDim.x - 1) return;
  write_counts(p, runs, first_row);
  if (!p.summary) return;
  int window_flags = 0;
  if (p.backward) {
    const int keys = p.local_experts * p.domains * context.ranks;
    const int flags = threadIdx.x < context.ranks ? on_rank<const int>(context, threadIdx.x, p.starts)[keys + 1] : 0;
    const int any_dx = __syncthreads_or(flags & kNeedsDx);
    if (threadIdx.x == 0) p.summary->any_dx = any_dx;
    window_flags = (any_dx ? 0 : kWithoutDx) | (__syncthreads_or(flags & kLacksMemo) ? 0 : kRecalled);
  }
  // The forward saved its rows in the order of its own loans.
  const int saved_rows = p.loans && loans.called_off ? 0 : p.saved_rows;
  write_windows(p, first_row, experts, saved_rows, window_flags, first_row + experts + 1);
}

}  // namespace ep
