// The fused engine's entry points. Plain C++: callers need no CUDA compiler.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/group.h"
#include "kernels/problem.h"

namespace jax_overlap {

// Loads the kernels on the current device, which must be sm_90, so that no launch has to. Stores
// the number of block pairs that the device holds at once.
cudaError_t load_fused(int* clusters);

// Enqueues one call on `stream`, on the current device. `problem` must have passed
// check_limits(). `clusters` is the same on every call of a group, and at most load_fused()'s;
// the ranks of a group must agree on it, since it shapes the schedule.
cudaError_t launch_fused(const Problem& problem, const Operands& operands, const Tuning& tuning,
                         const Instruments& instruments, Group* group, int clusters,
                         cudaStream_t stream);

}  // namespace jax_overlap
