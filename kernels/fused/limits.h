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

// How a reduction's partial products reach the ranks that sum them.
enum class Route : int {
  kPulled,   // From the workspaces. Gathers count as this too.
  kOneHop,   // In packets, to every rank.
  kTwoHops,  // In packets to their owner, which sends the sums on in the same way.
};

// For partial products from `splits` ranges of K.
Route route_of(const Problem& problem, const Tuning& tuning, int splits = 1);

// Strips of one rank's share of a reduction's output, and of all that it multiplies.
std::int64_t own_strips(const Problem& problem);
std::int64_t all_strips(const Problem& problem);

// The cells that hold `rows` rows of a reduction's output.
std::int64_t cells_for(const Problem& problem, std::int64_t rows);

}  // namespace jax_overlap
