// The kernels that apply an activation or its derivative beside the next tile.
#include "kernels/fused/sm90/policies.cuh"

namespace jax_overlap::sm90 {
JO_DEFERRED_KERNELS(JO_DEFINE_KERNEL)
}
