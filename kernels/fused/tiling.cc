// Chooses a call's tiles by a model of their time and of the link's.
#include <algorithm>
#include <limits>
#include <numeric>
#include <vector>

#include "kernels/fused/planning.h"

namespace jax_overlap {
namespace {

int tiles_across(const Plan& plan) { return plan.side_by_side ? kClusterCtas : 1; }

// A pair's time in SM cycles: a step is bound by the tensor cores or by its bytes from L2.
double tile_cost(const Plan& plan, const Costs& costs, int strips) {
  const double row_bytes = std::min(plan.total_rows, kBlockRows) * kStepBytes;
  const double weight_bytes = strips * kStripColumns * kStepBytes;
  const double bytes = plan.side_by_side ? row_bytes / kClusterCtas + weight_bytes
                                         : row_bytes + weight_bytes / kClusterCtas;
  const double rate = plan.side_by_side && !plan.gathers() ? costs.abreast_bytes_per_cycle
                                                           : costs.l2_bytes_per_cycle;
  const double step = std::max({costs.multiplying_step(strips, plan.side_by_side), bytes / rate,
                                costs.shortest_step + strips});
  return plan.steps * step + costs.cycles_per_tile;
}

double guest_tile_cost(const GuestPlan& guest, const Costs& costs) {
  Plan alone{};
  alone.total_rows = kBlockRows;
  alone.steps = guest.steps;
  return tile_cost(alone, costs, guest.tile_strips);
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
                             tile_cost(plan, *target.costs, plan.tile_strips) / kBlockRows /
                             plan.row_bytes;
    lead = std::max(lead, std::min(plan.own_blocks + int(0.75 * delivered), band_blocks) / per_row);
  }
  int band = std::max(std::min(2 * lead, band_blocks / per_row), wave);
  if (tuning.lead_rows > 0) lead = ceil_div(tuning.lead_rows, per_row);
  if (tuning.group_rows > 0) band = ceil_div(tuning.group_rows, per_row);
  if (rows <= lead || rows * per_row <= band_blocks / 2) return Sweep::of(0, 0, 1, rows, columns);
  const int last = std::min(waves * wave, rows - lead);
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
  const double first =
      tile_cost(plan, costs, plan.tile_strips) + plan.tile_strips * costs.delivery_cycles_per_strip;
  const double waves = std::max(
      1.0, double(plan.blocks) * plan.strips / (plan.tile_strips * target.clusters * kClusterCtas));
  const double last = link / waves + plan.tile_strips * costs.delivery_cycles_per_strip;
  const double exposed = plan.guest.pairs > 0 ? 0 : std::min(1.0, link / gemm + 1 / waves);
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

// When the last pair ends. In a gather, the clusters that get none of the rank's own rows start
// `late`.
double finish_time(const Plan& plan, const Target& target, int wide, int narrow, double late) {
  const Costs& costs = *target.costs;
  const Sweep& sweep = plan.tile_sweep;
  int early = target.clusters;
  if (plan.gathers() && !plan.hidden && plan.guest.pairs == 0) {
    const int own_rows = std::min(plan.own_blocks / blocks_per_pair(plan), sweep.first_band());
    early =
        std::min(early, own_rows * std::min(sweep.columns, ceil_div(early, sweep.first_band())));
  }
  // Whole waves but the last two leave the clusters as far apart as they were. A guest's tiles
  // before them leave those further apart.
  const GuestPlan& guest = plan.guest;
  const int waves = guest.pairs > 0 ? 0 : std::max(0, wide / target.clusters - 2);
  const double wide_cost = tile_cost(plan, costs, plan.tile_strips), start = waves * wide_cost;
  std::vector<Shift> shifts{{start, early}, {start + late, target.clusters - early}};
  std::erase_if(shifts, [](const Shift& shift) { return shift.clusters == 0; });
  deal(shifts, plan.gathers() * guest.pairs, guest_tile_cost(guest, costs));
  deal(shifts, wide - waves * target.clusters, wide_cost);
  deal(shifts, narrow, tile_cost(plan, costs, plan.tail_strips));
  deal(shifts, !plan.gathers() * guest.pairs, guest_tile_cost(guest, costs));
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
  return finish_time(plan, target, wide, narrow, target.costs->first_pull_cycles);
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
      for (int strips = kMaxTileStrips; strips > 0; strips -= trial.strip_unit) {
        trial.tile_strips = strips;
        if (allowed(trial, tuning_.tile_strips, strips)) try_bands(trial);
      }
    }
    return best_;
  }

 private:
  static int nearest_width(const Plan& plan, int strips, int most) {
    return ceil_div(std::clamp(strips, 1, most), plan.strip_unit) * plan.strip_unit;
  }

  static bool allowed(const Plan& plan, int forced, int strips) {
    return forced <= 0 || nearest_width(plan, forced, kMaxTileStrips) == strips;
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
      return consider(trial, nearest_width(trial, tuning_.tail_strips, trial.tile_strips),
                      std::min(tuning_.tail_columns, sweep.columns));
    }
    consider(trial, trial.tile_strips, 0);
    if (tuning_.tail_columns < 0) return;
    // Without a wide tile, the ring would have fewer stages than it could.
    const bool one_band = sweep.last == sweep.rows();
    const int most = std::min(sweep.columns - one_band, ceil_div(3 * target_.clusters, sweep.last));
    for (int tail = trial.tile_strips - trial.strip_unit; tail > 0; tail -= trial.strip_unit) {
      if (!allowed(trial, tuning_.tail_strips, tail)) continue;
      for (int replaced = 1; replaced <= most; ++replaced) consider(trial, tail, replaced);
    }
  }

  void consider(Plan& trial, int tail_strips, int replaced) {
    constexpr double kWorthwhile = 0.997;
    double time = set_tail(trial, tail_strips, replaced, target_);
    if (!trial.pushes() && !is_local(trial.kind)) {
      time = (trial.gathers() ? gather_time : reduction_time)(trial, target_, time);
    }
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

}  // namespace

// Nothing evens out its last wave but a gather's own tiles.
GuestPlan plan_guest(const Guest& guest, const Plan& plan, const Target& target) {
  const int rows = ceil_div(int(guest.rows), kClusterCtas * kBlockRows);
  const int band = target.costs->band_blocks / kClusterCtas;
  GuestPlan trial{ceil_div(int(guest.columns), kStripColumns),
                  ceil_div(int(guest.depth), kStepBytes / element_bytes(plan.x_dtype))};
  GuestPlan best{};
  double best_time = std::numeric_limits<double>::infinity();
  for (trial.tile_strips = kMaxTileStrips; trial.tile_strips > 0; --trial.tile_strips) {
    const int columns = ceil_div(trial.strips, trial.tile_strips);
    trial.sweep = Sweep::of(0, rows, band, 0, columns);
    trial.pairs = rows * columns;
    const double waves = plan.gathers() ? std::max(1.0, double(trial.pairs) / target.clusters)
                                        : ceil_div(trial.pairs, target.clusters);
    if (const double time = waves * guest_tile_cost(trial, *target.costs); time < best_time) {
      best_time = time;
      best = trial;
    }
  }
  return best;
}

Plan choose_tiles(const Plan& plan, const Tuning& tuning, const Target& target) {
  return TileChoice(tuning, target).choose(plan);
}

double tiles_cycles(const Plan& plan, const Target& target) {
  const Sweep& sweep = plan.tile_sweep;
  const int wide = (sweep.lead + sweep.middle) * sweep.columns + sweep.last * plan.wide_columns;
  const Target working{target.costs, target.clusters - plan.spare_clusters};
  return finish_time(plan, working, wide, plan.tile_pairs - wide, 0);
}

}  // namespace jax_overlap
