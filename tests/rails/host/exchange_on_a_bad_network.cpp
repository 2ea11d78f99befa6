// Runs csrc/rails/exchange.cuh and csrc/barrier.cu on the host, over a network that delays and reorders every write and
// reads its source at the last moment. Usage: DOMAINS RANKS_PER_DOMAIN CALLS SEED MISTAKE MOMENT LAG CHUNKS.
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

constexpr u32 kEfaSignalMask = 0x7fffffff;  // Every run passes the point where such a signal wraps.

struct Workspace {
  FaultRecord status;
  u32 pulse;
  u32 domain_rounds[2], domain_flags[1 + 2 * kMostDomains];
  RailState state;
  u32 flags[1 + kTags * 2 * kMostDomains];
  u32 alarms[kMostDomains][kAlarmWords];
  Signature signatures[2 * kMostDomains];
  Header headers[kMostChunks][2 * kMostDomains];
  struct Boxes {
    int near[kMostDomains][kTokens], far[kMostDomains][kTokens];
  } tokens[2], sums[2];  // of even chunks and of odd ones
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

int domains, size, calls, chunks, moment, running;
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

  u32 signal() const { return ranks[me()].signal & kEfaSignalMask; }
};

int part(int chunk) { return ranks[me()].call * chunks + chunk; }
int count(int from, int to, int chunk) { return (from * 5 + to * 3 + part(chunk)) % (kTokens + 1); }

// What place i of a block holds once it has crossed.
int token(int from, int to, int chunk, int i) {
  return i < count(from, to, chunk) ? 1 + ((part(chunk) * kMostDomains + from) * kMostDomains + to) * 4 + i : 0;
}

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
  Context context{&workspaces[first], &rank.memory.status};
  context.rank = me() - first, context.ranks = size, context.first_rank = first, context.op = op;
  kernel(context);
  __syncthreads();
  rank.longest_kernel = std::max(rank.longest_kernel, now - std::max(start, killed_at));
}

// Every call has its own.
Signature signature() { return {(i64(1) << 40) + ranks[me()].call + errs("skips a layer"), 7}; }

void barrier(bool first) {
  Workspace& memory = ranks[me()].memory;
  BarrierParams p{};
  p.timeout_ns = kTimeoutTicks, p.flags = offsetof(Workspace, domain_flags), p.status = offsetof(Workspace, status);
  p.own_flags = memory.domain_flags, p.rounds = memory.domain_rounds, p.last_step = 1;
  if (first) p.signatures = offsetof(Workspace, signatures), p.own_signatures = memory.signatures;
  p.signature = signature();
  p.domains = domains, p.rail_alarms = memory.alarms[0];
  if (size > 1) launch([&](const Context& context) { ep_barrier(context, p); });
}

Region region_of(const void* address) { return static_cast<const char*>(address) - at(me(), 0); }

// Some steps of the exchange that takes chunk `out` on its way out and chunk `back` home, where the call has those.
void exchange(int out, int back, int first_step = kSayReady, int last_step = kAwaitDone) {
  Workspace& m = ranks[me()].memory;
  ExchangeParams p{at(me(), 0), nullptr, offsetof(Workspace, state), offsetof(Workspace, flags)};
  if (out < chunks) {
    Workspace::Boxes& boxes = m.tokens[out % 2];
    p.headers = region_of(m.headers[out]);
    p.pieces[p.piece_count++] = {region_of(boxes.far), region_of(boxes.near), region_of(m.headers[out] + domains), 4};
  }
  if (back >= 0) {
    Workspace::Boxes& boxes = m.sums[back % 2];
    p.pieces[p.piece_count++] = {region_of(boxes.near), region_of(boxes.far), region_of(m.headers[back]), 4};
  }
  p.alarms = offsetof(Workspace, alarms), p.timeout_ns = kTimeoutTicks;
  p.max_tokens = kTokens, p.domain = home(), p.domains = domains;
  p.later = out > 0 || first_step > kSayReady, p.overlapped = chunks > 1;
  p.first_step = first_step, p.last_step = last_step;
  p.domain_flags = offsetof(Workspace, domain_flags), p.signature = signature();
  BadNetwork network;
  launch([&](const Context& context) { Exchange<BadNetwork>(context, p, network).run(); });
}

// Each box is checked, and then spoilt, as soon as the exchange allows.
void take(int& place, int expected) {
  Rank& rank = ranks[me()];
  rank.wrong_rows |= place != expected && !rank.memory.status.kind;
  place = 0;
}

void pack(int chunk) {
  Workspace& m = ranks[me()].memory;
  for_tokens([&](int peer, int i) {
    m.headers[chunk][domains + peer].tokens = count(home(), peer, chunk);
    m.tokens[chunk % 2].near[peer][i] = 0;
    m.tokens[chunk % 2].far[peer][i] = token(home(), peer, chunk, i) ?: -1;
  });
}

void compute(int chunk) {
  Workspace& m = ranks[me()].memory;
  for_tokens([&](int peer, int i) {
    m.sums[chunk % 2].near[peer][i] = -m.tokens[chunk % 2].near[peer][i] ?: 1;
    take(m.tokens[chunk % 2].near[peer][i], token(peer, home(), chunk, i));
  });
  barrier(true);
  idle(kLag * (lags("experts") && home() == culprit() / size && !m.status.kind));
  barrier(false);
}

void unpack(int chunk) {
  Workspace& m = ranks[me()].memory;
  for_tokens([&](int peer, int i) { take(m.sums[chunk % 2].far[peer][i], -token(home(), peer, chunk, i)); });
}

void call_in_one_piece() {
  pack(0);
  exchange(0, -1);
  compute(0);
  exchange(1, 0);
  unpack(0);
}

// The steps of torch_ep/backends/rails/_chunks.py.
void call_in_chunks() {
  pack(0);
  for (int step = -1; step <= chunks; ++step) {
    exchange(step + 1, step - 1, kSayReady, kPut);
    if (step >= 2) unpack(step - 2);
    if (step >= 0 && step < chunks) compute(step);
    if (step + 2 < chunks) pack(step + 2);
    exchange(step + 1, step - 1, kSaySent, kAwaitDone);
  }
  unpack(chunks - 1);
}

void run_rank() {
  Rank& rank = ranks[me()];
  for (int call = 0; call < calls; ++call) {
    if (threadIdx.x == 0) {
      rank.call = call, rank.flags_in_call = rank.syncs_in_call = 0;
      idle(dice() % (2 * kUsualDelay) + kLag * (lags("start") && me() % size == size - 1));
    }
    __syncthreads();
    if (errs("absent")) break;
    chunks > 1 ? call_in_chunks() : call_in_one_piece();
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
  mistake = arguments[5], moment = std::atoi(arguments[6]), lag = arguments[7], chunks = std::atoi(arguments[8]);
  ranks.resize(domains * size), fibers.resize(ranks.size() * kBarrierThreads);
  for (Rank& rank : ranks) rank.signal = rank.memory.state.expected = kEfaSignalMask - 4;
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
  const char* kinds[] = {"finished", "timeout", "out of step", "", "", "", "starved", "other signature"};
  for (int rank = 0; rank < domains * size; ++rank) {
    if (rank == culprit() && !mistake.empty()) continue;
    const FaultRecord& fault = ranks[rank].memory.status;
    const int named =
        fault.kind != kTimeout && fault.kind != kStalled && fault.reporter == culprit() ? fault.reporter : fault.rank;
    if (ranks[rank].wrong_rows) std::puts("wrong rows");
    if (ranks[rank].longest_kernel > kMostWait) std::puts("too slow");
    fault.kind ? std::printf("%s %d\n", kinds[fault.kind], named) : std::puts(kinds[0]);
  }
}
