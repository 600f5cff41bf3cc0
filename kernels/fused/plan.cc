#include "kernels/fused/plan.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <numeric>
#include <vector>

#include "kernels/fused/limits.h"
#include "kernels/protocol/group.h"

namespace jax_overlap {
int g_lab[8];  // LAB
namespace {

// Among how many ranks the rows are dealt.
int owners(const Plan& plan) { return plan.deals_rows ? plan.ranks : 1; }

// The aligned units that lie wholly inside a range of `length`, at any multiple of that length.
int whole_units(int length, int unit) {
  return (length % unit == 0 ? length : std::max(0, length - unit + 1)) / unit;
}

void measure_rows(const Problem& problem, Plan& plan) {
  plan.total_rows = int(problem.gemm_rows());
  plan.output_rows = int(problem.output_rows());
  plan.deals_rows = !plan.hidden && plan.route != Route::kOneHop;
  int segment = int(problem.rows);
  if (problem.all_reduces() && plan.deals_rows) segment = ceil_div(segment, plan.ranks);
  plan.segment = Divisor::of(segment);
  plan.owned_rows = int(problem.outer) * segment;
  plan.dealt_rows = plan.owned_rows * owners(plan);
  plan.blocks = ceil_div(plan.dealt_rows, kBlockRows);
  plan.on_grid = plan.deals_rows && segment % kBlockRows == 0;
  plan.chunks = ceil_div(plan.owned_rows, kBlockRows);
  plan.shard_blocks = Divisor::of(plan.chunks);
  plan.striped = plan.deals_rows && !plan.pushes() && (plan.on_grid || segment == plan.owned_rows);
  // A chunk that straddles blocks ends a band late, so a few more rows to multiply are the lesser loss.
  if (plan.striped && !plan.gathers() && 10 * plan.chunks * plan.ranks <= 11 * plan.blocks) {
    plan.padding = plan.chunks * kBlockRows - plan.owned_rows;
    plan.blocks = plan.chunks * plan.ranks;
    plan.on_grid = true;
  }
  if (plan.gathers() && plan.deals_rows) {
    plan.own_blocks = plan.on_grid ? plan.chunks : whole_units(segment, kBlockRows);
  }
}

void measure_columns(const Problem& problem, Plan& plan) {
  plan.outputs = problem.outputs();
  plan.depth_parts = problem.inputs();
  plan.strips = int(all_strips(problem));
  for (int i = 0, strips = 0; i < plan.outputs; ++i) {
    plan.columns[i] = int(problem.output_columns(i));
    plan.strip_end[i] = strips += ceil_div(plan.columns[i], kStripColumns);
  }
  for (int i = 0; i < plan.depth_parts; ++i) {
    plan.steps += plan.part_steps[i] = ceil_div(int(problem.k[i]) * problem.x.bytes(), kStepBytes);
  }
  if (!plan.gathers()) {
    plan.own_strips = int(own_strips(problem));
    plan.row_bytes = plan.columns[0] * problem.out.bytes();
    return;
  }
  const int shard_row_bytes = int(problem.input_columns(0)) * problem.x.bytes();
  plan.row_bytes = int(problem.exchanged_row_bytes());
  plan.slices = ceil_div(plan.row_bytes, kSliceBytes);
  plan.own_slices = plan.hidden ? whole_units(shard_row_bytes, kSliceBytes) : 0;
  plan.shard_row_bytes = Divisor::of(shard_row_bytes);
  plan.shard_slices = ceil_div(shard_row_bytes, kSliceBytes);
  plan.keeps_gathered = !problem.drops_gathered;
}

// Splits K while SMs are idle. Every range travels on its own, so all must fit the route.
void split_depth(const Problem& problem, const Tuning& tuning, int clusters, Plan& plan) {
  constexpr int kFewestSteps = 8;
  plan.splits = 1;
  if (!plan.pushes() || plan.blocks > 1 || plan.depth_parts > 1) return;
  for (int splits = 2; splits * plan.ranks <= kMaxRanks; ++splits) {
    const bool wanted = tuning.splits > 0 ? splits <= tuning.splits
                                          : plan.steps / splits >= kFewestSteps &&
                                                splits * plan.strips <= clusters * kClusterBlocks;
    if (wanted && plan.steps % splits == 0 && route_of(problem, tuning, splits) == plan.route) {
      plan.splits = splits;
    }
  }
  plan.blocks = plan.splits;
  plan.steps = plan.part_steps[0] /= plan.splits;
}

// ---- Tiles ----

int blocks_per_pair(const Plan& plan) { return plan.side_by_side ? 1 : kClusterBlocks; }
int tiles_across(const Plan& plan) { return plan.side_by_side ? kClusterBlocks : 1; }

// A pair's time in SM cycles: a step is bound by the tensor cores or by its bytes from L2.
double tile_cost(const Plan& plan, const Costs& costs, int strips) {
  const double row_bytes = std::min(plan.total_rows, kBlockRows) * kStepBytes;
  const double weight_bytes = strips * kStripColumns * kStepBytes;
  const double bytes = plan.side_by_side ? row_bytes / kClusterBlocks + weight_bytes
                                         : row_bytes + weight_bytes / kClusterBlocks;
  const double rate = plan.side_by_side && !plan.gathers() ? costs.abreast_bytes_per_cycle : costs.l2_bytes_per_cycle;
  const double step = std::max({strips * costs.cycles_per_strip + costs.cycles_per_step[plan.side_by_side],
                                bytes / rate, costs.shortest_step + strips});
  return plan.steps * step + costs.cycles_per_tile;
}

// The first band is the rank's own rows, and no later band outgrows what the link delivers in the
// meantime. The last is `waves` waves. Only one can follow the last slices as they arrive, and more
// leave room for narrow tiles.
Sweep gather_bands(const Plan& plan, const Tuning& tuning, const Target& target, int rows,
                   int columns, int waves) {
  const int per_row = blocks_per_pair(plan), band_blocks = target.costs->band_blocks;
  const int wave = std::max(target.clusters / columns, band_blocks / 4 / per_row);
  int lead = std::max(std::min(plan.own_blocks, band_blocks) / per_row, wave);
  if (plan.own_blocks > 0 && 8 * (plan.own_blocks / per_row) * columns < 7 * target.clusters) {
    // Much of the first wave waits for rows anyway, and a taller band reads the weight less often.
    const double delivered = target.costs->link_bytes_per_cycle *
                             tile_cost(plan, *target.costs, plan.tile_strips) / kBlockRows / plan.row_bytes;
    lead = std::max(lead, std::min(plan.own_blocks + int(0.75 * delivered), band_blocks) / per_row);
  }
  int band = std::max(std::min(2 * lead, band_blocks / per_row), wave);
  if (tuning.lead_rows > 0) lead = ceil_div(tuning.lead_rows, per_row);
  if (tuning.group_rows > 0) band = ceil_div(tuning.group_rows, per_row);
  if (rows <= lead || rows * per_row <= band_blocks / 2) return Sweep::of(0, 0, 1, rows, columns);
  int last = std::min(waves * wave, rows - lead);
  if (g_lab[6]) last = std::min(g_lab[6], rows - lead);  // LAB
  return Sweep::of(lead, rows - lead - last, band, last, columns);
}

// A band holds whole rounds of the owners, so it finishes whole chunks.
Sweep reduction_bands(const Plan& plan, const Tuning& tuning, const Target& target, int rows,
                      int columns) {
  const int round = std::lcm(owners(plan), blocks_per_pair(plan));
  const int wanted = tuning.group_rows > 0 ? tuning.group_rows : target.costs->band_blocks;
  const int band = std::max(1, (wanted + round / 2) / round) * round / blocks_per_pair(plan);
  const int middle = plan.pushes() ? 0 : std::max(0, (rows + band / 2) / band - 1) * band;
  return Sweep::of(0, middle, band, rows - middle, columns);
}

double gemm_cycles(const Plan& plan, const Target& target) {
  return tile_cost(plan, *target.costs, plan.tile_strips) * plan.tile_sweep.rows() *
         plan.tile_sweep.columns / target.clusters;
}

// Through a rank's movers.
double moved_bytes(const Plan& plan) {
  const double rows = plan.total_rows;
  if (plan.gathers()) return rows * plan.row_bytes;
  const int passes = plan.collective == Collective::kAllReduce ? 2 : 1;
  return passes * rows * (plan.strips << plan.wide) * kPanelRowBytes;
}

double link_cycles(const Plan& plan, const Costs& costs) {
  return moved_bytes(plan) * (plan.ranks - 1) / plan.ranks / costs.link_bytes_per_cycle;
}

// Where a gather waits for the link, the last band's later waves start after the last byte.
double gather_time(const Plan& plan, const Target& target, double gemm) {
  const Sweep& sweep = plan.tile_sweep;
  const int last_pairs = plan.tile_pairs - (sweep.lead + sweep.middle) * sweep.columns;
  const int later_waves = ceil_div(last_pairs, target.clusters) - 1;
  const Costs& costs = *target.costs;
  const double ending = later_waves * tile_cost(plan, costs, plan.tail_strips);
  return std::max(gemm, link_cycles(plan, costs) + ending + gemm / 8);  // That share breaks ties.
}

// A reduction's link starts after the first wave, and carries the last once the tiles have ended.
// Over many waves the clusters drift apart, and much of the last has left by then.
double reduction_time(const Plan& plan, const Target& target, double gemm) {
  const Costs& costs = *target.costs;
  const double link = link_cycles(plan, costs);
  const double first = tile_cost(plan, costs, plan.tile_strips) +
                       plan.tile_strips * costs.delivery_cycles_per_strip;
  const double waves = std::max(1.0, double(plan.blocks) * plan.strips / (plan.tile_strips * target.clusters * kClusterBlocks));
  const double last = link / waves + plan.tile_strips * costs.delivery_cycles_per_strip;
  const double exposed = std::min(1.0, link / gemm + 1 / waves);
  return std::max(gemm + exposed * exposed * last, first + link) + gemm / 16;
}

// Clusters that fall free at one time.
struct Shift {
  double time;
  int clusters;
};

// Each pair goes to the first free cluster.
void deal(std::vector<Shift>& shifts, int pairs, double cost) {
  while (pairs > 0) {
    const auto first = std::ranges::min_element(shifts, {}, &Shift::time);
    const Shift busy{first->time + cost, std::min(pairs, first->clusters)};
    pairs -= busy.clusters;
    if ((first->clusters -= busy.clusters) == 0) shifts.erase(first);
    shifts.push_back(busy);
  }
}

// When the last pair ends. In a gather, the clusters that get none of the rank's own rows start late.
double finish_time(const Plan& plan, const Target& target, int wide, int narrow) {
  const Costs& costs = *target.costs;
  const Sweep& sweep = plan.tile_sweep;
  int early = target.clusters;
  if (plan.gathers() && !plan.hidden) {
    const int own_rows = std::min(plan.own_blocks / blocks_per_pair(plan), sweep.first_band());
    early = std::min(early, own_rows * std::min(sweep.columns, ceil_div(early, sweep.first_band())));
  }
  // Whole waves but the last two leave the clusters as far apart as they were.
  const int waves = std::max(0, wide / target.clusters - 2);
  const double wide_cost = tile_cost(plan, costs, plan.tile_strips), start = waves * wide_cost;
  std::vector<Shift> shifts{{start, early}, {start + costs.first_pull_cycles, target.clusters - early}};
  std::erase_if(shifts, [](const Shift& shift) { return shift.clusters == 0; });
  deal(shifts, wide - waves * target.clusters, wide_cost);
  deal(shifts, narrow, tile_cost(plan, costs, plan.tail_strips));
  return std::ranges::max(shifts, {}, &Shift::time).time;
}

// Narrows the last `replaced` tile columns of the last band. Returns the time that this predicts.
double set_tail(Plan& plan, int tail_strips, int replaced, const Target& target) {
  const Sweep& sweep = plan.tile_sweep;
  plan.tail_strips = tail_strips;
  plan.wide_columns = sweep.columns - replaced;
  const int rest = plan.strips - plan.wide_columns * plan.tile_strips * tiles_across(plan);
  const int narrow = ceil_div(std::max(rest, 0), tail_strips * tiles_across(plan)) * sweep.last;
  const int wide = sweep.rows() * sweep.columns - replaced * sweep.last;
  plan.tile_pairs = wide + narrow;
  return finish_time(plan, target, wide, narrow);
}

// Keeps the tiling that ends soonest. It is offered the plainest first, and a later one must be
// clearly better.
class TileChoice {
 public:
  TileChoice(const Tuning& tuning, const Target& target) : tuning_(tuning), target_(target) {}

  Plan choose(Plan trial) {
    const int pairing = trial.splits > 1 ? 1 : tuning_.pairing;  // Ranges of K share no weight.
    for (bool side_by_side : {false, true}) {
      if (pairing != 0 && side_by_side != (pairing > 0)) continue;
      trial.side_by_side = side_by_side;
      for (trial.tile_strips = kMaxTileStrips; trial.tile_strips > 0; --trial.tile_strips) {
        if (allowed(tuning_.tile_strips, trial.tile_strips)) try_bands(trial);
      }
    }
    return best_;
  }

 private:
  static bool allowed(int forced, int strips) {
    return forced <= 0 || std::min(forced, kMaxTileStrips) == strips;
  }

  void try_bands(Plan trial) {
    const int rows = ceil_div(trial.blocks, blocks_per_pair(trial));
    const int columns = ceil_div(trial.strips, trial.tile_strips * tiles_across(trial));
    const bool gathers = trial.gathers();
    for (int waves = 1; waves <= (gathers ? 3 : 1); ++waves) {
      trial.tile_sweep = gathers ? gather_bands(trial, tuning_, target_, rows, columns, waves)
                                 : reduction_bands(trial, tuning_, target_, rows, columns);
      try_tails(trial);
    }
  }

  void try_tails(Plan& trial) {
    const Sweep& sweep = trial.tile_sweep;
    if (tuning_.tail_columns > 0) {
      return consider(trial, std::clamp(tuning_.tail_strips, 1, trial.tile_strips),
                      std::min(tuning_.tail_columns, sweep.columns));
    }
    consider(trial, trial.tile_strips, 0);
    if (tuning_.tail_columns < 0) return;
    // Without a wide tile, the ring would have fewer stages than it could.
    const bool one_band = sweep.last == sweep.rows();
    const int most = std::min(sweep.columns - one_band, ceil_div(3 * target_.clusters, sweep.last));
    for (int tail = trial.tile_strips - 1; tail > 0; --tail) {
      if (!allowed(tuning_.tail_strips, tail)) continue;
      for (int replaced = 1; replaced <= most; ++replaced) consider(trial, tail, replaced);
    }
  }

  void consider(Plan& trial, int tail_strips, int replaced) {
    constexpr double kWorthwhile = 0.997;
    double time = set_tail(trial, tail_strips, replaced, target_);
    if (!trial.pushes()) time = (trial.gathers() ? gather_time : reduction_time)(trial, target_, time);
    if (time < best_time_ * kWorthwhile) {
      best_time_ = time;
      best_ = trial;
    }
  }

  const Tuning& tuning_;
  const Target target_;
  Plan best_{};
  double best_time_ = std::numeric_limits<double>::infinity();
};

// With one block of rows the weight bounds the call. A gather's first rows would wait behind it.
int prefetched_steps(const Plan& plan, const Target& target) {
  if (g_lab[3]) return std::min((std::max(0, g_lab[3]) << 20 << g_lab[4]) / (plan.columns[0] * kStepBytes * plan.splits), plan.part_steps[0] - 1);  // LAB
  if (plan.gathers() || plan.hidden || plan.total_rows > kBlockRows) return 0;
  const std::int64_t step_bytes = std::int64_t{plan.columns[0]} * kStepBytes * plan.splits;
  return int(std::min<std::int64_t>(target.costs->prefetch_bytes / step_bytes, plan.part_steps[0] - 1));
}

// ---- Transfers ----

// Loads that queue for the link hold up the GEMM's own. So no more movers work than it takes to keep
// well ahead of the tiles, and never more than fill the link. Packets are left to the math warps,
// since polling for them would slow the GEMM.
int count_movers(const Plan& plan, const Tuning& tuning, const Target& target) {
  constexpr double kMargin = 1.8;
  const int blocks = target.clusters * kClusterBlocks;
  if (tuning.movers > 0) return std::min(tuning.movers, blocks * kMoverWarps);
  if (plan.pushes()) return 0;
  const Costs& costs = *target.costs;
  const double wanted =
      kMargin * moved_bytes(plan) / costs.mover_bytes_per_cycle / gemm_cycles(plan, target);
  return std::min(int(std::clamp<double>(wanted, costs.fewest_movers, costs.most_movers)),
                  blocks * kMoverWarps);
}

// Pulls follow the tiles' bands, slice by slice, without what tiles read from x.
// If the movers have only a few pieces each, smaller ones get the first slice there sooner.
void order_pulls(Plan& plan, const Target& target) {
  const int pieces = (plan.blocks - plan.own_blocks) * plan.slices * (kBlockRows / kGatherRows);
  const bool small = pieces <= 4 * target.clusters * kClusterBlocks;
  plan.piece_rows = small ? kGatherRows / 2 : kGatherRows;
  plan.pieces_per_chunk = Divisor::of(kBlockRows / plan.piece_rows);
  const Sweep& tiles = plan.tile_sweep;
  const int per_row = blocks_per_pair(plan), band = tiles.band * per_row;
  const int last_from = std::max((tiles.lead + tiles.middle) * per_row, plan.own_blocks);
  int lead_end = tiles.lead * per_row;
  if (lead_end < plan.own_blocks) lead_end += ceil_div(plan.own_blocks - lead_end, band) * band;
  lead_end = std::min(lead_end, last_from);
  const Sweep& pulls = plan.transfer_sweep =
      Sweep::of(lead_end - plan.own_blocks, last_from - lead_end, band, plan.blocks - last_from,
                plan.slices - plan.own_slices);
  plan.transfers = pulls.rows() * pulls.columns * plan.pieces_per_chunk.value;
}

// Staging goes in the order in which the peers pull. Off the block grid, a stripe starts up to two
// blocks before its owner's rows or one after, and without stripes a band holds rows from anywhere.
void order_stages(Plan& plan, const Tuning& tuning, const Target& target) {
  const Sweep& pulls = plan.transfer_sweep;
  const int pieces = plan.staged_rows = ceil_div(plan.owned_rows, plan.piece_rows);
  const auto share_of = [&](int blocks) {
    return ceil_div(blocks, plan.striped ? plan.ranks - 1 : 1) * plan.pieces_per_chunk.value;
  };
  int lead = plan.striped || plan.hidden || plan.on_grid ? share_of(pulls.first_band()) : pieces;
  if (plan.striped && !plan.on_grid) {
    plan.first_staged = std::max(0, pieces - 2 * plan.pieces_per_chunk.value);
    lead += 3 * plan.pieces_per_chunk.value;
  }
  lead = std::min(lead, pieces);
  const int middle = std::min(pieces - lead, share_of(pulls.middle));
  plan.stage_sweep =
      Sweep::of(lead, middle, share_of(pulls.band), pieces - lead - middle, plan.shard_slices);
  plan.stages = pieces * plan.shard_slices;
  // Warps that do not pull are free to stage. Of the others, a few more than keep pace.
  const int blocks = target.clusters * kClusterBlocks;
  const int wanted = std::max(blocks * kMoverWarps - plan.movers, (plan.on_grid ? 2 : 3) * plan.movers / (2 * plan.ranks) + 4);
  plan.stagers = std::min(tuning.stagers > 0 ? tuning.stagers : wanted, blocks);
}

// Sums follow the tiles' bands, strip by strip.
void order_sums(Plan& plan, const Tuning& tuning) {
  const Sweep& tiles = plan.tile_sweep;
  const int band = std::max(1, tiles.band * blocks_per_pair(plan) / owners(plan));
  int before_last = tiles.middle * blocks_per_pair(plan) / owners(plan);
  if (plan.deals_rows && !plan.on_grid && before_last > 0) {
    // A chunk off the block grid ends up to two rounds after the one that bears its number.
    plan.first_chunk = plan.striped ? 1 : 0;
    before_last = std::max(0, before_last - 2);
  }
  before_last = std::min(before_last, plan.chunks - 1);
  const int lead = before_last % band;
  const int panels = plan.own_strips << plan.wide;
  plan.transfer_sweep = Sweep::of(lead, before_last - lead, band, plan.chunks - before_last, panels);

  // A warp keeps 64 rows of a panel in flight, over all ranks. A piece is two such batches, or one
  // where that occupies more warps.
  const int movers = plan.movers;
  const int batch_rows = 64 / int(std::bit_ceil(unsigned(plan.ranks)));
  const auto cut = [&](int piece_rows) {
    plan.piece_rows = piece_rows;
    plan.pieces_per_chunk =
        Divisor::of(ceil_div(std::min(plan.owned_rows, kBlockRows), piece_rows));
    plan.sums = plan.chunks * panels * plan.pieces_per_chunk.value;
  };
  cut(plan.ranks == 2 && plan.collective == Collective::kAllReduce ? kBlockRows : 2 * batch_rows);
  if (plan.sums < 2 * movers) cut(batch_rows);
  if (tuning.piece_rows > 0) {
    cut(int(std::bit_floor(unsigned(std::clamp(tuning.piece_rows, 8, kBlockRows)))));
  }
  plan.gather_lag = plan.transfers = plan.sums;
  if (plan.collective == Collective::kAllReduce) {
    while (plan.chunks * plan.strips + plan.sums > kFlagsPerPeer) cut(2 * plan.piece_rows);
    plan.gather_lag = std::min(plan.sums, tuning.gather_lag > 0 ? tuning.gather_lag : movers);
    plan.transfers = 2 * plan.sums;
  }
}

// Each lane of a warp sums one cell.
void order_packets(const Problem& problem, Plan& plan) {
  plan.cells = int(cells_for(problem, plan.owned_rows));
  plan.gather_lag = plan.transfers = plan.sums = ceil_div(plan.cells, kCellsPerPiece);
}

u64 signature_of(const Problem& problem, const Plan& plan) {
  const Sweep& sweep = plan.transfer_sweep;
  return hash_call(problem, {int(plan.route), plan.splits, plan.side_by_side, plan.tile_strips,
                             plan.tile_pairs, plan.piece_rows, plan.first_chunk, plan.gather_lag,
                             sweep.lead, sweep.middle, sweep.band});
}

}  // namespace

Plan make_plan(const Problem& problem, const Tuning& tuning, const Target& target) {
  Plan plan{};
  plan.collective = problem.collective;
  plan.ranks = problem.ranks;
  plan.by_ranks = Divisor::of(problem.ranks);
  plan.by_peers = Divisor::of(std::max(1, problem.ranks - 1));
  std::copy_n(g_lab, 8, plan.lab);  // LAB
  plan.route = route_of(problem, tuning);
  plan.hidden = problem.hidden;
  plan.wide = problem.out.dtype == DType::kFloat32;
  measure_rows(problem, plan);
  measure_columns(problem, plan);
  split_depth(problem, tuning, target.clusters, plan);
  plan = TileChoice(tuning, target).choose(plan);
  plan.streams_weight = plan.blocks <= kClusterBlocks || plan.steps <= target.costs->resident_steps;
  if (g_lab[7]) plan.streams_weight = g_lab[7] > 0;  // LAB
  plan.prefetched_steps = prefetched_steps(plan, target);
  plan.movers = count_movers(plan, tuning, target);
  if (plan.gathers()) {
    order_pulls(plan, target);
    order_stages(plan, tuning, target);
  } else if (plan.pushes()) {
    order_packets(problem, plan);
  } else {
    order_sums(plan, tuning);
  }
  plan.signature = signature_of(problem, plan);
  return plan;
}

}  // namespace jax_overlap
