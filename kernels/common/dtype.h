// How an array's elements are typed and ordered.
#pragma once

#include <array>
#include <string_view>

#include "kernels/common/portable.h"

namespace jax_overlap {

enum class DType : int { kBFloat16, kFloat16, kFloat32, kE4M3, kE5M2 };
enum class Layout : int { kRowMajor, kColumnMajor };

// Each enumerator's name in Python, in the enumeration's order.
constexpr std::array<std::string_view, 5> names_of(DType) {
  return {"bfloat16", "float16", "float32", "float8_e4m3fn", "float8_e5m2"};
}
constexpr std::array<std::string_view, 2> names_of(Layout) { return {"row_major", "column_major"}; }

template <typename Enum>
constexpr std::string_view name_of(Enum value) {
  return names_of(value).at(int(value));
}

// Switches over DType have no default, so that the compiler lists those that a new one must join.
JO_HOST_DEVICE constexpr int element_bytes(DType dtype) {
  switch (dtype) {
    case DType::kE4M3:
    case DType::kE5M2:
      return 1;
    case DType::kBFloat16:
    case DType::kFloat16:
      return 2;
    case DType::kFloat32:
      return 4;
  }
  return 0;
}

JO_HOST_DEVICE constexpr bool is_fp8(DType dtype) { return element_bytes(dtype) == 1; }

// Kernels move memory in vectors of this many bytes, and every row is a whole number of them.
inline constexpr int kVectorBytes = 16;

JO_HOST_DEVICE constexpr int vector_elements(DType dtype) {
  return kVectorBytes / element_bytes(dtype);
}

// Every array is dense.
#define JO_FORMAT_FIELDS(FIELD) FIELD(DType, dtype) FIELD(Layout, layout)

struct Format {
  JO_HOST_DEVICE constexpr int bytes() const { return element_bytes(dtype); }
  JO_FIELDS(Format, JO_FORMAT_FIELDS)
};

}  // namespace jax_overlap
