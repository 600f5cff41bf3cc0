// Which problems the fused kernel takes, and where it keeps their data.
#pragma once

#include <initializer_list>
#include <string>

#include "kernels/problem.h"

namespace jax_overlap {

// Why the kernel cannot take `problem`, with the remedy. Empty when it can. The workspace's size
// is the caller's to check.
std::string check_limits(const Problem& problem);

// The workspace that each rank needs. `problem` must have passed check_limits().
u64 workspace_needed(const Problem& problem);

// Whether this is an all-reduce that pushes its result to every inbox and uses no workspace.
bool takes_one_hop(const Problem& problem, const Tuning& tuning);

// The rows of Instruments::trace.
u64 trace_events(const Problem& problem, const Tuning& tuning, int clusters);

// ---- Shared with the pipelined engine ----

// The limits of both. `engine` starts the reason.
std::string check_sizes(const Problem& problem, const std::string& engine);

// Whether an all-reduce of `bytes`, sent as `splits` partial products, should take one hop.
bool fits_one_hop(std::int64_t bytes, int ranks, const Tuning& tuning, int splits = 1);

// For a call's signature. `schedule` holds the choices on which the ranks must agree.
u64 hash_call(const Problem& problem, std::initializer_list<int> schedule);

}  // namespace jax_overlap
