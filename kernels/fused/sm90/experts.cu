#include "kernels/fused/sm90/grouped/kernel.cuh"

namespace jax_overlap::sm90 {

JO_GROUPED_KERNEL(dispatch_bf16, kDispatch, kBFloat16, false)
JO_GROUPED_KERNEL(dispatch_f16, kDispatch, kFloat16, false)
JO_GROUPED_KERNEL(dispatch_transposed_bf16, kDispatch, kBFloat16, true)
JO_GROUPED_KERNEL(dispatch_transposed_f16, kDispatch, kFloat16, true)
JO_GROUPED_KERNEL(combine_bf16, kCombine, kBFloat16, false)
JO_GROUPED_KERNEL(combine_f16, kCombine, kFloat16, false)
JO_GROUPED_KERNEL(combine_transposed_bf16, kCombine, kBFloat16, true)
JO_GROUPED_KERNEL(combine_transposed_f16, kCombine, kFloat16, true)
JO_GROUPED_KERNEL(tokens_by_rows_bf16, kTokensByRows, kBFloat16, false)
JO_GROUPED_KERNEL(tokens_by_rows_f16, kTokensByRows, kFloat16, false)
JO_GROUPED_KERNEL(rows_by_tokens_bf16, kRowsByTokens, kBFloat16, false)
JO_GROUPED_KERNEL(rows_by_tokens_f16, kRowsByTokens, kFloat16, false)

}  // namespace jax_overlap::sm90
