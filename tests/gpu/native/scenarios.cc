// streams_rig ENGINES SCENARIO... runs each scenario, prints what it did, and exits 1 if one
// failed.
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <fstream>
#include <iostream>
#include <map>
#include <thread>

#include "ffi/cuda/devices.h"
#include "ffi/rig/crowd.h"
#include "kernels/fused/fused.h"
#include "tests/gpu/native/experts.h"
#include "tests/gpu/native/programs.h"
#include "tests/gpu/native/serving.h"

namespace jax_overlap::streams {
namespace {

void require(bool holds, const std::string& otherwise) {
  if (!holds) throw std::runtime_error(otherwise);
}

Target target(int clusters) { return {fused_kernel_for(architecture_of(0))->costs, clusters}; }

void require_clean(Ranks& ranks, u64 calls) {
  const std::string complaints = ranks.complaints(calls);
  require(complaints.empty(), complaints);
}

// Runs the calls back to back. If that fails, it runs them one by one to name the first culprits.
u64 run_and_blame(const RanksOptions& options, const Program& program) {
  constexpr int kMostCulprits = 4;
  auto ranks = std::make_unique<Ranks>(options);
  ranks->enqueue(program);
  std::string report = ranks->complaints(program.size());
  if (report.empty()) return program.size();
  int culprits = 0;
  for (std::size_t i = 0, calls = 0; i < program.size() && culprits < kMostCulprits; ++i) {
    if (calls == 0) ranks.reset(), ranks = std::make_unique<Ranks>(options);
    ranks->enqueue({&program[i], 1});
    if (const std::string complaints = ranks->complaints(++calls); !complaints.empty()) {
      report += "\n  call " + std::to_string(i) + ", " + describe(program[i]) + ": " + complaints;
      calls = 0;
      ++culprits;
    }
  }
  throw std::runtime_error(report);
}

u64 edges(Engines engines) {
  u64 calls = 0;
  for (int ranks : {2, 3, 4, 8}) calls += run_and_blame({ranks}, on(engines, edge_calls(ranks)));
  return calls;
}

u64 mixed(Engines engines) {
  std::mt19937 random(1);
  u64 calls = 0;
  for (int ranks = 2; ranks <= kMaxRanks; ++ranks) {
    Program program = random_calls(random, 200, ranks, 400, 600);
    std::ranges::copy(random_calls(random, 20, ranks, 4096 / ranks, 2048), back_inserter(program));
    calls += run_and_blame({.ranks = ranks, .skew_ns = 50000}, on(engines, program));
  }
  return calls;
}

// Operands, results or both start off their alignment, at random.
u64 misaligned(Engines engines) {
  std::mt19937 random(6);
  u64 calls = 0;
  for (int ranks : {2, 4, 8}) {
    Program program = random_calls(random, 100, ranks, 300, 600);
    std::ranges::copy(random_calls(random, 5, ranks, 2048 / ranks, 2048), back_inserter(program));
    // The check reads results in words of four bytes.
    for (CallSpec& call : program) call.offsets = {int(random() % 8), int(random() % 2 * 2)};
    calls += run_and_blame({.ranks = ranks, .skew_ns = 20000}, on(engines, program));
  }
  return calls;
}

// Tiles and transfers.
std::pair<int, int> count_work(const AnyPlan& any) {
  if (const auto* plan = std::get_if<Plan>(&any))
    return {plan->tile_pairs, plan->transfers + plan->stages};
  const auto& plan = std::get<serving::Plan>(any);
  return {plan.matmuls[0].pairs, plan.errands};
}

// Holds back each rank's entry, each of its tiles and each of its transfers, in turn.
u64 delays(Engines engines) {
  constexpr u32 kDelayNs = 100000;
  u64 calls = 0;
  for (int ranks : {2, 4, 8}) {
    constexpr int kClusters = 4;
    Program shapes;
    for (Kind collective : kDenseKinds) {
      for (int rows : {128, 72}) {
        const int scale = collective == Kind::kAllReduce ? ranks : 1;
        shapes.push_back(plain_call(collective, ranks, rows * scale, 192, 320));
        shapes.back().tuning = {
            .hop_bytes = -1, .tile_strips = 1, .piece_rows = 64, .by_shard = rows == 128 ? 1 : -1};
      }
    }
    for (int hops : {1, 2}) {
      for (int lines : {-1, 1}) {
        shapes.push_back(plain_call(Kind::kAllReduce, ranks, 12, 128, 320));
        shapes.back().tuning = {.hops = hops, .lines = lines};
      }
    }
    for (Kind collective : {Kind::kAllGather, Kind::kReduceScatter}) {
      shapes.push_back(plain_call(collective, ranks, 5, 192, 320));
      shapes.back().tuning = {.splits = 2, .lines = 1};
    }
    for (Kind collective : {Kind::kAllGather, Kind::kReduceScatter}) {
      shapes.push_back(plain_call(collective, ranks, 72, 192, 640));
      shapes.back().problem.hidden = true;
    }
    for (Scaling scaling : {Scaling::kTensor, Scaling::kBlock}) {
      shapes.push_back(in_fp8(plain_call(Kind::kAllGather, ranks, 40, 128, 640), scaling, scaling));
    }
    if (engines != Engines::kFused) {
      // Shards of 385 rows make four pieces. An all-reduce's last owner has none for the fourth.
      for (Kind collective : kDenseKinds) {
        const int rows = collective == Kind::kAllReduce ? 385 * ranks - 1 : 385;
        shapes.push_back(plain_call(collective, ranks, rows, 192, 320));
        shapes.back().tuning = {.hop_bytes = -1, .shard_pieces = 4};
      }
    }
    Program program;
    for (CallSpec call : shapes) {
      const auto [tiles, transfers] =
          engines == Engines::kFused
              ? count_work(plan_for(call.problem, call.tuning, target(kClusters)))
              : std::pair(ranks, 2 * ranks);
      for (call.slow_rank = 0; call.slow_rank < ranks; ++call.slow_rank) {
        for (int place = -1; place < tiles + transfers; ++place) {
          call.pause_ns = place < 0 ? kDelayNs : 0;
          call.delays = {nullptr, place < tiles ? place : -1, place - tiles, kDelayNs};
          program.push_back(call);
        }
      }
    }
    calls += run_and_blame({ranks, kClusters}, on(engines, program));
  }
  return calls;
}

u64 resident_bytes() {
  u64 total = 0, resident = 0;
  std::ifstream("/proc/self/statm") >> total >> resident;
  return resident * sysconf(_SC_PAGESIZE);
}

// Replays graphs of tiny calls in random order. The sequence number passes 2^32 on the way.
template <int kRanks, u64 kCalls>
u64 long_run(Engines engines) {
  constexpr int kGraphs = 40, kCallsPerGraph = 25, kGraphsInFlight = 8;
  constexpr u64 kHostSlackBytes = 8 << 20;
  Ranks ranks({kRanks, 0, (u64{1} << 32) - kCalls / 2, /*skew_ns=*/30000});
  std::mt19937 random(2);
  std::vector<std::vector<Graph>> graphs;
  for (int i = 0; i < kGraphs; ++i) {
    Program program = random_calls(random, kCallsPerGraph - 1, kRanks, 12, 72);
    program.push_back(random_call(random, kRanks, 140, 136));
    // A graph would put a side stream's copies on queues that the ranks share.
    for (CallSpec& call : program) call.tuning.by_shard = -1;
    graphs.push_back(ranks.capture(on(engines, program)));
  }
  u64 device_free = 0, host_used = 0;
  for (u64 i = 1; i <= kCalls / kCallsPerGraph; ++i) {
    ranks.enqueue(graphs[i <= kGraphs ? i - 1 : random() % kGraphs]);
    if (i % kGraphsInFlight == 0) ranks.wait();
    if (i == 10 * kGraphs) device_free = free_bytes(0), host_used = resident_bytes();
  }
  require_clean(ranks, kCalls);
  const auto device_growth = std::int64_t(device_free - free_bytes(0));
  const auto host_growth = std::int64_t(resident_bytes() - host_used);
  std::cout << "memory growth in bytes: device " << device_growth << ", host " << host_growth
            << "\n";
  require(device_growth <= 0 && host_growth <= std::int64_t(kHostSlackBytes), "memory grew");
  return kCalls;
}

// A 2x2 mesh with groups along both axes, used in turn, with one slow device.
u64 two_axes(Engines engines) {
  constexpr int kRounds = 200, kClusters = 8;
  const Stream devices[] = {make_stream(), make_stream(), make_stream(), make_stream()};
  std::vector<std::unique_ptr<Ranks>> groups;
  for (auto [a, b] : {std::pair{0, 1}, {2, 3}, {0, 2}, {1, 3}}) {
    groups.push_back(std::make_unique<Ranks>(
        RanksOptions{.ranks = 2, .clusters = kClusters, .streams = {devices[a], devices[b]}}));
  }
  std::mt19937 random(3);
  const Program program = on(engines, random_calls(random, kRounds, 2, 200, 200));
  for (const auto& group : groups) group->prepare(0, program), group->prepare(1, program);
  for (int round = 0; round < kRounds; ++round) {
    CallSpec call = program[round];
    for (std::size_t group = 0; group < groups.size(); ++group) {
      call.slow_rank = group % 2 == 0 ? 0 : -1;
      call.pause_ns = 100000;
      groups[group]->enqueue({&call, 1});
    }
  }
  for (const auto& group : groups) require_clean(*group, kRounds);
  return kRounds * groups.size();
}

// Another kernel holds most SMs until our calls have ended.
u64 crowded(Engines engines) {
  constexpr int kFreeClusters = 3;
  Ranks ranks({2, /*clusters=*/1});
  std::mt19937 random(4);
  const Program program = on(engines, random_calls(random, 60, 2, 400, 400));
  ranks.prepare(0, program), ranks.prepare(1, program);
  rig::Crowd crowd(0);
  crowd.hold((fused_clusters(0) - kFreeClusters) * kClusterCtas);
  require(crowd.arrives(5), "the other kernel did not start");
  ranks.enqueue(program);
  ranks.wait();
  require(crowd.release(), "our calls did not end while the other kernel ran");
  require_clean(ranks, program.size());
  return program.size();
}

// A fault leaves only NaN, in that call and in the next, and names the rank that caused it.
u64 faults(Engines engines) {
  constexpr int kRanks = 3, kCulprit = 2;
  u64 calls = 0;
  for (Kind collective : kDenseKinds) {
    for (int rows : {8, 512}) {
      for (FaultKind kind : {FaultKind::kAbsent, FaultKind::kMismatch}) {
        Ranks ranks({.ranks = kRanks, .timeout_s = 0.05});
        CallSpec call = plain_call(collective, kRanks, rows, 1024, 64);
        call.tuning.lines = -1;  // serving_faults() has those.
        const Program program = on(engines, {call, in_fp8(call, Scaling::kRow, Scaling::kNone)});
        const Program other =
            on(engines, Program(2, plain_call(collective, kRanks, rows, 1024, 72)));
        for (int rank = 0; rank < kRanks; ++rank)
          ranks.prepare(rank, rank == kCulprit ? other : program);
        for (int rank = 0; rank < kCulprit; ++rank) ranks.enqueue_on(rank, program);
        if (kind == FaultKind::kMismatch) ranks.enqueue_on(kCulprit, other);
        ranks.wait();
        const Sizes sizes = sizes_of(program[0].problem);
        for (int rank = 0; rank < kCulprit; ++rank) {
          const std::string where = describe(program[0]) + ", rank " + std::to_string(rank);
          const auto fault = ranks.endpoint(rank).fault();
          require(fault && fault->kind == kind && fault->call == 1 &&
                      (fault->peer == kCulprit || fault->rank == kCulprit),
                  "wrong fault in " + where + ": " + ranks.complaints(2));
          require(ranks.verdict(rank).nans == 2 * (sizes.out[0] + sizes.gathered),
                  "numbers came out of " + where);
        }
        calls += program.size();
      }
    }
  }
  return calls;
}

// For compute-sanitizer, which runs one kernel at a time: a single rank whose flags come back to
// it. Each array is an allocation of its own, so a stray access leaves it. Zeros go in, and must
// replace every NaN of the results.
u64 mirror(Engines engines) {
  constexpr int kRanks = 4;
  std::mt19937 random(5);
  Program program = random_calls(random, 12, kRanks, 300, 400);
  for (Kind collective : kDenseKinds) {
    program.push_back(plain_call(collective, kRanks, 256, 1096, 328));
    program.back().tuning.tile_strips = kMaxTileStrips;
    program.push_back(in_fp8(program.back(), Scaling::kBlock, Scaling::kBlock));
  }
  for (const CallSpec& call : on(engines, program)) {
    std::cout << describe(call) << std::endl;
    std::vector<rig::Memory> memory;
    std::vector<std::pair<std::byte*, u64>> results;
    const auto take = [&](u64 bytes) {
      void* array = memory.emplace_back(rig::allocate(bytes, /*on_host=*/false)).get();
      check_cuda(cudaMemset(array, 0, bytes), "clearing an array");
      return static_cast<std::byte*>(array);
    };
    const auto take_result = [&](u64 bytes) {
      check_cuda(cudaMemset(results.emplace_back(take(bytes), bytes).first, kNanByte, bytes),
                 "spoiling a result");
      return results.back().first;
    };
    const Needs needs = call.engine().needs(call.problem, call.tuning);
    const auto endpoint = mirrored_endpoint(kRanks, needs.workspace_bytes, take);
    Operands operands = lay_out(call.problem, take, take_result);
    operands.position = reinterpret_cast<int*>(take(sizeof(int)));
    if (needs.scratch_bytes != 0) operands.scratch = take(needs.scratch_bytes);
    endpoint->launch(call.engine(), {call.problem, operands, call.tuning}, {}, nullptr);
    check_cuda(cudaDeviceSynchronize(), "running " + describe(call));
    require(!endpoint->fault(), "a fault in " + describe(call));
    for (auto [array, bytes] : results) {
      const bool is_gathered = array == operands.gathered ||
                               array == reinterpret_cast<std::byte*>(operands.gathered_scale);
      if (is_gathered && call.problem.drops_gathered) continue;  // Only parts of it are written.
      std::vector<char> found(bytes);
      check_cuda(cudaMemcpy(found.data(), array, bytes, cudaMemcpyDefault), "reading a result");
      require(found == std::vector<char>(bytes), "a result is not zero");
    }
    require(endpoint->guards_intact(), "writes beside the peer memory in " + describe(call));
    endpoint->close();
  }
  return program.size();
}

u64 serving_on_all() {
  u64 calls = 0;
  for (int ranks : {2, 3, 4, 8})
    calls += serving_calls(ranks, 96, 50) + serving_calls(ranks, 512, 5);
  return calls;
}

const std::map<std::string, u64 (*)(Engines)> kScenarios = {
    {"edges", edges},
    {"mixed", mixed},
    {"misaligned", misaligned},
    {"delays", delays},
    {"long-2", long_run<2, 100'000>},
    {"long-4", long_run<4, 100'000>},
    {"long-8", long_run<8, 100'000>},
    {"two-axes", two_axes},
    {"soak", long_run<4, 1'000'000>},
    {"crowded", crowded},
    {"faults", faults},
    {"mirror", mirror},
    {"serving", [](Engines) { return serving_on_all(); }},
    {"serving-soak", [](Engines) { return serving_calls(4, 96, 25'000); }},
    {"serving-faults", [](Engines) { return serving_faults(); }},
    {"serving-mirror", [](Engines) { return serving_on_mirror(); }},
    {"experts", [](Engines) { return experts(); }},
    {"experts-mirror", [](Engines) { return experts_on_mirror(); }}};

const std::map<std::string, Engines> kChoices = {{"fused", Engines::kFused},
                                                 {"pipelined", Engines::kPipelined},
                                                 {"alternating", Engines::kAlternating}};

bool passes(const std::string& name, Engines engines) {
  const auto start = Clock::now();
  try {
    const u64 calls = kScenarios.at(name)(engines);
    const std::chrono::duration<double> taken = Clock::now() - start;
    std::cout << name << " passed: " << calls << " calls in " << taken.count() << " s" << std::endl;
    return true;
  } catch (const std::exception& error) {
    std::cout << name << " FAILED: " << error.what() << std::endl;
    return false;
  }
}

}  // namespace
}  // namespace jax_overlap::streams

int main(int count, char** words) {
  using namespace jax_overlap::streams;
  const std::vector<std::string> names(words + std::min(count, 2), words + count);
  const auto known = [](const std::string& name) { return kScenarios.contains(name); };
  if (names.empty() || !kChoices.contains(words[1]) || !std::ranges::all_of(names, known)) {
    std::cerr << "usage: streams_rig fused|pipelined|alternating SCENARIO..., each one of";
    for (const auto& scenario : kScenarios) std::cerr << " " << scenario.first;
    std::cerr << "\n";
    return 2;
  }
  // Streams that share a hardware queue would run one after the other.
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 1);
  bool passed = true;
  for (const std::string& name : names) passed &= passes(name, kChoices.at(words[1]));
  return passed ? 0 : 1;
}
