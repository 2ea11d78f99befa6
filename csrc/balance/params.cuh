// What host and device both read for the kernels that balance. The rules of layout/params.cuh apply.
#pragma once

#include "layout/params.cuh"

namespace ep {

constexpr int kMostLoans = 32;  // in one domain and one call
constexpr int kAttempts = 32;   // at a plan, which the lanes of one warp make side by side
constexpr int kLendThreads = 512;
constexpr int kRepayThreads = 768;

// What balancing costs, in units of the time that one row takes.
struct Prices {
  int barrier;  // once, if there is any loan
  int shelve;   // for each expert that a rank lends. All ranks wait for it
  int repay;    // for each loan that a rank makes: receiving and adding the gradients. All ranks wait for it
  int borrow;   // for each loan that a rank takes: one more expert to read
  int fetch;    // for each loan: its matrices crossing the link, while the borrower works on its own rows
};

// As the planner keeps a loan.
struct Deal {
  int expert;  // among the domain's
  int borrower;
  int rows;
};

struct BalanceParams {
  BarrierParams barrier;
  Region starts;
  Loans* loans;
  Prices prices;
  int local_experts;
  int domains;
  int spare_experts;
  int backward;
  int lacks_room;  // for the gradients that this backward wants, so it does without loans
};

struct AwaitLendersParams {
  BarrierParams barrier;
  const Loans* loans;
};

// One of an expert's tensors, and where its lines lie, end to end, on a shelf.
struct Packing {
  const char* source;
  i64 expert_stride;  // bytes, like the next three
  i64 line_stride;
  i64 offset;
  int width;
  int lines;
};

struct LendParams {
  const Loans* loans;
  char* shelves;
  i64 shelf_bytes;
  Packing tensors[9];
  int local_experts;
};

struct RepayParams {
  const Loans* loans;
  const float* inboxes;
  i64 inbox_floats;
  Product products[kMostProducts];
  float* carries;  // if given, they get the gradients, as a later chunk of the call is still to come
  int carry_tiles;
  int local_experts;
};

}  // namespace ep
