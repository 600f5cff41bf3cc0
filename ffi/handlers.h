// The XLA FFI targets that jax_overlap/_fused.py and _pipelined.py emit.
#pragma once

#include <vector>

namespace jax_overlap {

// Both stages are XLA_FFI_Handler functions.
struct Target {
  const char* name;
  void* initialize;
  void* execute;
};

std::vector<Target> targets();

}  // namespace jax_overlap
