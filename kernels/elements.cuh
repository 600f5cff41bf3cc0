// Pairs of 16-bit elements in one register, to and from float.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "kernels/problem.h"
#include "kernels/ptx_sm90.cuh"

namespace jax_overlap {

// Not a number in both halves, in both dtypes.
inline constexpr u32 kNanPair = 0x7fff7fff;

template <DType kDType>
JO_DEVICE u32 pack(float low, float high) {
  if constexpr (kDType == DType::kBFloat16) {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return reinterpret_cast<const u32&>(pair);
  } else {
    const __half2 pair = __floats2half2_rn(low, high);
    return reinterpret_cast<const u32&>(pair);
  }
}

template <DType kDType>
JO_DEVICE void add_pair(float* sums, u32 pair) {
  float2 values;
  if constexpr (kDType == DType::kBFloat16) {
    values = {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  } else {
    values = __half22float2(reinterpret_cast<const __half2&>(pair));
  }
  sums[0] += values.x;
  sums[1] += values.y;
}

template <DType kDType>
JO_DEVICE void add_vector(float (&sums)[8], uint4 vector) {
  add_pair<kDType>(sums, vector.x);
  add_pair<kDType>(sums + 2, vector.y);
  add_pair<kDType>(sums + 4, vector.z);
  add_pair<kDType>(sums + 6, vector.w);
}

template <DType kDType>
JO_DEVICE uint4 pack_vector(const float (&sums)[8]) {
  return {pack<kDType>(sums[0], sums[1]), pack<kDType>(sums[2], sums[3]),
          pack<kDType>(sums[4], sums[5]), pack<kDType>(sums[6], sums[7])};
}

}  // namespace jax_overlap
