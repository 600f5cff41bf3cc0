// What every architecture's fused kernel takes as its argument.
#pragma once

#include "kernels/common/launch.h"
#include "kernels/fused/plan.h"
#include "kernels/protocol/group.h"

namespace jax_overlap {

struct Job {
  Plan plan;
  Operands operands;
  Instruments instruments;
  Group* group;
  Realignment realignment;
};

// The operands' dtype and the weight's layout, for which a kernel is compiled. A bias has that
// dtype too, and so have the partial products and the outputs unless the plan is `wide`.
template <DType kInput, Layout kWeight>
struct Formats {
  static constexpr DType kX = kInput, kOut = kInput;
  static constexpr bool kTransposed = kWeight == Layout::kColumnMajor;

  static constexpr bool describe(const Problem& problem) {
    return problem.x.dtype == kX && problem.w == Format{kX, kWeight};
  }
};

}  // namespace jax_overlap
