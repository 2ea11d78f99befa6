// What host and device both read for the kernel that packs adapters. The rules of layout/params.cuh apply.
#pragma once

#include "layout/params.cuh"

namespace ep {

// One factor of a term, as the caller has it: a value for each expert, feature and rank. Strides count values.
struct Factor {
  Scalars source;
  i64 expert_stride;
  i64 feature_stride;
  i64 rank_stride;
  int features;
  int rank;
  int offset;     // bytes, within a packed expert
  int boxes;      // of kBox features, that it is padded to
  int tile;       // 0 if it narrows. If it widens: the features in a tile of its GEMM
  int paired;     // the two parts of a tile are gates and their ups, which lie half of the features apart
  int fp4_order;  // it narrows rows that `store_for_fp4` has stored
};

struct PackAdaptersParams {
  Factor factors[7];
  char* packed;
  i64 stride;  // bytes of a packed expert
  int experts;
  int in_group;
};

}  // namespace ep
