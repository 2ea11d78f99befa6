// What host and device both read for the paced rail. The rules of layout/params.cuh apply.
#pragma once

#include "rails/params.cuh"

namespace ep {

constexpr int kMostParcels = 256;  // in one exchange
constexpr int kDeliveryThreads = 512;

// A put that has yet to be copied.
struct Parcel {
  const u32* source;
  u32* target;
  i64 bytes;
};

// A rank's network card. The host sets the first field, and reads the second.
struct Port {
  float ns_per_byte;
  i64 sent_bytes;
  i64 busy_until;  // when all that it was given has left
  i64 due;         // when all that was sent to it has come
  int waiting;
  Parcel parcels[kMostParcels];
};

struct Ports {
  Port* of_rank;  // the whole group's
};

}  // namespace ep
