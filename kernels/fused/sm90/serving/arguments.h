// The one argument of the serving kernel, and how the host fills it.
#pragma once

#include "kernels/fused/serving/job.h"
#include "kernels/fused/sm90/variants.h"

namespace jax_overlap::sm90 {

inline constexpr int kMostServingStages = 20;

// How a matmul fills the ring. A stage holds one step of a tile's rows, and then of its strips.
struct RingForm {
  int stages;
  int stage_bytes;
  int rows_bytes;
  int loaded_bytes;  // Without the rows that only pad a stage.
  int last_row;      // The last at which a block exists.
};

struct MatmulMaps {
  TensorMap x;
  TensorMap w[kMaxParts];
};

struct ServingArguments : serving::Job {
  MatmulMaps maps[2];
  RingForm rings[2];
  bool encoded;
};

static_assert(sizeof(ServingArguments) <= 4096, "CUDA 12.0 takes no more");

ServingArguments make_arguments(const Problem& problem, const JobOf<serving::Plan>& job);

}  // namespace jax_overlap::sm90
