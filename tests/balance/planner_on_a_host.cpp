// The kernels' own planner, with a loop in place of a warp's lanes.
#include <vector>

#include "balance/planner.cuh"

using namespace ep;

// Fills in the `loans` that `rank` finds. Returns the cost of that plan.
extern "C" i64 plan(const int* before_expert, int ranks, int local_experts, int spare_experts, const Prices* prices,
                    int rank, Loans* loans) {
  std::vector<int> before_rank(ranks + 1), memory(Attempt::words(ranks));
  for (int i = 0; i <= ranks; ++i) before_rank[i] = before_expert[i * local_experts];
  const Demand demand = {before_rank.data(), before_expert, ranks, local_experts, spare_experts, *prices};
  if (!demand.is_skewed()) return demand.most();
  u64 best = ~u64(0);
  for (int number = 0; number < kAttempts; ++number) {
    const Attempt attempt(demand, demand.level(number), memory.data());
    if (standing(attempt, number) > best) continue;
    best = standing(attempt, number);
    attempt.settle(rank, *loans);
  }
  return best / kAttempts;
}
