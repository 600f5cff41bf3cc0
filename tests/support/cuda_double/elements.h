// Reads and writes the elements of an array of any dtype, for the double's kernels.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "kernels/common/problem.h"

namespace jax_overlap::cuda_double {

inline float widen(DType dtype, const void* array, std::int64_t index) {
  if (dtype == DType::kBFloat16) return static_cast<const __nv_bfloat16*>(array)[index];
  if (dtype == DType::kFloat16) return static_cast<const __half*>(array)[index];
  if (dtype == DType::kE4M3) return float(static_cast<const __nv_fp8_e4m3*>(array)[index]);
  if (dtype == DType::kE5M2) return float(static_cast<const __nv_fp8_e5m2*>(array)[index]);
  return static_cast<const float*>(array)[index];
}

inline void store(DType dtype, void* array, std::int64_t index, float value) {
  if (dtype == DType::kBFloat16) {
    static_cast<__nv_bfloat16*>(array)[index] = value;
  } else if (dtype == DType::kFloat16) {
    static_cast<__half*>(array)[index] = value;
  } else {
    static_cast<float*>(array)[index] = value;
  }
}

}  // namespace jax_overlap::cuda_double
