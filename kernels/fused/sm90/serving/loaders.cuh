// The serving kernel's two loaders. The CTAs take turns at loading what their tiles share.
//
// Each is a whole warp, so that its loop runs in uniform registers. That loop bounds narrow tiles.
#pragma once

#include "kernels/fused/sm90/serving/cta.cuh"

namespace jax_overlap::sm90 {

// Lane 0 gets the ticket.
JO_DEVICE int claim_tile(const ServingArguments& arguments, int which) {
  Group& group = *arguments.group;
  return serving::claim(which == 0 ? &group.next_tile : &group.next_stage);
}

// In the cluster's first CTA it also claims the tiles.
class WeightLoader : TileReader {
 public:
  using TileReader::TileReader;

  // Returns the first ticket of the second matmul, if it is for this warp to claim it.
  JO_DEVICE int run(int ticket) {
    const bool claims = ptx::cta_in_cluster() == 0;
    for (bool first = true;; first = false) {
      if (claims) post(ticket);
      if (!next()) break;
      const Instruments& instruments = arguments.instruments;
      if (instruments.delay_ns != 0 && pair_number() == instruments.delayed_tile) {
        pause_together_until(clock_ns() + instruments.delay_ns);
      }
      ticket = matmul.side_by_side ? load<false>(claims, first) : load<true>(claims, first);
    }
    if (claims && which == 0 && arguments.plan.matmuls[1].pairs > 0) {
      ticket = claim_tile(arguments, 1);
    }
    await_empty(ring_);
    return ticket;
  }

 private:
  // A CTA that has failed ends the queue early.
  JO_DEVICE void post(int ticket) const {
    ticket = ptx::from_lane_0(shared().exchange.call.has_failed() ? matmul.pairs : ticket);
    if (const int to = ptx::lane(); to < kClusterCtas) {
      ptx::send_in_cluster(ptx::in_cta(ptx::shared_address(&barriers.tickets[slot.slot]), to),
                           ticket, ptx::in_cta(address_of(barriers.drawn[slot.slot]), to));
    }
    __syncwarp();
  }

  // Returns the next ticket. That is claimed only once this tile's first step has been consumed,
  // or a cluster that starts early would take two tiles and leave another idle.
  template <bool kShared>
  JO_DEVICE int load(bool claims, bool first) {
    constexpr int kClaimAhead = 8;
    const TensorMap* maps[kMaxTileStrips];
    int columns[kMaxTileStrips];
#pragma unroll
    for (int i = 0; i < kMaxTileStrips; ++i) {
      // TMA is slow past an array's edge, so strips that do not exist load the last one again.
      const serving::Strip strip = matmul.in_weights(min(tile.strip + i, matmul.strips - 1));
      maps[i] = arguments.maps[which].w + strip.part;
      columns[i] = strip.column;
    }
    const auto with_boxes = [&](int step, auto visit) {
      const int depth = (tile.split + step * matmul.splits.value) * kStepDepth;
#pragma unroll
      for (int i = 0; i < kMaxTileStrips; ++i) {
        if (i >= matmul.tile_strips) break;
        visit(i, matmul.transposed ? depth : columns[i], matmul.transposed ? columns[i] : depth);
      }
    };
    const u32 to = ptx::shared_address(shared().ring) + form.rows_bytes;
    const u64 policy = ptx::cache_policy(true);  // Tiles that share a strip run together.
    const int claim_at = claims ? max(tile.steps - kClaimAhead, form.stages) : -1;
    const bool waits = first && which == 1;
    const u64 start_ns = waits ? clock_ns() : 0;
    const auto keep_pace = [&](int step) {
      pause_together_until(start_ns + step * matmul.step_ns);
    };
    const Cursor start = ring_;
    int ticket = 0;
#pragma unroll 1
    for (int step = 0; step < tile.steps; ++step, ring_.advance(form.stages), turn_ ^= 1) {
      if (waits && step < form.stages) keep_pace(step);
      if (waits && step == form.stages && tile.row == 0) {
#pragma unroll 1
        for (int later = step; later < min(step + matmul.prefetched_steps, tile.steps); ++later) {
          keep_pace(later);
          if (__any_sync(ptx::kAllLanes, ptx::has_ended(address_of(barriers.loaded[0]), 0))) break;
          if (!ptx::elected()) continue;
          with_boxes(later, [&](int i, int x, int y) { ptx::prefetch_box(maps[i], x, y); });
        }
      }
      if (!wait_for(barriers.consumed[ring_.slot], ring_.parity ^ 1)) return matmul.pairs;
      const u32 loaded = address_of(barriers.loaded[ring_.slot]);
      const u32 stage = to + ring_.slot * form.stage_bytes;
      if (ptx::elected()) {
        ptx::arrive_expecting(loaded, form.loaded_bytes);
        if (!kShared || turn_ == 0) {
          with_boxes(step, [&](int i, int x, int y) {
            ptx::load_box<kShared>(stage + i * kStageStripBytes, maps[i], x, y, loaded, policy);
          });
        }
      }
      if (step == claim_at) ticket = claim_tile(arguments, which);
    }
    if (claim_at < tile.steps) return ticket;
    wait_for(barriers.consumed[start.slot], start.parity);
    return claim_tile(arguments, which);
  }

  Cursor ring_;
  int turn_ = ptx::cta_in_cluster();
};

// Its lanes watch the counters of the next 32 steps.
class RowsLoader : TileReader {
 public:
  using TileReader::TileReader;

  JO_DEVICE void run() {
    while (next()) matmul.side_by_side ? load<true>() : load<false>();
    await_empty(ring_);
  }

 private:
  JO_DEVICE int step_at(int step) const { return tile.split + step * matmul.splits.value; }

  // Returns the first step after `step` whose rows may be missing. After a fault it waits for none.
  JO_DEVICE int await_rows(int step) const {
    const serving::Plan& plan = arguments.plan;
    Call& call = shared().exchange.call;
    if (which == 0 || warp_has_failed(call)) return tile.steps;
    const int own = step_at(min(step + ptx::lane(), tile.steps - 1));
    const int counter = plan.streams() ? serving::kStripCounters + own : serving::kSpansDone;
    const u32 target = plan.streams() ? plan.owned_rows.value : plan.spans;
    u32 missing;
    const auto first_arrived = [&] {
      missing = __ballot_sync(ptx::kAllLanes, arrivals(call, counter) != target);
      return missing % 2 == 0;
    };
    if (!serving::await_own(call, first_arrived)) return tile.steps;
    ptx::fence_tma_global();
    if (!plan.streams()) return tile.steps;
    return min(step + (missing == 0 ? 32 : __ffs(missing) - 1), tile.steps);
  }

  // It waits only for the stages that it fills, since the others may be reused without it.
  template <bool kShared>
  JO_DEVICE void load() {
    const u32 to = ptx::shared_address(shared().ring);
    const int row = min(tile.row, form.last_row);
    const u64 policy = ptx::cache_policy(false);
#pragma unroll 1
    for (int step = 0; step < tile.steps;) {
      const int ready = await_rows(step);
#pragma unroll 1
      for (; step < ready; ++step, ring_.advance(form.stages), turn_ ^= 1) {
        if (kShared && turn_ != 0) continue;
        if (!wait_for(barriers.consumed[ring_.slot], ring_.parity ^ 1)) return;
        if (ptx::elected()) {
          ptx::load_box<kShared>(to + ring_.slot * form.stage_bytes, &arguments.maps[which].x,
                                 step_at(step) * kStepDepth, row,
                                 address_of(barriers.loaded[ring_.slot]), policy);
        }
      }
    }
  }

  Cursor ring_;
  int turn_ = ptx::cta_in_cluster();
};

}  // namespace jax_overlap::sm90
