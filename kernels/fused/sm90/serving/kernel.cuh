// The serving kernel: one launch takes a call with few rows through all its phases.
//
// Nothing is staged and nothing waits for a signature. Consumers push their tiles straight to the
// owners, and the second matmul's weight streams into the ring while the movers exchange its rows.
#pragma once

#include "kernels/fused/ends.cuh"
#include "kernels/fused/serving/mover.cuh"
#include "kernels/fused/sm90/main_loop.cuh"
#include "kernels/fused/sm90/serving/delivery.cuh"
#include "kernels/fused/sm90/serving/loaders.cuh"

namespace jax_overlap::sm90 {

template <DType kDType>
class ServingConsumer : TileReader {
 public:
  JO_DEVICE ServingConsumer(const ServingArguments& arguments, int which, int warp)
      : TileReader(arguments, which), warp_(warp) {}

  // Returns whether there was a tile for it.
  template <int kStrips = 1>
  JO_DEVICE bool run() {
    if constexpr (kStrips == 1) {
      if (warp_ / 4 >= matmul.warpgroups()) return false;
    }
    if constexpr (kStrips < kMaxTileStrips) {
      if (matmul.tile_strips != kStrips) return run<kStrips + 1>();
    }
    bool worked = false;
    for (; next(); worked = true) {
      const serving::Tracer tracer{arguments, pair_number() * kClusterCtas + ptx::cta_in_cluster()};
      const bool traces = arguments.instruments.trace != nullptr && warp_ == 0;
      if (traces) {
        tracer.claimed(TraceKind::kTile);
        wait_for(barriers.loaded[ring_.slot], ring_.parity);
        tracer.ready();
      }
      WarpTile<kDType> own(*this, warp_);
      float sums[kStrips * kStripSums] = {};
      matmul.transposed ? multiply<false>(sums) : multiply<true>(sums);
      own.deliver(sums);
      if (traces) tracer.done();
    }
    return worked;
  }

 private:
  template <bool kWDown, int kSums>
  JO_DEVICE void multiply(float (&sums)[kSums]) {
    const u32 start = ptx::matrix_position(shared().ring);
    const Stages stages{start + warp_ / 4 * (kBlockRows / 2) * (kStepBytes / 16),
                        start + u32(form.rows_bytes) / 16, u32(form.stage_bytes) / 16};
    MainLoop<false, kWDown> loop(barriers.consumed);
    loop.ring = ring_;
    int previous_slot = -1;
#pragma unroll 1
    for (int step = 0; step < tile.steps; ++step) {
      wait_for(barriers.loaded[loop.ring.slot], loop.ring.parity);
      loop.template start_step<kDType, kDType>(sums, stages, 0, true);
      ptx::mma_wait<1>();
      loop.release_stage(previous_slot);
      previous_slot = loop.ring.slot;
      loop.ring.advance(form.stages);
    }
    loop.finish(sums, previous_slot);
    ring_ = loop.ring;
  }

  const int warp_;
  Cursor ring_;
};

// By one thread, while the tickets are drawn. The weights' own first rows would gain nothing in L2,
// and would hold up the call's other first reads.
JO_DEVICE void prefetch_operands(const ServingArguments& arguments) {
  const serving::Plan& plan = arguments.plan;
#pragma unroll
  for (int which = 0; which < 2; ++which) {
    if (plan.matmuls[which].pairs == 0) continue;
    ptx::prefetch_map(&arguments.maps[which].w[0]);
    ptx::prefetch_map(&arguments.maps[which].x);
  }
  if (blockIdx.x == 0 && plan.norm.exists()) {
    ptx::prefetch_bytes(arguments.operands.norm_scale, plan.columns * plan.norm.scale_bytes());
  }
}

// Returns once both CTAs have set up their barriers, and every input is aligned. Warps that start
// with a ticket get it in lane 0.
JO_DEVICE int start_serving(const ServingArguments& arguments, int warp) {
  // The round trips to memory run side by side.
  Exchange& exchange = shared().exchange;
  int ticket = 0;
  if (warp == kWeightWarp) {
    if (ptx::cta_in_cluster() == 0) {
      ticket = claim_tile(arguments, arguments.plan.matmuls[0].pairs == 0);
    }
  } else if (warp == kRowWarp) {
    if (ptx::elected()) prefetch_operands(arguments);
  } else if (warp == kFirstMoverWarp) {
    if (ptx::lane() == 0) exchange.entry_order = entry_order(arguments.group);
  } else if (warp == kFirstMoverWarp + 1) {
    serving::read_group(arguments, exchange);
    if (ptx::lane() == 0) set_patience();
  } else if (ptx::elected()) {
    init_serving_barriers(arguments, warp - kFirstConsumerWarp);
  }
  __syncwarp();
  ptx::cluster_arrive();
  __syncthreads();
  ptx::cluster_wait();
  if (arguments.realignment.inputs != 0) [[unlikely]] {
    realign_inputs(arguments.realignment, exchange);
    ptx::fence_tma_global();  // TMA reads what ordinary stores wrote.
  }
  return ticket;
}

template <DType kDType>
JO_DEVICE void run_serving_cta(const ServingArguments& arguments) {
  const serving::Plan& plan = arguments.plan;
  Exchange& exchange = shared().exchange;
  const int warp = ptx::from_lane_0(threadIdx.x / 32);
  int ticket = start_serving(arguments, warp);

  const bool has_first = plan.matmuls[0].pairs > 0, has_second = plan.matmuls[1].pairs > 0;
  if (warp >= kFirstMoverWarp) {
    bool moves = true;
    if (const int own = warp - kFirstConsumerWarp; own >= 0) {
      ServingConsumer<kDType>(arguments, 0, own).run();
      moves = !ServingConsumer<kDType>(arguments, 1, own).run() && plan.needs_help;
    } else if (warp == kFirstMoverWarp && ptx::from_lane_0(exchange.entry_order) == 0) {
      serving::greet_peers(exchange.call);
    }
    if (moves) serving::run_errands<kDType>(arguments, exchange);
  } else if (warp == kRowWarp) {
    if (has_first) RowsLoader(arguments, 0).run();
    if (has_second) RowsLoader(arguments, 1).run();
  } else {
    if (has_first) ticket = WeightLoader(arguments, 0).run(ticket);
    if (has_second) WeightLoader(arguments, 1).run(ticket);
  }

  // A CTA stays until the other has stopped signalling its barriers and loading into its ring.
  __syncwarp();
  ptx::cluster_arrive();
  ptx::cluster_wait();
  __syncthreads();

  if (threadIdx.x == 0) {
    Call& call = exchange.call;
    if (stalled()) fail(call, FaultKind::kStalled, call.rank);
    exchange.departure = leave_call(call, gridDim.x);
  }
  __syncthreads();
  if (exchange.departure.last) tidy_up(arguments, exchange);
}

#define JO_DEFINE_SERVING_KERNEL(name, variant)                                                    \
  extern "C" __global__ void __cluster_dims__(kClusterCtas, 1, 1)                                  \
      __launch_bounds__(kCtaThreads, 1) name(const __grid_constant__ ServingArguments arguments) { \
    run_serving_cta<variant.dtype>(arguments);                                                     \
  }

}  // namespace jax_overlap::sm90
