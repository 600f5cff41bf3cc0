// The one argument of a dense call's kernel, and how the host fills it.
#pragma once

#include "kernels/fused/job.h"
#include "kernels/fused/sm90/hidden.h"

namespace jax_overlap::sm90 {

struct Maps {
  // A reduction's x, by part. A gather has the gathered x first, then its own shard.
  TensorMap x[kMaxParts];
  TensorMap w[kMaxParts];
  TensorMap out[kMaxParts];  // Unless it reduces.
};

// The corner of the weight that the first tiles start with, as equal runs of bytes.
struct Corner {
  int runs;  // In each range of K.
  u32 run_bytes;
  u32 pitch;
  u64 range_pitch;
};

struct DenseArguments : Maps, Job {
  Corner corner;
  int stages;
  int stage_bytes;
  int rows_bytes;    // Of a stage; the strips follow.
  int box_rows;      // Fewer than a block's where the whole call has fewer.
  int last_box_row;  // The last at which a whole box of x exists.
  bool encoded;      // The driver took every map, and the arrays lie as they must.
};

// Only the kernels that use the further members take them.
struct TrainingArguments : DenseArguments {
  HiddenArrays hidden;
  TensorMap guest[2], guest_out;
};

static_assert(sizeof(TrainingArguments) <= 4096, "CUDA 12.0 takes no more");

TrainingArguments make_arguments(const Problem& problem, const Job& job);

}  // namespace jax_overlap::sm90
