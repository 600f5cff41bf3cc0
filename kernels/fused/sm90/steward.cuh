// The steward warp: posts the call's signature, and by turns schedules a tile and stores the last.
#pragma once

#include "kernels/fused/sm90/scheduler.cuh"
#include "kernels/fused/sm90/storer.cuh"

namespace jax_overlap::sm90 {

// Storing a tile ends only once the math warps have come this far into the next.
inline constexpr int kStepsToStore = kLastHandOverStep + 1;

JO_DEVICE void run_steward(const Arguments& arguments, int ticket) {
  const Plan& plan = arguments.plan;
  Shared& block = shared();
  Call& call = block.exchange.call;
  bool may_store = !__any_sync(ptx::kAllLanes, call.has_failed());
  if (const int peer = ptx::lane();
      ptx::from_lane_0(block.exchange.entry_order) == 0 && may_store) {
    if (peer < plan.ranks && peer != call.rank) post_signature(call, peer);
    __syncwarp();
  }

  Scheduler scheduler(arguments);
  const bool claims_early = claim_step(plan) == 0;
  Tile previous{};
  Posted current = scheduler.post(ticket), next{};
  u32 parity = 0;
  while (true) {
    const bool ends = current.tile.strips == 0;
    scheduler.follow(current, kStepsToStore);
    if (claims_early && !ends) next = scheduler.post(scheduler.claim());
    if (plan.pushes()) {
      // The math warps send the tiles themselves, to inboxes that alternate.
    } else if (previous.strips != 0) {
      store_tile(arguments, previous, may_store, parity);
    } else if (!plan.gathers()) {
      // The workspace is free once every rank has left the last call.
      may_store = await_peers(block.exchange);
    }
    if (ends) break;
    scheduler.follow(current, plan.steps);
    if (!claims_early) next = scheduler.post(scheduler.claim());
    previous = current.tile;
    current = next;
  }
  ptx::wait_stores_done();
  // Off the path from the last tile to the call's end.
  if (plan.pushes() && await_peers(block.exchange)) heed_abort(call);
}

}  // namespace jax_overlap::sm90
