// The state of a launch, which the parts of the emulated GPU share.
#pragma once

#include <stdio.h>
#include <string.h>

#include <functional>
#include <vector>

#include "instructions.h"

#pragma GCC visibility push(hidden)
namespace emu {

constexpr int kPoison = 0xff;             // NaN in every format
constexpr u32 kWindowBytes = 256 * 1024;  // of a block's shared memory. An address is its rank << 24 | an offset
constexpr u32 kDynamicStart = 1024;       // as on Hopper

constexpr size_t kStackBytes = 64 * 1024 + 320;  // not a power of two, or all stacks would share a few cache sets

struct Range {
  u64 begin, bytes;

  bool holds(u64 address, u64 size) const { return address - begin < bytes && size <= bytes - (address - begin); }
};

// A launch, as `_device.py` describes it.
struct Request {
  void (*kernel)();
  void** arguments;
  const Range* allocations;  // in order
  u64 allocation_count, blocks, threads, shared_bytes, most_shared_bytes, cluster_blocks, resident_blocks, seed,
      seconds;
};

struct Copy {
  char* target;
  const char* source;
  u32 bytes, filled;
  int group;
  std::vector<char> read;  // a bulk store's bytes, between its reading and its writing them
};

// What a thread has started, in groups that it commits and awaits.
template <class Item>
struct Queue {
  std::vector<Item> items;
  size_t finished = 0;  // ever
  int groups = 0;

  size_t all_but(int pending_groups) const {
    size_t count = 0;
    while (count < items.size() && items[count].group < groups - pending_groups) ++count;
    return count;
  }

  template <class Finish>
  void finish(size_t count, Finish each) {
    for (size_t i = 0; i < count; ++i) each(items[i]);
    items.erase(items.begin(), items.begin() + count);
    finished += count;
  }
};

// Threads that meet. Those that wait watch `phase`.
struct Meeting {
  u8 phase = 0;
  u32 arrived = 0;
  bool voted = false, outcome = false;
};

struct WarpWgmma : Wgmma {
  float* sums[32];
  u32 fragments[32][4];
  int group;
};

struct Block;
struct Cluster;
struct Warp;

struct Thread {
  char* stack;
  void* stack_pointer;
  const u8* watched = nullptr;  // It sleeps while this is `seen`.
  u8 seen, cluster_phase;
  bool polling = false;
  const char* waits_for = nullptr;  // until its first turn
  u32 index;
  Warp* warp;
  Queue<Copy> copies, stores;
};

struct Warp {
  Block* block;
  Thread* lanes;
  u32 live = 0;  // a bit for each lane
  u32 sloth;     // It sits out this many of 16 turns.
  bool eager;    // Its wgmmas run when they are issued, and not when they are awaited.
  u8 phase = 0;
  u32 arrived = 0;
  const char* collective;
  void* arguments[32];
  void (*perform)(Warp&);
  Queue<WarpWgmma> wgmmas;
};

struct Block {
  Cluster* cluster;
  u32 index, rank, sm, live;
  char* shared;
  std::vector<std::pair<const void*, Range>> statics;  // with offsets in `shared`
  Meeting barriers[16];
  std::vector<Thread> threads;
  std::vector<Warp> warps;
};

struct Cluster {
  std::vector<Block> blocks;
  u32 live = 0;
  u32 in_flight = 0;  // things that are to happen `later`
  Meeting barrier;
};

extern Request request;
extern Thread* self;  // the running one; or, while something happens `later`, the one that started it

inline Block& own_block() { return *self->warp->block; }

void open_memory();  // A launch begins.
void turn_begins(char* stack);
void check_global(u64 address, u64 bytes, const char* access);

u32 random_below(u32 limit);
void later(std::function<void()> action);
void await_change(const u8& byte, const char* what);

// Once all live lanes have called it, one of them runs `perform`, which finds each lane's `arguments` in the warp.
void collective(const char* name, u32 mask, void* arguments, void (*perform)(Warp&));

// Of 16-byte pieces within lines of `width` bytes, as TMA writes and wgmma reads them.
inline u32 swizzled(u32 address, u32 width) { return address ^ (address >> 7 & (width / 16 - 1)) << 4; }

void leave_meetings();  // The running thread has ended.
void finish_copies();

}  // namespace emu
#pragma GCC visibility pop
