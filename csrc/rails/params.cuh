// What host and device both read for the rail kernels. The rules of layout/params.cuh apply.
//
// D domains, M max_tokens, K top-k. A *box* is [D][M] tokens' worth of something, one block per domain, and the
// tokens in use come first in each block. The *near* boxes are what the one-domain kernels read and write: block d
// holds the tokens of the rail's rank in domain d. The *far* boxes hold this rank's own tokens, by the domain that
// they visit. Its own domain's block never travels, and so is only ever near.
// A *place* numbers the tokens of a near box, then those of the far one.
// A call may be cut into *chunks* of consecutive tokens. Each has boxes of its own, and M is then the largest's size.
#pragma once

#include "layout/params.cuh"

namespace ep {

constexpr int kAlarmWords = 24;  // that each peer may write: its fault, and that it is overdue
// Networks wrap their signals at different widths: EFA at 31 bits, others at 32 or 64. All agree in this many.
constexpr int kSignalBits = 24;
constexpr int kMostChunks = 8;

// What a rank tells a peer of its rail on the way out, in one put.
struct Header {
  Signature signature;
  int tokens;  // in the block. The same number comes home
};

struct RouteParams {
  Ids ids;  // of the whole group
  Scalars weights;
  int* places;       // [T][K]: the token's place in the slot's domain; -1 unless the slot is its first there
  int* slot_places;  // [T][K]: place * K + k, or -1
  int* id_boxes;     // near and far for each chunk, like the next two: ids within the domain
  float* weight_boxes;
  Header* headers;  // [D] in each box
  int* handle;      // optional, [T][K]: a copy of the ids
  int chunk_ends[kMostChunks];
  int chunks;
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
  Region headers;  // [D], which say how many tokens each block of the source has
  i64 token_bytes;
};

struct HeedParams {
  const FaultRecord* records;  // [D]: the status of each rank of the rail
  int domains;
};

// Only the exchange kernel and `reset()` write it.
struct RailState {
  u32 rounds[kTags];       // per tag
  u32 flags[34];           // [tag][phase]: the last one sent
  u32 alarm[kAlarmWords];  // as sent; all 0 if none was
  u32 puts;                // with a signal, ever, to any one peer
  u32 expected;            // the signal, once all that is due has landed
  u32 signal;
};

// The steps of an exchange. A bare barrier ends with the second, and puts nothing.
enum ExchangeStep { kSayReady, kPut, kSaySent, kCountPuts, kAwaitDone };

struct ExchangeParams {
  char* workspace;
  const i64* peers;  // [D] workspaces, if this rank can map them
  Region state;
  Region flags;
  Region alarms;   // [D][kAlarmWords]
  Region headers;  // near and far, of the tokens that go out; 0 if none do
  Region domain_flags;
  Signature signature;
  i64 timeout_ns;
  Piece pieces[6];
  int piece_count;  // none: a bare barrier
  int max_tokens;
  int domain;
  int domains;
  int tag;
  int later;       // than the op's first
  int last;        // of the op
  int overlapped;  // the steps from kSaySent on are a launch of their own, and other kernels run before it
  int first_step;  // -1: only note the signal in the state
  int last_step;
};

}  // namespace ep
