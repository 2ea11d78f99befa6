// The two barriers of a call that may balance. The first goes on to plan the loans, which saves a decoding step the
// launch of one more kernel. The second waits until lenders have shelved their experts, and only if there are loans.
#include "balance/planner.cuh"
#include "barrier/domain_barrier.cuh"
#include "routing/scan.cuh"

namespace ep {

// before[i] becomes the number of slots, of all ranks, whose keys are below `i * step`, for i up to and including n.
EP_INLINE void sum_starts(const Context& context, Region starts, int* before, int n, int step) {
  for (int i = threadIdx.x; i <= n; i += blockDim.x) before[i] = 0;
  __syncthreads();
  const u32 each = n + 1;
  in_batches(
      context.ranks * each, [&](u32 i) { return on_rank<const int>(context, i / each, starts)[i % each * step]; },
      [&](u32 i, int slots) { atomicAdd(before + i % each, slots); });
  __syncthreads();
}

// A rank whose terms differ from this one's, or -1. The whole block calls it, and each thread looks at its own peers.
EP_INLINE int find_other_terms(const Context& context, const BarrierParams& p, u32 round) {
  const volatile Signature* heard = signatures_heard(context, p, round);
  int other = -1;
  for (int peer = threadIdx.x; peer < context.ranks; peer += blockDim.x) {
    if (heard[peer].terms != p.signature.terms) other = peer;
  }
  return other;
}

extern "C" __global__ void __launch_bounds__(kBarrierThreads)
    ep_balance(const __grid_constant__ Context context, const __grid_constant__ BalanceParams p) {
  u32 round;
  const bool met = run_barrier(context, p.barrier, round);
  Loans& loans = *p.loans;
  if (threadIdx.x == 0)
    loans.in_domain = loans.made = loans.taken = loans.called_off = loans.tickets = loans.fetched = 0;
  if (!met) return;

  // A borrower computes with its own kernel, and the gradients that it wants itself. In a backward, ranks that differ
  // in those do without loans. A forward must not: its backward could then lend, and misread the saved rows.
  const int other = find_other_terms(context, p.barrier, round);
  if (other >= 0 && !p.backward) {
    const int first = context.first_rank;
    record_fault(context, {0, 0, first + other, first + context.rank, context.op, 0, 0, kOtherTerms});
  }

  extern __shared__ int shared[];
  const int ranks = context.ranks, experts = ranks * p.local_experts;
  int* before_rank = shared;
  int* before_expert = before_rank + ranks + 1;
  int* attempts = before_expert + experts + 1;
  const Demand demand = {before_rank, before_expert, ranks, p.local_experts, p.spare_experts, p.prices};
  sum_starts(context, p.starts, before_rank, ranks, p.local_experts * p.domains);
  if (!demand.is_skewed()) return;
  const bool agreed = !__syncthreads_or(other >= 0 || p.lacks_room);
  sum_starts(context, p.starts, before_expert, experts, p.domains);

  static_assert(kAttempts == 32, "one for each lane");
  if (threadIdx.x >= kAttempts) return;
  const Attempt attempt(demand, demand.level(threadIdx.x), attempts + threadIdx.x * Attempt::words(ranks));
  const u64 own = standing(attempt, threadIdx.x);
  u64 best = own;
  for (int distance = 16; distance > 0; distance /= 2) best = smaller(best, __shfl_xor_sync(kAllLanes, best, distance));
  if (own != best) return;
  if (agreed) {
    attempt.settle(context.rank, loans);
  } else {
    loans.called_off = attempt.count() > 0;
  }
}

extern "C" __global__ void __launch_bounds__(kBarrierThreads)
    ep_await_lenders(const __grid_constant__ Context context, const __grid_constant__ AwaitLendersParams p) {
  // The loans need no wait: `plan` was not launched early behind the barrier that wrote them.
  if (__syncthreads_and(!faulted(context) && p.loans->in_domain == 0)) {
    let_next_kernel_launch();  // There is no peer to wait for, so the GEMMs would hold their SMs for no time.
    trace_sm(context);
    return await_previous_kernel();
  }
  u32 round;
  run_barrier(context, p.barrier, round);
}

}  // namespace ep
