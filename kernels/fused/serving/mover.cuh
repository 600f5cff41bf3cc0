// Serves the queue of errands. None of them waits for the second matmul.
#pragma once

#include "kernels/fused/serving/norm.cuh"
#include "kernels/fused/serving/pieces.cuh"

namespace jax_overlap::serving {

// By one warp of the call. No line waits for this, but the call cannot end without it.
JO_DEVICE void greet_peers(Exchange& exchange) {
  Call& call = exchange.call;
  if (warp_has_failed(call)) return;
  if (const int peer = ptx::lane(); peer < call.ranks && peer != call.rank)
    post_signature(call, peer);
  __syncwarp();
  await_peers(exchange);
}

JO_DEVICE int claim_errand(const Job& job) {
  return ptx::lane() == 0 ? ptx::take_ticket(&job.group->next_transfer) : 0;
}

// Returns when the queue is empty, or on a fault. `claimed` may still be in flight.
template <DType kDType, int kSources = 2>
JO_DEVICE void run_errands(const Job& job, Exchange& exchange, int claimed) {
  const Plan& plan = job.plan;
  if constexpr (kSources < kMaxRanks) {
    if (plan.ranks > kSources) return run_errands<kDType, 2 * kSources>(job, exchange, claimed);
  }
  const int tiles = (plan.matmuls[0].pairs + plan.matmuls[1].pairs) * kClusterCtas;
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
        pause_until(clock_ns() + job.instruments.delay_ns);
      }
      claimed = claim_errand(job);
      __syncwarp();
    };
    const bool done = errand.kind == Errand::kNorm
                          ? RowNorm<kDType>(job, exchange.call, errand.index).run(begin)
                          : Piece<kDType, kSources>(job, exchange, errand).run(begin);
    if (!done) return;
    tracer.done();
  }
}

}  // namespace jax_overlap::serving
