// Runs a launch: threads are fibers, and a seeded generator decides which warp runs and when a copy lands.
#include <dlfcn.h>
#include <execinfo.h>
#include <signal.h>
#include <stdarg.h>
#include <sys/mman.h>
#include <time.h>

#include "machine.h"

// Saves the callee's registers on this stack and its top in `*from`, and goes on where `to` was saved.
extern "C" [[gnu::visibility("hidden")]] void emu_switch(void** from, void* to);
#if defined(__x86_64__)
constexpr int kFrameWords = 8, kEntryWord = 6;
asm(R"(.text
emu_switch:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi); mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret)");
#elif defined(__aarch64__)
constexpr int kFrameWords = 20, kEntryWord = 11;
asm(R"(.text
emu_switch:
  stp x19, x20, [sp, -160]!; stp x21, x22, [sp, 16]; stp x23, x24, [sp, 32]; stp x25, x26, [sp, 48]
  stp x27, x28, [sp, 64]; stp x29, x30, [sp, 80]
  stp d8, d9, [sp, 96]; stp d10, d11, [sp, 112]; stp d12, d13, [sp, 128]; stp d14, d15, [sp, 144]
  mov x2, sp; str x2, [x0]; mov sp, x1
  ldp d8, d9, [sp, 96]; ldp d10, d11, [sp, 112]; ldp d12, d13, [sp, 128]; ldp d14, d15, [sp, 144]
  ldp x27, x28, [sp, 64]; ldp x29, x2, [sp, 80]
  ldp x21, x22, [sp, 16]; ldp x23, x24, [sp, 32]; ldp x25, x26, [sp, 48]; ldp x19, x20, [sp], 160
  mov x30, xzr; ret x2)");
#endif

namespace emu {

Index threadIdx, blockIdx, blockDim, gridDim;
Request request;
Thread* self;

namespace {

constexpr size_t kSmBytes = kWindowBytes + 1025 * kStackBytes / 4096 * 4096;
constexpr u64 kPatience = 86400'000'000'000;  // nanoseconds without progress, beyond any kernel's own deadline

struct Event {
  u64 due;
  Thread* thread;
  std::function<void()> action;
};

struct Launch {
  u64 random;
  std::vector<Cluster> resident;
  std::vector<Event> events;
  u64 sweeps = 0;
  bool progress = false, stuck = false;
};

Launch* launch;
void *host, *scheduler;  // stack pointers
u64 now = 1'000'000'000;
std::vector<char*> sm_memory;
char report[1 << 16];
size_t reported;

[[gnu::format(printf, 1, 2)]] void say(const char* format, ...) {
  va_list list;
  va_start(list, format);
  reported = min(reported + vsnprintf(report + reported, sizeof(report) - reported, format, list), sizeof(report) - 1);
  va_end(list);
}

// As offsets in the kernel's library, which Python turns into lines.
void say_stack() {
  void* frames[32];
  Dl_info kernel, each;
  dladdr(reinterpret_cast<void*>(request.kernel), &kernel);
  for (int i = 0, count = backtrace(frames, 32); i < count; ++i) {
    if (dladdr(frames[i], &each) && each.dli_fbase == kernel.dli_fbase)
      say(" @%zx", static_cast<char*>(frames[i]) - static_cast<char*>(each.dli_fbase) - 1);
  }
  say("\n");
}

[[noreturn]] void return_to_host() {
  void* abandoned;
  emu_switch(&abandoned, host);
  __builtin_unreachable();
}

void* new_fiber(char* stack_top, void (*entry)()) {
  void** frame = reinterpret_cast<void**>(stack_top) - kFrameWords;
  memset(frame, 0, kFrameWords * sizeof(void*));
  frame[kEntryWord] = reinterpret_cast<void*>(entry);
  return frame;
}

void suspend(const char* what) {
  self->waits_for = what;
  emu_switch(&self->stack_pointer, scheduler);
  if (!launch->stuck) return;
  say_stack();
  emu_switch(&self->stack_pointer, scheduler);
}

void resume(Thread& thread) {
  self = &thread, threadIdx.x = thread.index, blockIdx.x = thread.warp->block->index;
  turn_begins(thread.stack);
  emu_switch(&scheduler, thread.stack_pointer);
}

void start(Cluster& cluster, u32 number, u32 first_sm) {
  cluster = {std::vector<Block>(request.cluster_blocks), u32(request.cluster_blocks * blockDim.x)};
  for (u32 rank = 0; rank < request.cluster_blocks; ++rank) {
    const u32 sm = first_sm + rank;
    while (sm_memory.size() <= sm) {
      const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
      sm_memory.push_back(static_cast<char*>(mmap(nullptr, kSmBytes, PROT_READ | PROT_WRITE, flags, -1, 0)));
    }
    Block& block = cluster.blocks[rank];
    block = {&cluster, u32(number * request.cluster_blocks + rank), rank, sm, blockDim.x, sm_memory[sm]};
    memset(block.shared + kDynamicStart, kPoison, request.shared_bytes);
    block.threads.resize(blockDim.x);
    block.warps.resize((blockDim.x + 31) / 32);
    for (u32 i = 0; i < blockDim.x; ++i) {
      Thread& thread = block.threads[i];
      Warp& warp = block.warps[i / 32];
      if (i % 32 == 0) warp = {&block, &thread, 0, random_below(2) * random_below(16), random_below(4) == 0};
      warp.live |= 1u << i % 32;
      thread.index = i, thread.warp = &warp, thread.stack = block.shared + kWindowBytes + i * kStackBytes;
      thread.stack_pointer = new_fiber(thread.stack + kStackBytes, [] {
        request.kernel();
        ptx::exit();
      });
    }
  }
}

// Its lanes run one after another, upwards or downwards, until all wait or its time is up.
void take_turn(Warp& warp) {
  const u32 flip = random_below(2) * 31;
  u32 polled = 0;
  for (u32 passes = 1 + random_below(32); passes > 0; --passes) {
    bool ran = false;
    for (u32 i = 0; i < 32; ++i) {
      const u32 lane = i ^ flip;
      if (!((warp.live & ~polled) >> lane & 1)) continue;
      Thread& thread = warp.lanes[lane];
      if (thread.watched && *thread.watched == thread.seen) continue;
      thread.watched = nullptr, thread.polling = false, ran = true;
      resume(thread);
      polled |= u32(thread.polling) << lane;
    }
    if (!ran) return;
  }
}

void land_events() {
  std::vector<Event>& events = launch->events;
  launch->progress |= !events.empty();
  for (size_t i = 0; i < events.size(); ++i) {
    if (events[i].due > launch->sweeps) continue;
    self = events[i].thread;
    events[i].action();
    --own_block().cluster->in_flight;
    events[i--] = std::move(events.back());
    events.pop_back();
  }
}

[[noreturn]] void report_waits() {
  launch->stuck = true;
  for (Cluster& cluster : launch->resident) {
    for (Block& block : cluster.blocks) {
      const char* last = nullptr;
      for (Thread& thread : block.threads) {
        if (thread.index % 32 == 0) last = nullptr;
        if (!(thread.warp->live >> thread.index % 32 & 1) || !thread.waits_for || thread.waits_for == last) continue;
        say("block %u, warp %u, lane %u waits for %s:", block.index, thread.index / 32, thread.index % 32,
            last = thread.waits_for);
        resume(thread);
      }
    }
  }
  return_to_host();
}

void schedule() {
  std::vector<u32> waiting(gridDim.x / request.cluster_blocks);  // Blocks start in any order.
  for (u32 i = 0; i < waiting.size(); ++i) waiting[i] = i, std::swap(waiting[i], waiting[random_below(i + 1)]);
  const time_t deadline = time(nullptr) + request.seconds;
  for (u64 idle = 0; idle < kPatience; ++launch->sweeps) {
    bool running = launch->progress = false;
    for (u32 place = 0; place < launch->resident.size(); ++place) {
      Cluster& cluster = launch->resident[place];
      if (!cluster.live && !cluster.in_flight) {
        if (waiting.empty()) continue;
        start(cluster, waiting.back(), place * request.cluster_blocks);
        waiting.pop_back();
      }
      running = true;
      for (Block& block : cluster.blocks) {
        for (u32 i = 0, count = block.warps.size(), first = random_below(count); i < count; ++i) {
          Warp& warp = block.warps[(first + i) % count];
          if (warp.live && random_below(16) >= warp.sloth) take_turn(warp);
        }
      }
    }
    if (!running) return_to_host();
    if (time(nullptr) > deadline) say("no end after %llu s\n", request.seconds), report_waits();
    land_events();
    // While all only wait, time runs ever faster, so that a deadline passes in a few hundred sweeps.
    const u64 step = 100 + idle / 64;
    now += step, idle = launch->progress ? 0 : idle + step;
  }
  say("deadlock\n"), report_waits();
}

}  // namespace

void fail(const char* format, ...) {
  char message[512];
  va_list list;
  va_start(list, format);
  vsnprintf(message, sizeof(message), format, list);
  va_end(list);
  say("%s\nin block %u, thread %u:", message, own_block().index, self->index);
  say_stack();
  return_to_host();
}

u32 random_below(u32 limit) {
  launch->random = launch->random * 6364136223846793005 + 1442695040888963407;  // Knuth's MMIX generator
  return (launch->random >> 32) * limit >> 32;
}

void later(std::function<void()> action) {
  ++own_block().cluster->in_flight;
  launch->events.push_back({launch->sweeps + random_below(1 << random_below(6)), self, std::move(action)});
}

void progressed() { launch->progress = true; }

void poll() {
  self->polling = true;
  suspend("a value in memory");
}

void await_change(const u8& byte, const char* what) {
  self->watched = &byte, self->seen = byte;
  suspend(what);
}

void ptx::exit() {
  finish_copies();
  Block& block = own_block();
  self->warp->live &= ~(1u << self->index % 32), --block.live, --block.cluster->live;
  leave_meetings();
  progressed();
  suspend("nothing");
  __builtin_unreachable();
}

u32 special::cluster_ctarank() { return own_block().rank; }
u32 special::dynamic_smem_size() { return request.shared_bytes; }
u32 special::smid() { return own_block().sm; }
u64 special::globaltimer() { return now; }

// Runs to the end, with one block on each SM at a time. Returns what went wrong, if anything did.
extern "C" const char* emu_launch(const void* given) {
  request = *static_cast<const Request*>(given);
  Launch state{request.seed, std::vector<Cluster>(request.resident_blocks / request.cluster_blocks)};
  launch = &state, gridDim.x = request.blocks, blockDim.x = request.threads, reported = 0;
  open_memory();

  constexpr int kSignals[] = {SIGSEGV, SIGBUS, SIGFPE};
  struct sigaction handler = {}, before[3];
  handler.sa_flags = SA_SIGINFO | SA_NODEFER;
  handler.sa_sigaction = [](int number, siginfo_t* info, void*) { fail("%s at %p", strsignal(number), info->si_addr); };
  for (int i = 0; i < 3; ++i) sigaction(kSignals[i], &handler, &before[i]);
  alignas(16) static char stack[256 * 1024];  // The scheduler is a fiber too, so that a failure can leave it anywhere.
  emu_switch(&host, new_fiber(stack + sizeof(stack), schedule));
  for (int i = 0; i < 3; ++i) sigaction(kSignals[i], &before[i], nullptr);
  return reported ? report : nullptr;
}

}  // namespace emu
