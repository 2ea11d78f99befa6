// Small kernels on the product's own PTX wrappers. Each is right, unless its last argument plants a fault.
#include "ptx/mma.cuh"
#include "ptx/narrow.cuh"

namespace ep {

EP_INLINE void await(u32 barrier) {
  while (!mbarrier_try<false>(barrier, 0)) {
  }
}

EP_INLINE u32 new_barrier() {
  __shared__ u64 barrier;
  if (threadIdx.x == 0) mbarrier_init(shared_address(&barrier), 1);
  __syncthreads();
  return shared_address(&barrier);
}

// These copy 64 floats with 64 threads, each by another way. The faulty ones begin `shift` floats late.
extern "C" __global__ void ep_plain(const float* in, float* out, int shift) {
  out[threadIdx.x] = in[threadIdx.x + shift];
}

extern "C" __global__ void ep_vectors(const float* in, float* out, int shift) {
  const int i = threadIdx.x % 16;
  reinterpret_cast<Vector*>(out + shift)[i] = reinterpret_cast<const Vector*>(in)[i];
}

extern "C" __global__ void ep_dynamic(const float* in, float* out, int shift) {
  float* staged = reinterpret_cast<float*>(dynamic_shared());
  staged[threadIdx.x + shift] = in[threadIdx.x];
  out[threadIdx.x] = staged[threadIdx.x + shift];
}

extern "C" __global__ void ep_static(const float* in, float* out, int shift) {
  __shared__ float staged[64];
  staged[threadIdx.x + shift] = in[threadIdx.x];
  out[threadIdx.x] = staged[threadIdx.x + shift];
}

extern "C" __global__ void ep_bulk_loads(const float* in, float* out, int shift) {
  const u32 barrier = new_barrier();
  if (threadIdx.x == 0) {
    mbarrier_expect(barrier, 256);
    bulk_load(shared_address(dynamic_shared()), in + shift, 256, barrier);
  }
  await(barrier);
  out[threadIdx.x] = reinterpret_cast<float*>(dynamic_shared())[threadIdx.x];
}

// These copy them too. The faulty ones leave a step out.
extern "C" __global__ void ep_unwritten(const float* in, float* out, int fault) {
  __shared__ float staged[64];
  if (!fault) staged[threadIdx.x] = in[threadIdx.x];
  out[threadIdx.x] = staged[threadIdx.x];
}

extern "C" __global__ void ep_unsynced(const float* in, float* out, int fault) {
  __shared__ float staged[64];
  staged[threadIdx.x ^ 32] = in[threadIdx.x ^ 32];
  if (!fault) __syncthreads();
  out[threadIdx.x] = staged[threadIdx.x];
}

extern "C" __global__ void ep_unawaited_copy(const float* in, float* out, int fault) {
  __shared__ float staged[64];
  copy_word(shared_address(staged + threadIdx.x), in + threadIdx.x, 4);
  commit_copies();
  if (!fault) await_copies<0>();
  out[threadIdx.x] = staged[threadIdx.x];
}

extern "C" __global__ void ep_unawaited_tensor(const __grid_constant__ TensorMap map, float* out, int fault) {
  const u32 barrier = new_barrier();
  if (threadIdx.x == 0) {
    mbarrier_expect(barrier, 256);
    tensor_load(shared_address(dynamic_shared()), map, 0, 0, 0, barrier, kEvictNormally);
  }
  if (!fault) await(barrier);
  out[threadIdx.x] = reinterpret_cast<float*>(dynamic_shared())[threadIdx.x];
  await(barrier);
}

extern "C" __global__ void ep_reused_source(const float* in, float* out, int fault) {
  __shared__ __align__(16) float staged[64];
  if (threadIdx.x) return;
  for (int i = 0; i < 64; ++i) staged[i] = in[i];
  bulk_store(out, shared_address(staged), 256);
  if (!fault) bulk_wait_read();
  staged[0] = -1.f;
  bulk_wait();
}

// Multiplies matrices of ones, 64 deep, and writes one sum for each of 128 threads.
extern "C" __global__ void ep_unawaited_wgmma(float* out, int fault) {
  u32* ones = reinterpret_cast<u32*>(dynamic_shared());
  for (int i = threadIdx.x; i < 2048; i += 128) ones[i] = pack(1.f, 1.f);
  __syncthreads();
  float sums[96] = {};
  const u32 operand = describe_operand(shared_address(ones));
  wgmma_fence();
  wgmma<16, 4, false, false>(sums, operand, operand);
  wgmma_commit();
  if (!fault) wgmma_wait<0>();
  out[threadIdx.x] = sums[0];
  wgmma_wait<0>();
}

// Each way of waiting, for something that never comes.
extern "C" __global__ void ep_waits(int* flag, int way) {
  const u32 barrier = new_barrier();
  if (threadIdx.x >= 32) return;
  if (way == 0) await(barrier);
  if (way == 1) sync_threads(1, 64);
  while (way == 2 && !load_acquire(flag)) __nanosleep(100);
  while (way == 3 && threadIdx.x == 0 && !*const_cast<volatile int*>(flag)) {
  }
  while (way == 4 && !load_acquire(flag)) atomicAdd(flag + 1, 1);
}

// Every block waits until all have started.
extern "C" __global__ void ep_needs_residency(int* count) {
  atomicAdd(count, 1);
  while (load_acquire(count) < gridDim.x * blockDim.x) {
  }
}

extern "C" __global__ void ep_order(int* count, int* order) {
  if (lane_id() == 0) order[atomicAdd(count, 1)] = (blockIdx.x * blockDim.x + threadIdx.x) / 32;
}

extern "C" __global__ void ep_round(const float* in, u16* elements, u16* fp8, int count) {
  for (int i = threadIdx.x; i < count; i += blockDim.x) {
    elements[i] = pack(in[i], 0.f);
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(fp8[i]) : "f"(0.f), "f"(in[i]));
  }
}

}  // namespace ep
