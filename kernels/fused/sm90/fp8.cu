#include "kernels/fused/sm90/kernel.cuh"

namespace jax_overlap::sm90 {

constinit const Variants kFp8Variants = variants_of<Layout::kColumnMajor, Arithmetic::kFp8>();
constinit const Variants kPromotedFp8Variants =
    variants_of<Layout::kColumnMajor, Arithmetic::kPromotedFp8>();

}  // namespace jax_overlap::sm90
