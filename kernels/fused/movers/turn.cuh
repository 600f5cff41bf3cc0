// One warp's turn at a transfer: what every kind of transfer does before and after its data moves.
#pragma once

#include "kernels/fused/exchange.cuh"

namespace jax_overlap {

// Joins the lanes' waits: what one lane acquired, the whole warp may then read.
JO_DEVICE bool all_arrived(bool arrived) {
  __syncwarp();
  return __all_sync(ptx::kAllLanes, arrived);
}

class Turn {
 public:
  JO_DEVICE Turn(const Job& job, Exchange& exchange)
      : job(job), plan(job.plan), exchange(exchange), call(exchange.call) {}

  const Job& job;
  const Plan& plan;
  Exchange& exchange;
  Call& call;

  JO_DEVICE void join_queue(bool stages) {
    stages_ = stages;
    claim();
  }

  // Takes up the ticket that was claimed last. False if the queue has run out.
  JO_DEVICE bool start(Transfer& transfer) {
    const int ticket = ptx::from_lane_0(claimed_);
    if (ticket >= (stages_ ? plan.stages : plan.transfers)) return false;
    transfer = stages_ ? stage_at(plan, ticket) : transfer_at(plan, call.rank, ticket);
    number_ = ticket + (stages_ ? plan.transfers : 0);
    if (traces()) event() = {trace_kind(transfer.kind), blockIdx.x, clock_ns(), 0, 0};
    return true;
  }

  // Joins the lanes' waits. The next ticket is claimed here, so that its round trip hides behind
  // the data's. Holding it blocks nobody, since this transfer depends on nothing later.
  JO_DEVICE bool begin(bool arrived, int link_bytes, int batches = 1) {
    if (!all_arrived(arrived)) return false;
    if (traces()) event().ready = clock_ns();
    const Instruments& instruments = job.instruments;
    if (instruments.delay_ns != 0 && number_ == instruments.delayed_transfer) {
      pause_until(clock_ns() + instruments.delay_ns);
    }
    cross_link(link_bytes, batches);
    claim();
    return true;
  }

  JO_DEVICE void finish() const {
    if (traces()) event().done = clock_ns();
  }

  // Takes no time but on the mirror rig's simulated link.
  JO_DEVICE void cross_link(int bytes, int batches = 1) const {
    if (exchange.link.ns_per_byte != 0 && bytes != 0 && ptx::lane() == 0) {
      exchange.link.cross(*job.group, bytes, batches);
    }
    __syncwarp();
  }

  // Every lane's stores come before every lane's flag.
  JO_DEVICE void flag_peers(int index) const {
    exchange.link.await_remote_stores();
    __syncwarp();
    release_data();
    const int peer = ptx::lane();
    if (peer < plan.ranks && peer != call.rank) post_flag(call, peer, index);
    exchange.link.note_remote_stores();
  }

 private:
  JO_DEVICE void claim() {
    u32* queue = stages_ ? &job.group->next_stage : &job.group->next_transfer;
    claimed_ = ptx::lane() == 0 ? ptx::take_ticket(queue) : 0;
  }

  JO_DEVICE bool traces() const { return job.instruments.trace != nullptr && ptx::lane() == 0; }

  JO_DEVICE TraceEvent& event() const {
    return job.instruments.trace[plan.tile_pairs * kClusterCtas + number_];
  }

  JO_DEVICE static TraceKind trace_kind(TransferKind kind) {
    if (kind == TransferKind::kStage) return TraceKind::kStage;
    const bool sums = kind == TransferKind::kSum || kind == TransferKind::kCells;
    return sums ? TraceKind::kSum : TraceKind::kPull;
  }

  bool stages_;
  int claimed_;  // In lane 0, and perhaps still in flight.
  int number_;   // Stages count after the transfers.
};

}  // namespace jax_overlap
