// What all threads of a block do before the first tile and after the last, on any architecture.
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

// Returns once every input is in its stand-in, or the call has failed.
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

JO_DEVICE void fill_with_nan(void* array, u64 bytes) {
#pragma unroll 1
  for (u64 i = threadIdx.x; i < bytes / kVectorBytes; i += blockDim.x) {
    static_cast<uint4*>(array)[i] = {kNanWord, kNanWord, kNanWord, kNanWord};
  }
}

// The last block's duties: zero the arrival counters, leave no plausible number after a fault, and
// deliver misaligned results.
template <typename Formats>
JO_DEVICE void tidy_up(const Job& job, const Exchange& exchange) {
  const Plan& plan = job.plan;
  const bool gather = plan.gathers();
  if (gather && exchange.call.own != nullptr) {
#pragma unroll 1
    for (int i = threadIdx.x; i < plan.blocks * plan.slices; i += blockDim.x) {
      exchange.call.rows_done[i] = 0;
    }
  }
  if (exchange.departure.failed) {
    const u64 rows = plan.output_rows;
#pragma unroll 1
    for (int i = 0; i < plan.outputs; ++i) {
      const int bytes = element_bytes(plan.wide ? DType::kFloat32 : Formats::kOut);
      fill_with_nan(job.operands.out[i], rows * plan.columns[i] * bytes);
    }
    if (gather) fill_with_nan(job.operands.gathered, rows * plan.row_bytes);
    __syncthreads();
  }
#pragma unroll 1
  for (int i = 0; i < job.realignment.results; ++i) copy_share(job.realignment.result[i], 0, 1);
}

}  // namespace jax_overlap
