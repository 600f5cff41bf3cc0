// What the fused engine offers beside kFusedEngine.
#pragma once

#include "ffi/engines/engine.h"
#include "kernels/common/grouped.h"

namespace jax_overlap {

// Loads the fused kernels. Returns the block pairs that the card holds, or 0 if it cannot run them.
int fused_clusters(int device);

// Why the engine cannot take a grouped matmul, with the remedy. Empty when it can.
std::string grouped_refusal(const GroupedProblem& problem);
Needs grouped_needs(const GroupedProblem& problem);
// Its plan takes no search, so there is nothing to prepare or to keep.
void enqueue_grouped(const CardShare& share, Group* group, const GroupedLaunch& launch,
                     cudaStream_t stream);

}  // namespace jax_overlap
