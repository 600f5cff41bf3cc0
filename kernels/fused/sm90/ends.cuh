// How all threads of a block start together and end together, in the dense and the grouped kernels.
#pragma once

#include "kernels/fused/ends.cuh"
#include "kernels/fused/sm90/block.cuh"

namespace jax_overlap::sm90 {

// Returns once both blocks have set up their barriers, and every input is aligned.
JO_DEVICE void start_together(const Realignment& realignment) {
  __syncwarp();
  ptx::cluster_arrive();
  __syncthreads();
  ptx::cluster_wait();
  if (realignment.inputs != 0) [[unlikely]] {
    realign_inputs(realignment, shared().exchange);
    ptx::fence_engine_global();  // The copy engine reads what ordinary stores wrote.
  }
}

// By one thread, once the block's others have finished.
JO_DEVICE void report_stall() {
  Call& call = shared().exchange.call;
  if (stalled()) fail(call, FaultKind::kStalled, call.rank);
}

}  // namespace jax_overlap::sm90
