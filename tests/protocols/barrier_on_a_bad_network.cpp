// Runs the kernels' flag barrier over a network that delays and reorders writes, and prints each way that a rank ended.
//
//   barrier_on_a_bad_network RANKS TAGS CALLS FIRST_ROUND SEED [skips | jumps | faults]
//
// The last argument is what rank 0 does wrong in its third call.
#include <algorithm>
#include <cstdio>
#include <random>
#include <set>
#include <string>
#include <vector>

#include "comm/flag_barrier.cuh"

using ep::Peer;
using ep::u32;

struct Write {
  int word;
  u32 value;
};

struct Network {
  std::vector<std::vector<u32>> words;
  std::vector<std::vector<Write>> in_flight;
  std::minstd_rand random;

  // Any of the writes to `rank` may be next, even among those to one word.
  void land_one(int rank) {
    std::vector<Write>& writes = in_flight[rank];
    std::swap(writes[random() % writes.size()], writes.back());
    words[rank].at(writes.back().word) = writes.back().value;
    writes.pop_back();
  }

  void land_some(int rank) {
    for (size_t count = random() % (in_flight[rank].size() + 1); count > 0; --count) land_one(rank);
  }
};

struct Transport {
  Network& network;
  int rank;

  void put(int peer, int word, u32 value) { network.in_flight[peer].push_back({word, value}); }

  u32 load(int word) {
    if (!network.in_flight[rank].empty() && network.random() % 4 == 0) network.land_one(rank);
    return network.words[rank].at(word);
  }

  // A wait takes one look, and then it is another rank's turn.
  bool expired() { return true; }
};

// One rank's calls on one tag. Tags run independently, as on streams of their own.
struct Caller {
  int rank;
  int tag;
  u32 round;
  int call = 1;
  int arrived_in = 0;  // the last call in which it has put its flags
  int next_peer = 0;
  const char* end = nullptr;
};

struct Job {
  int ranks;
  int calls;
  std::string mistake;
  Network network;
  std::vector<Caller> callers;  // [tag][rank]

  // False if the caller could do nothing.
  bool step(Caller& caller) {
    const bool errs = caller.rank == 0 && caller.call == 3 && caller.arrived_in == 2;
    if (errs && mistake == "skips") ++caller.call;
    if (errs && mistake == "jumps") caller.round += 2;
    Transport transport{network, caller.rank};
    const ep::FlagBarrier<Transport> barrier{transport, caller.rank, ranks, caller.tag, u32(1 + caller.call % 3)};
    const auto fail = [&](const char* end) {
      for (int peer = 0; peer < ranks; ++peer) barrier.alarm(peer);
      caller.end = end;
      return true;
    };

    if (errs && mistake == "faults") return fail("faulted");
    if (caller.arrived_in < caller.call) {
      for (int peer = 0; peer < ranks; ++peer) barrier.arrive(peer, caller.round);
      caller.arrived_in = caller.call;
      return true;
    }
    for (; caller.next_peer < ranks; ++caller.next_peer) {
      const ep::Sighting sighting = barrier.wait(caller.next_peer, caller.round);
      if (sighting.state == Peer::kWaiting) return false;
      if (const char* end = judge(caller, sighting)) return fail(end);
    }
    caller.next_peer = 0;
    ++caller.round;
    if (++caller.call > calls) caller.end = "finished";
    return true;
  }

  const char* judge(const Caller& caller, ep::Sighting sighting) const {
    const Caller* peers = &callers[caller.tag * ranks];
    if (sighting.state == Peer::kOtherOp) return "saw another op";
    if (sighting.state == Peer::kOtherRound) return "saw another round";
    if (sighting.state == Peer::kAlarmed) return peers[sighting.word].end ? "alarmed" : "alarmed by the wrong rank";
    return peers[caller.next_peer].arrived_in < caller.call ? "left early" : nullptr;
  }

  // Until nothing is in flight and nobody can move. Half of the callers sit out each sweep, so some get ahead.
  void run() {
    for (bool moved = true, everyone = false; moved || !everyone;) {
      everyone = !moved;
      moved = false;
      for (Caller& caller : callers) {
        if (caller.end || (!everyone && network.random() % 2)) continue;
        moved |= !network.in_flight[caller.rank].empty();
        network.land_some(caller.rank);
        moved |= step(caller);
      }
    }
  }
};

int main(int argc, char** argv) {
  const int ranks = std::stoi(argv[1]), tags = std::stoi(argv[2]);
  Job job{ranks, std::stoi(argv[3]), argc > 6 ? argv[6] : "", {}, {}};
  job.network.words.assign(ranks, std::vector<u32>(1 + tags * 2 * ranks));
  job.network.in_flight.resize(ranks);
  job.network.random.seed(std::stoi(argv[5]));
  for (int tag = 0; tag < tags; ++tag) {
    for (int rank = 0; rank < ranks; ++rank) job.callers.push_back({rank, tag, u32(std::stoul(argv[4]))});
  }
  job.run();
  std::set<std::string> ends;
  for (const Caller& caller : job.callers) ends.insert(caller.end ? caller.end : "timed out");
  for (const std::string& end : ends) std::puts(end.c_str());
}
