// Works out where a dense tile's operands lie, and follows a gather's rows as they arrive.
#pragma once

#include "kernels/fused/sm90/dense/scheduler.cuh"

namespace jax_overlap::sm90 {

// Where a tile's operands come from, in the form that costs the loader least.
struct alignas(16) Sources {
  struct alignas(16) Strip {
    const TensorMap* map;
    int column;
  };

  const TensorMap* x;
  int row;
  int depth;
  u32 step_bytes;   // From both CTAs.
  int own_strips;   // Those that this CTA loads.
  int ready_steps;  // Grows while a gather's rows arrive.
  Strip strips[kMaxTileStrips];
};

// TMA is slow to fill in rows that do not exist, so the last block's loads start
// earlier, by whole swizzle periods. The tensor cores then run past the loaded rows into whatever
// follows them, and nothing stores those results.
JO_DEVICE int skipped_rows(const DenseArguments& arguments, const Tile& tile) {
  return max(0, block_start(arguments.plan, tile.block) - arguments.last_box_row) & -kSwizzleRows;
}

// Waits for `slice` of a block of the gathered x, and returns the first slice that is still
// missing, both by their place in the rank's order. After a fault it returns them all: the tile
// runs on and its result is overwritten.
JO_DEVICE int await_slices(const Plan& plan, int row_block, int slice) {
  Call& call = shared().exchange.call;
  if (warp_has_failed(call)) return plan.slices;
  const int mine = slice + ptx::lane();
  const auto arrived = [&] {
    return mine >= plan.slices || arrivals(call, arrival_counter(plan, row_block, mine)) ==
                                      u32(plan.pieces_per_chunk.value);
  };
  u32 missing = __ballot_sync(ptx::kAllLanes, !arrived());
  if (missing & 1) {
    const bool came = mine != slice ||
                      await(call, local_timeout_ns(call), FaultKind::kStalled, call.rank, arrived);
    if (!__all_sync(ptx::kAllLanes, came)) return plan.slices;
    missing &= ~1u;
  }
  __syncwarp();
  // The movers wrote these rows with ordinary stores, and TMA reads them.
  ptx::fence_tma_global();
  return slice + (missing != 0 ? __ffs(missing) - 1 : 32);
}

template <typename K>
struct TmaFeeder {
  // How much of a posted tile the loader may load.
  struct Feed {
    int slot, slices;
  };

  const DenseArguments& arguments;

  JO_DEVICE explicit TmaFeeder(const DenseArguments& arguments) : arguments(arguments) {}
  JO_DEVICE void begin() const {}

  // Stacked tiles share their strips, so each CTA loads every other one for both.
  JO_DEVICE Feed locate(const Tile& tile, int slot) const {
    Sources& sources = memory<K>().loader[slot];
    const Plan& plan = arguments.plan;
    if (K::kHosts && tile.is_guest()) return {slot, plan.slices};
    const int lane = ptx::lane(), half = ptx::cta_in_cluster(), rank = shared().exchange.call.rank;
    const bool gathers = plan.gathers() && tile.block < plan.blocks;
    const bool own = gathers && lies_in_own_shard(plan, rank, tile.block);
    // A strip that does not exist repeats the first, which is faster to load than zeros.
    const int strip = tile.strip + (plan.side_by_side ? lane : half + lane * kClusterCtas);
    const StripPlace place = locate_strip(plan, strip < plan.strips ? strip : 0);
    if (lane < kMaxTileStrips) sources.strips[lane] = {arguments.w + place.product, place.column};
    if (lane == 0) {
      sources.x = arguments.x + own;
      const int row = block_start(plan, tile.block);
      const OwnedRow at = owner_of(plan, row);
      sources.row = (own ? at.local : row + at.owner * arguments.operands.x_gap) -
                    skipped_rows(arguments, tile);
      sources.depth = first_step(plan, tile) * kStepDepth;
      sources.step_bytes = arguments.box_rows * kStepBytes + tile.strips * kStageStripBytes;
      sources.own_strips =
          plan.side_by_side ? tile.strips : ceil_div(tile.strips - half, kClusterCtas);
      sources.ready_steps = gathers && !own ? plan.own_slices * kStepsPerSlice : plan.steps;
    }
    return {slot, gathers && !own && tile.exists() ? plan.own_slices : plan.slices};
  }

  // Returns once the loader may load the tile's first `steps`, or all that it has.
  JO_DEVICE void follow(Feed& feed, const Tile& tile, int steps) const {
    const Plan& plan = arguments.plan;
    const int rank = shared().exchange.call.rank;
    while (feed.slices < plan.slices && steps_in(plan, rank, feed.slices) < steps) {
      feed.slices = await_slices(plan, tile.block, feed.slices);
      // Pairs with the loader's acquire, which so comes after the movers' release.
      const auto ready_steps = within_cta(memory<K>().loader[feed.slot].ready_steps);
      if (ptx::lane() == 0) ready_steps.store(steps_in(plan, rank, feed.slices), kRelease);
      __syncwarp();
    }
  }
};

}  // namespace jax_overlap::sm90
