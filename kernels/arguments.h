// The fused kernel's one argument, and how the host fills it.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include "kernels/group.h"
#include "kernels/plan.h"

namespace jax_overlap {

// Shared memory: a ring of stages, each one step of a block's rows and of its tile's strips.
inline constexpr int kRingBytes = 192 << 10;
inline constexpr int kMaxStages = 16;
inline constexpr int kStageRowsBytes = kBlockRows * kStepDepth * kElementBytes;
inline constexpr int kStageStripBytes = kStripColumns * kStepDepth * kElementBytes;

struct Arguments {
  // A reduction's x, by part. A gather has the gathered x first, then its own shard.
  CUtensorMap x[kMaxParts];
  CUtensorMap w[kMaxParts];
  CUtensorMap out[kMaxParts];  // Gathers only.
  Plan plan;
  Operands operands;
  Instruments instruments;
  Group* group;
  int stages;
  int stage_bytes;
  int rows_bytes;    // Of a stage; the strips follow.
  int box_rows;      // Fewer than a block's where the whole call has fewer.
  int last_box_row;  // No load of x starts after this row.
};

// Finds the driver's tensor-map encoder, so that make_arguments() need not.
cudaError_t load_map_encoder();

cudaError_t make_arguments(const Problem& problem, const Operands& operands, const Tuning& tuning,
                           const Instruments& instruments, Group* group, int clusters,
                           Arguments& arguments);

}  // namespace jax_overlap
