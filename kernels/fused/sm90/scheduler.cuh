// Claims tiles for the cluster, works out where their operands lie, and follows a gather's rows as
// they arrive. That takes several steps, and the ring can spare less than one, so the loader does
// none of it.
#pragma once

#include "kernels/fused/sm90/block.cuh"

namespace jax_overlap::sm90 {

// Lane 0 holds the ticket. A block that has failed ends the queue early, with the ticket `end`.
JO_DEVICE void share_ticket(int ticket, const int& end, const Cursor& cursor) {
  Shared& block = shared();
  wait_for(block.tile_read[cursor.slot], cursor.parity ^ 1);
  ticket = ptx::from_lane_0(block.exchange.call.has_failed() ? end : ticket);
  if (const int half = ptx::lane(); half < kClusterBlocks) {
    ptx::send_in_cluster(ptx::in_block(ptx::shared_address(&block.tickets[cursor.slot]), half),
                         ticket, ptx::in_block(address_of(block.ticket_drawn[cursor.slot]), half));
  }
  __syncwarp();
}

// Stacked tiles share their strips, so each block loads every other one for both. Returns whether
// the tile's rows come from the movers.
JO_DEVICE bool locate_sources(const Arguments& arguments, const Tile& tile, Sources& sources) {
  const Plan& plan = arguments.plan;
  const int lane = ptx::lane(), half = ptx::block_in_cluster(), rank = shared().exchange.call.rank;
  const bool gathers = plan.gathers() && tile.block < plan.blocks;
  const bool own = gathers && lies_in_own_shard(plan, rank, tile.block);
  // A strip that does not exist repeats the first, which is faster to load than zeros.
  const int strip = tile.strip + (plan.side_by_side ? lane : half + lane * kClusterBlocks);
  const StripPlace place = locate_strip(plan, strip < plan.strips ? strip : 0);
  if (lane < kMaxTileStrips) sources.strips[lane] = {arguments.w + place.output, place.column};
  if (lane == 0) {
    sources.x = arguments.x + own;
    const int row = block_start(plan, tile.block);
    sources.row = (own ? owner_of(plan, row).local : row) - skipped_rows(arguments, tile);
    sources.depth = first_step(plan, tile) * kStepDepth;
    sources.step_bytes = arguments.box_rows * kStepBytes + tile.strips * kStageStripBytes;
    sources.own_strips =
        plan.side_by_side ? tile.strips : ceil_div(tile.strips - half, kClusterBlocks);
    sources.ready_steps = gathers && !own ? plan.own_slices * kStepsPerSlice : plan.steps;
  }
  return gathers && !own;
}

// Waits for `slice` of a block of the gathered x, and returns the first slice that is still
// missing, both by their place in the rank's order. After a fault it returns them all: the tile
// runs on and its result is overwritten.
JO_DEVICE int await_slices(const Plan& plan, int row_block, int slice) {
  Call& call = shared().exchange.call;
  if (__any_sync(ptx::kAllLanes, call.has_failed())) return plan.slices;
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
  // The movers wrote these rows with ordinary stores, and the copy engine reads them.
  ptx::fence_engine_global();
  return slice + (missing != 0 ? __ffs(missing) - 1 : 32);
}

// A posted tile, and how much of it the loader may load.
struct Posted {
  Tile tile;
  int slot;
  int slices;
};

class Scheduler {
 public:
  JO_DEVICE explicit Scheduler(const Arguments& arguments) : arguments_(arguments) {}

  // Lane 0 of the cluster's first block has the ticket.
  JO_DEVICE Posted post(int ticket) {
    const Plan& plan = arguments_.plan;
    Shared& block = shared();
    const int half = ptx::block_in_cluster(), slot = cursor_.slot;
    if (half == 0) share_ticket(ticket, plan.tile_pairs, cursor_);
    wait_for(block.ticket_drawn[slot], cursor_.parity);
    ticket = ptx::from_lane_0(stalled() ? plan.tile_pairs : block.tickets[slot]);
    const Tile tile = tile_at(plan, block.exchange.call.rank, ticket, half);
    if (plan.pushes()) delay_tile(arguments_.instruments, tile);
    __syncwarp();
    const bool awaits_rows = locate_sources(arguments_, tile, block.sources[slot]);
    if (ptx::lane() == 0) block.tiles[slot] = tile;
    ptx::arrive_if(true, address_of(block.tile_posted[slot]));
    cursor_.advance(kTileSlots);
    return {tile, slot, awaits_rows && tile.strips != 0 ? plan.own_slices : plan.slices};
  }

  JO_DEVICE int claim() {
    if (ptx::block_in_cluster() != 0) return 0;
    wait_for(shared().tile_wanted, wanted_parity_);
    wanted_parity_ ^= 1;
    return ptx::lane() == 0 ? ptx::take_ticket(&arguments_.group->next_tile) : 0;
  }

  // Returns once the loader may load the tile's first `steps`, or all that it has.
  JO_DEVICE void follow(Posted& posted, int steps) const {
    const Plan& plan = arguments_.plan;
    const int rank = shared().exchange.call.rank;
    while (posted.slices < plan.slices && steps_in(plan, rank, posted.slices) < steps) {
      posted.slices = await_slices(plan, posted.tile.block, posted.slices);
      // Pairs with the loader's acquire, which so comes after the movers' release.
      const auto ready_steps = within_block(shared().sources[posted.slot].ready_steps);
      if (ptx::lane() == 0) ready_steps.store(steps_in(plan, rank, posted.slices), kRelease);
      __syncwarp();
    }
  }

 private:
  const Arguments& arguments_;
  Cursor cursor_;
  u32 wanted_parity_ = 0;
};

}  // namespace jax_overlap::sm90
