// Zeros for the rows of a result that belong to no expert. Each function takes a whole warp.
#pragma once

#include "kernels/fused/grouped/tiles.cuh"

namespace jax_overlap::grouped {

// None if the sizes are bad.
JO_DEVICE int padding_chunks(const Job& job, const Census& census) {
  return ceil_div(max(job.plan.rows - census.rows, 0), kChunk);
}

JO_DEVICE void clear_chunk(const Job& job, const Census& census, int chunk) {
  const u64 pitch = job.plan.out_columns * kElementBytes, first = census.rows + chunk * kChunk;
  const u64 end = lesser<u64>(first + kChunk, job.plan.rows) * pitch;
  for (u64 byte = first * pitch + ptx::lane() * kVectorBytes; byte < end;
       byte += 32 * kVectorBytes) {
    ptx::store_result(static_cast<std::byte*>(job.operands.out[0]) + byte, {});
  }
  __syncwarp();
}

// For a call that has no transfers, and so leaves their queue to this.
JO_DEVICE void clear_padding(const Job& job, const Census& census) {
  const int chunks = padding_chunks(job, census);
  while (chunks != 0) {
    const int chunk =
        ptx::from_lane_0(ptx::lane() == 0 ? ptx::take_ticket(&job.group->next_transfer) : 0);
    if (chunk >= chunks) return;
    clear_chunk(job, census, chunk);
  }
}

}  // namespace jax_overlap::grouped
