#include "tests/gpu/native/experts.h"

#include <algorithm>
#include <climits>
#include <cmath>
#include <iostream>
#include <numeric>
#include <stdexcept>

#include "tests/gpu/native/cases.h"
#include "tests/gpu/native/ranks.h"

namespace jax_overlap::streams {
namespace {

using namespace cases;

// One rank's call. Each array is an allocation of its own, so a stray access leaves it.
class Placed {
 public:
  Placed(const GroupedCase& drawn, int rank) : drawn_(drawn), own_(drawn.ranks[rank]) {
    const auto upload = [&](const void* from, u64 bytes) {
      void* array = filled(bytes, 0);
      check_cuda(cudaMemcpy(array, from, bytes, cudaMemcpyDefault), "filling an input");
      return array;
    };
    const auto spoiled = [&](u64 bytes) { return filled(bytes, kNanByte); };
    operands_ = own_.place(drawn.problem, upload, spoiled);
    if (const u64 bytes = kFusedEngine.needs(drawn.problem, {}).scratch_bytes)
      operands_.scratch = spoiled(bytes);
    trace_ = reinterpret_cast<TraceEvent*>(filled(sizeof(TraceEvent), 0));
    operands_.position = reinterpret_cast<int*>(filled(sizeof(int), 0));
  }

  std::byte* filled(u64 bytes, int byte) {
    void* array = memory_.emplace_back(rig::allocate(bytes, /*on_host=*/false)).get();
    check_cuda(cudaMemset(array, byte, bytes), "filling an array");
    return static_cast<std::byte*>(array);
  }

  void enqueue(Endpoint& endpoint, cudaStream_t stream) const {
    const Launch launch{drawn_.problem, operands_, drawn_.tuning, {trace_}};
    endpoint.launcher(kFusedEngine).enqueue(endpoint.member(), launch, stream);
  }

  Values result() const {
    Bytes bytes(2 * own_.expected.size());
    check_cuda(cudaMemcpy(bytes.data(), operands_.out[0], bytes.size(), cudaMemcpyDefault),
               "reading");
    return widen(drawn_.problem.x.dtype, bytes);
  }

  void check() const {
    u64 pulled = 0;
    check_cuda(cudaMemcpy(&pulled, trace_, sizeof(pulled), cudaMemcpyDefault), "reading");
    const std::string wrong = first_difference(result(), own_.expected, drawn_.problem.n[0]);
    require(wrong.empty(), wrong);
    require(pulled == own_.pulled_bytes, "pulled " + std::to_string(pulled) + " bytes");
  }

  void require(bool holds, const std::string& otherwise) const {
    if (!holds) throw std::runtime_error(drawn_.describe() + otherwise);
  }

 private:
  const GroupedCase& drawn_;
  const GroupedRank& own_;
  std::vector<rig::Memory> memory_;
  Operands operands_;
  TraceEvent* trace_;
};

// Makes a dispatch one of training's two, on a weight of zeros.
void add_activation(GroupedCase& drawn, bool derives) {
  Problem& p = drawn.problem;
  p.n[0] = ceil_div<std::int64_t>(p.n[0], 16) * 16;
  p.w.layout = derives ? Layout::kColumnMajor : Layout::kRowMajor;
  p.epilogue = derives ? Epilogue{.derivative = Activation::kSilu,
                                  .gating = Gating::kJoined,
                                  .restores = true,
                                  .weighs = true}
                       : Epilogue{.activation = Activation::kSilu, .gated = true, .keeps = true};
  if (const std::string refusal = kFusedEngine.refusal(p); !refusal.empty()) {
    throw std::runtime_error(drawn.describe() + refusal);
  }
  for (GroupedRank& rank : drawn.ranks) {
    rank.w = Bytes(p.weight_rows(0) * p.n[0] * p.w.bytes());
    rank.preactivation = Bytes(p.preactivation_bytes());
    rank.gates = Values(p.rows, 1);
    rank.expected = Values(std::reduce(rank.sizes.begin(), rank.sizes.end()) * p.output_columns(0));
  }
}

}  // namespace

u64 experts() {
  constexpr int kCalls = 40;
  u64 calls = 0;
  for (int count : {2, 3, 4, 8}) {
    Dice dice(count);
    std::vector<GroupedCase> program;
    for (int call = 0; call < kCalls; ++call) {
      const Kind kind = grouped_kind(call < 4 ? call : dice.between(0, 3));
      const bool exact = kind != Kind::kCombine || dice.one_in(2);
      program.push_back(draw_grouped(dice, kind, count, call % 5 == 4 ? 1000 : 560, exact));
    }
    // Few clusters take many tiles each, and fall behind one another.
    for (int clusters : {0, 2}) {
      std::vector<Placed> placed;
      for (int i = 0; i < kCalls * count; ++i) placed.emplace_back(program[i / count], i % count);
      RanksOptions options{count, clusters, (u64{1} << 32) - 8};
      for (int rank = 0; rank < count; ++rank) options.streams.push_back(make_stream());
      Ranks ranks(options);
      for (int i = 0; i < kCalls * count; ++i) {
        placed[i].enqueue(ranks.endpoint(i % count), options.streams[i % count].get());
      }
      if (const std::string complaints = ranks.complaints(0); !complaints.empty()) {
        throw std::runtime_error(complaints);
      }
      for (const Placed& each : placed) each.check();
      calls += kCalls;
    }
  }
  return calls;
}

u64 experts_on_mirror() {
  constexpr int kRanks = 4, kPlainCalls = 8, kGoodCalls = kPlainCalls + 6, kBadCalls = 4;
  Dice dice(1);
  for (int call = 0; call < kGoodCalls + kBadCalls; ++call) {
    const bool bad = call >= kGoodCalls, trains = !bad && call >= kPlainCalls;
    const Kind kind = trains ? Kind::kDispatch : grouped_kind(call % (bad ? 2 : 4));
    GroupedCase drawn = draw_grouped(dice, kind, kRanks, 320);
    if (trains) add_activation(drawn, call % 2 == 1);
    const FaultKind fault = call % 4 < 2 ? FaultKind::kBadRows : FaultKind::kBadSizes;
    if (GroupedRank& own = drawn.ranks[0]; bad) {
      own.sizes.assign(own.sizes.size(), 0);
      own.sizes[0] = fault == FaultKind::kBadRows ? drawn.problem.rows : INT_MAX;
      own.rows[0] = INT_MAX;
    }
    std::cout << drawn.describe() << std::endl;
    Placed placed(drawn, 0);
    const u64 bytes = std::max<u64>(kFusedEngine.needs(drawn.problem, {}).workspace_bytes, 1024);
    const auto endpoint =
        mirrored_endpoint(kRanks, bytes, [&](u64 size) { return placed.filled(size, 0); });
    placed.enqueue(*endpoint, nullptr);
    check_cuda(cudaDeviceSynchronize(), "running " + drawn.describe());
    const auto found = endpoint->fault();
    placed.require(bad ? found && found->kind == fault : !found, "the wrong fault");
    const auto as_expected = [&](float value) { return std::isnan(value) == bad; };
    placed.require(std::ranges::all_of(placed.result(), as_expected), "NaN is out of place");
    placed.require(endpoint->guards_intact(), "writes beside the peer memory");
    endpoint->close();
  }
  return kGoodCalls + kBadCalls;
}

}  // namespace jax_overlap::streams
