// The serving kernel's two loaders. The CTAs take turns at loading what their tiles share.
#pragma once

#include "kernels/fused/movers/turn.cuh"
#include "kernels/fused/sm90/serving/cta.cuh"

namespace jax_overlap::sm90 {

JO_DEVICE int claim_tile(const ServingArguments& arguments, int which) {
  Group& group = *arguments.group;
  return ptx::take_ticket(which == 0 ? &group.next_tile : &group.next_stage);
}

// One thread. In the cluster's first CTA it also claims the tiles.
class WeightLoader : TileReader {
 public:
  JO_DEVICE WeightLoader(const ServingArguments& arguments, int which)
      : TileReader(arguments, which), arguments_(arguments), which_(which) {}

  // Returns the first ticket of the second matmul, if it is for this thread to claim it.
  JO_DEVICE int run(int ticket) {
    const bool claims = ptx::cta_in_cluster() == 0;
    for (bool first = true;; first = false) {
      if (claims) post(ticket);
      if (!next<false>()) break;
      ticket = matmul.side_by_side ? load<false>(claims, first) : load<true>(claims, first);
    }
    if (claims && which_ == 0 && arguments_.plan.matmuls[1].pairs > 0) {
      ticket = claim_tile(arguments_, 1);
    }
    await_empty(ring_);
    return ticket;
  }

 private:
  // A CTA that has failed ends the queue early.
  JO_DEVICE void post(int ticket) const {
    if (shared().exchange.call.has_failed()) ticket = matmul.pairs;
#pragma unroll
    for (int to = 0; to < kClusterCtas; ++to) {
      ptx::send_in_cluster(ptx::in_cta(ptx::shared_address(&barriers.tickets[slot.slot]), to),
                           ticket, ptx::in_cta(address_of(barriers.drawn[slot.slot]), to));
    }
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
      maps[i] = arguments_.maps[which_].w + strip.part;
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
    const u64 policy = ptx::cache_policy(matmul.pair_rows.value == 1);
    const int claim_at = claims ? max(tile.steps - kClaimAhead, form.stages) : -1;
    const int prefetch_at = first && tile.row == 0 ? form.stages : -1;
    const Cursor start = ring_;
    int ticket = 0;
#pragma unroll 1
    for (int step = 0; step < tile.steps; ++step, ring_.advance(form.stages), turn_ ^= 1) {
      if (step == prefetch_at) {
#pragma unroll 1
        for (int later = step; later < min(step + matmul.prefetched_steps, tile.steps); ++later) {
          with_boxes(later, [&](int i, int x, int y) { ptx::prefetch_box(maps[i], x, y); });
        }
      }
      if (!wait_for(barriers.consumed[ring_.slot], ring_.parity ^ 1)) return matmul.pairs;
      const u32 loaded = address_of(barriers.loaded[ring_.slot]);
      const u32 stage = to + ring_.slot * form.stage_bytes;
      ptx::arrive_expecting(loaded, form.loaded_bytes);
      if (!kShared || turn_ == 0) {
        with_boxes(step, [&](int i, int x, int y) {
          ptx::load_box<kShared>(stage + i * kStageStripBytes, maps[i], x, y, loaded, policy);
        });
      }
      if (step == claim_at) ticket = claim_tile(arguments_, which_);
    }
    if (claim_at < tile.steps) return ticket;
    wait_for(barriers.consumed[start.slot], start.parity);
    return claim_tile(arguments_, which_);
  }

  const ServingArguments& arguments_;
  const int which_;
  Cursor ring_;
  int turn_ = ptx::cta_in_cluster();
};

// One whole warp, whose lanes watch the counters of the next 32 steps.
class RowsLoader : TileReader {
 public:
  JO_DEVICE RowsLoader(const ServingArguments& arguments, int which)
      : TileReader(arguments, which), arguments_(arguments), which_(which) {}

  JO_DEVICE void run() {
    while (next<true>()) matmul.side_by_side ? load<true>() : load<false>();
    await_empty(ring_);
  }

 private:
  JO_DEVICE int step_at(int step) const { return tile.split + step * matmul.splits.value; }

  // Returns the first step after `step` whose rows may be missing. After a fault it waits for none.
  JO_DEVICE int await_rows(int step) const {
    constexpr int kPollsTogether = 256;
    const serving::Plan& plan = arguments_.plan;
    Call& call = shared().exchange.call;
    if (which_ == 0 || warp_has_failed(call)) return tile.steps;
    const int own = step_at(min(step + ptx::lane(), tile.steps - 1));
    const int counter = plan.streams() ? serving::kStripCounters + own : serving::kRowsDone;
    const u32 target = plan.streams() ? plan.owned_rows.value : plan.rows;
    const auto arrived = [&] { return arrivals(call, counter) == target; };
    u32 missing;
#pragma unroll 1
    for (int polls = 1; (missing = __ballot_sync(ptx::kAllLanes, !arrived())) % 2 != 0; ++polls) {
      if (polls == kPollsTogether &&
          !all_arrived(ptx::lane() != 0 || await(call, local_timeout_ns(call), FaultKind::kStalled,
                                                 call.rank, arrived))) {
        return tile.steps;
      }
      nap(20);
    }
    __syncwarp();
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
          ptx::load_box<kShared>(to + ring_.slot * form.stage_bytes, &arguments_.maps[which_].x,
                                 step_at(step) * kStepDepth, row,
                                 address_of(barriers.loaded[ring_.slot]), policy);
        }
      }
    }
  }

  const ServingArguments& arguments_;
  const int which_;
  Cursor ring_;
  int turn_ = ptx::cta_in_cluster();
};

}  // namespace jax_overlap::sm90
