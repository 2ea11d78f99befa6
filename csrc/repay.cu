// Adds the float32 gradients that borrowers have left in this rank's inboxes to its own, in the order of the loans.
#include "balance/params.cuh"
#include "comm/context.cuh"
#include "comm/spares.cuh"
#include "ptx/element.cuh"

namespace ep {

// Adds eight values of a line of the gradient, from `place` on.
EP_INLINE void add_piece(const Product& product, i64 place, float (&values)[8]) {
  if (product.out) {
    const Vector own = load_streaming(product.out + place);
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] += element(own, i);
    store(product.out + place, pack(values));
  } else {
    Vector* sums = reinterpret_cast<Vector*>(product.sums + place);
    Vector own[2] = {load_streaming(sums), load_streaming(sums + 1)};
#pragma unroll
    for (int i = 0; i < 8; ++i)
      own[i / 4].word[i % 4] = __float_as_uint(__uint_as_float(own[i / 4].word[i % 4]) + values[i]);
    store(sums, own[0]), store(sums + 1, own[1]);
  }
}

// The same into a tile of a carry. A thread there has features 8 and 64 apart, of two lines in every eight.
EP_INLINE void add_to_carry(float* tile, int n, int m, const float (&values)[8]) {
  const int line = n % kTileRows, feature = m % kTileFeatures;
  const int thread = feature % kBox / 16 * 32 + line % 8 / 2;
  float* first = tile + ((line / 8 * 2 + feature / kBox) * 128 + thread) * 4 + feature / 8 % 2 * 2 + line % 2;
#pragma unroll
  for (int i = 0; i < 8; ++i) add_to(first + 16 * i, values[i]);
}

// Four threads share a patch, and each takes two of its lines. `first` is the expert's first loan.
EP_INLINE void repay_product(const RepayParams& p, const Product& product, int first) {
  const Loans& loans = *p.loans;
  const int expert = loans.lent[first].expert, made = loans.made;
  const u32 across = patches_across(product), items = 4 * across * EP_CEIL_DIV(product.n, kPatchLines);
#pragma unroll 1
  for (u32 item = blockIdx.x * kRepayThreads + threadIdx.x; item < items; item += gridDim.x * kRepayThreads) {
    const u32 patch = item / 4, quarter = item % 4;
    float sums[4][8] = {};  // by the word of a lane's four, then by the lane's feature
#pragma unroll 1
    for (int loan = first; loan < made; ++loan) {
      if (loans.lent[loan].expert != expert) continue;
      const float* inbox = p.inboxes + loan * p.inbox_floats + product.first_owed + i64(patch) * kPatchFloats;
      Vector words[8];
#pragma unroll
      for (int feature = 0; feature < 8; ++feature)
        words[feature] = load_streaming(inbox + (4 * feature + quarter) * 4);
#pragma unroll
      for (int i = 0; i < 32; ++i) sums[i % 4][i / 4] += __uint_as_float(words[i / 4].word[i % 4]);
    }
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      const int n = patch / across * kPatchLines + 2 * quarter + word % 2;
      const int m = patch % across * kPatchFeatures + word / 2 * 8;
      if (n >= product.n || m >= product.m) continue;
      const int own = expert % p.local_experts;
      if (p.carries && product.thin.data) {  // A factor's carry is made of patches too.
        float* carry = carry_tile(p.carries, own * p.carry_tiles, product, 0, 0) + i64(patch) * kPatchFloats;
#pragma unroll
        for (int i = 0; i < 8; ++i) add_to(carry + (4 * i + quarter) * 4 + word, sums[word][i]);
      } else if (p.carries) {
        add_to_carry(carry_tile(p.carries, own * p.carry_tiles, product, n, m), n, m, sums[word]);
      } else if (product.thin.data) {
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const i64 place = thin_place(product, own, n, m + i);
          store(product.thin, place, load(product.thin, place) + sums[word][i]);
        }
      } else {
        add_piece(product, (i64(own) * product.n + n) * product.m + m, sums[word]);
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(kRepayThreads)
    ep_repay(const __grid_constant__ Context context, const __grid_constant__ RepayParams p) {
  let_next_kernel_launch();
  if (!enter(context)) return;
  each_shelf(p.loans, [&](int, int first) {
    for (const Product& product : p.products) repay_product(p, product, first);
  });
}

}  // namespace ep
