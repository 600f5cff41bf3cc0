// What the headers that serve both the device and plain host builds have in common.
#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>

#ifdef __CUDACC__
#define JO_DEVICE __device__ __forceinline__
#define JO_HOST_DEVICE JO_DEVICE
#define JO_ORDERED(Type)
#else
#define JO_HOST_DEVICE inline
#define JO_ORDERED(Type) friend auto operator<=>(const Type&, const Type&) = default;
#endif

#ifdef __CUDA_ARCH__
#define JO_UNROLL _Pragma("unroll")
#define JO_NO_UNROLL _Pragma("unroll 1")
#else
#define JO_UNROLL
#define JO_NO_UNROLL
#endif

// From a list of FIELD(type, name): a struct's members, their order, and for_each_field(), which
// decoding and hashing use.
#define JO_DECLARE_FIELD(type, name) type name;
#define JO_VISIT_FIELD(type, name) visit(#name, self.name);
#define JO_FIELDS(Type, LIST)                      \
  LIST(JO_DECLARE_FIELD)                           \
  template <typename Visit>                        \
  static constexpr void for_each_field(auto& self, \
                                       Visit visit){LIST(JO_VISIT_FIELD)} JO_ORDERED(Type)

namespace jax_overlap {

using u32 = std::uint32_t;
using u64 = std::uint64_t;

template <typename T>
JO_HOST_DEVICE constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

template <typename T>
JO_HOST_DEVICE constexpr T lesser(T a, T b) {
  return a < b ? a : b;
}

}  // namespace jax_overlap
