// The kernel for calls with few rows.
#include "kernels/fused/sm90/serving/kernel.cuh"

namespace jax_overlap::sm90 {
JO_SERVING_KERNELS(JO_DEFINE_SERVING_KERNEL)
}
