// Runs csrc/rails/exchange.cuh and csrc/barrier.cu on the host, over a network that delays and reorders every write and
// reads its source at the last moment. Usage: DOMAINS RANKS_PER_DOMAIN CALLS SEED MISTAKE MOMENT LAG.
// The culprit makes the mistake, if any, in its second call. If that is to be "killed", it stops at that call's
// MOMENT-th __syncthreads, and half of its writes in flight are lost. LAG, if any, is what takes over half a timeout in
// that call: the "rows" on the network, the "experts" of the culprit's domain, or the "start" of its rail.
// Prints how each other rank ended.
#include <ucontext.h>

#include <algorithm>
#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <random>
#include <string>
#include <vector>

#include "barrier.cu"
#include "rails/exchange.cuh"

using namespace ep;

namespace {

constexpr int kMostDomains = 64, kTokens = 3, kUsualDelay = 40, kTimeoutTicks = 4000;
constexpr int kLag = kTimeoutTicks * 5 / 8;
constexpr int kMostWait = kTimeoutTicks * 7 / 4;  // three graces more

struct Workspace {
  FaultRecord status;
  u32 pulse;
  u32 domain_rounds[2], domain_flags[1 + 2 * kMostDomains];
  RailState state;
  u32 flags[1 + kTags * 2 * kMostDomains];
  u32 alarms[kMostDomains][kAlarmWords];
  int counts[2 * kMostDomains];
  int near[kMostDomains][kTokens], far[kMostDomains][kTokens];
};

struct Rank {
  Workspace memory;
  u32 signal;
  int call, flags_in_call, syncs_in_call;
  i64 longest_kernel;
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
  int sender, receiver;
  Region target;
  const char* source;
  i64 bytes;
  bool signalled;
};

int domains, size, calls, moment, running;
std::string mistake, lag;
std::mt19937 dice;
i64 now, killed_at;
std::vector<i64> workspaces;
std::vector<Rank> ranks;
std::vector<Fiber> fibers;
std::multimap<i64, Write> in_flight;
ucontext_t scheduler;

int me() { return running / kBarrierThreads; }
int home() { return me() / size; }
int culprit() { return std::min(domains, 5) * size - 1; }
void pause() { swapcontext(&fibers[running].context, &scheduler); }
char* at(int rank, Region region) { return reinterpret_cast<char*>(&ranks[rank].memory) + region; }
bool errs(const char* how) { return mistake == how && me() == culprit() && ranks[me()].call >= 1; }
bool lags(const char* what) { return lag == what && ranks[me()].call == 1; }

void idle(int ticks) {
  for (const i64 end = now + ticks; threadIdx.x == 0 && now < end;) pause();
}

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
    in_flight.insert({now + delay + kLag * (signalled && lags("rows")),
                      {me(), peer * size + me() % size, target, at(me(), source), bytes, signalled}});
  }

  u32 signal() const { return ranks[me()].signal; }
};

int count(int from, int to, int call) { return (from * 5 + to * 3 + call) % (kTokens + 1); }
int token(int from, int to, int call, int i) { return 1 + ((call * kMostDomains + from) * kMostDomains + to) * 4 + i; }

template <class Visit>
void for_tokens(Visit visit) {
  for (int peer = 0; peer < domains && threadIdx.x == 0; ++peer) {
    for (int i = 0; i < kTokens && peer != home(); ++i) visit(peer, i);
  }
}

// Runs `kernel(context)`, and notes how long it took once there was a reason to give up.
template <class Kernel>
void launch(Kernel kernel) {
  Rank& rank = ranks[me()];
  const int first = home() * size, op = errs("strays") ? kDispatch : kMegaMoe;
  __syncthreads();
  const i64 start = now;
  kernel(Context{&workspaces[first], &rank.memory.status, nullptr, nullptr, me() - first, size, first, op});
  __syncthreads();
  rank.longest_kernel = std::max(rank.longest_kernel, now - std::max(start, killed_at));
}

void barrier() {
  Workspace& memory = ranks[me()].memory;
  BarrierParams p{{}, kTimeoutTicks, offsetof(Workspace, domain_flags), offsetof(Workspace, status)};
  p.own_flags = memory.domain_flags, p.rounds = memory.domain_rounds, p.arrive = p.wait = 1;
  p.domains = domains, p.rail_alarms = memory.alarms[0];
  if (size > 1) launch([&](const Context& context) { ep_barrier(context, p); });
}

void exchange(bool homeward) {
  const Region near = offsetof(Workspace, near), far = offsetof(Workspace, far);
  ExchangeParams p{at(me(), 0), nullptr, offsetof(Workspace, state), offsetof(Workspace, flags)};
  p.alarms = offsetof(Workspace, alarms), p.counts = offsetof(Workspace, counts), p.timeout_ns = kTimeoutTicks;
  p.pieces[0] = {homeward ? near : far, homeward ? far : near, sizeof(int)}, p.piece_count = 1;
  p.max_tokens = kTokens, p.domain = home(), p.domains = domains, p.homeward = homeward, p.last_step = 3;
  p.domain_flags = offsetof(Workspace, domain_flags);
  BadNetwork network;
  launch([&](const Context& context) { Exchange<BadNetwork>(context, p, network).run(); });
}

// Each box is checked, and each source spoilt, as soon as the exchange allows.
void run_rank() {
  Rank& rank = ranks[me()];
  Workspace& m = rank.memory;
  const auto expect = [&](bool right) { rank.wrong_rows |= !right && !m.status.kind; };
  for (int call = 0; call < calls; ++call) {
    if (threadIdx.x == 0) {
      rank.call = call, rank.flags_in_call = rank.syncs_in_call = 0;
      idle(dice() % (2 * kUsualDelay) + kLag * (lags("start") && me() % size == size - 1));
    }
    __syncthreads();
    if (errs("absent")) break;
    for_tokens([&](int peer, int i) {
      m.counts[domains + peer] = count(home(), peer, call);
      m.far[peer][i] = token(home(), peer, call, i), m.near[peer][i] = 0;
    });
    exchange(false);
    for_tokens([&](int peer, int i) {
      expect(m.near[peer][i] == (i < count(peer, home(), call) ? token(peer, home(), call, i) : 0));
      m.near[peer][i] *= -1, m.far[peer][i] = 0;
    });
    barrier();
    idle(kLag * (lags("experts") && home() == culprit() / size && !m.status.kind));
    barrier();
    exchange(true);
    for_tokens([&](int peer, int i) {
      expect(m.far[peer][i] == (i < count(home(), peer, call) ? -token(home(), peer, call, i) : 0));
    });
  }
  fibers[running].done = true;
}

void kill() {
  killed_at = now;
  for (int thread = 0; thread < kBarrierThreads; ++thread) fibers[me() * kBarrierThreads + thread].done = true;
  for (auto write = in_flight.begin(); write != in_flight.end();) {
    write = write->second.sender == me() && dice() % 2 ? in_flight.erase(write) : std::next(write);
  }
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
  if (++rank.waiting == kBarrierThreads) {
    rank.verdict = rank.any, rank.any = rank.waiting = 0, ++rank.generation;
    if (errs("killed") && rank.call == 1 && rank.syncs_in_call++ == moment) kill();
  }
  pause();
  return rank.verdict;
}

int main(int, char** arguments) {
  domains = std::atoi(arguments[1]), size = std::atoi(arguments[2]), calls = std::atoi(arguments[3]);
  dice.seed(std::atoi(arguments[4]));
  mistake = arguments[5], moment = std::atoi(arguments[6]), lag = arguments[7];
  ranks.resize(domains * size), fibers.resize(ranks.size() * kBarrierThreads);
  for (Rank& rank : ranks) workspaces.push_back(reinterpret_cast<i64>(&rank.memory));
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
      std::memcpy(at(write.receiver, write.target), write.source, write.bytes);
      ranks[write.receiver].signal += write.signalled;
    }
  }
  const char* kinds[] = {"finished", "timeout", "out of step", "", "", "", "starved"};
  for (int rank = 0; rank < domains * size; ++rank) {
    if (rank == culprit() && !mistake.empty()) continue;
    const FaultRecord& fault = ranks[rank].memory.status;
    const int named = fault.kind == kOutOfStep && fault.reporter == culprit() ? fault.reporter : fault.rank;
    if (ranks[rank].wrong_rows) std::puts("wrong rows");
    if (ranks[rank].longest_kernel > kMostWait) std::puts("too slow");
    fault.kind ? std::printf("%s %d\n", kinds[fault.kind], named) : std::puts(kinds[0]);
  }
}
