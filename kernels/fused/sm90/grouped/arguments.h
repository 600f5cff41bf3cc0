// The grouped kernel's one argument.
#pragma once

#include "kernels/fused/grouped/plan.h"
#include "kernels/fused/sm90/arguments.h"

namespace jax_overlap::sm90 {

// Each is a stack of matrices. An operand that is gathered by `rows` has none: the copy engine
// cannot follow them.
struct GroupedMaps {
  TensorMap x, w;
  TensorMap out;  // In windows, since a whole box would run over the next expert's rows.
};

struct GroupedArguments : GroupedMaps, grouped::Job {
  int box_rows;  // Of a combine's x. Fewer than a block's where the whole call has fewer.
};

cudaError_t make_arguments(const GroupedProblem& problem, const grouped::Job& job,
                           GroupedArguments& arguments);

}  // namespace jax_overlap::sm90
