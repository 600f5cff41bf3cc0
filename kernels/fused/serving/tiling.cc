#include "kernels/fused/serving/tiling.h"

#include <algorithm>
#include <limits>
#include <utility>

namespace jax_overlap::serving {
namespace {

constexpr int kMostSplits = 8, kFewestBlockRows = 32;

// In nanoseconds and bytes, on an H200.
constexpr double kL2Rate = 7500, kSmRate = 90, kSmWeightRate = 52;
constexpr double kCrowding = 0.02;  // Even below its limit, L2's traffic costs a little.
constexpr double kStripNs = 82, kShortestStepNs = 130;
constexpr double kTileNs = 700, kDeliveryNs = 350, kJoinNs = 900, kJoinedStripNs = 250;
// Beside tiles a mover takes this long for an errand. A CTA without tiles is worth so many more.
constexpr double kErrandNs = 5000, kSpareMovers = 10;
// Later waves slow the movers, and so hide at most this share of the link.
constexpr double kHiddenShare = 0.45;
constexpr double kRingBytes = 192 << 10;

Matmul cut(Matmul matmul, int tile_strips, bool side_by_side, int splits, int blocks) {
  matmul.block_rows = ceil_div(matmul.rows, blocks);
  matmul.tile_strips = tile_strips;
  matmul.side_by_side = side_by_side;
  matmul.splits = Divisor::of(splits);
  const int rows = ceil_div(matmul.rows, matmul.block_rows * (side_by_side ? 1 : kClusterCtas));
  matmul.pair_rows = Divisor::of(rows);
  matmul.pairs =
      rows * splits * ceil_div(matmul.strips, tile_strips * (side_by_side ? kClusterCtas : 1));
  return matmul;
}

bool can_spill(const Matmul& matmul) {
  const u64 tiles = matmul.splits.quotient(matmul.pairs) * kClusterCtas;
  const u64 sums = matmul.warps() * kWarpRows * matmul.tile_strips * kStripColumns;
  return tiles * (matmul.splits.value - 1) * sums * sizeof(float) <= kSpillBytes / 2;
}

}  // namespace

double tiles_ns(const Matmul& matmul, const Pace& pace, const Target& target) {
  const int splits = matmul.splits.value, waves = ceil_div(matmul.pairs, target.clusters);
  const double steps = ceil_div(matmul.steps, splits),
               busy = std::min(matmul.pairs, target.clusters);
  const double x = matmul.block_rows * kStepBytes, w = matmul.tile_strips * kStripBytes;
  const double from_l2 = busy * (x + w + (matmul.side_by_side ? w : x));
  const double step =
      std::max({kShortestStepNs, kStripNs * matmul.tile_strips * matmul.warpgroups(),
                (x + w) / kSmRate, w / kSmWeightRate, from_l2 / kL2Rate});
  const double crowding = kCrowding * from_l2 / kL2Rate;
  const double early = pace.waits ? busy * kClusterCtas * kRingBytes * w / (x + w) : 0;
  const double memory =
      (1.0 * matmul.strips * matmul.steps * kStripBytes - early) / pace.memory_bytes_per_ns;
  const double spill = splits == 1 ? 0
                                   : kJoinNs + kJoinedStripNs * (splits - 1) * matmul.tile_strips *
                                                   (1 + matmul.warps() / 4.0);
  const double end = kTileNs + kDeliveryNs * matmul.tile_strips * matmul.warpgroups() + spill;
  const double wave = std::max(steps * (step + crowding) + end, memory / waves + end);
  const double movers =
      kClusterCtas * (target.clusters * kMoverWarps + (target.clusters - busy) * kSpareMovers);
  const double feed = std::max(pace.feed_ns, pace.errands * kErrandNs / movers);
  const double all = std::max(wave, feed + end) + (waves - 1) * wave;
  return all + pace.drain_ns * (1 - kHiddenShare * (waves - 1) / waves);
}

// A wish that cannot be met gives way to the nearest that can.
Matmul choose_tiles(const Matmul& whole, const Pace& pace, const Wishes& wishes,
                    const Target& target) {
  const auto miss = [](int wish, int value) { return wish == 0 ? 0 : std::abs(wish - value); };
  const int fewest = ceil_div(whole.rows, kBlockRows), unit = whole.gated ? 2 : 1;
  const int most = std::max(fewest + 1, ceil_div(whole.rows, kFewestBlockRows));
  Matmul best{};
  std::pair least(std::numeric_limits<int>::max(), 0.0);
  for (int blocks = fewest; blocks <= most; ++blocks) {
    for (int strips = unit; strips <= kMaxTileStrips; strips += unit) {
      const int most_splits = strips <= kMostSplitStrips ? std::min(kMostSplits, whole.steps) : 1;
      for (int splits = 1; splits <= most_splits; ++splits) {
        for (const int pairing : {1, -1}) {
          const Matmul matmul = cut(whole, strips, pairing > 0, splits, blocks);
          const std::pair cost(miss(wishes.tile_strips, strips) + miss(wishes.pairing, pairing) +
                                   miss(wishes.splits, splits) + miss(wishes.blocks, blocks),
                               tiles_ns(matmul, pace, target));
          if (cost < least && can_spill(matmul)) least = cost, best = matmul;
        }
      }
    }
  }
  return best;
}

}  // namespace jax_overlap::serving
