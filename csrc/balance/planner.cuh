// Decides which rank lends which rows to which. Plain C++ on integers: every rank works out the same plan from the
// same counts, and it can be tested on a host.
//
// An *attempt* aims at one level of rows: the fullest rank above it lends its busiest expert to the rank with the most
// room below it, again and again. The attempt that costs least wins. The last has the fullest rank's own level, and so
// lends nothing, which is why no plan is worse than none.
#pragma once

#include "balance/params.cuh"

namespace ep {

template <class Number>
EP_INLINE Number larger(Number a, Number b) {
  return a > b ? a : b;
}

template <class Number>
EP_INLINE Number smaller(Number a, Number b) {
  return a < b ? a : b;
}

// The rows that one domain's ranks and experts were sent. Both tables are prefix sums.
struct Demand {
  const int* before_rank;    // [R + 1]
  const int* before_expert;  // [R * L + 1]
  int ranks;
  int local_experts;
  int spare_experts;
  Prices prices;

  EP_INLINE int of_rank(int rank) const { return before_rank[rank + 1] - before_rank[rank]; }
  EP_INLINE int of_expert(int expert) const { return before_expert[expert + 1] - before_expert[expert]; }
  EP_INLINE int mean() const { return before_rank[ranks] / ranks; }

  EP_INLINE int most() const {
    int rows = 0;
    for (int rank = 0; rank < ranks; ++rank) rows = larger(rows, of_rank(rank));
    return rows;
  }

  // If not, even a perfect plan would cost more than it saves. This needs no expert's count.
  EP_INLINE bool is_skewed() const {
    return most() - mean() > i64(prices.barrier) + prices.shelve + prices.repay + prices.borrow;
  }

  // Good levels are most often near the mean, so they lie closest there.
  EP_INLINE int level(int attempt) const {
    constexpr int kLast = kAttempts - 1;
    return mean() + int(i64(most() - mean()) * attempt * attempt / (kLast * kLast));
  }
};

class Attempt {
 public:
  // Odd, so that lanes with one each use different banks of shared memory.
  static EP_INLINE int words(int ranks) { return 2 * ranks + kMostLoans * sizeof(Deal) / 4 + 1; }

  EP_INLINE Attempt(const Demand& demand, int level, int* memory)
      : demand_(demand),
        level_(level),
        moved_(memory),
        deals_of_(memory + demand.ranks),
        deals_(reinterpret_cast<Deal*>(memory + 2 * demand.ranks)) {
    for (int rank = 0; rank < demand.ranks; ++rank) moved_[rank] = deals_of_[rank] = 0;
    while (count_ < kMostLoans && lend_once()) ++count_;
  }

  // The call's time, in rows.
  EP_INLINE i64 cost() const {
    const Prices& prices = demand_.prices;
    i64 slowest = 0, awaited = 0;
    for (int rank = 0; rank < demand_.ranks; ++rank) {
      const i64 loans = deals_of_[rank];
      if (!lends(rank)) {
        slowest = larger(slowest, borrower_time(rank, loans));
      } else {
        slowest = larger(slowest, larger(i64(demand_.of_rank(rank)) - moved_[rank], loans * prices.fetch));
        awaited = larger(awaited, loans * prices.repay + i64(prices.shelve) * shelves_before(rank, count_));
      }
    }
    return slowest + (count_ ? prices.barrier + awaited : 0);
  }

  // Writes what concerns `rank` into `loans`, which has none so far.
  EP_INLINE void settle(int rank, Loans& loans) const {
    int made = 0, taken = 0;
    for (int i = 0; i < count_; ++i) {
      const Deal& deal = deals_[i];
      const int lender = lender_of(deal);
      if (rank != lender && rank != deal.borrower) continue;
      int inbox = 0;
      for (int j = 0; j < i; ++j) inbox += lender_of(deals_[j]) == lender;
      const int shelf = shelves_before(lender, first_deal_of(deal.expert));
      const Loan loan = {deal.expert, lender, kept(deal.expert, i + 1), deal.rows, shelf, inbox};
      (rank == lender ? loans.lent[made++] : loans.borrowed[taken++]) = loan;
    }
    loans.in_domain = count_, loans.made = made, loans.taken = taken;
  }

  EP_INLINE int count() const { return count_; }

 private:
  EP_INLINE bool lends(int rank) const { return demand_.of_rank(rank) > level_; }

  EP_INLINE int lender_of(const Deal& deal) const { return deal.expert / demand_.local_experts; }

  // Borrowed rows come after its own, and after the matrices have arrived.
  EP_INLINE i64 borrower_time(int rank, i64 loans) const {
    const Prices& prices = demand_.prices;
    return larger(i64(demand_.of_rank(rank)), loans * prices.fetch) + moved_[rank] + loans * prices.borrow;
  }

  EP_INLINE bool lend_once() {
    int lender = -1, borrower = -1;
    i64 excess = 0, room = 0;
    for (int rank = 0; rank < demand_.ranks; ++rank) {
      const int loans = deals_of_[rank];
      if (lends(rank)) {  // It has one inbox more than it has spares.
        const i64 over = demand_.of_rank(rank) - moved_[rank] - level_;
        if (loans <= demand_.spare_experts && over > excess) lender = rank, excess = over;
      } else {
        const i64 under = level_ - borrower_time(rank, loans + 1);
        if (loans < demand_.spare_experts && under > room) borrower = rank, room = under;
      }
    }
    if (lender < 0 || borrower < 0) return false;
    const int wanted = int(smaller(excess, room)), expert = choose_expert(lender, wanted);
    const int rows = smaller(wanted, kept(expert, count_));
    deals_[count_] = {expert, borrower, rows};
    moved_[lender] += rows, moved_[borrower] += rows;
    ++deals_of_[lender], ++deals_of_[borrower];
    return true;
  }

  // One that is on a shelf already, if it has enough rows left. Otherwise the one with the most.
  EP_INLINE int choose_expert(int lender, int wanted) const {
    for (int i = 0; i < count_; ++i) {
      if (lender_of(deals_[i]) == lender && kept(deals_[i].expert, count_) >= wanted) return deals_[i].expert;
    }
    int best = -1, most = 0;
    for (int expert = lender * demand_.local_experts; expert < (lender + 1) * demand_.local_experts; ++expert) {
      if (demand_.of_expert(expert) > most && kept(expert, count_) > most) best = expert, most = kept(expert, count_);
    }
    return best;
  }

  // The rows that its owner keeps after so many deals. Each takes the last that are left.
  EP_INLINE int kept(int expert, int deals) const {
    int rows = demand_.of_expert(expert);
    for (int i = 0; i < deals; ++i) rows -= deals_[i].expert == expert ? deals_[i].rows : 0;
    return rows;
  }

  EP_INLINE int first_deal_of(int expert) const {
    int i = 0;
    while (deals_[i].expert != expert) ++i;
    return i;
  }

  // How many experts `lender` lends in the first so many deals.
  EP_INLINE int shelves_before(int lender, int deals) const {
    int shelves = 0;
    for (int i = 0; i < deals; ++i) shelves += lender_of(deals_[i]) == lender && first_deal_of(deals_[i].expert) == i;
    return shelves;
  }

  const Demand& demand_;
  int level_;
  int* moved_;     // [R]: the rows that each rank has lent, or borrowed. None does both
  int* deals_of_;  // [R]: in how many loans
  Deal* deals_;
  int count_ = 0;
};

// The attempt with the least of these wins. At equal cost that is the higher level, which moves less.
EP_INLINE u64 standing(const Attempt& attempt, int number) {
  return u64(attempt.cost()) * kAttempts + (kAttempts - 1 - number);
}

}  // namespace ep
