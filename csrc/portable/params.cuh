// What host and device both read, for the kernels that run on any GPU. Keep to one plain declaration a line.
//
// I intermediate, L experts per rank, N rows. Rows are ordered by expert, and `offsets` [L] has every expert's end.
#pragma once

#include "layout/types.cuh"

namespace ep {

// A GEMM has small tiles for experts with few rows, or large ones. sm_120 has 99 KiB of shared memory.
constexpr int kSmallRows = 16;
constexpr int kSmallColumns = 64;
constexpr int kSmallThreads = 128;
constexpr int kSmallShared = 61440;  // bytes
constexpr int kLargeRows = 128;
constexpr int kLargeColumns = 128;
constexpr int kLargeThreads = 256;
constexpr int kLargeShared = 98304;
constexpr int kActivateThreads = 256;

// Lines of contiguous values, for each expert. Every line begins and ends on a multiple of 16 bytes.
struct Lines {
  const char* data;
  i64 expert_stride;  // bytes, like the next
  i64 stride;
  const void* scales;       // of quantised values
  i64 scale_expert_stride;  // scales, like the next
  i64 scale_stride;
  int count;
  int width;  // values
};

// out = a * b + addend + bias, where either `a` and `out` are rows, or `a` and `b` are, and `out` is a matrix per
// expert.
struct GroupedParams {
  Lines a;
  Lines b;
  const int* offsets;
  void* out;
  const float* addend;    // optional, and laid out like `out`
  i64 out_expert_stride;  // values, like the next
  i64 out_stride;
  const void* bias;  // optional: [L][columns]
  int out_wide;      // float32, rather than the element type
  int bias_wide;
  int experts;
  int lines;      // of each expert's `out`, if it is a matrix
  int columns;    // of `out`, which has room for a multiple of 8
  int first_row;  // earlier rows are skipped
};

struct ActivateParams {
  const int* rows;       // how many of the N there are
  const u16* pre;        // [N][I], or [N][2I] with a gate
  void* hidden;          // [N][I]: the activations. In backward they are optional, and times the router weights
  float* scales;         // [N][blocks of I], if the activations are to be FP8
  const u16* d_hidden;   // [N][I]. This and the next three are the backward's
  const float* weights;  // [N]
  u16* d_pre;
  float* d_weights;
  float alpha;
  float limit;
  float up_offset;
};

}  // namespace ep
