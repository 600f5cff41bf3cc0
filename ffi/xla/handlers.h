// The XLA FFI targets that jax_overlap/_engines/ emits.
#pragma once

#include <vector>

namespace jax_overlap {

// Both stages are XLA_FFI_Handler functions.
struct FfiTarget {
  const char* name;
  void* initialize;
  void* execute;
};

std::vector<FfiTarget> ffi_targets();

}  // namespace jax_overlap
