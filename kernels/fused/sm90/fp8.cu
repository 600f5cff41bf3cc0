#include "kernels/fused/sm90/kernel.cuh"

namespace jax_overlap::sm90 {

JO_FUSED_KERNEL(fused_fp8_to_bf16, kBFloat16, kColumnMajor, kFp8)
JO_FUSED_KERNEL(fused_fp8_to_f16, kFloat16, kColumnMajor, kFp8)
JO_FUSED_KERNEL(fused_fp8_promoted_to_bf16, kBFloat16, kColumnMajor, kPromotedFp8)
JO_FUSED_KERNEL(fused_fp8_promoted_to_f16, kFloat16, kColumnMajor, kPromotedFp8)

}  // namespace jax_overlap::sm90
