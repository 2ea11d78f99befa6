// Runs csrc/rails/exchange.cuh on the host, over a network that delays and reorders every write and reads its source
// at the last moment. Usage: DOMAINS CALLS SEED [MISTAKE]. The last rank makes the mistake, in its second call.
// Prints how each other rank ended.
#include <ucontext.h>

#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <random>
#include <string>
#include <vector>

#include "rails/exchange.cuh"

using namespace ep;

namespace {

constexpr int kMostDomains = 64, kTokens = 3, kUsualDelay = 40, kTimeoutTicks = 2000;

struct Workspace {
  FaultRecord status;
  u32 on_rail;
  RailState state;
  u32 flags[1 + kTags * 2 * kMostDomains];
  u32 alarms[kMostDomains][kAlarmWords];
  int counts[2 * kMostDomains];
  int near[kMostDomains][kTokens], far[kMostDomains][kTokens];
};

struct Rank {
  Workspace memory;
  u32 signal;
  int call, flags_in_call;
  bool wrong_rows;
  int waiting, generation;  // its block's barrier
  bool any, verdict;
};

struct Fiber {
  ucontext_t context;
  std::vector<char> stack = std::vector<char>(1 << 16);
  int wakes_in = 0;  // the generation of its block's barrier
  bool done = false;
};

struct Write {
  int peer;
  Region target;
  const char* source;
  i64 bytes;
  bool signalled;
};

int domains, calls, running;
std::string mistake;
std::mt19937 dice;
i64 now;
std::vector<Rank> ranks;
std::vector<Fiber> fibers;
std::multimap<i64, Write> in_flight;
ucontext_t scheduler;

int me() { return running / kBarrierThreads; }
void pause() { swapcontext(&fibers[running].context, &scheduler); }
char* at(int rank, Region region) { return reinterpret_cast<char*>(&ranks[rank].memory) + region; }
bool errs(const char* how) { return mistake == how && me() == domains - 1 && ranks[me()].call >= 1; }

struct BadNetwork {
  static constexpr int kThreads = 1;

  // As where `putValue` is broken, which also tests when a flag's source is reused.
  void put_value(int peer, Region target, u32, Region source) const {
    ++ranks[me()].flags_in_call;
    put(peer, target, source, 4, false);
  }

  void put(int peer, Region target, Region source, i64 bytes, bool signalled) const {
    if (errs("dies") && (signalled || ranks[me()].flags_in_call > 2 * (domains - 1))) return;
    if (errs("loses") && signalled && peer == 0) return;
    const i64 delay = dice() % (dice() % 16 ? kUsualDelay : 10 * kUsualDelay);  // a few outlast a whole round
    in_flight.insert({now + delay, {peer, target, at(me(), source), bytes, signalled}});
  }

  u32 signal() const { return ranks[me()].signal; }
};

int count(int from, int to, int call) { return (from * 5 + to * 3 + call) % (kTokens + 1); }
int token(int from, int to, int call, int i) { return 1 + ((call * kMostDomains + from) * kMostDomains + to) * 4 + i; }

template <class Visit>
void for_tokens(Visit visit) {
  for (int peer = 0; peer < domains && threadIdx.x == 0; ++peer) {
    for (int i = 0; i < kTokens && peer != me(); ++i) visit(peer, i);
  }
}

void exchange(bool homeward) {
  Workspace& memory = ranks[me()].memory;
  const Region near = offsetof(Workspace, near), far = offsetof(Workspace, far);
  const Context context{nullptr, &memory.status, nullptr, nullptr, 0, 1, me(), errs("strays") ? kDispatch : kMegaMoe};
  ExchangeParams p{at(me(), 0), nullptr, offsetof(Workspace, state), offsetof(Workspace, flags)};
  p.alarms = offsetof(Workspace, alarms), p.counts = offsetof(Workspace, counts), p.timeout_ns = kTimeoutTicks;
  p.pieces[0] = {homeward ? near : far, homeward ? far : near, sizeof(int)}, p.piece_count = 1;
  p.max_tokens = kTokens, p.domain = me(), p.domains = domains, p.homeward = homeward, p.last_step = 3;
  BadNetwork network;
  __syncthreads();
  Exchange<BadNetwork>(context, p, network).run();
  __syncthreads();
}

// Each box is checked, and each source spoilt, as soon as the exchange allows.
void run_rank() {
  Rank& rank = ranks[me()];
  Workspace& m = rank.memory;
  const auto expect = [&](bool right) { rank.wrong_rows |= !right && !m.status.kind; };
  for (int call = 0; call < calls; ++call) {
    if (threadIdx.x == 0) {
      rank.call = call, rank.flags_in_call = 0;
      for (int idle = dice() % (2 * kUsualDelay); idle--;) pause();
    }
    __syncthreads();
    if (errs("absent")) break;
    for_tokens([&](int peer, int i) {
      m.counts[domains + peer] = count(me(), peer, call);
      m.far[peer][i] = token(me(), peer, call, i), m.near[peer][i] = 0;
    });
    exchange(false);
    for_tokens([&](int peer, int i) {
      expect(m.near[peer][i] == (i < count(peer, me(), call) ? token(peer, me(), call, i) : 0));
      m.near[peer][i] *= -1, m.far[peer][i] = 0;
    });
    exchange(true);
    for_tokens([&](int peer, int i) {
      expect(m.far[peer][i] == (i < count(me(), peer, call) ? -token(me(), peer, call, i) : 0));
    });
  }
  fibers[running].done = true;
}

}  // namespace

i64 ep::nanoseconds() {
  pause();
  return now;
}

bool __syncthreads_or(bool value) {
  Rank& rank = ranks[me()];
  rank.any |= value;
  fibers[running].wakes_in = rank.generation + 1;
  if (++rank.waiting == kBarrierThreads) rank.verdict = rank.any, rank.any = rank.waiting = 0, ++rank.generation;
  pause();
  return rank.verdict;
}

int main(int count, char** arguments) {
  domains = std::atoi(arguments[1]), calls = std::atoi(arguments[2]);
  dice.seed(std::atoi(arguments[3]));
  mistake = count > 4 ? arguments[4] : "";
  ranks.resize(domains), fibers.resize(domains * kBarrierThreads);
  for (Fiber& fiber : fibers) {
    getcontext(&fiber.context);
    fiber.context.uc_stack = {fiber.stack.data(), 0, fiber.stack.size()};
    fiber.context.uc_link = &scheduler;
    makecontext(&fiber.context, run_rank, 0);
  }
  for (bool busy = true; busy; ++now) {
    busy = false;
    for (running = 0; running < int(fibers.size()); ++running) {
      Fiber& fiber = fibers[running];
      busy |= !fiber.done;
      if (fiber.done || fiber.wakes_in > ranks[me()].generation || dice() % 4 == 0) continue;
      threadIdx.x = running % kBarrierThreads;
      swapcontext(&scheduler, &fiber.context);
    }
    for (; !in_flight.empty() && in_flight.begin()->first <= now; in_flight.erase(in_flight.begin())) {
      const Write& write = in_flight.begin()->second;
      std::memcpy(at(write.peer, write.target), write.source, write.bytes);
      ranks[write.peer].signal += write.signalled;
    }
  }
  const char* kinds[] = {"finished", "timeout", "out of step", "", "", "", "starved"};
  for (int rank = 0; rank < domains - !mistake.empty(); ++rank) {
    const FaultRecord& fault = ranks[rank].memory.status;
    const int culprit = fault.kind == kOutOfStep && fault.reporter == domains - 1 ? fault.reporter : fault.rank;
    if (ranks[rank].wrong_rows) std::puts("wrong rows");
    fault.kind ? std::printf("%s %d\n", kinds[fault.kind], culprit) : std::puts(kinds[0]);
  }
}
