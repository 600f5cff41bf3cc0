// What every architecture's serving kernel takes as its argument.
#pragma once

#include "kernels/fused/serving/plan.h"

namespace jax_overlap::serving {

// The arrays that the phases share. Those that a call lacks are null.
struct Arrays {
  std::byte* exchanged;  // The gathered x, or a reduction's result.
  const std::byte* residual;
  std::byte* outputs[kMaxParts];  // Of the second matmul.
  const void* biases[kMaxParts];
};

struct Job : JobOf<Plan> {
  Arrays arrays;
};

constexpr Arrays arrays_of(const Problem& problem, const Operands& operands) {
  const bool gathers = problem.gathers();
  Arrays arrays{static_cast<std::byte*>(gathers ? operands.gathered : operands.out[0]),
                static_cast<const std::byte*>(operands.residual)};
  for (int i = 0; i < (gathers ? kMaxParts : kMaxSequels); ++i) {
    arrays.outputs[i] = static_cast<std::byte*>(gathers ? operands.out[i] : operands.sequel_out[i]);
    arrays.biases[i] = gathers ? operands.epilogue[i].bias : nullptr;
  }
  return arrays;
}

}  // namespace jax_overlap::serving
