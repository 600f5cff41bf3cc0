// Which problems the fused kernel takes, and where it keeps their data.
#pragma once

#include <string>

#include "kernels/common/limits.h"

namespace jax_overlap {

// Why the kernel cannot take `problem`, with the remedy. Empty when it can. The workspace's size
// is the caller's to check.
std::string check_limits(const Problem& problem);

// The workspace that each rank needs. `problem` must have passed check_limits().
u64 workspace_needed(const Problem& problem);

// Whether this is an all-reduce that pushes its result to every inbox and uses no workspace.
bool takes_one_hop(const Problem& problem, const Tuning& tuning);

}  // namespace jax_overlap
