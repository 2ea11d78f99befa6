// Reading expert ids.
#pragma once

#include "layout/params.cuh"

namespace ep {

// At full width, so that an int64 id cannot wrap into range.
EP_INLINE i64 read_id(const Ids& ids, i64 slot) {
  return ids.wide ? static_cast<const i64*>(ids.data)[slot] : static_cast<const int*>(ids.data)[slot];
}

EP_INLINE bool is_expert(const Ids& ids, i64 id) { return u64(id) < u64(ids.experts); }

// Slots are sorted by expert, then part.
EP_INLINE int count_keys(const Ids& ids) { return ids.experts * ids.domains; }

EP_INLINE int key_of(const Ids& ids, u32 slot, i64 id) { return int(id) * ids.domains + slot / u32(ids.domain_slots); }

}  // namespace ep
