// What a CTA's warps share of the exchange with the peers, on any architecture.
#pragma once

#include "kernels/common/ptx.cuh"
#include "kernels/fused/job.h"
#include "kernels/fused/schedule.h"
#include "kernels/fused/simulated_link.cuh"
#include "kernels/protocol/packets.h"

namespace jax_overlap {

// It lives in shared memory.
struct Exchange {
  Call call;
  Leg legs[kMaxParts];
  // For packets and lines.
  Cell* outgoing[kMaxRanks];  // This rank's slot at each rank.
  Cell* incoming[kMaxRanks];  // What a sum reads: by range of K, then by rank.
  std::byte* spill;
  SimulatedLink link;
  u32 entry_order;
  int peers_entered;
  int realigned_piece;
  Departure departure;
};

JO_DEVICE bool warp_has_failed(Call& call) { return __any_sync(ptx::kAllLanes, call.has_failed()); }

// By one thread.
template <typename AnyJob>
JO_DEVICE void begin_exchange(const AnyJob& job, Exchange& exchange) {
  const SimulatedLink link{job.group->link_ns_per_byte, job.group->link_latency_ns, 0};
  begin_call(exchange.call, job.group, job.plan.ranks, job.plan.signature, *job.operands.position);
  exchange.link = link;
  exchange.peers_entered = 0;
}

// By one whole warp.
JO_DEVICE void read_group(const Job& job, Exchange& exchange) {
  const Plan& plan = job.plan;
  if (ptx::lane() == 0) begin_exchange(job, exchange);
  __syncwarp();
  const int lane = ptx::lane();
  if (lane < kMaxParts) exchange.legs[lane] = leg_at(plan, exchange.call.rank, lane);
  if (plan.pushes() && lane < plan.ranks * plan.splits) {
    const int rank = plan.by_ranks.remainder(lane), split = plan.by_ranks.quotient(lane);
    exchange.outgoing[lane] = inbox_at(exchange.call, rank);
    exchange.incoming[lane] = inbox_from(exchange.call, rank) + cell_index(plan, split, 0, 0, 0);
  }
}

JO_DEVICE void delay_tile(const Instruments& instruments, const Tile& tile) {
  if (instruments.delay_ns != 0 && tile.ticket == instruments.delayed_tile) {
    pause_until(clock_ns() + instruments.delay_ns);
  }
}

// Whether every rank has entered this call with the same signature, and so has left the last one.
JO_DEVICE bool await_peers(Exchange& exchange) {
  Call& call = exchange.call;
  // Pairs with the release below, by which one warp's acquire serves the whole CTA.
  if (__all_sync(ptx::kAllLanes, within_cta(exchange.peers_entered).load(kAcquire))) return true;
  if (warp_has_failed(call)) return false;
  const int peer = ptx::lane();
  const bool entered = peer >= call.ranks || peer == call.rank || await_signature(call, peer);
  __syncwarp();
  if (!__all_sync(ptx::kAllLanes, entered)) return false;
  if (exchange.link.latency_ns != 0) pause_until(clock_ns() + exchange.link.latency_ns);
  if (peer == 0) within_cta(exchange.peers_entered).store(1, kRelease);
  __syncwarp();
  return true;
}

}  // namespace jax_overlap
