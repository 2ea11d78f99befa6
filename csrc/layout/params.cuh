// Everything that host and device both read. Python builds its own structs, enums and constants from this text, so
// keep to one plain declaration a line.
//
// T tokens on this rank, H hidden, I intermediate, E experts, L experts per rank, K top-k, R ranks, N rows.
// A `Region` is an offset into every rank's workspace or, for a rank alone, a plain address.
#pragma once

#include "layout/types.cuh"

namespace ep {

using Region = i64;

constexpr int kTags = 17;              // 16 for users, then the ops' own
constexpr int kTileFeatures = 128;     // a GEMM tile is this many lines of a matrix,
constexpr int kTileRows = 192;         // by up to this many routed rows
constexpr int kCooperativeRows = 128;  // or, for a quantised forward, twice the lines, by this many
constexpr int kBox = 64;               // elements in one 128-byte line of a swizzled TMA box
constexpr int kCounters = 8;           // per window
constexpr int kBarrierThreads = 128;
constexpr int kRoutingThreads = 1024;
constexpr int kFinishThreads = 768;  // as many as leave each the registers for eight loads in flight
constexpr int kCopyThreads = 512;
constexpr int kGemmThreads = 384;
constexpr int kGemmShared = 232448;  // bytes: all that an SM has

enum Op {
  kCount = 1,
  kDispatch,
  kDispatchBackward,
  kCombine,
  kCombineBackward,
  kMegaMoe,
  kMegaMoeBackward,
  kBarrier,
  kRailBarrier
};

// `Context::op` is one byte, which flags carry: the Op, plus the number of the rows' dtype times kDtypeStep, plus one
// of these in an op's later barriers. So a rank that an exception took out between two barriers is out of step.
constexpr int kDtypeStep = 16;
constexpr int kHomeward = 64;
constexpr int kLending = 128;

enum FaultKind { kTimeout = 1, kOutOfStep, kRouting, kCapacity, kTokens, kStalled, kOtherSignature, kOtherTerms };

// What ranks must agree on in a call, besides the op.
struct Signature {
  i64 tag;
  u32 code;   // the dtype, the format and I
  u32 terms;  // in a call that may balance: a hash of all that a borrower must have in common with a lender
};

// For kOtherSignature, `value` and `seen` are the tag and the code of `rank`, and `limit` and `round` the reporter's.
struct FaultRecord {
  i64 value;
  i64 limit;
  int rank;
  int reporter;
  int op;
  u32 round;  // barrier faults only,
  u32 seen;   // with the flag that `rank` had left
  int kind;   // 0 until there is a fault
};

struct Context {
  const i64* peers;     // [R] workspace addresses; null for a rank alone
  FaultRecord* status;  // on the device
  FaultRecord* record;  // its copy in pinned host memory
  int* sm_trace;        // optional: set to 1 for each SM that runs a block
  u64* crossed;         // optional: the bytes that pulls read from peers are added to it
  int rank;             // within the domain
  int ranks;
  int first_rank;  // of the domain. Faults name ranks of the whole group
  int op;
  int fresh;  // no group: the status is this call's own, and this kernel is the first to use it
};

struct Scalars {
  void* data;
  int wide;  // float32, rather than the element type
};

struct Ids {
  const void* data;  // [T * K]
  int wide;          // int64, rather than int32
  int count;
  int chunk;  // ids per block
  int chunks;
  int experts;
  int domains;  // the slots are in equal blocks, one per source domain, and rows are ordered by that first
  int domain_slots;
};

// A slot of the sender's, in the order of its experts.
struct Sorted {
  int slot;
  float weight;
};

// Up to `window_tiles` tiles of one expert's rows: the unit of the rings, and of waiting.
struct alignas(16) Window {
  int expert;
  int first_row;
  int rows;
  int first_tile;
  int tile_rows;
  int follows;  // the last earlier window that uses the same carry, or -1
  int flags;
  int unused;
};

// A window's pre-activations were all kept; it is its expert's first; it is the last. Tasks have these flags too.
// The next two are of a backward: its dy @ down is in the *memo* that an earlier pass has filled; no rank needs dx.
enum WindowFlag { kSaved = 8, kOpens = 16, kCloses = 32, kRecalled = 64, kWithoutDx = 128 };

// What each rank tells its domain about its backward: it needs dx; it has no memo of a pass with the same dy.
enum PassFlag { kNeedsDx = 1, kLacksMemo = 2 };

struct Summary {
  int windows;
  int own_windows;  // the rest are of borrowed experts
  int rows;
  int saved_tiles;  // tiles of the leading windows whose pre-activations were all kept
  int any_dx;       // some rank needs the gradient of x
  int tickets[3];   // for GEMM tasks, opening pulls and later pulls
  int copies;       // of tokens, that pulls have asked room for
};

// Balancing. A *lender* copies an expert onto one of its *shelves*, and a *borrower* fetches it into one of its
// *spares*, computes some of its rows, and leaves their gradients in one of the lender's *inboxes*.
constexpr int kMostSpares = 8;
constexpr int kMostInboxes = 9;     // a rank has as many shelves, and one more of each than it has spares
constexpr int kFetchBytes = 32768;  // of a borrowed expert, per ticket
constexpr int kPatchLines = 8;      // an inbox holds gradients in patches of this many lines,
constexpr int kPatchFeatures = 16;  // by this many features

struct Loan {
  int expert;  // among the domain's
  int lender;
  int first_row;  // among the expert's
  int rows;
  int shelf;
  int inbox;
};

// The loans of one call that concern this rank.
struct alignas(16) Loans {
  int in_domain;  // how many all ranks make
  int made;
  int taken;
  int called_off;  // the forward had loans, and this backward has none
  int tickets;     // for pieces to fetch
  int fetched;
  Loan lent[kMostInboxes];     // by inbox
  Loan borrowed[kMostSpares];  // by spare
};

struct Spares {
  Loans* loans;  // null in a call that does not balance
  Region shelves;
  char* experts;            // one packed expert for each spare
  i64 stride;               // bytes of a packed expert, here and on a shelf
  int pieces;               // of kFetchBytes, in one
  int first;                // L, the number that the first spare has among this rank's experts
  const u16* gate_up_bias;  // in the first spare
  const u16* down_bias;
  const char* adapters;
};

struct BarrierParams {
  FaultRecord refusal;  // if it has a kind: a fault that the host found, to record in place of arriving
  Signature signature;
  i64 timeout_ns;
  Region flags;
  Region signatures;  // [2][R], by the round's parity and the sender; 0 in a barrier that compares none
  Region status;
  const u32* own_flags;
  const Signature* own_signatures;
  u32* rounds;  // [kTags][2]: sent, received
  int tag;
  int first_step;  // step 0 arrives, and step 1 waits
  int last_step;
  int domains;  // 0 unless the rail sends alarms
  const u32* rail_alarms;
};

struct RowCopy {
  const char* source;
  i64 stride;  // bytes
  char* target;
};

struct PublishParams {
  RowCopy copies[2];
  int tokens;
  int row_bytes;
};

struct QuantizeParams {
  RowCopy copy;
  int tokens;
  int hidden;
  int row_bytes;  // of the target
  int in_group;
};

struct SortParams {
  Ids ids;
  Scalars weights;
  int* histograms;  // [chunks][keys], or null if every block is to count all ids itself
  int* starts;      // [keys + 2]: each key's first position, the end, and `pass_flags`
  Sorted* sorted;
  int* slots;  // [T * K]: the key, or -1
  int warps;
  int pass_flags;
};

struct PlanParams {
  Region starts;
  Region sorted;
  const Loans* loans;  // null in a call that does not balance
  int local_experts;
  int spare_experts;
  int domains;
  int rank_slots;   // an origin is rank * rank_slots + slot
  int owner_first;  // the source ranks of an expert's rows begin with its owner, and not with rank 0
  int align;
  int capacity;     // -1: as many rows as arrive
  int* origins;     // [N]
  Scalars weights;  // [N]
  int* row_of;      // the inverse of `origins`
  int* copy_of;     // as in `Repeats`: cleared for each token that has a row
  int top_k;
  i64* total;
  i64* counts;
  int* offsets;
  u64* load;
  u64* computed;
  Summary* summary;
  Window* windows;
  int* counters;  // [windows][kCounters]
  int tile_rows;
  int row_step;  // of a tile's width
  int window_tiles;
  int backward;
  int least_windows;  // per expert
  int carries_in;     // this rank's own experts go on from the sums that an earlier chunk of the call has carried
  int carries_out;    // and leave theirs for a later one
  int saved_rows;
};

constexpr int kFewSlots = 8192;  // the most that `plan_few` lays out

struct PlanFewParams {
  Ids ids;
  int* slots;  // as in `SortParams`
  PlanParams plan;
};

struct RowsParams {
  const int* origins;
  int* row_of;
  char* rows;
  Scalars weights;
  Region peer_rows;  // tokens to pull, or result slots to push into
  Region peer_weights;
  i64 stride;  // of the side that is read, in bytes
  int count;   // N
  int row_bytes;
  int rank_slots;
  int top_k;
  int first_slot;  // combine pushes only the rows of the slots from this one on,
  int slot_count;  // and of so many
};

// Words to overwrite after a fault.
struct Fill {
  void* data;
  i64 bytes;
  int value;
};

struct FinishParams {
  const int* slots;  // [T][K]
  const char* rows;
  i64 stride;
  Scalars weights;   // per row: factors of the sum,
  Scalars gathered;  // unless this is given, [T][K], to receive them
  char* sums;        // [T][H]
  int tokens;
  int top_k;
  int row_bytes;
  int spans;        // warps per token
  int row_count;    // `slots` holds row numbers below this; or, if -1, row t * K + k is slot k of token t
  int skips_empty;  // a token with no rows gets no sum, where otherwise it gets 0
  int saved_rows;   // Few calls read what follows it. Every 64 bytes that a kernel reads cost it a cache miss
  const Summary* summary;
  char* saved;  // zeroed past the last row
  i64 saved_stride;
  Fill fills[10];
};

// The settings of the activation, for those that have any.
struct Activation {
  float alpha;
  float limit;
  float up_offset;
};

// The scales of one quantised matrix, whose `lines` begin at `first_line` of the tensor that the scales belong to.
struct Scales {
  const void* data;
  i64 expert_stride;
  int stride;
  int first_line;
  int lines;
  int columns;
};

// A row for each token.
struct Tokens {
  Region region;
  i64 stride;    // bytes
  char* copies;  // as far apart
};

// What lets a peer's token cross once: see scheduler/repeats.cuh.
struct Repeats {
  const int* row_of;  // null on a rank with no peers
  int* copy_of;       // for each token of the domain: 0 until its copy is there, and then 1 more than the copy's number
  int room;           // for so many copies
};

// An adapter adds a *term* to each GEMM with its matrix. One of its two *factors* first *narrows* the GEMM's rows to
// `low`, which has r values a row, and the other *widens* those to the GEMM's output. Into a GEMM, the factors are `a`
// and then `b`. Back from one, they are `b` and then `a`, transposed.
enum TermName { kIntoGateUp, kIntoDown, kFromDown, kFromGateUp, kTerms };

constexpr int kSliceRanks = 16;     // r is padded to *slices* of this many
constexpr int kThinSlices = 2;      // that one task narrows, or sums the gradient of
constexpr int kThinFeatures = 256;  // of a factor's gradient, that a block sums at once,
constexpr int kThinSweeps = 2;      // and how often it does so in one task

struct Term {
  u16* low_ring;  // [ring][window_rows][padded r], in the slots of the rows that it narrows
  int narrowing;  // where each factor begins in a packed expert, in bytes
  int widening;
  int slices;  // 0 if the call has no such term
  int map;     // of the rows that it narrows,
  int stages;  // and how many stages that takes
  float scale;
};

// What the forward and backward kernels share.
struct Pass {
  Summary* summary;
  const Window* windows;
  int* counters;
  const int* origins;
  Region results;
  Tokens tokens;
  Repeats repeats;
  u16* token_ring;  // [ring][window_rows][H]
  const u16* gate_up_bias;
  const u16* down_bias;
  u16* saved;
  Scales scales[6];  // gate, up and down; then the spares', placed as if they followed L others
  Spares spares;
  Activation activation;
  int rank_slots;
  int top_k;
  int cluster_blocks;
  int row_box;  // routed rows in one TMA box: a divisor of the most that a tile has
  int window_rows;
  int ring_windows;
  int pull_shift;        // a pull ticket is 2 ^ this many rows
  int read_once;         // experts expect one tile of rows, so their matrices need not stay in L2
  int opening_tickets;   // pull tickets that every warp takes before the GEMMs start
  int narrow_lag;        // windows from narrowing rows to the GEMM that widens them
  const char* adapters;  // packed, for each expert
  i64 adapter_stride;
  Term terms[kTerms];
};

struct ForwardParams {
  Pass pass;
  int saved_rows;
  u16* activation_ring;
  float* token_scales;  // FP8 only, like the next
  float* activation_scales;
  int activation_windows;
  int lag;
};

constexpr int kMostProducts = 8;

// out[expert][n][m] is the sum over the expert's rows of a[row][m] * b[row][n].
struct Product {
  u16* out;
  float* sums;          // in place of `out`, to add it to
  Scalars thin;         // in place of both: the gradient of an adapter's factor, which may be float32,
  int thin_transposed;  // and may be [expert][m][n]
  int a_map;
  int b_map;
  int m;
  int n;
  int first_task;
  int first_tile;
  i64 first_owed;  // where it begins in an inbox
};

struct BackwardParams {
  Pass pass;
  Tokens grads;
  Region scalars;
  const float* row_weights;
  u16* grad_ring;      // [ring][window_rows][H]
  u16* hidden_ring;    // [ring][window_rows][2I]: recomputed pre-activations, then their gradients
  u16* weighted_ring;  // [ring][window_rows][I]: activations times router weights
  u16* factor_ring;    // [2][ring][window_rows][8]: column 0 is 1, or the router weight
  float* dot_ring;     // [ring][tiles of I][window_rows]: parts of the router weights' gradients
  u16* memo;           // [saved rows][I]: dy @ down of the windows that were saved, to fill or to recall; or null
  float* carries;
  int own_carries;  // so many experts have a carry to themselves, which outlasts the kernel. The rest share the next
  int carry_tiles;  // in one
  Region inboxes;
  i64 inbox_floats;
  Product products[kMostProducts];
  int product_tasks;
  int needs_tokens;
  int fills_memo;
  int recompute_lag;
  int lag;
};

// Tensor maps. Rings are read in boxes of `row_box` rows or, where rows are summed over (`...Deep`), of kBox rows.
enum Map {
  kGate,
  kUp,
  kDown,
  kTokenRing,
  kHiddenRing,
  kGradRing,
  kTokenDeep,
  kHiddenDeep,
  kGradDeep,
  kWeightedDeep,
  kOnesDeep,
  kWeightsDeep,
  kSpareGate,
  kSpareUp,
  kSpareDown,
  kLowDeep,  // of the first term, and the others' follow
  kLastLowDeep = 18,
  kWeightedRing,
  kMaps
};

}  // namespace ep
