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
constexpr int kTileFeatures = 128;     // a GEMM tile is this many weight rows,
constexpr int kTileRows = 192;         // by up to this many routed rows
constexpr int kCooperativeRows = 128;  // or, for a quantised forward, twice the weight rows, by this many
constexpr int kBox = 64;               // elements in one 128-byte line of a swizzled TMA box
constexpr int kCounters = 8;           // per window
constexpr int kBarrierThreads = 128;
constexpr int kRoutingThreads = 1024;
constexpr int kFinishThreads = 768;  // as many as leave each the registers for eight loads in flight
constexpr int kCopyThreads = 512;
constexpr int kCopyStaging = 8192;  // bytes per warp
constexpr int kGemmThreads = 384;
constexpr int kGemmShared = 232448;  // bytes: all that an SM has

enum Op { kCount = 1, kDispatch, kDispatchBackward, kCombine, kCombineBackward, kMegaMoe, kMegaMoeBackward, kBarrier };
enum FaultKind { kTimeout = 1, kOutOfStep, kRouting, kCapacity, kTokens, kStalled };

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
  int parts;  // the slots are this many equal parts, one per source domain, and rows are ordered by part first
  int part_slots;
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
  int carry;  // how many earlier windows belong to an expert with several, or -1 if this one is alone
  int opens;  // the expert's first window
  int closes;
};

struct Summary {
  int windows;
  int rows;
  int saved_tiles;  // tiles of the leading windows whose pre-activations were all kept
  int any_dx;       // some rank needs the gradient of x
  int tickets[3];   // for GEMM tasks, opening pulls and later pulls
  int carried;      // finished tasks of windows with a carry
};

struct BarrierParams {
  FaultRecord refusal;  // if it has a kind: a fault that the host found, to record in place of arriving
  i64 timeout_ns;
  Region flags;
  Region status;
  const u32* own_flags;
  u32* rounds;  // [kTags][2]: sent, received
  int tag;
  int arrive;
  int wait;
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
  int* starts;      // [keys + 2]: each key's first position, the end, and `needs_dx`
  Sorted* sorted;
  int* slots;  // [T * K]: the key, or -1
  int warps;
  int needs_dx;
};

struct PlanParams {
  Region starts;
  Region sorted;
  int local_experts;
  int parts;
  int rank_slots;  // an origin is rank * rank_slots + slot
  int align;
  int capacity;     // -1: as many rows as arrive
  int* origins;     // [N]
  Scalars weights;  // [N]
  int* row_of;      // the inverse of `origins`
  i64* total;
  i64* counts;
  int* offsets;
  u64* load;
  Summary* summary;
  Window* windows;
  int* counters;  // [windows][kCounters]
  int tile_rows;
  int row_step;  // of a tile's width
  int window_tiles;
  int backward;
  int least_windows;  // per expert
  int saved_rows;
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
};

struct FetchParams {
  RowsParams rows;  // whose `rows` are one per token of every rank. The summary stands in for `count`
  const Summary* summary;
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
  int spans;      // warps per token
  int row_count;  // `slots` holds row numbers below this; or, if -1, row t * K + k is slot k of token t
  const Summary* summary;
  char* saved;  // zeroed past the last row
  i64 saved_stride;
  int saved_rows;
  Fill fills[6];
};

// act(g, u) = g * sigmoid(g * (alpha + cubic * g * g)) * (u + up_offset), after the clamps.
struct Activation {
  float alpha;
  float cubic;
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
  i64 stride;  // bytes
};

// What the forward and backward kernels share.
struct Stream {
  Summary* summary;
  const Window* windows;
  int* counters;
  const int* origins;
  Region results;
  Tokens tokens;
  u16* token_ring;  // [ring][window_rows][H]
  const u16* gate_up_bias;
  const u16* down_bias;
  u16* saved;
  Scales scales[3];  // gate, up, down
  Activation activation;
  int rank_slots;
  int top_k;
  int blocks;   // per cluster
  int row_box;  // routed rows in one TMA box: a divisor of the most that a tile has
  int window_rows;
  int ring;        // windows
  int pull_shift;  // a pull ticket is 2 ^ this many rows
  int read_once;   // experts expect one tile of rows, so their weights need not stay in L2
  int opening;     // pull tickets that every warp takes before the GEMMs start
  int saved_rows;
};

struct ForwardParams {
  Stream stream;
  u16* activation_ring;
  float* token_scales;  // FP8 only, like the next
  float* activation_scales;
  int activation_windows;
  int lag;
};

// out[expert][n][m] is the sum over the expert's rows of a[row][m] * b[row][n].
struct Product {
  u16* out;
  int a_map;
  int b_map;
  int m;
  int n;
  int first_task;
  int first_tile;
};

struct BackwardParams {
  Stream stream;
  Tokens grads;
  Region scalars;
  const float* row_weights;
  u16* grad_ring;      // [ring][window_rows][H]
  u16* hidden_ring;    // [ring][window_rows][2I]: recomputed pre-activations, then their gradients
  u16* weighted_ring;  // [ring][window_rows][I]: activations times router weights
  u16* factor_ring;    // [2][ring][window_rows][8]: column 0 is 1, or the router weight
  float* dot_ring;     // [ring][tiles of I][window_rows]: parts of the router weights' gradients
  float* carries;
  Product products[4];
  int product_tasks;
  int needs_tokens;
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
  kMaps
};

}  // namespace ep
