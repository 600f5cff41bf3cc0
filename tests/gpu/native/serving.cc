#include "tests/gpu/native/serving.h"

#include <algorithm>
#include <cmath>
#include <iostream>
#include <stdexcept>

#include "tests/gpu/native/ranks.h"
#include "tests/gpu/native/serving_cases.h"

namespace jax_overlap::streams {
namespace {

using namespace cases;

void require_none(const std::string& complaints) {
  if (!complaints.empty()) throw std::runtime_error(complaints);
}

// One rank's call. Each array is an allocation of its own, so a stray access leaves it.
class Placed {
 public:
  Placed(const ServingCase& drawn, int rank) : drawn_(drawn), rank_(rank) {
    arrays_ = drawn.place(
        rank, [&](const void* from, u64 bytes) { return copy_of(from, bytes); },
        [&](u64 bytes) { return filled(bytes, kNanByte); });
    arrays_.operands.position = reinterpret_cast<int*>(filled(sizeof(int), 0));
  }

  std::byte* filled(u64 bytes, int byte) {
    void* array = memory_.emplace_back(rig::allocate(bytes, /*on_host=*/false)).get();
    check_cuda(cudaMemset(array, byte, bytes), "filling an array");
    return static_cast<std::byte*>(array);
  }

  void enqueue(Endpoint& endpoint, cudaStream_t stream, u64 identity = 0) const {
    const Launch launch{drawn_.problem, arrays_.operands, drawn_.tuning, {}, {}, identity};
    endpoint.launcher(kFusedEngine).enqueue(endpoint.member(), launch, stream);
  }

  std::vector<Bytes> results() const {
    std::vector<Bytes> all;
    for (auto [array, bytes] : arrays_.results) {
      check_cuda(cudaMemcpy(all.emplace_back(bytes).data(), array, bytes, cudaMemcpyDefault),
                 "reading");
    }
    return all;
  }

  void check() const {
    for (int index = 0; const Bytes& each : results())
      require_none(drawn_.complaint(rank_, index++, each));
  }

  void require_nan(bool everywhere) const {
    const auto as_expected = [=](float value) { return std::isnan(value) == everywhere; };
    for (const Bytes& each : results()) {
      if (std::ranges::all_of(widen(drawn_.problem.x.dtype, each), as_expected)) continue;
      require_none(drawn_.describe() + "NaN is out of place");
    }
  }

  // Keeps the results as they are now.
  Repeat repeat(u32 skew_ns, Verdict* verdict) {
    Repeat repeat{.rank = rank_, .skew_ns = skew_ns, .verdict = verdict};
    for (auto* next = repeat.results; auto [array, bytes] : arrays_.results) {
      *next++ = {static_cast<u32*>(array), static_cast<u32*>(copy_of(array, bytes)), bytes / 4};
    }
    return repeat;
  }

 private:
  void* copy_of(const void* from, u64 bytes) {
    void* array = filled(bytes, 0);
    check_cuda(cudaMemcpy(array, from, bytes, cudaMemcpyDefault), "copying an array");
    return array;
  }

  const ServingCase& drawn_;
  const int rank_;
  std::vector<rig::Memory> memory_;
  ServingArrays arrays_;
};

}  // namespace

u64 serving_calls(int count, int scale, int replays) {
  constexpr int kCalls = 40, kReplaysInFlight = 8;
  Dice dice(count + scale);
  std::vector<ServingCase> program;
  while (program.size() < kCalls) {
    ServingCase& drawn = program.emplace_back(draw_serving(dice, count, scale));
    if (!drawn.problem.epilogue.follows_sum() && !dice.one_in(3)) drawn.tuning = {.lines = -1};
  }
  std::vector<Placed> placed;
  for (int i = 0; i < kCalls * count; ++i) placed.emplace_back(program[i / count], i % count);
  Ranks ranks({count, 0, (u64{1} << 32) - kCalls * replays / 2});
  for (int i = 0; i < kCalls * count; ++i)
    placed[i].enqueue(ranks.endpoint(i % count), ranks.stream(i % count));
  require_none(ranks.complaints(0));
  std::vector<Repeat> repeats;
  for (int i = 0; i < kCalls * count; ++i) {
    placed[i].check();
    repeats.push_back(placed[i].repeat(/*skew_ns=*/30000, ranks.verdict_at(i % count)));
  }
  check_cuda(cudaDeviceSynchronize(), "keeping the first results");
  const std::vector<Graph> graphs = ranks.capture([&](int rank) {
    for (int i = rank; i < kCalls * count; i += count) {
      placed[i].enqueue(ranks.endpoint(rank), ranks.stream(rank));
      after_repeat(repeats[i], ranks.stream(rank));
    }
  });
  for (int replay = 1; replay <= replays; ++replay) {
    ranks.enqueue(graphs);
    if (replay % kReplaysInFlight == 0) ranks.wait();
  }
  require_none(ranks.complaints(kCalls * replays));
  return kCalls * replays;
}

u64 serving_faults() {
  constexpr int kRanks = 3, kCulprit = 2, kCalls = 12;
  Dice dice(1);
  for (int call = 0; call < kCalls; ++call) {
    const FaultKind kind = call % 2 == 0 ? FaultKind::kAbsent : FaultKind::kMismatch;
    const ServingCase drawn = draw_serving(dice, kRanks, 320);
    std::vector<Placed> placed;
    for (int rank = 0; rank < kRanks; ++rank) placed.emplace_back(drawn, rank);
    Ranks ranks({.ranks = kRanks, .timeout_s = 0.05});
    for (int rank = 0; rank < kRanks - (kind == FaultKind::kAbsent); ++rank) {
      placed[rank].enqueue(ranks.endpoint(rank), ranks.stream(rank),
                           rank == kCulprit ? ~u64{0} : 0);
    }
    ranks.wait();
    for (int rank = 0; rank < kCulprit; ++rank) {
      placed[rank].require_nan(true);
      const auto fault = ranks.endpoint(rank).fault();
      if (fault && fault->kind == kind && (fault->peer == kCulprit || fault->rank == kCulprit))
        continue;
      require_none(drawn.describe() + "the wrong fault: " + ranks.complaints(0));
    }
  }
  return kCalls;
}

u64 serving_on_mirror() {
  constexpr int kRanks = 4, kCalls = 16;
  Dice dice(2);
  for (int call = 0; call < kCalls; ++call) {
    const ServingCase drawn = draw_serving(dice, kRanks, 320);
    std::cout << drawn.describe() << std::endl;
    Placed placed(drawn, 0);
    const auto endpoint =
        mirrored_endpoint(kRanks, 1024, [&](u64 size) { return placed.filled(size, 0); });
    placed.enqueue(*endpoint, nullptr);
    check_cuda(cudaDeviceSynchronize(), "running " + drawn.describe());
    if (endpoint->fault() || !endpoint->guards_intact()) require_none(drawn.describe() + "failed");
    placed.require_nan(false);
    endpoint->close();
  }
  return kCalls;
}

}  // namespace jax_overlap::streams
