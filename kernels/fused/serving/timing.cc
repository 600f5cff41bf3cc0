// A model of the serving kernel's time, in nanoseconds and bytes. Its constants are fitted to about
// 4,000 tilings of 70 calls, on an H200 with the simulated link.
#include <algorithm>

#include "kernels/fused/serving/plan.h"

namespace jax_overlap::serving {
namespace {

constexpr double kL2Rate = 8500, kSmRate = 113, kSmWeightRate = 69;
// Even below their limits, the traffic of L2 and of memory costs a little.
constexpr double kL2Crowding = 0.027, kMemoryCrowding = 0.08;
constexpr double kStripNs = 70, kStepNs = 13, kShortestStepNs = 190;
constexpr double kTileNs = 900, kDeliveryNs = 410, kJoinNs = 570, kJoinedStripNs = 260;
constexpr double kRingBytes = 192 << 10;
// A mover's errand, beside the first matmul's tiles and beside the second's. A CTA without tiles is
// worth `kSpareMovers` more movers.
constexpr double kEarlyErrandNs = 3700, kLateErrandNs = 3100, kSpareMovers = 8.5;
constexpr double kEndsNs = 4200, kHopNs = 2600, kStreamNs = 2600;
constexpr double kNormNs = 2700, kNormBatchNs = 500, kNormedPerNs = 600;
// Folding a norm slows the second matmul by a share, for as long as the exchange lasts.
constexpr double kFoldingShare = 0.11, kFoldedLinkShare = 0.3;

// The waves of one matmul's tiles.
class Waves {
 public:
  Waves(const Matmul& matmul, const Target& target, double memory_rate)
      : full(std::min(matmul.pairs, target.clusters)),
        last((matmul.pairs - 1) % full + 1),
        matmul_(matmul),
        memory_rate_(memory_rate),
        count_(ceil_div(matmul.pairs, full)) {}

  const int full, last;  // The pairs of the first wave, and of the last.

  // If it `waits` for its rows, the ring fills with the weight meanwhile.
  double first_ns(bool waits) const { return wave_ns(full, waits); }

  double later_ns() const {
    return count_ == 1 ? 0 : (count_ - 2) * wave_ns(full, false) + wave_ns(last, false);
  }

  // From a tile's last step.
  double end_ns() const {
    const int others = matmul_.splits.value - 1;
    const double joined = others * matmul_.tile_strips * (1 + matmul_.warps() / 4.0);
    return kTileNs + kDeliveryNs * matmul_.tile_strips * matmul_.warpgroups() +
           (others == 0 ? 0 : kJoinNs + kJoinedStripNs * joined);
  }

 private:
  double wave_ns(int pairs, bool waits) const {
    const double x = matmul_.block_rows * kStepBytes, w = matmul_.tile_strips * kStripBytes;
    const double from_l2 = pairs * (x + w + (matmul_.side_by_side ? w : x)) / kL2Rate;
    const double products = kStepNs + kStripNs * matmul_.tile_strips * matmul_.warpgroups();
    const double step =
        std::max({kShortestStepNs, products, (x + w) / kSmRate, w / kSmWeightRate, from_l2});
    const double steps =
        ceil_div(matmul_.steps, matmul_.splits.value) * (step + kL2Crowding * from_l2);
    const double weight = 1.0 * matmul_.strips * matmul_.steps * kStripBytes / matmul_.pairs;
    const double early = waits ? kClusterCtas * kRingBytes * w / (x + w) : 0;
    const double memory = pairs * std::max(weight - early, 0.0) / memory_rate_;
    return std::max(steps, memory) + kMemoryCrowding * std::min(steps, memory) + end_ns();
  }

  const Matmul& matmul_;
  const double memory_rate_;
  const int count_;
};

double norms_ns(const Plan& plan) {
  if (plan.spans == 0 || plan.folds) return 0;
  const int norms = plan.early_norm.exists() + plan.norm.exists();
  const int batches = ceil_div(plan.columns, kSquaredCells * kWarpColumns) +
                      norms * ceil_div(plan.span_columns, kScaledCells * kWarpColumns);
  return kNormNs + batches * kNormBatchNs + norms * plan.rows * plan.columns / kNormedPerNs;
}

}  // namespace

double call_ns(const Plan& plan, const Target& target, double memory_bytes_per_ns) {
  const Costs& costs = *target.costs;
  const auto& [first, second] = plan.matmuls;
  // An all-reduce's second hop follows the first strip by strip, so both share the link.
  const double link = double(plan.slot_lines) * kLineBytes * (plan.ranks - 1) /
                      costs.link_bytes_per_cycle / costs.cycles_per_ns;
  const auto exchange_beside = [&](int pairs, double errand_ns) {
    const double movers = target.clusters * kMoverWarps + (target.clusters - pairs) * kSpareMovers;
    return std::max(link, plan.errands * errand_ns / (kClusterCtas * movers));
  };
  double time = kEndsNs + kHopNs * (plan.slot_lines / plan.lines) + norms_ns(plan);
  double left = 1;  // The share of the exchange that follows the first matmul.
  if (first.pairs > 0) {
    const Waves waves(first, target, memory_bytes_per_ns);
    left = std::max(1 - waves.later_ns() / exchange_beside(waves.last, kEarlyErrandNs),
                    double(waves.last) / first.pairs);
    time += waves.first_ns(false) + waves.later_ns();
  }
  if (second.pairs == 0) return time + left * link;
  const Waves waves(second, target, memory_bytes_per_ns);
  time += waves.later_ns();
  if (!plan.streams()) return time + left * link + waves.first_ns(true);
  const double fed = left * exchange_beside(waves.full, kLateErrandNs) + waves.end_ns();
  double wave = waves.first_ns(true);
  if (plan.folds) {
    wave += kFoldingShare * std::min(wave, 2 * kHopNs + fed);
    time += kFoldedLinkShare * link;
  }
  return time + kStreamNs + std::max(wave, fed);
}

}  // namespace jax_overlap::serving
