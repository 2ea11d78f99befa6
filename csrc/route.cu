// Before an exchange: judges this rank's ids, and packs each token once for every domain that it visits.
#include "comm/row_mover.cuh"
#include "ptx/element.cuh"
#include "rails/params.cuh"
#include "routing/ids.cuh"
#include "routing/scan.cuh"

namespace ep {

// Bit k is set if slot k of `token` has an expert in `domain`.
EP_INLINE u32 slots_in(const RouteParams& p, int token, int domain) {
  const int experts = p.ids.experts / p.domains;
  u32 slots = 0;
  for (int k = 0; k < p.top_k; ++k) {
    slots |= u32(u64(read_id(p.ids, token * p.top_k + k) - domain * experts) < u64(experts)) << k;
  }
  return slots;
}

// The chunk's boxes begin at slot `boxes` of the tables.
EP_INLINE void write_token(const RouteParams& p, i64 boxes, int token, int domain, u32 slots, int place) {
  for (int k = 0; k < p.top_k; ++k) {
    const int slot = token * p.top_k + k;
    const i64 boxed = i64(place) * p.top_k + k;
    const bool here = slots >> k & 1;
    p.id_boxes[boxes + boxed] = here ? int(read_id(p.ids, slot)) - domain * (p.ids.experts / p.domains) : -1;
    if (p.weights.data) p.weight_boxes[boxes + boxed] = load(p.weights, slot);
    if (!here) continue;
    p.places[slot] = k == __ffs(slots) - 1 ? place : -1;
    p.slot_places[slot] = int(boxed);
  }
}

// Tokens keep their order, so rows still come out by source rank, token and slot.
EP_INLINE void route_domain(const RouteParams& p, int chunk, int domain) {
  __shared__ int before[kRoutingThreads + 1];
  const i64 boxes = i64(2 * chunk) * p.domains * p.max_tokens * p.top_k;
  const int end = min(p.chunk_ends[chunk], p.tokens);
  // Only the tokens in use arrive, so the rest of the near block must already have no expert.
  int* near_ids = p.id_boxes + boxes + i64(domain) * p.max_tokens * p.top_k;
  for (int i = threadIdx.x; i < p.max_tokens * p.top_k; i += blockDim.x) near_ids[i] = -1;

  const int block = domain == p.domain ? domain : p.domains + domain;
  int count = 0;
  for (int first = chunk ? p.chunk_ends[chunk - 1] : 0; first < end; first += kRoutingThreads) {
    const int token = first + threadIdx.x;
    const u32 slots = token < end ? slots_in(p, token, domain) : 0;
    exclusive_sums(before, kRoutingThreads, [&](int) { return int(slots != 0); });
    if (slots) write_token(p, boxes, token, domain, slots, block * p.max_tokens + count + before[threadIdx.x]);
    count += before[kRoutingThreads];
  }
  if (threadIdx.x == 0) p.headers[(2 * chunk + 1) * p.domains + domain].tokens = count;
}

extern "C" __global__ void __launch_bounds__(kRoutingThreads, 1)
    ep_route(const __grid_constant__ Context context, const __grid_constant__ RouteParams p) {
  if (!enter(context)) return;
  for (i64 slot = i64(blockIdx.x) * blockDim.x + threadIdx.x; slot < p.ids.count; slot += gridDim.x * blockDim.x) {
    const i64 id = read_id(p.ids, slot);
    if (p.handle) p.handle[slot] = int(id);
    if (is_expert(p.ids, id)) continue;
    p.places[slot] = p.slot_places[slot] = -1;
    if (id != -1) record_own_fault(context, kRouting, id, p.ids.experts);
  }
  for (int i = blockIdx.x; i < p.chunks * p.domains; i += gridDim.x) route_domain(p, i / p.domains, i % p.domains);
}

// A token is read once, however many domains it visits.
extern "C" __global__ void __launch_bounds__(kCopyThreads)
    ep_pack(const __grid_constant__ Context context, const __grid_constant__ PackParams p) {
  if (!enter(context)) return;
  RowMover mover = make_row_mover(context);
  for (i64 token = warp_in_grid(); token < p.tokens; token += warps_in_grid()) {
    const i64 place = lane_id() < p.top_k ? p.places[token * p.top_k + lane_id()] : -1;
    char* target = place < p.near_places ? p.near + place * p.row_bytes : p.far + (place - p.near_places) * p.row_bytes;
    mover.scatter(p.rows + token * p.stride, place < 0 ? nullptr : target, p.row_bytes);
  }
  mover.complete();
}

// After an op's last exchange on collectives, which have no alarms: takes over the first fault of the rail.
extern "C" __global__ void ep_heed(const __grid_constant__ Context context, const __grid_constant__ HeedParams p) {
  for (int peer = 0; peer < p.domains; ++peer) {
    if (p.records[peer].kind) record_fault(context, p.records[peer]);
  }
}

}  // namespace ep
