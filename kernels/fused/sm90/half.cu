#include "kernels/fused/sm90/kernel.cuh"

namespace jax_overlap::sm90 {

JO_FUSED_KERNEL(fused_bf16, kBFloat16, kRowMajor, k16Bit)
JO_FUSED_KERNEL(fused_f16, kFloat16, kRowMajor, k16Bit)
JO_FUSED_KERNEL(fused_bf16_transposed, kBFloat16, kColumnMajor, k16Bit)
JO_FUSED_KERNEL(fused_f16_transposed, kFloat16, kColumnMajor, k16Bit)

}  // namespace jax_overlap::sm90
