// What all threads of a CTA do before the first tile and after the last, on any architecture.
//
// Misaligned arrays are copied here, and not by launches of their own. Under a `scan`, XLA updates
// one CUDA graph with each iteration's addresses, and an update cannot change the number of nodes.
#pragma once

#include "kernels/common/elements.cuh"
#include "kernels/fused/exchange.cuh"

namespace jax_overlap {

// Copies share `piece` of `pieces`, with aligned stores whatever the two addresses.
JO_DEVICE void copy_share(const Realignment::Copy& copy, int piece, int pieces) {
  const u32 head = -reinterpret_cast<u64>(copy.to) % kVectorBytes;
  const u64 vectors = (copy.bytes - head) / kVectorBytes;
#pragma unroll 2
  for (u64 i = piece * blockDim.x + threadIdx.x; i < vectors; i += pieces * blockDim.x) {
    uint4 vector;
    memcpy(&vector, copy.from + head + i * kVectorBytes, kVectorBytes);
    *reinterpret_cast<uint4*>(copy.to + head + i * kVectorBytes) = vector;
  }
  // An array is whole vectors, so its head and its tail make up one.
  if (const u32 byte = threadIdx.x; piece == 0 && head != 0 && byte < kVectorBytes) {
    const u64 at = byte < head ? byte : vectors * kVectorBytes + byte;
    copy.to[at] = copy.from[at];
  }
}

// Returns once every input is in its aligned copy, or the call has failed.
JO_DEVICE void realign_inputs(const Realignment& realignment, Exchange& exchange) {
  while (true) {
    if (threadIdx.x == 0) exchange.realigned_piece = claim_realignment(exchange.call);
    __syncthreads();
    const int piece = exchange.realigned_piece;
    if (piece >= kRealignedPieces) break;
#pragma unroll 1
    for (int i = 0; i < realignment.inputs; ++i) {
      copy_share(realignment.input[i], piece, kRealignedPieces);
    }
    __syncthreads();
    if (threadIdx.x == 0) count_realignment(exchange.call);
  }
  if (threadIdx.x == 0) await_realignment(exchange.call);
  __syncthreads();
}

// The last CTA's duties: zero the arrival counters, leave no plausible number after a fault, and
// deliver misaligned results.
template <typename AnyJob>
JO_DEVICE void tidy_up(const AnyJob& job, const Exchange& exchange) {
  // The peers have not heard of a local call, so it has no number.
  if (is_local(job.plan.kind) && threadIdx.x == 0) job.group->sequence = exchange.call.sequence;
  const int counters = exchange.call.own != nullptr ? job.plan.counters() : 0;
#pragma unroll 1
  for (int i = threadIdx.x; i < counters; i += blockDim.x) exchange.call.rows_done[i] = 0;
  if (exchange.departure.failed) {
#pragma unroll 1
    for (const auto& result : job.results) {
#pragma unroll 1
      for (u64 i = threadIdx.x; i < result.bytes / kVectorBytes; i += blockDim.x) {
        static_cast<uint4*>(result.array)[i] = {kNanWord, kNanWord, kNanWord, kNanWord};
      }
    }
    __syncthreads();
  }
#pragma unroll 1
  for (int i = 0; i < job.realignment.results; ++i) copy_share(job.realignment.result[i], 0, 1);
}

}  // namespace jax_overlap
