// The grouped kernel: the dense kernel's warps, main loop and protocol, on tiles that follow the
// routing.
#pragma once

#include "kernels/fused/grouped/combine.cuh"
#include "kernels/fused/sm90/ends.cuh"
#include "kernels/fused/sm90/grouped/loader.cuh"
#include "kernels/fused/sm90/grouped/steward.cuh"
#include "kernels/fused/sm90/main_loop.cuh"
#include "kernels/fused/sm90/outbox.cuh"

namespace jax_overlap::sm90 {

template <Grouped kKind, DType kDType, bool kTransposed>
JO_DEVICE void multiply_tiles(const GroupedArguments& arguments, int warp) {
  const u32 ring = ptx::matrix_position(shared().ring);
  const u32 own_rows = ring + warp / 4 * kGroupedRowsBytes / 2 / 16;
  Stages stages{own_rows, ring + kGroupedRowsBytes / 16, kGroupedStageBytes / 16};
  MainLoop<is_local(kKind), !kTransposed, (kFillers<kKind> > 1)> loop;
  Outbox<kDType> outbox(warp);
  Cursor tiles;
  const auto next_tile = [&] {
    const int steps = await_tile(tiles);
    if constexpr (kKind == Grouped::kCombine) {
      const int skipped = skipped_rows(arguments, grouped_shared().tiles[tiles.slot]);
      stages.x = own_rows + ptx::from_lane_0(skipped) * (kStepBytes / 16);
    }
    release_tile_if(steps != 0 && ptx::lane() == 0, tiles);
    tiles.advance(kTileSlots);
    return steps;
  };
  float sums[kMaxTileStrips * kStripSums] = {};
  for (int steps = next_tile(); steps != 0;) {
    const int hand_over_step = hand_over_step_of(warp, steps);
    int previous_slot = -1;
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      loop.template take_step<kDType, kDType>(sums, stages, step > 0, previous_slot);
      if (step == hand_over_step && outbox.holds()) outbox.hand_over_held(false);
      previous_slot = loop.ring.slot;
      loop.ring.advance(kGroupedStages);
    }
    steps = next_tile();
    loop.finish(sums, previous_slot);
    outbox.hand_over(sums);
  }
  if (outbox.holds()) outbox.hand_over_held(false);
}

// By one whole warp. Every block finds bad sizes by itself, before it uses any.
JO_DEVICE void enter_grouped(const grouped::Job& job) {
  Exchange& exchange = shared().exchange;
  const grouped::Census census = grouped::take_census(job);
  if (ptx::lane() != 0) return;
  begin_exchange(job, exchange);
  set_patience();
  grouped_shared().census = census;
  if (census.rows > job.plan.rows) fail(exchange.call, FaultKind::kBadSizes, exchange.call.rank);
}

// The last block's duties.
JO_DEVICE void tidy_up(const grouped::Job& job, const Exchange& exchange) {
  const grouped::Plan& plan = job.plan;
  if (is_local(plan.kind)) {
    // The peers have not heard of this call, so it has no number.
    if (threadIdx.x == 0) job.group->sequence = exchange.call.sequence;
  } else if (exchange.call.own != nullptr) {
#pragma unroll 1
    for (int i = threadIdx.x; i < grouped::kTilesDone + plan.slices; i += blockDim.x) {
      exchange.call.rows_done[i] = 0;
    }
  }
  if (exchange.departure.failed) {
    fill_with_nan(job.operands.out, plan.out_bytes);
    __syncthreads();
  }
#pragma unroll 1
  for (int i = 0; i < job.realignment.results; ++i) copy_share(job.realignment.result[i], 0, 1);
}

template <Grouped kKind, DType kDType, bool kTransposed>
JO_DEVICE void run_grouped_block(const GroupedArguments& arguments) {
  Shared& block = shared();
  const int warp = ptx::from_lane_0(threadIdx.x / 32);

  // The start-up's round trips to memory run side by side, each on its own warp.
  int first_ticket = 0;
  if (warp == kStewardWarp) {
    if (ptx::lane() == 0 && ptx::block_in_cluster() == 0) {
      first_ticket = ptx::take_ticket(&arguments.group->next_tile);
    }
  } else if (warp == kFirstMoverWarp) {
    if (ptx::lane() == 0) block.exchange.entry_order = entry_order(arguments.group);
  } else if (warp == kFirstMoverWarp + 1) {
    enter_grouped(arguments);
  } else if (warp == kFirstMathWarp) {
    if (ptx::elected()) init_barriers(kFillers<kKind>, kLoaders<kKind>, kClusterBlocks);
  }
  start_together(arguments.realignment);

  // A combine's movers hold sums too.
  constexpr int kMathRegisters = kWideRegisters - (kKind == Grouped::kCombine ? 8 : 0);
  if (warp >= kFirstMathWarp) {
    ptx::grow_registers<kMathRegisters>();
    multiply_tiles<kKind, kDType, kTransposed>(arguments, warp - kFirstMathWarp);
  } else {
    ptx::shrink_registers<kRegistersBeside<kMathRegisters>>();
    if (warp == kStewardWarp) {
      GroupedSteward<kKind>(arguments).run(first_ticket);
    } else if (warp == kLoaderWarp || kLoaders<kKind> > 1) {
      GroupedLoader<kKind, kTransposed>(arguments).run(warp);
    }
  }
  __syncwarp();

  // Every block's second mover stages, and the first block's first pulls, both to the end. The math
  // warps join in once the tiles have run out.
  if (warp >= kFirstMoverWarp) {
    const int order = ptx::from_lane_0(block.exchange.entry_order);
    const bool joins = warp >= kFirstMathWarp, second = warp == kFirstMoverWarp + 1;
    const bool pulls = joins || int(second * gridDim.x) + order < arguments.plan.pullers;
    const grouped::Census& census = grouped_shared().census;
    if constexpr (kKind == Grouped::kDispatch) {
      grouped::DispatchMover(arguments, block.exchange, census).run(second, pulls);
    } else if constexpr (kKind == Grouped::kCombine) {
      grouped::CombineMover<kDType>(arguments, block.exchange, census)
          .run(joins || second || !pulls);
    }
  }
  __syncwarp();
  ptx::cluster_arrive();
  ptx::cluster_wait();
  __syncthreads();

  if (threadIdx.x == 0) {
    report_stall();
    block.exchange.departure = leave_call(block.exchange.call, gridDim.x);
  }
  __syncthreads();
  if (block.exchange.departure.last) tidy_up(arguments, block.exchange);
}

// launch.cc lists them by name.
#define JO_GROUPED_KERNEL(name, kind, dtype, transposed)                               \
  extern "C" __global__ void __cluster_dims__(kClusterBlocks, 1, 1) __launch_bounds__( \
      kBlockThreads, 1) name(const __grid_constant__ GroupedArguments arguments) {     \
    run_grouped_block<Grouped::kind, DType::dtype, transposed>(arguments);             \
  }

}  // namespace jax_overlap::sm90
