// Where threads meet: the collectives of a warp, and the barriers of a block and of a cluster.
#include "machine.h"

namespace emu {
namespace {

void settle(Warp& warp) {
  if (!warp.arrived || warp.arrived != warp.live) return;
  warp.perform(warp);
  warp.arrived = 0, ++warp.phase;
}

bool settle(Meeting& meeting, u32 threads) {
  if (!meeting.arrived || meeting.arrived < threads) return false;
  meeting = {u8(meeting.phase + 1), 0, false, meeting.voted};
  return true;
}

struct Lane {
  u64 value;
  u32 source;
  u32 (*combine)(u32, u32);
  u64 result;
};

template <class Visit>
void each_lane(Warp& warp, Visit visit) {
  for (u32 lanes = warp.live; lanes; lanes &= lanes - 1) {
    const int lane = __builtin_ctz(lanes);
    visit(*static_cast<Lane*>(warp.arguments[lane]), lane);
  }
}

}  // namespace

void collective(const char* name, u32 mask, void* arguments, void (*perform)(Warp&)) {
  Warp& warp = *self->warp;
  if (warp.live & ~mask) fail("%s among only some lanes is not emulated", name);
  if (warp.arrived && warp.perform != perform) fail("this lane is at %s, and others at %s", name, warp.collective);
  warp.collective = name, warp.perform = perform;
  warp.arguments[self->index % 32] = arguments, warp.arrived |= 1u << self->index % 32;
  settle(warp);
  if (warp.arrived) await_change(warp.phase, name);
}

void sync_warp(u32 mask) {
  collective("a sync of the warp", mask, nullptr, [](Warp&) {});
}

u32 reduce(u32 mask, u32 value, u32 (*combine)(u32, u32)) {
  Lane own{value, 0, combine};
  collective("a vote or reduction", mask, &own, [](Warp& warp) {
    u32 total = 0, count = 0;
    each_lane(warp, [&](Lane& lane, int) { total = count++ ? lane.combine(total, lane.value) : lane.value; });
    each_lane(warp, [&](Lane& lane, int) { lane.result = total; });
  });
  return own.result;
}

u32 ballot(u32 mask, bool vote) {
  return reduce(mask, u32(vote) << self->index % 32, [](u32 a, u32 b) { return a | b; });
}

u32 match(u32 mask, u64 value) {
  Lane own{value};
  collective("a match", mask, &own, [](Warp& warp) {
    each_lane(warp, [&](Lane& lane, int) {
      each_lane(warp, [&](Lane& other, int i) { lane.result |= u64(other.value == lane.value) << i; });
    });
  });
  return own.result;
}

u64 shuffle(u32 mask, u64 value, Shuffle how, u32 by, u32 width) {
  const u32 lane = self->index % 32, first = lane / width * width;
  const u32 source = how == kFrom ? first + by % width : how == kUp ? lane - by : how == kDown ? lane + by : lane ^ by;
  Lane own{value, source - first < width ? source : lane};
  collective("a shuffle", mask, &own, [](Warp& warp) {
    each_lane(warp, [&](Lane& lane, int) {
      lane.result = warp.live >> lane.source & 1 ? static_cast<Lane*>(warp.arguments[lane.source])->value : ~0ull;
    });
  });
  return own.result;
}

bool sync_block(u32 barrier, u32 threads, bool vote) {
  Meeting& meeting = own_block().barriers[barrier];
  ++meeting.arrived, meeting.voted |= vote;
  progressed();
  if (!settle(meeting, threads ? threads : own_block().live)) await_change(meeting.phase, "a barrier of the block");
  return meeting.outcome;
}

void ptx::barrier_cluster_arrive() {
  Cluster& cluster = *own_block().cluster;
  self->cluster_phase = cluster.barrier.phase, ++cluster.barrier.arrived;
  progressed();
  settle(cluster.barrier, cluster.live);
}

void ptx::barrier_cluster_wait() {
  const u8& phase = own_block().cluster->barrier.phase;
  if (phase == self->cluster_phase) await_change(phase, "the barrier of the cluster");
}

void leave_meetings() {
  Block& block = own_block();
  settle(*self->warp);
  settle(block.barriers[0], block.live);
  settle(block.cluster->barrier, block.cluster->live);
}

}  // namespace emu
