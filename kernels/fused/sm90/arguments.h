// The fused kernel's one argument, and how the host fills it.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/fused/job.h"
#include "kernels/fused/sm90/tensor_map.h"

namespace jax_overlap::sm90 {

inline constexpr int kStepDepth = kStepBytes / kOperandBytes;

// Shared memory: a ring of stages, each one step of a block's rows and of its tile's strips.
inline constexpr int kRingBytes = 192 << 10;
inline constexpr int kSwizzleRows = 8;
inline constexpr int kMaxStages = 16;
inline constexpr int kStageStripBytes = kStripColumns * kStepBytes;

// A block has twelve warps, the most with which ptxas takes a wgmma of full width. Its threads
// start with equal shares of the SM's registers, and then trade.
inline constexpr int kBlockThreads = 12 * 32, kLaunchRegisters = 168;
inline constexpr int kSharedBytes = 227 << 10;

struct Maps {
  // A reduction's x, by part. A gather has the gathered x first, then its own shard.
  TensorMap x[kMaxParts];
  TensorMap w[kMaxParts];
  TensorMap out[kMaxParts];  // Gathers only.
};

// The corner of the weight that the first tiles start with, as equal runs of bytes.
struct Corner {
  int runs;  // In each range of K.
  u32 run_bytes;
  u32 pitch;
  u64 range_pitch;
};

struct Arguments : Maps, Job {
  Corner corner;
  int stages;
  int stage_bytes;
  int rows_bytes;    // Of a stage; the strips follow.
  int box_rows;      // Fewer than a block's where the whole call has fewer.
  int last_box_row;  // The last at which a whole box of x exists.
};

cudaError_t make_arguments(const Problem& problem, const Job& job, Arguments& arguments);

}  // namespace jax_overlap::sm90
