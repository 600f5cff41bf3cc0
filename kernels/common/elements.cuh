// The elements of each dtype in a 32-bit word and in a vector, to and from float.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "kernels/common/dtype.h"

namespace jax_overlap {

// Not a number in every element, in every dtype.
inline constexpr u32 kNanWord = 0x7fff7fff;

template <DType kDType>
struct Word;

template <>
struct Word<DType::kBFloat16> {
  JO_DEVICE static u32 pack(const float* values) {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(values[0], values[1]);
    return reinterpret_cast<const u32&>(pair);
  }
  JO_DEVICE static void unpack(float* values, u32 word) {
    values[0] = __uint_as_float(word << 16);
    values[1] = __uint_as_float(word & 0xffff0000);
  }
  JO_DEVICE static void add(float* sums, u32 word) {
    sums[0] += __uint_as_float(word << 16);
    sums[1] += __uint_as_float(word & 0xffff0000);
  }
  JO_DEVICE static u32 sum(u32 a, u32 b) {
    const __nv_bfloat162 pair =
        __hadd2(reinterpret_cast<__nv_bfloat162&>(a), reinterpret_cast<__nv_bfloat162&>(b));
    return reinterpret_cast<const u32&>(pair);
  }
};

template <>
struct Word<DType::kFloat16> {
  JO_DEVICE static u32 pack(const float* values) {
    const __half2 pair = __floats2half2_rn(values[0], values[1]);
    return reinterpret_cast<const u32&>(pair);
  }
  JO_DEVICE static void unpack(float* values, u32 word) {
    const float2 pair = __half22float2(reinterpret_cast<const __half2&>(word));
    values[0] = pair.x;
    values[1] = pair.y;
  }
  JO_DEVICE static void add(float* sums, u32 word) {
    const float2 values = __half22float2(reinterpret_cast<const __half2&>(word));
    sums[0] += values.x;
    sums[1] += values.y;
  }
  JO_DEVICE static u32 sum(u32 a, u32 b) {
    const __half2 pair = __hadd2(reinterpret_cast<__half2&>(a), reinterpret_cast<__half2&>(b));
    return reinterpret_cast<const u32&>(pair);
  }
};

template <>
struct Word<DType::kFloat32> {
  JO_DEVICE static u32 pack(const float* values) { return __float_as_uint(values[0]); }
  JO_DEVICE static void unpack(float* values, u32 word) { values[0] = __uint_as_float(word); }
  JO_DEVICE static void add(float* sums, u32 word) { sums[0] += __uint_as_float(word); }
};

template <DType kDType>
struct Vector {
  static constexpr int kElements = vector_elements(kDType), kPerWord = kElements / 4;

  JO_DEVICE static uint4 pack(const float (&values)[kElements]) {
    return {Word<kDType>::pack(values), Word<kDType>::pack(values + kPerWord),
            Word<kDType>::pack(values + 2 * kPerWord), Word<kDType>::pack(values + 3 * kPerWord)};
  }
  JO_DEVICE static void add(float (&sums)[kElements], uint4 vector) {
    Word<kDType>::add(sums, vector.x);
    Word<kDType>::add(sums + kPerWord, vector.y);
    Word<kDType>::add(sums + 2 * kPerWord, vector.z);
    Word<kDType>::add(sums + 3 * kPerWord, vector.w);
  }
};

}  // namespace jax_overlap
