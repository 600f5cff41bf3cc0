// The fused kernel: one persistent launch multiplies tiles and exchanges them with the peers.
//
// `K` is a variant's ConfigOf with four policies, each of which declares its shared `Memory`:
//
//   Scheduler  turns tickets into tiles
//   Loader     fills the ring. Its `Feeder` tells it, from the steward warp, where a tile's
//              operands lie and how much of them has arrived.
//   Epilogue   finishes a tile's sums in the consumers' registers
//   Exchange   enters the call, and moves data between ranks. Its `Delivery` takes a tile out of
//              the registers, and its `Storer` out of the outbox.
#pragma once

#include "kernels/fused/ends.cuh"
#include "kernels/fused/sm90/consumer.cuh"
#include "kernels/fused/sm90/steward.cuh"

namespace jax_overlap::sm90 {

// Returns once both CTAs have set up their barriers, and every input is aligned. The steward of the
// cluster's first CTA gets the first ticket, in lane 0.
template <typename K>
JO_DEVICE int start_cta(const typename K::Arguments& arguments, int warp) {
  // The round trips to memory run side by side, each on its own warp.
  Exchange& exchange = shared().exchange;
  int ticket = 0;
  if (warp == kStewardWarp) {
    if (ptx::lane() == 0 && ptx::cta_in_cluster() == 0) {
      ticket = K::Scheduler::first_ticket(arguments);
    }
  } else if (warp == kFirstMoverWarp) {
    if (ptx::lane() == 0) exchange.entry_order = entry_order(arguments.group);
  } else if (warp == kFirstMoverWarp + 1) {
    K::Exchange::enter(arguments);
    if (ptx::lane() == 0) set_patience();
  } else if (warp == kFirstConsumerWarp) {
    if (ptx::elected()) init_barriers(K::Loader::kFillers, K::Loader::kWarps, K::Loader::kAskers);
  } else {
    K::Loader::prefetch(arguments, warp);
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

template <typename K>
JO_DEVICE void run_cta(const typename K::Arguments& arguments) {
  static_assert(sizeof(Memory<K>) <= kSharedBytes);
  // A consumer's thread holds one set of sums or two. The other warps get what that leaves.
  constexpr int kRegisters = K::kPromotes ? 216 : 192 - K::Exchange::kExtraRegisters / 2;
  const int warp = ptx::from_lane_0(threadIdx.x / 32);
  const int first_ticket = start_cta<K>(arguments, warp);

  if (warp >= kFirstConsumerWarp) {
    ptx::grow_registers<kRegisters>();
    Consumer<K>(arguments, warp - kFirstConsumerWarp).run();
  } else {
    ptx::shrink_registers<3 * kLaunchRegisters - 2 * kRegisters>();
    if (warp == kStewardWarp) {
      Steward<K>(arguments).run(first_ticket);
    } else if (warp == kLoaderWarp || K::Loader::kWarps > 1) {
      typename K::Loader(arguments).run(warp);
    }
  }
  __syncwarp();

  // A CTA stays until the other has stopped signalling its barriers and loading into its ring.
  // Under compute-sanitizer arriving blocks, so only warps that no tile waits for do it early.
  Exchange& exchange = shared().exchange;
  const bool pushes = K::Exchange::pushes(arguments);
  if (pushes) ptx::cluster_arrive();
  if (warp >= kFirstMoverWarp) {
    // The consumers join the movers once the tiles have run out.
    const int order = ptx::from_lane_0(exchange.entry_order);
    K::Exchange::move(arguments, warp - kFirstMoverWarp, order);
  }
  __syncwarp();
  if (!pushes) ptx::cluster_arrive();
  ptx::cluster_wait();
  __syncthreads();

  if (threadIdx.x == 0) {
    Call& call = exchange.call;
    if (stalled()) fail(call, FaultKind::kStalled, call.rank);
    const bool proven = pushes && arguments.realignment.results == 0;
    exchange.departure = leave_call(call, gridDim.x, proven ? Writes::kProven : Writes::kUnproven);
  }
  __syncthreads();
  if (exchange.departure.last) tidy_up(arguments, exchange);
}

}  // namespace jax_overlap::sm90
