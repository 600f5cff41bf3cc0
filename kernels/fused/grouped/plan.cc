#include "kernels/fused/grouped/plan.h"

#include <algorithm>
#include <bit>

namespace jax_overlap::grouped {
namespace {

using std::int64_t;

constexpr int64_t kMaxQueue = int64_t{1} << 29;

// Whether every ticket fits 31 bits, and every flag and counter its array.
bool has_enough_counters(const GroupedProblem& problem) {
  const Plan plan = outline(problem);
  const int64_t blocks = is_local(plan.kind) ? problem.experts * ceil_div(plan.k, kBlockRows)
                                             : problem.experts + plan.rows / kBlockRows;
  return blocks <= kMaxQueue / plan.columns && problem.experts * plan.k <= kMaxQueue &&
         (is_local(plan.kind) || (int64_t{plan.chunks} * plan.slices <= kFlagsPerPeer &&
                                  kTilesDone + plan.slices <= kRowCounters));
}

// Every band reads x again, and nothing hides the last band's exchange.
int combine_band(const Plan& plan) {
  constexpr int kWantedBands = 4, kNarrowest = 2, kWidest = 8;
  return std::clamp(plan.columns / kWantedBands, kNarrowest, kWidest) / 2 * 2;
}

// A dispatch is bound by the link at first. A combine's movers also sum the rank's own rows, each
// of which takes about as long as pulling a token.
int count_pullers(const Plan& plan, const Target& target) {
  if (plan.kind == Grouped::kDispatch) return target.costs->most_movers;
  const int blocks = target.clusters * kClusterBlocks;
  const double share = plan.all_tokens / (double(plan.all_tokens) + plan.rows);
  return std::min(blocks, std::max(int(share * blocks * kMoverWarps), target.costs->fewest_movers));
}

}  // namespace

std::string check_limits(const GroupedProblem& problem) {
  const std::string engine = "the grouped kernel";
  const Format format{problem.dtype, Layout::kRowMajor};
  if (format.bytes() != kElementBytes) {
    return engine + " does not take " + std::string(name_of(problem.dtype)) + "; cast to bfloat16";
  }
  for (const std::string& reason :
       {check_ranks(engine, problem.ranks),
        check_extent(engine, "the number of tokens", problem.all_tokens()),
        check_extent(engine, "the number of rows", problem.rows),
        check_extent(engine, "the number of experts", problem.experts),
        check_width(engine, "the contracted size K", problem.k, {format}),
        check_width(engine, "the output size N", problem.n, {format})}) {
    if (!reason.empty()) return reason;
  }
  if (has_enough_counters(problem)) return {};
  return engine +
         " has too few flags or tickets for a call of this size; split the tokens or the "
         "experts over calls";
}

Plan outline(const GroupedProblem& problem) {
  Plan plan{.kind = problem.grouped,
            .ranks = problem.ranks,
            .tokens = Divisor::of(int(problem.tokens)),
            .all_tokens = int(problem.all_tokens()),
            .rows = int(problem.rows),
            .experts = int(problem.experts),
            .n = int(problem.n),
            .k = int(problem.k)};
  plan.signature =
      hash_call({}, {int(plan.kind), int(problem.dtype), problem.transposed, plan.ranks,
                     plan.all_tokens, plan.rows, plan.experts, plan.n, plan.k});
  plan.columns = plan.band_columns = ceil_div(plan.n, kTileColumns);
  plan.chunks = ceil_div(plan.tokens.value, kChunk);
  GroupedOperands arrays{};
  for_each_result(problem, arrays, [&](void*& array, u64 bytes) {
    if (&array == &arrays.out) plan.out_bytes = bytes;
  });

  // index.cuh lays out the words of the scratch.
  if (plan.kind == Grouped::kDispatch) {
    plan.row_bytes = plan.k * kElementBytes;
    plan.slice_bytes = ceil_div(plan.row_bytes, kMostSlices * kRunBytes) * kRunBytes;
    plan.slices = ceil_div(plan.row_bytes, plan.slice_bytes);
    plan.zeroed_words = plan.all_tokens + ceil_div(plan.rows, kChunk);
    plan.scratch_bytes = plan.zeroed_words * sizeof(u32);
    plan.workspace_bytes = problem.bytes(problem.tokens, plan.k);
  } else if (plan.kind == Grouped::kCombine) {
    constexpr u64 kAlignment = 1024;
    plan.row_bytes = plan.n * kElementBytes;
    plan.slice_bytes = kRunBytes;
    plan.slices = ceil_div(plan.row_bytes, kRunBytes);
    plan.slot_shift = std::bit_width(unsigned(plan.ranks - 1));
    plan.zeroed_words = plan.all_tokens;
    const u64 index_bytes = 2 * (plan.all_tokens + plan.rows) * sizeof(u32);
    plan.products_at = ceil_div(index_bytes, kAlignment) * kAlignment;
    plan.scratch_bytes = plan.products_at + problem.bytes(plan.rows, plan.n);
    plan.workspace_bytes = problem.bytes(plan.all_tokens, plan.n) +
                           u64(plan.slices) * plan.ranks * plan.chunks * sizeof(u32);
  }
  return plan;
}

Plan make_plan(const GroupedProblem& problem, const Tuning& tuning, const Target& target) {
  constexpr int kBandBlocks = 8, kMostBandBlocks = 64;
  const auto unless_tuned = [](int knob, int own) { return knob > 0 ? knob : own; };
  Plan plan = outline(problem);
  plan.band_pairs =
      ceil_div(std::min(unless_tuned(tuning.group_rows, kBandBlocks), kMostBandBlocks), 2);
  if (plan.kind == Grouped::kCombine) {
    plan.band_columns =
        std::min(unless_tuned(tuning.tail_columns, combine_band(plan)), plan.columns);
  }
  // The rows of one wave of tiles, so that all of them start on the first slice.
  const int wave_pairs = std::max(plan.band_pairs, ceil_div(target.clusters, plan.columns));
  plan.pull_band = wave_pairs * kClusterBlocks * kBlockRows / kChunk;
  plan.pullers = unless_tuned(tuning.movers, count_pullers(plan, target));
  return plan;
}

}  // namespace jax_overlap::grouped
