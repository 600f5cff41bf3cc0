// Groups of ranks, each a set of threads, run mixed calls through host_kernel.h.
//
//   protocol_check mixed RANKS CALLS
//   protocol_check marks
//   protocol_check fault NAME
//
// After any of these, `without STEP` leaves that step out.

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

enum Path { kGather, kScatter, kTwoStep, kOneHop, kTwoHops, kPaths };

Plan random_plan(Dice& dice, Path kind, int ranks) {
  const Kind collective = kind < kTwoStep ? Kind(kind) : Kind::kAllReduce;
  Tuning tuning = dice.tuning();
  const Route route = kind == kOneHop    ? Route::kOneHop
                      : kind == kTwoHops ? Route::kTwoHops
                                         : Route::kPulled;
  tuning.hop_bytes = route == Route::kPulled ? -1 : 1 << 30;
  tuning.hops = int(route);
  while (true) {
    const int rows = route == Route::kPulled ? 600 : dice.one_of({16, 16, 16, 160});
    const Problem problem = dice.problem(collective, ranks, rows, kind == kGather ? 600 : 256);
    if (workspace_needed(problem) > kWorkspaceBytes) continue;
    const Plan plan = make_plan(problem, tuning, hopper(kClusters));
    constexpr int kMostWords = 8192;
    const int words = plan.total_rows * std::max(gathered_words(plan), output_words(plan));
    if (plan.route == route && words <= kMostWords) return plan;
  }
}

Step omitted = Step::kNone;

// Differs for every call, rank and place.
Word input_word(int call, int rank, int row, int column) {
  const u64 word = (u64(call + 1) << 44 | u64(rank) << 40 | u64(row) << 16 | column);
  return (word ^ word >> 29) * 0x9E3779B97F4A7C15;
}

bool is_right(const Launch& launch, int call, int rank) {
  const Plan& plan = launch.plan;
  const int segment = plan.segment.value, words = output_words(plan);
  const bool scatters = plan.kind == Kind::kReduceScatter;
  bool right = true;
  for (int local = 0; local < (scatters ? plan.owned_rows : plan.total_rows); ++local) {
    const bool dealt = scatters && !plan.hidden;
    const int row =
        dealt ? (local / segment * plan.ranks + rank) * segment + local % segment : local;
    Word row_sum = 0;
    for (int i = 0; i < gathered_words(plan); ++i) {
      const int byte = i * word_spacing(plan);
      const int owner =
          plan.hidden ? byte / (plan.row_bytes / plan.ranks) : row / segment % plan.ranks;
      const Word x = input_word(call, owner, row, byte);
      right &= !plan.keeps_gathered || launch.gathered[row * gathered_words(plan) + i] == x;
      row_sum += x;
    }
    for (int i = 0; i < words; ++i) {
      const int panels = 1 << plan.wide;
      const int column = plan.hidden ? (i / panels * plan.ranks + rank) * panels + i % panels : i;
      Word expected = row_sum;
      for (int peer = 0; !plan.gathers() && peer < plan.ranks; ++peer) {
        expected += input_word(call, peer, row, column);
      }
      right &= launch.out[local * words + i] == expected;
    }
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
    return {plan, &group(rank), rank, kWorkspaceBytes, input, [] {}, omitted};
  }

  template <typename Body>
  void on_every_rank(Body body) const {
    std::vector<std::jthread> streams;
    for (int rank = 0; rank < ranks_; ++rank) streams.emplace_back(body, rank);
  }

  bool counters_are_zero(int rank) {
    const Group& own = group(rank);
    return (own.blocks_entered | own.blocks_exited | own.next_tile | own.next_transfer |
            own.next_stage | own.realignments_claimed | own.realignments_done) == 0 &&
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
void run_mixed(int ranks, int calls) {
  World world(ranks);
  Dice dice(ranks);
  std::vector<Plan> plans;
  for (int call = 0; call < calls; ++call) {
    plans.push_back(random_plan(dice, Path(dice.between(0, kPaths - 1)), ranks));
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

// A packet's mark recurs after 2^31 calls. Rank 1 is then late, so old packets are read if any are
// left.
void run_marks(Path kind) {
  constexpr int kRanks = 3;
  World world(kRanks);
  Dice dice(kind);
  const Plan packets = random_plan(dice, kind, kRanks), other = random_plan(dice, kGather, kRanks);
  std::atomic<int> wrong_calls = 0;
  for (int call = 0; call < 4; ++call) {
    world.on_every_rank([&](int rank) {
      if (call == 3) world.group(rank).sequence = kFirstSequence + (u64{1} << 31);
      Launch launch = world.launch(call % 3 == 0 ? packets : other, call, rank);
      const auto until = std::chrono::steady_clock::now() + std::chrono::milliseconds(300);
      if (call == 3 && rank == 1)
        launch.before_work = [=] { std::this_thread::sleep_until(until); };
      run_kernel(launch, kClusters, false);
      wrong_calls += !is_right(launch, call, rank);
    });
  }
  EXPECT(wrong_calls == 0);
}

// A good call, one in which rank 1 is at fault, and one more.
void run_fault(FaultKind fault, Path kind) {
  constexpr int kCulprit = 1;
  // Among more ranks, one that waits for a silent peer's sum falls silent itself.
  const int ranks = fault == FaultKind::kSilent ? 2 : 3;
  const bool times_out =
      fault == FaultKind::kAbsent || fault == FaultKind::kSilent || fault == FaultKind::kClosed;
  World world(ranks);
  Dice dice(kind);
  const Plan plan = random_plan(dice, kind, ranks);
  const Plan other = random_plan(dice, Path((kind + dice.between(0, 4)) % kPaths), ranks);
  world.on_every_rank([&](int rank) {
    Launch launch = world.launch(plan, 0, rank);
    run_kernel(launch, kClusters, false);
    EXPECT(is_right(launch, 0, rank));
  });

  std::latch others_left(ranks - 1);
  world.on_every_rank([&](int rank) {
    const auto causes = [&](FaultKind cause) { return rank == kCulprit && fault == cause; };
    if (times_out && rank != kCulprit) world.group(rank).timeout_ns = 2 * kSecond;
    // Any wait that polls for long finds the abort word too. A late rank that pushes all its
    // packets before it sums them waits for nothing, so only heed_abort() can tell it.
    const bool never_waits = causes(FaultKind::kAbsent) && plan.route == Route::kOneHop;
    Launch launch = world.launch(causes(FaultKind::kMismatch) ? other : plan, 1, rank);
    launch.movers_idle = never_waits;
    if (causes(FaultKind::kAbsent)) others_left.wait();
    if (causes(FaultKind::kSilent)) launch.before_work = [&] { others_left.wait(); };
    if (causes(FaultKind::kMisplaced)) launch.position = 0;
    if (causes(FaultKind::kClosed)) world.group(rank).open = 0;
    run_kernel(launch, kClusters, never_waits);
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

const std::map<std::string, Step> kSteps = {{"steward_signature", Step::kSteward},
                                            {"stager_signature", Step::kStager},
                                            {"staged", Step::kStaged},
                                            {"arrival", Step::kArrival},
                                            {"partial", Step::kPartial},
                                            {"inbox", Step::kInbox},
                                            {"second_hop", Step::kSecondHop},
                                            {"clearing", Step::kClearing},
                                            {"abort", Step::kAbort},
                                            {"summed", Step::kSummed},
                                            {"shares", Step::kShares},
                                            {"realignment", Step::kRealignment}};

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
  if (words.size() > 2 && words.end()[-2] == "without") omitted = kSteps.at(words.back());
  if (words.at(0) == "mixed") {
    run_mixed(std::stoi(words.at(1)), std::stoi(words.at(2)));
  } else if (words[0] == "marks") {
    for (Path kind : {kOneHop, kTwoHops}) run_marks(kind);
  } else {
    EXPECT(words[0] == "fault");
    std::vector<std::jthread> groups;
    for (int kind = 0; kind < kPaths; ++kind) {
      groups.emplace_back(run_fault, kFaults.at(words.at(1)), Path(kind));
    }
  }
}
