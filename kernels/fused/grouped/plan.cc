#include "kernels/fused/grouped/plan.h"

#include <algorithm>
#include <bit>

namespace jax_overlap::grouped {
namespace {

// Every band reads x again, and nothing hides the last band's exchange.
int combine_band(const Plan& plan) {
  constexpr int kWantedBands = 4, kNarrowest = 2, kWidest = 8;
  return std::clamp(plan.columns / kWantedBands, kNarrowest, kWidest) / 2 * 2;
}

// A combine's movers sum the rank's own rows, and pull about one sum for each of all ranks' tokens.
// This counts their work in those pulls, whose loads also wait for the link.
double movers_work(const Plan& plan) {
  constexpr double kRowWork = 0.65;
  return plan.all_tokens + kRowWork * plan.rows;
}

// The most that the movers need to keep pace with the tiles. What they leave until the last tile
// crosses the link afterwards.
int count_spare_clusters(const Plan& plan, const Target& target) {
  constexpr double kMargin = 1.15;
  const Costs& costs = *target.costs;
  const bool fp8 = plan.scale_columns > 0;  // Its movers have half as many bytes in flight.
  const double moving = movers_work(plan) * kRunBytes / costs.mover_bytes_per_cycle * (1 + fp8);
  const double blocks = double(plan.rows) / kBlockRows + std::min(plan.experts, plan.rows) / 2.0;
  const double step = costs.multiplying_step(kMaxTileStrips, false);
  const double multiplying = blocks * kRunTiles * ceil_div(plan.k, kStepDepth) * step;
  const auto keep_behind = [&](int spare) {
    const double movers = target.clusters * kMoverWarps + spare * costs.spare_movers;
    return kMargin * moving / movers >= multiplying / (target.clusters - spare);
  };
  int spare = 0;
  while (spare < target.clusters / 6 && keep_behind(spare + 1)) ++spare;
  return spare;
}

// A dispatch is bound by the link at first.
int count_pullers(const Plan& plan, const Target& target) {
  if (plan.kind == Kind::kDispatch) return target.costs->most_movers;
  const int ctas = target.clusters * kClusterCtas;
  const int wanted = int(plan.pulling_share * ctas * kMoverWarps);
  return std::min(ctas, std::max(wanted, target.costs->fewest_movers));
}

}  // namespace

Plan outline(const Problem& problem) {
  Plan plan{.kind = problem.kind,
            .epilogue = problem.epilogue,
            .ranks = problem.ranks,
            .tokens = Divisor::of(std::max(int(problem.tokens), 1)),
            .all_tokens = int(problem.all_tokens()),
            .rows = int(problem.rows),
            .experts = int(problem.experts),
            .n = int(problem.n[0]),
            .k = int(problem.k[0] * problem.x.bytes() / kElementBytes),
            .out_columns = int(problem.output_columns(0))};
  const auto bytes = [](u64 rows, u64 columns) { return rows * columns * kElementBytes; };
  plan.signature = hash_call(problem, {});
  plan.columns = plan.band_columns = ceil_div(plan.n, kTileColumns);
  plan.chunks = ceil_div(plan.tokens.value, kChunk);
  plan.scale_columns = int(problem.scale_columns());

  // index.cuh lays out the words of the scratch.
  if (plan.kind == Kind::kDispatch) {
    plan.row_bytes = plan.k * kElementBytes;
    const int leading = plan.scale_columns > 0 ? kScaleSlices : 0;
    plan.slice_bytes = ceil_div(plan.row_bytes, (kMostSlices - leading) * kRunBytes) * kRunBytes;
    plan.slices = leading + ceil_div(plan.row_bytes, plan.slice_bytes);
    plan.zeroed_words = plan.all_tokens + ceil_div(plan.rows, kPulledRows);
    plan.scales_at = plan.zeroed_words * sizeof(u32);
    plan.scratch_bytes = plan.scales_at + u64(plan.rows) * plan.scale_columns * sizeof(float);
    plan.workspace_bytes =
        bytes(problem.tokens, plan.k) + problem.tokens * plan.scale_vectors() * kVectorBytes;
  } else if (plan.kind == Kind::kCombine) {
    constexpr u64 kAlignment = 1024;
    plan.row_bytes = plan.n * kElementBytes;
    plan.slice_bytes = kRunBytes;
    plan.slices = ceil_div(plan.row_bytes, kRunBytes);
    plan.slot_shift = std::bit_width(unsigned(plan.ranks - 1));
    plan.zeroed_words = plan.all_tokens;
    const u64 index_bytes = 2 * (plan.all_tokens + plan.rows) * sizeof(u32);
    plan.products_at = ceil_div(index_bytes, kAlignment) * kAlignment;
    plan.scratch_bytes = plan.products_at + bytes(plan.rows, plan.n);
    plan.workspace_bytes =
        bytes(plan.all_tokens, plan.n) + u64(plan.slices) * plan.ranks * plan.chunks * sizeof(u32);
  }
  return plan;
}

Plan make_plan(const Problem& problem, const Tuning& tuning, const Target& target) {
  constexpr int kBandBlocks = 8, kMostBandBlocks = 64;
  const auto unless_tuned = [](int knob, int own) { return knob > 0 ? knob : own; };
  Plan plan = outline(problem);
  plan.band_pairs =
      ceil_div(std::min(unless_tuned(tuning.group_rows, kBandBlocks), kMostBandBlocks), 2);
  if (plan.kind == Kind::kCombine) {
    plan.band_columns =
        std::min(unless_tuned(tuning.tail_columns, combine_band(plan)), plan.columns);
    plan.pulling_share = float(plan.all_tokens / movers_work(plan));
    plan.spare_clusters = tuning.spare_clusters == 0
                              ? count_spare_clusters(plan, target)
                              : std::clamp(tuning.spare_clusters, 0, target.clusters - 1);
  }
  // The rows of one wave of tiles, so that all of them start on the first slice.
  const int wave_pairs = std::max(plan.band_pairs, ceil_div(target.clusters, plan.columns));
  plan.pull_band = wave_pairs * kClusterCtas * kBlockRows / kPulledRows;
  plan.pullers = unless_tuned(tuning.movers, count_pullers(plan, target));
  return plan;
}

}  // namespace jax_overlap::grouped
