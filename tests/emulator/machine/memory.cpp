// What a thread may touch. Kernels are built with `-fsanitize=kernel-address,alignment`, so g++ calls the hooks at the
// end of this file before each load and store.
#include <dlfcn.h>

#include <algorithm>

#include "machine.h"

namespace emu {
namespace {

constexpr u32 kGap = 1024;           // bytes before each static array of shared memory, in which an overrun ends
constexpr u32 kLoadsPerTurn = 1024;  // so that a loop which waits with plain loads lets the others run
constexpr u32 kMostArguments = 16;

Range own_stack, own_shared, latest, arguments[kMostArguments];
u32 argument_count, loads;

bool is_allocated(u64 address, u64 bytes) {
  if (latest.holds(address, bytes)) return true;
  const Range* first = request.allocations;
  const Range* next = std::upper_bound(first, first + request.allocation_count, address,
                                       [](u64 address, const Range& range) { return address < range.begin; });
  return next != first && (latest = next[-1]).holds(address, bytes);
}

void check_shared(const Block& block, u32 offset, u32 bytes) {
  if (Range{kDynamicStart, request.shared_bytes}.holds(offset, bytes)) return;
  for (const auto& [key, range] : block.statics) {
    if (range.holds(offset, bytes)) return;
  }
  fail("%u bytes at byte %d of shared memory are outside the launch's %llu, and outside every static array", bytes,
       int(offset - kDynamicStart), request.shared_bytes);
}

[[gnu::noinline]] void check_access(u64 address, u64 bytes, bool store) {
  const char* access = store ? "a store" : "a load";
  for (u32 i = 0; i < argument_count && !store; ++i) {
    if (arguments[i].holds(address, bytes)) return;
  }
  Dl_info library;
  if (own_shared.holds(address, bytes)) {
    check_shared(own_block(), address - own_shared.begin, bytes);
  } else if (!is_allocated(address, bytes)) {
    if (!store && dladdr(reinterpret_cast<void*>(address), &library)) return;  // a table of constants
    check_global(address, bytes, access);
  }
  if (!store && ++loads > kLoadsPerTurn) poll();
}

inline void check(u64 address, u64 bytes, bool store) {
  if (address - own_stack.begin >= kStackBytes) check_access(address, bytes, store);
}

}  // namespace

void open_memory() { latest = {}, argument_count = 0; }

void turn_begins(char* stack) {
  own_stack = {u64(stack), kStackBytes}, own_shared = {u64(own_block().shared), kWindowBytes}, loads = 0;
}

void check_global(u64 address, u64 bytes, const char* access) {
  if (!bytes || is_allocated(address, bytes)) return;
  if (address - latest.begin > latest.bytes + (1 << 20))
    fail("%s of %llu bytes at %#llx is outside every live allocation", access, bytes, address);
  fail("%s of %llu bytes is outside every live allocation: it is at byte %llu of one of %llu bytes", access, bytes,
       address - latest.begin, latest.bytes);
}

void* argument(u32 index, u32 bytes) {
  if (index >= kMostArguments) fail("a kernel with more than %u arguments is not emulated", kMostArguments);
  argument_count = max(argument_count, index + 1);
  arguments[index] = {u64(request.arguments[index]), bytes};
  return request.arguments[index];
}

char* dynamic_shared() { return own_block().shared + kDynamicStart; }

char* static_shared(const void* key, u32 bytes) {
  Block& block = own_block();
  u64 end = kDynamicStart + request.shared_bytes, total = request.shared_bytes + bytes;
  for (const auto& [known, range] : block.statics) {
    if (known == key) return block.shared + range.begin;
    end = range.begin + range.bytes, total += range.bytes;
  }
  const u64 offset = end / 128 * 128 + kGap;
  if (total > request.most_shared_bytes || offset + bytes > kWindowBytes)
    fail("the block has %llu bytes of shared memory, and the GPU allows %llu", total, request.most_shared_bytes);
  block.statics.push_back({key, {offset, bytes}});
  return static_cast<char*>(memset(block.shared + offset, kPoison, bytes));
}

u32 shared_address(const void* pointer) {
  if (!own_shared.holds(u64(pointer), 0)) fail("%p is not in shared memory", pointer);
  return own_block().rank << 24 | (u64(pointer) - own_shared.begin);
}

char* in_shared(u32 address, u32 bytes, u32 alignment) {
  std::vector<Block>& blocks = own_block().cluster->blocks;
  const u32 rank = address >> 24, offset = address & 0xffffff;
  if (rank >= blocks.size()) fail("the cluster has no block %u", rank);
  if (!blocks[rank].live) fail("an access to the shared memory of block %u, which has ended", blocks[rank].index);
  if (bytes) check_shared(blocks[rank], offset, bytes);
  if (offset & (alignment - 1)) fail("the shared address %#x is not a multiple of %u", offset, alignment);
  return blocks[rank].shared + offset;
}

#define EMU_HOOKS(N)                                                                  \
  extern "C" void __asan_load##N##_noabort(u64 address) { check(address, N, false); } \
  extern "C" void __asan_store##N##_noabort(u64 address) { check(address, N, true); }
EMU_HOOKS(1)
EMU_HOOKS(2)
EMU_HOOKS(4)
EMU_HOOKS(8)
EMU_HOOKS(16)
extern "C" void __asan_loadN_noabort(u64 address, u64 bytes) { check(address, bytes, false); }
extern "C" void __asan_storeN_noabort(u64 address, u64 bytes) { check(address, bytes, true); }
extern "C" void __asan_handle_no_return() {}

// As g++ describes a misaligned access.
struct Mismatch {
  const char* file;
  u32 line, column;
  const void* type;
  u8 log_alignment;
};

extern "C" void __ubsan_handle_type_mismatch_v1(const Mismatch* access, u64 address) {
  fail("the address %#llx is not a multiple of %u", address, 1u << access->log_alignment);
}

}  // namespace emu
