// The grouped kernel's steward: by turns it schedules a tile and stores the last.
#pragma once

#include "kernels/fused/grouped/dispatch.cuh"
#include "kernels/fused/sm90/grouped/block.cuh"
#include "kernels/fused/sm90/steward.cuh"

namespace jax_overlap::sm90 {

template <Grouped kKind>
class GroupedSteward {
 public:
  JO_DEVICE explicit GroupedSteward(const GroupedArguments& arguments)
      : job_(arguments), plan_(arguments.plan), queue_(arguments) {}

  // Lane 0 of the cluster's first block has the first ticket.
  JO_DEVICE void run(int ticket) {
    if (!is_local(kKind) && ptx::from_lane_0(shared().exchange.entry_order) == 0 &&
        !grouped::warp_has_failed(call_)) {
      if (const int peer = ptx::lane(); peer < plan_.ranks && peer != call_.rank) {
        post_signature(call_, peer);
      }
      __syncwarp();
    }
    grouped::Tile previous{};
    Posted current = post(ticket), next{};
    if constexpr (kKind == Grouped::kDispatch) {
      indexed_ = grouped::Indexer<kKind>(job_, call_, grouped_shared().census.rows).await_built();
    }
    while (true) {
      const bool ends = current.tile.steps == 0, claims_early = claim_step(current.tile) == 0;
      follow(current, kStepsToStore);
      if (claims_early && !ends) next = post(claim());
      if (previous.steps != 0) store(previous);
      if (ends) break;
      follow(current, current.tile.steps);
      if (!claims_early) next = post(claim());
      previous = current.tile;
      current = next;
    }
    ptx::wait_stores_done();
  }

 private:
  static constexpr int kLaneRows = kBlockRows / 32;

  struct Posted {
    grouped::Tile tile;
    int slot;
    int slices;  // That are known to have arrived.
    u32 tokens[kLaneRows];
  };

  JO_DEVICE int claim() {
    if (ptx::block_in_cluster() != 0) return 0;
    wait_for(shared().tile_wanted, wanted_parity_);
    wanted_parity_ ^= 1;
    return ptx::lane() == 0 ? ptx::take_ticket(&job_.group->next_tile) : 0;
  }

  JO_DEVICE Posted post(int ticket) {
    Shared& block = shared();
    GroupedShared& slots = grouped_shared();
    const int half = ptx::block_in_cluster(), slot = cursor_.slot, none = grouped::kNoTicket;
    if (half == 0) share_ticket(ticket, none, cursor_);
    wait_for(block.ticket_drawn[slot], cursor_.parity);
    ticket = ptx::from_lane_0(stalled() ? none : block.tickets[slot]);
    Posted posted{queue_.at(ticket, half), slot, 0};
    if constexpr (kKind != Grouped::kCombine) {
#pragma unroll
      for (int i = 0; i < kLaneRows; ++i) {
        posted.tokens[i] = in_range(plan_, token_of(job_, posted.tile, 32 * i + ptx::lane()));
      }
#pragma unroll
      for (int i = 0; i < kLaneRows; ++i) slots.tokens[32 * i + ptx::lane()] = posted.tokens[i];
    }
    if (ptx::lane() == 0) {
      slots.tiles[slot] = posted.tile;
      slots.ready_steps[slot] = 0;
    }
    ptx::arrive_if(true, address_of(block.tile_posted[slot]));
    cursor_.advance(kTileSlots);
    return posted;
  }

  // Returns once the loader may load the tile's first `steps`, or all that it has.
  JO_DEVICE void follow(Posted& posted, int steps) const {
    if constexpr (kKind == Grouped::kDispatch) {
      const int slice_steps = plan_.slice_bytes / kStepBytes;
      steps = min(steps, posted.tile.steps);
      if (posted.slices * slice_steps >= steps) return;
      int chunks[kLaneRows] = {};
#pragma unroll
      for (int i = 0; indexed_ && i < kLaneRows; ++i) {
        chunks[i] = ~grouped::Index{job_}.first_rows()[posted.tokens[i]] / grouped::kChunk;
      }
      do {
        posted.slices = indexed_ ? grouped::await_slice(job_, call_, chunks, posted.slices)
                                 : grouped::kMostSlices;
        // Pairs with the loader's acquire, which so comes after the movers' release.
        const auto ready_steps = within_block(grouped_shared().ready_steps[posted.slot]);
        if (ptx::lane() == 0) ready_steps.store(posted.slices * slice_steps, kRelease);
        __syncwarp();
      } while (posted.slices * slice_steps < steps);
    }
  }

  JO_DEVICE void store(const grouped::Tile& tile) {
    constexpr bool kCombines = kKind == Grouped::kCombine;
    Shared& block = shared();
#pragma unroll 1
    for (int round = 0; round < kMaxTileStrips; round += kOutboxPanels, outbox_parity_ ^= 1) {
      wait_for(block.outbox_filled, outbox_parity_);
#pragma unroll
      for (int panel = 0; panel < kOutboxPanels; ++panel) {
        const int column = tile.column + (round + panel) * kStripColumns;
        if (ptx::lane() != 0 || tile.out_rows == 0 || column >= plan_.n) continue;
        ptx::store_box_of(&job_.out, column, kBlockRows - tile.out_rows,
                          tile.out_row + tile.out_rows, ptx::shared_address(block.outbox[panel]),
                          ptx::cache_policy(!kCombines));
      }
      ptx::commit_stores();
      ptx::wait_stores_read();
      __syncwarp();
      ptx::arrive_if(ptx::lane() == 0, address_of(block.outbox_drained));
    }
    if (kCombines && tile.out_rows != 0 && !grouped::warp_has_failed(call_) &&
        !__any_sync(ptx::kAllLanes, stalled())) {
      ptx::wait_stores_done();
      ptx::fence_engine_global();
      grouped::count_for_warp(call_, grouped::kTilesDone + tile.column / grouped::kRunColumns);
    }
  }

  const GroupedArguments& job_;
  const grouped::Plan& plan_;
  Call& call_ = shared().exchange.call;
  grouped::TileQueue<kKind> queue_;
  Cursor cursor_;
  u32 wanted_parity_ = 0, outbox_parity_ = 0;
  bool indexed_ = false;
};

}  // namespace jax_overlap::sm90
