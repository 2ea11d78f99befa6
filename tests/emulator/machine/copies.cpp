// Mbarriers and asynchronous copies. A copy poisons its target when it starts, and lands later: a missing wait on
// either side gives NaN.
#include "machine.h"

namespace emu {
namespace {

struct Mbarrier {
  u8 phase;
  u8 mark;  // of one that was initialised
  u64 arrivals : 12, pending : 12;
  long long bytes : 24;
};
static_assert(sizeof(Mbarrier) == 8);
constexpr u8 kMark = 0xb5;

Mbarrier& mbarrier(u32 address) {
  Mbarrier& found = *reinterpret_cast<Mbarrier*>(in_shared(address, 8, 8));
  if (found.mark != kMark) fail("the mbarrier at %#x is not initialised", address);
  return found;
}

void count(u32 address, int arrivals, int bytes) {
  Mbarrier& barrier = mbarrier(address);
  if (barrier.pending < arrivals) fail("the mbarrier at %#x has had all of its arrivals", address);
  barrier.pending -= arrivals, barrier.bytes += bytes;
  if (!barrier.pending && !barrier.bytes) ++barrier.phase, barrier.pending = barrier.arrivals;
  progressed();
}

void check_bulk(u64 address, u32 bytes, const char* access) {
  if (bytes % 16) fail("%s of %u bytes, which is no multiple of 16", access, bytes);
  check_global(address, bytes, access);
}

void land(Copy& copy) { memcpy(memset(copy.target, 0, copy.bytes), copy.source, copy.filled); }

void read_source(Copy& store) {
  if (store.read.empty()) store.read.assign(store.source, store.source + store.bytes);
}

void write_target(Copy& store) {
  read_source(store);
  memcpy(store.target, store.read.data(), store.bytes);
}

// As `_device.py` writes it. Widths and strides are bytes, and coordinates count 16-bit words.
struct TensorMap {
  long long address, width, lines, matrices, line_stride, matrix_stride, box_width, box_lines, swizzled;
};

void load_box(u32 target, const TensorMap& map, int x, int y, int z) {
  const u32 offset = target & 0xffffff;
  char* shared = in_shared(target, map.box_width * map.box_lines, 128) - offset;
  for (int line = 0; line < map.box_lines; ++line) {
    const bool inside = u64(y + line) < u64(map.lines) && u64(z) < u64(map.matrices);
    const char* source = reinterpret_cast<char*>(map.address + z * map.matrix_stride + (y + line) * map.line_stride);
    for (int byte = 0; byte < map.box_width; byte += 16) {
      const u32 at = offset + line * map.box_width + byte;
      const long long column = 2ll * x + byte;
      void* piece = memset(shared + (map.swizzled ? swizzled(at, map.box_width) : at), 0, 16);
      if (!inside || column < 0 || column >= map.width) continue;
      const int bytes = min(16, map.width - column);
      check_global(u64(source + column), bytes, "a tensor load");
      memcpy(piece, source + column, bytes);
    }
  }
}

}  // namespace

void ptx::mbarrier_init_b64(u32 barrier, u32 arrivals) {
  *reinterpret_cast<Mbarrier*>(in_shared(barrier, 8, 8)) = {0, kMark, arrivals, arrivals, 0};
}

void arrive(u32 barrier, int expected_bytes) { count(barrier, 1, expected_bytes); }

// The hardware may suspend a thread here for a while. This suspends it for as long as it takes.
void ptx::mbarrier_try_wait_parity_b64(bool& done, u32 address, u32 parity) {
  const Mbarrier& barrier = mbarrier(address);
  while (barrier.phase % 2 == parity) await_change(barrier.phase, "an mbarrier");
  done = true;
}

void ptx::st_async_mbarrier_complete_tx_bytes_v4_b32(u32 target, u32 a, u32 b, u32 c, u32 d, u32 barrier) {
  memset(in_shared(target, 16, 16), kPoison, 16);
  later([=] {
    *reinterpret_cast<uint4*>(in_shared(target, 16, 16)) = {a, b, c, d};
    count(barrier, 0, -16);
  });
}

void copy_async(u32 target, u64 source, u32 bytes, u32 filled) {
  check_global(source, filled, "an asynchronous copy");
  char* to = static_cast<char*>(memset(in_shared(target, bytes, bytes), kPoison, bytes));
  self->copies.items.push_back({to, aligned<char>(source, bytes), bytes, filled, self->copies.groups});
}

void ptx::cp_async_commit_group() { ++self->copies.groups; }

void ptx::cp_async_wait_group(int pending) { self->copies.finish(self->copies.all_but(pending), land); }

void ptx::cp_async_mbarrier_arrive_noinc_b64(u32 barrier) {
  later([barrier, started = self->copies.finished + self->copies.items.size()] {
    if (started > self->copies.finished) self->copies.finish(started - self->copies.finished, land);
    count(barrier, 1, 0);
  });
}

void ptx::cp_async_bulk_global_mbarrier_complete_tx_bytes(u32 target, u64 source, u32 bytes, u32 barrier) {
  check_bulk(source, bytes, "a bulk load");
  memset(in_shared(target, bytes, 16), kPoison, bytes);
  later([=, from = aligned<char>(source, 16)] {
    memcpy(in_shared(target, bytes, 16), from, bytes);
    count(barrier, 0, -int(bytes));
  });
}

void ptx::cp_async_bulk_global_bulk_group(u64 target, u32 source, u32 bytes) {
  check_bulk(target, bytes, "a bulk store");
  char* to = static_cast<char*>(memset(aligned<char>(target, 16), kPoison, bytes));
  self->stores.items.push_back({to, in_shared(source, bytes, 16), bytes, bytes, self->stores.groups});
}

void ptx::cp_async_bulk_commit_group() { ++self->stores.groups; }

void ptx::cp_async_bulk_wait_group_read(int pending) {
  for (size_t i = self->stores.all_but(pending); i > 0; --i) read_source(self->stores.items[i - 1]);
}

void ptx::cp_async_bulk_wait_group(int pending) { self->stores.finish(self->stores.all_but(pending), write_target); }

void finish_copies() {
  self->stores.finish(self->stores.items.size(), [](Copy& store) {
    if (store.read.size() < store.bytes) fail("the thread ends before its bulk store has read shared memory");
    write_target(store);
  });
}

void load_tensor(u32 target, u64 map_address, int x, int y, int z, u32 barrier, u32 blocks) {
  const TensorMap& map = *aligned<TensorMap>(map_address, 64);
  if (!map.box_lines) fail("a load through a tensor map that was never encoded");
  if (x % 8) fail("a tensor load from word %d of a line, which is not at a multiple of 16 bytes", x);
  const u32 bytes = map.box_width * map.box_lines;
  for (u32 left = blocks ? blocks : 1u << (target >> 24); left; left &= left - 1) {
    u32 to, counted;
    ptx::mapa_u32(to, target, __builtin_ctz(left)), ptx::mapa_u32(counted, barrier, __builtin_ctz(left));
    memset(in_shared(to, bytes, 128), kPoison, bytes);
    later([=, &map] {
      load_box(to, map, x, y, z);
      count(counted, 0, -int(bytes));
    });
  }
}

}  // namespace emu
