// Serves the queue of errands. None of them waits for the second matmul.
#pragma once

#include "kernels/fused/serving/norm.cuh"
#include "kernels/fused/serving/pieces.cuh"

namespace jax_overlap::serving {

// By one warp of the call. No line waits for this, but the call cannot end without it.
JO_DEVICE void greet_peers(Call& call) {
  if (warp_has_failed(call)) return;
  const int peer = ptx::lane();
  const bool exists = peer < call.ranks && peer != call.rank;
  if (exists) post_signature(call, peer);
  __syncwarp();
  u64 seen = call.signature;
  const auto missing = [&] {
    if (exists) seen = read_signature(call, peer);
    return is_current(call, seen) ? kNobody : peer;
  };
  if (!await_together(call, FaultKind::kAbsent, missing)) return;
  if (seen != call.signature) fail(call, FaultKind::kMismatch, peer);
  __syncwarp();
}

// Returns when the queue is empty, or on a fault.
template <DType kDType, int kSources = 2>
JO_DEVICE void run_errands(const Job& job, Exchange& exchange) {
  const Plan& plan = job.plan;
  if constexpr (kSources < kMaxRanks) {
    if (plan.ranks > kSources) return run_errands<kDType, 2 * kSources>(job, exchange);
  }
  const int tiles = (plan.matmuls[0].pairs + plan.matmuls[1].pairs) * kClusterCtas;
  int claimed = claim(&job.group->next_transfer);
  while (true) {
    const int ticket = ptx::from_lane_0(claimed);
    if (ticket >= plan.errands || warp_has_failed(exchange.call)) return;
    const Errand errand = plan.errand_at(ticket);
    const Tracer tracer{job, tiles + ticket};
    tracer.claimed(errand.kind == Errand::kTake ? TraceKind::kPull
                   : errand.kind == Errand::kSend && plan.kind != Kind::kAllGather
                       ? TraceKind::kSum
                       : TraceKind::kStage);
    // Holding the next ticket blocks nobody, since this errand then waits for nothing later.
    const auto begin = [&] {
      tracer.ready();
      if (job.instruments.delay_ns != 0 && ticket == job.instruments.delayed_transfer) {
        pause_together_until(clock_ns() + job.instruments.delay_ns);
      }
      claimed = claim(&job.group->next_transfer);
    };
    const bool done = errand.kind == Errand::kNorm
                          ? RowNorm<kDType>(job, exchange.call, errand.index).run(begin)
                          : Piece<kDType, kSources>(job, exchange, errand).run(begin);
    __syncwarp();
    if (!done) return;
    tracer.done();
  }
}

}  // namespace jax_overlap::serving
