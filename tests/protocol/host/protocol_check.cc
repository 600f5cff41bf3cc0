// Groups of ranks, each a set of threads, run mixed calls through host_kernel.h.
//
//   protocol_check mixed RANKS CALLS
//   protocol_check without WAIT
//   protocol_check fault NAME

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <latch>
#include <map>

#include "kernels/fused/limits.h"
#include "tests/protocol/host/cases.h"
#include "tests/protocol/host/host_kernel.h"

namespace jax_overlap {
namespace {

constexpr int kClusters = 2;
constexpr u64 kWorkspaceBytes = 4 << 20;
constexpr u64 kSecond = 1000000000;
// The calls cross 2^32, and with it the 15 bits that a signature keeps.
constexpr u64 kFirstSequence = (u64{1} << 32) - 5;

enum Kind { kGather, kScatter, kTwoStep, kOneHop, kKinds };

Plan random_plan(Dice& dice, Kind kind, int ranks) {
  const Collective collective = kind < kTwoStep ? Collective(kind) : Collective::kAllReduce;
  Tuning tuning = dice.tuning();
  tuning.hop_bytes = kind == kOneHop ? 1 << 30 : -1;
  while (true) {
    const Problem problem = dice.problem(collective, ranks, 600, kind == kGather ? 600 : 256);
    if (workspace_needed(problem) > kWorkspaceBytes) continue;
    const Plan plan = make_plan(problem, tuning, hopper(kClusters));
    if (plan.one_hop == (kind == kOneHop)) return plan;
  }
}

// Differs for every call, rank and place.
Word input_word(int call, int rank, int row, int column) {
  const u64 word = (u64(call + 1) << 44 | u64(rank) << 40 | u64(row) << 16 | column);
  return (word ^ word >> 29) * 0x9E3779B97F4A7C15;
}

bool is_right(const Launch& launch, int call, int rank) {
  const Plan& plan = launch.plan;
  const bool scatters = plan.collective == Collective::kReduceScatter;
  const int segment = plan.segment.value;
  bool right = true;
  for (int i = 0; i < int(launch.out.size()); ++i) {
    const int local = i / plan.strips;
    const int row =
        scatters ? (local / segment * plan.ranks + rank) * segment + local % segment : local;
    Word expected = 0;
    for (int slice = 0; slice < plan.slices; ++slice) {
      const Word x = input_word(call, row / segment % plan.ranks, row, slice);
      right &= launch.gathered[row * plan.slices + slice] == x;
      expected += x;
    }
    for (int peer = 0; plan.collective != Collective::kAllGather && peer < plan.ranks; ++peer) {
      expected += input_word(call, peer, row, i % plan.strips);
    }
    right &= launch.out[i] == expected;
  }
  return right;
}

bool is_nan(const Launch& launch) {
  const auto nan = [](Word word) { return word == kNan; };
  return std::ranges::all_of(launch.out, nan) && std::ranges::all_of(launch.gathered, nan);
}

// A group's memory. It is mapped, so that only the pages in use cost time.
class World {
 public:
  explicit World(int ranks) : ranks_(ranks), memory_(map(ranks)) {
    for (int rank = 0; rank < ranks; ++rank) {
      Group& own = group(rank);
      own.open = 1;
      own.rank = own.position = rank;
      own.timeout_ns = 60 * kSecond;
      own.report = &memory_[rank].report;
      own.rows_done = memory_[rank].rows_done;
      own.sequence = kFirstSequence;
      for (int peer = 0; peer < ranks; ++peer) {
        own.mailbox[peer] = &memory_[peer].mailbox;
        own.workspace[peer] = memory_[peer].workspace;
      }
    }
  }
  World(const World&) = delete;
  ~World() { munmap(memory_, ranks_ * sizeof(Memory)); }

  Group& group(int rank) { return memory_[rank].group; }
  Fault report(int rank) const { return Fault::unpack(memory_[rank].report); }

  Launch launch(const Plan& plan, int call, int rank) {
    const auto input = [=](int row, int column) { return input_word(call, rank, row, column); };
    return {plan, &group(rank), rank, kWorkspaceBytes, input, [] {}};
  }

  template <typename Body>
  void on_every_rank(Body body) const {
    std::vector<std::jthread> streams;
    for (int rank = 0; rank < ranks_; ++rank) streams.emplace_back(body, rank);
  }

  bool counters_are_zero(int rank) {
    const Group& own = group(rank);
    return (own.blocks_entered | own.blocks_exited | own.next_tile | own.next_transfer |
            own.realignments_claimed | own.realignments_done) == 0 &&
           std::ranges::count(memory_[rank].rows_done, 0u) == kRowCounters;
  }

 private:
  struct Memory {
    Mailbox mailbox;
    Group group;
    u64 report;
    u32 rows_done[kRowCounters];
    alignas(1024) std::byte workspace[kWorkspaceBytes];
  };

  static Memory* map(int ranks) {
    void* pages = mmap(nullptr, ranks * sizeof(Memory), PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    EXPECT(pages != MAP_FAILED);
    return static_cast<Memory*>(pages);
  }

  int ranks_;
  Memory* memory_;
};

// Ranks meet only through the protocol, and fall behind at random between calls and within them.
void run_mixed(int ranks, int calls, Wait omitted) {
  World world(ranks);
  Dice dice(ranks);
  std::vector<Plan> plans;
  for (int call = 0; call < calls; ++call) {
    plans.push_back(random_plan(dice, Kind(dice.between(0, kKinds - 1)), ranks));
  }
  // Counted, not thrown: the sanitizer reports a stale read only once the late write has come.
  std::vector<int> wrong_calls(ranks);
  world.on_every_rank([&](int rank) {
    Dice skew(100 + rank);
    for (int call = 0; call < calls; ++call) {
      std::this_thread::sleep_for(std::chrono::microseconds(skew.one_of({0, 0, 0, 200, 3000})));
      Launch launch = world.launch(plans[call], call, rank);
      std::atomic<int> countdown = skew.between(0, 60);
      launch.before_work = [&] {
        if (countdown.fetch_sub(1, std::memory_order_relaxed) != 0) return;
        std::this_thread::sleep_for(std::chrono::milliseconds(3));
      };
      launch.omitted = omitted;
      if (skew.between(0, 7) == 0) launch.stand_in.resize(kRealignedPieces);
      run_kernel(launch, kClusters, skew.between(0, 3) == 0);
      wrong_calls[rank] += !is_right(launch, call, rank);
    }
  });
  for (int rank = 0; rank < ranks; ++rank) {
    EXPECT(wrong_calls[rank] == 0 && world.report(rank).kind == FaultKind::kNone);
    EXPECT(world.group(rank).sequence == kFirstSequence + calls && world.counters_are_zero(rank));
  }
}

// A good call, one in which rank 1 is at fault, and one more.
void run_fault(FaultKind fault, Kind kind) {
  constexpr int kCulprit = 1;
  // Among more ranks, one that waits for a silent peer's sum falls silent itself.
  const int ranks = fault == FaultKind::kSilent ? 2 : 3;
  const bool times_out =
      fault == FaultKind::kAbsent || fault == FaultKind::kSilent || fault == FaultKind::kClosed;
  World world(ranks);
  Dice dice(kind);
  const Plan plan = random_plan(dice, kind, ranks);
  const Plan other = random_plan(dice, Kind((kind + dice.between(0, 3)) % kKinds), ranks);
  world.on_every_rank([&](int rank) {
    Launch launch = world.launch(plan, 0, rank);
    run_kernel(launch, kClusters, false);
    EXPECT(is_right(launch, 0, rank));
  });

  std::latch others_left(ranks - 1);
  world.on_every_rank([&](int rank) {
    const auto causes = [&](FaultKind cause) { return rank == kCulprit && fault == cause; };
    if (times_out && rank != kCulprit) world.group(rank).timeout_ns = 2 * kSecond;
    Launch launch = world.launch(causes(FaultKind::kMismatch) ? other : plan, 1, rank);
    if (causes(FaultKind::kAbsent)) others_left.wait();
    if (causes(FaultKind::kSilent)) launch.before_work = [&] { others_left.wait(); };
    if (causes(FaultKind::kMisplaced)) launch.position = 0;
    if (causes(FaultKind::kClosed)) world.group(rank).open = 0;
    run_kernel(launch, kClusters, false);
    if (rank != kCulprit) others_left.count_down();
    EXPECT(is_nan(launch));

    Launch later = world.launch(plan, 2, rank);
    later.before_work = [] { EXPECT(!"a call after a fault does no work"); };
    run_kernel(later, kClusters, false);
    EXPECT(is_nan(later));
  });

  for (int rank = 0; rank < ranks; ++rank) {
    // A closed group touches no memory but its own struct, so to its peers it is absent.
    const bool closed = fault == FaultKind::kClosed, own = closed && rank == kCulprit;
    const Fault report = own ? Fault::unpack(world.group(rank).fault) : world.report(rank);
    EXPECT(report.kind == (closed && !own ? FaultKind::kAbsent : fault));
    EXPECT(report.call == kFirstSequence + 1);
    EXPECT(report.peer == kCulprit || (fault == FaultKind::kMismatch && report.rank == kCulprit));
  }
}

const std::map<std::string, Wait> kWaits = {{"steward_signature", Wait::kSteward},
                                            {"mover_signature", Wait::kMover},
                                            {"staged", Wait::kStaged},
                                            {"arrival", Wait::kArrival},
                                            {"partial", Wait::kPartial},
                                            {"inbox", Wait::kInbox},
                                            {"summed", Wait::kSummed},
                                            {"shares", Wait::kShares},
                                            {"realignment", Wait::kRealignment}};

const std::map<std::string, FaultKind> kFaults = {{"absent", FaultKind::kAbsent},
                                                  {"silent", FaultKind::kSilent},
                                                  {"mismatch", FaultKind::kMismatch},
                                                  {"misplaced", FaultKind::kMisplaced},
                                                  {"closed", FaultKind::kClosed}};

}  // namespace
}  // namespace jax_overlap

int main(int count, char** arguments) {
  using namespace jax_overlap;
  const std::vector<std::string> words(arguments + 1, arguments + count);
  if (words.at(0) == "mixed") {
    run_mixed(std::stoi(words.at(1)), std::stoi(words.at(2)), Wait::kNone);
  } else if (words[0] == "without") {
    run_mixed(3, 200, kWaits.at(words.at(1)));
  } else {
    EXPECT(words[0] == "fault");
    std::vector<std::jthread> groups;
    for (int kind = 0; kind < kKinds; ++kind) {
      groups.emplace_back(run_fault, kFaults.at(words.at(1)), Kind(kind));
    }
  }
}
