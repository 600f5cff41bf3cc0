// What the fused engine offers beside kFusedEngine.
#pragma once

namespace jax_overlap {

// Loads the fused kernels. Returns the block pairs that the card holds, or 0 if it cannot run them.
int fused_clusters(int device);

}  // namespace jax_overlap
