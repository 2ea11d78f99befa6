// What host and device both read for the rail kernels. The rules of layout/params.cuh apply.
//
// D domains, M max_tokens, K top-k. A *box* is [D][M] tokens' worth of something, one block per domain, and the
// tokens in use come first in each block. The *near* boxes are what the one-domain kernels read and write: block d
// holds the tokens of the rail's rank in domain d. The *far* boxes hold this rank's own tokens, by the domain that
// they visit. Its own domain's block never travels, and so is only ever near.
// A *place* numbers the tokens of a near box, then those of the far one.
#pragma once

#include "layout/params.cuh"

namespace ep {

constexpr int kRailBarrier = 32;  // an op, beside those of `Op`
constexpr int kHomeward = 64;     // added to the op in the flags of its second exchange
constexpr int kAlarmWords = 24;   // that each peer may write: its fault, and that it is overdue

struct RouteParams {
  Ids ids;  // of the whole group
  Scalars weights;
  int* places;       // [T][K]: the token's place in the slot's domain; -1 unless the slot is its first there
  int* slot_places;  // [T][K]: place * K + k, or -1
  int* id_boxes;     // near and far: ids within the domain
  float* weight_boxes;
  int* counts;  // near and far, [D] each: tokens per block
  int tokens;
  int top_k;
  int max_tokens;
  int domain;
  int domains;
};

struct PackParams {
  const int* places;
  const char* rows;
  i64 stride;
  char* near;
  char* far;
  int near_places;
  int tokens;
  int top_k;
  int row_bytes;
};

// Block d of `source` goes to the rail's rank in domain d, into this domain's block of its `target`.
struct Piece {
  Region source;
  Region target;
  i64 token_bytes;
};

// Only the exchange kernel and `reset()` write it.
struct RailState {
  u32 rounds[17];  // per tag
  u32 flags[34];   // [tag][phase]: the last one sent
  u32 alarm[24];   // as sent; all 0 if none was
  u32 puts;        // with a signal, ever, to any one peer
  u32 expected;    // the signal, once all that is due has landed
  u32 signal;
};

struct ExchangeParams {
  char* workspace;
  const i64* peers;  // [D] workspaces, if this rank can map them
  Region state;
  Region flags;
  Region alarms;  // [D][kAlarmWords]
  Region counts;
  Region domain_flags;
  i64 timeout_ns;
  Piece pieces[4];
  int piece_count;  // none: a bare barrier
  int max_tokens;
  int domain;
  int domains;
  int tag;
  int homeward;
  int first_step;  // -1: only note the signal in the state
  int last_step;
};

}  // namespace ep
