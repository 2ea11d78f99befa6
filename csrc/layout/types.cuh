// Scalar types. The kernels include no CUDA or C++ header, so NVRTC needs none at run time.
#pragma once

#ifdef __CUDACC__
#define EP_INLINE __device__ __forceinline__
#else
#define EP_INLINE inline
#endif

namespace ep {

using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

constexpr u32 kAllLanes = 0xffffffffu;

// A macro, so that it serves in constant expressions too.
#define EP_CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

}  // namespace ep
