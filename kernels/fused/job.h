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

// The dtypes and the weight's layout for which a kernel is compiled. A bias has the output's dtype.
template <DType kInput, Layout kWeight, DType kPartialSum = kInput, DType kOutput = kInput>
struct Formats {
  static constexpr DType kX = kInput, kW = kInput, kPartial = kPartialSum, kOut = kOutput;
  static constexpr bool kTransposed = kWeight == Layout::kColumnMajor;

  static constexpr bool describe(const Problem& problem) {
    return problem.x.dtype == kX && problem.w == Format{kW, kWeight} &&
           problem.partial.dtype == kPartial && problem.out.dtype == kOut;
  }
};

}  // namespace jax_overlap
