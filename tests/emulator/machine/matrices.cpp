// Narrow floating-point formats and the matrix instructions, with the layouts of the PTX manual.
#include "machine.h"

namespace emu {
namespace {

struct Format {
  int mantissa_bits, bias, sign_bit;
  u32 largest, overflow;  // codes. e4m3 is only ever converted with saturation
};
constexpr Format kFormats[] = {
    {7, 127, 15, 0x7f7f, 0x7f80}, {10, 15, 15, 0x7bff, 0x7c00}, {3, 7, 7, 0x7e, 0x7e}, {2, 15, 7, 0x7b, 0x7c}};

bool is_fp8(Type type) { return kFormats[type].sign_bit == 7; }

float power_of_two(int exponent) { return __uint_as_float(u32(exponent + 127) << 23); }

inline float decode(Type type, u32 bits) {
  if (type == bf16) return __uint_as_float(bits << 16);
  const Format& f = kFormats[type];
  const u32 code = bits & ((1 << f.sign_bit) - 1), one = 1 << f.mantissa_bits, exponent = code >> f.mantissa_bits;
  float size = (code % one + (exponent ? one : 0)) * power_of_two(max(int(exponent), 1) - f.bias - f.mantissa_bits);
  if (code > f.largest) size = code == f.overflow ? __builtin_inff() : __builtin_nanf("");
  return bits >> f.sign_bit & 1 ? -size : size;
}

// Value `k` of a row of A, from the registers of the warp's 32 lanes.
float of_fragments(Type type, const u32 (*words)[4], int row, int k) {
  const int each = is_fp8(type) ? 4 : 2, bits = 32 / each;
  const u32 word = words[row % 8 * 4 + k / each % 4][k / (4 * each) * 2 + row / 8];
  return decode(type, word >> k % each * bits & ((1 << bits) - 1));
}

constexpr int kMostColumns = 256, kMostDepth = 32;
using Operand = float[kMostDepth][kMostColumns];

// Lines `first` to `first + count` of the operand that a descriptor describes.
void read_operand(Operand& values, u64 descriptor, Type type, bool transposed, int first, int count) {
  const u32 start = (descriptor & 0x3fff) << 4, leading = (descriptor >> 16 & 0x3fff) << 4,
            stride = (descriptor >> 32 & 0x3fff) << 4, width = 256 >> (descriptor >> 62);
  if (width == 256) fail("wgmma without a swizzle is not emulated");
  const auto piece = [&](u32 offset) {
    return in_shared(own_block().rank << 24 | swizzled(start + offset, width), 16, 16);
  };
  for (int i = 0; i < 2 * count; ++i) {
    if (transposed) {
      const int k = i % 16, at = i / 16 * 8, byte = 2 * (first + at);
      const u16* from = (u16*)piece(byte / width * leading + k / 8 * stride + k % 8 * width + byte % width);
      for (int j = 0; j < 8; ++j) values[k][at + j] = decode(type, from[j]);
    } else {
      const int line = first + i / 2, each = is_fp8(type) ? 16 : 8;
      const char* from = piece(line / 8 * stride + line % 8 * width + i % 2 * 16);
      for (int j = 0; j < each; ++j)
        values[i % 2 * each + j][i / 2] = decode(type, is_fp8(type) ? u8(from[j]) : ((u16*)from)[j]);
    }
  }
}

// This warp's 16 of the 64 rows.
void multiply(const WarpWgmma& op) {
  static Operand a, b;
  const int depth = is_fp8(op.types.a) ? 32 : 16;
  if (op.a_in_registers) {
    for (int i = 0; i < 16 * depth; ++i) a[i / 16][i % 16] = of_fragments(op.types.a, op.fragments, i % 16, i / 16);
  } else {
    read_operand(a, op.a, op.types.a, op.a_transposed, self->index / 32 % 4 * 16, 16);
  }
  read_operand(b, op.b, op.types.b, op.b_transposed, 0, op.n);
  using Four [[gnu::vector_size(16), gnu::aligned(4)]] = float;
  for (int row = 0; row < 16; ++row) {
    for (int n = 0; n < op.n; n += 8) {
      Four sums[2] = {};
      for (int k = 0; k < depth; ++k)
        sums[0] += a[k][row] * *(Four*)&b[k][n], sums[1] += a[k][row] * *(Four*)&b[k][n + 4];
      for (int j = 0; j < 8; ++j) {
        float& d = op.sums[row % 8 * 4 + j / 2][n / 2 + row / 8 * 2 + j % 2];
        d = op.scale * sums[j / 4][j % 4] + (op.accumulates ? d : 0.f);
      }
    }
  }
}

template <class T>
T& of_lane(Warp& warp, int lane) {
  if (warp.live != ~0u) fail("%s needs all 32 lanes", warp.collective);
  return *static_cast<T*>(warp.arguments[lane]);
}

}  // namespace

float widen(Type type, u32 bits) { return decode(type, bits); }

// To the nearest, and ties to even.
u32 narrow(Type type, float value) {
  const Format& f = kFormats[type];
  if (value != value) return (1 << f.sign_bit) - 1;
  const u32 bits = __float_as_uint(value), size = bits & 0x7fffffff, dropped = 23 - f.mantissa_bits;
  u32 code;
  if (type != bf16 && fabsf(value) < power_of_two(1 - f.bias)) {
    code = __builtin_rintf(fabsf(value) * power_of_two(f.bias - 1 + f.mantissa_bits));
  } else {
    code = ((size + (1 << (dropped - 1)) - 1 + (size >> dropped & 1)) >> dropped) - ((127 - f.bias) << f.mantissa_bits);
  }
  return bits >> 31 << f.sign_bit | (code > f.largest ? f.overflow : code);
}

void issue(const Wgmma& wgmma) {
  collective("a wgmma", ~0u, const_cast<Wgmma*>(&wgmma), [](Warp& warp) {
    WarpWgmma op{of_lane<Wgmma>(warp, 0)};
    for (int lane = 0; lane < 32; ++lane) {
      const Wgmma& own = of_lane<Wgmma>(warp, lane);
      if (own.a != op.a || own.b != op.b || own.n != op.n) fail("the lanes of a wgmma differ in shape or descriptors");
      op.sums[lane] = own.d;
      memcpy(op.fragments[lane], own.a_words, sizeof(own.a_words));
    }
    op.group = warp.wgmmas.groups;
    warp.eager ? multiply(op) : warp.wgmmas.items.push_back(op);
    progressed();
  });
}

void ptx::wgmma_commit_group() {
  collective("a commit of wgmmas", ~0u, nullptr, [](Warp& warp) { ++warp.wgmmas.groups; });
}

void ptx::wgmma_wait_group(int pending) {
  collective("a wait for wgmmas", ~0u, &pending,
             [](Warp& warp) { warp.wgmmas.finish(warp.wgmmas.all_but(of_lane<int>(warp, 0)), multiply); });
}

void multiply_fragments(Type type, float* const (&d)[4], const u32 (&a)[4], const u32 (&b)[2]) {
  struct Fragments {
    Type type;
    float* const* d;
    const u32 *a, *b;
  } own{type, d, a, b};
  collective("an mma", ~0u, &own, [](Warp& warp) {
    float a[16][16], b[16][8], sums[16][8] = {};
    for (int lane = 0; lane < 32; ++lane) {
      const Fragments& f = of_lane<Fragments>(warp, lane);
      for (int i = 0; i < 8; ++i) {
        const int k = lane % 4 * 2 + i % 2, shift = i % 2 * 16;
        a[lane / 4 + i / 2 % 2 * 8][k + i / 4 * 8] = decode(f.type, u16(f.a[i / 2] >> shift));
        if (i < 4) b[k + i / 2 * 8][lane / 4] = decode(f.type, u16(f.b[i / 2] >> shift));
      }
    }
    for (int row = 0; row < 16; ++row) {
      for (int k = 0; k < 16; ++k) {
        for (int n = 0; n < 8; ++n) sums[row][n] += a[row][k] * b[k][n];
      }
    }
    for (int lane = 0; lane < 32; ++lane) {
      for (int i = 0; i < 4; ++i)
        *of_lane<Fragments>(warp, lane).d[i] += sums[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
    }
    progressed();
  });
}

void move_matrices(bool store, bool transposed, u32 address, u32* const (&words)[4]) {
  struct Line {
    bool store, transposed;
    u16* values;
    u32* const* words;
  } own{store, transposed, reinterpret_cast<u16*>(in_shared(address, 16, 16)), words};
  collective("a move of matrices", ~0u, &own, [](Warp& warp) {
    for (int lane = 0; lane < 32; ++lane) {
      const Line& own = of_lane<Line>(warp, lane);
      for (int i = 0; i < 8; ++i) {
        const int along = lane % 4 * 2 + i % 2, across = lane / 4;
        u16& there =
            of_lane<Line>(warp, i / 2 * 8 + (own.transposed ? along : across)).values[own.transposed ? across : along];
        u16& here = reinterpret_cast<u16*>(own.words[i / 2])[i % 2];
        own.store ? there = here : here = there;
      }
    }
    progressed();
  });
}

}  // namespace emu
