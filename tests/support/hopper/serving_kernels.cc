// The serving kernel's own source, for the emulated card.
#include "tests/support/hopper/builtins.h"
#include "tests/support/hopper/driver.h"
// After the built-ins.
#include "kernels/fused/sm90/serving/kernel.cuh"

#undef JO_DEFINE_SERVING_KERNEL
#define JO_DEFINE_SERVING_KERNEL(name, variant) \
  const bool name = hopper::list_kernel(#name, run_serving_cta<variant.dtype>);
// After the new definition.
#include "kernels/fused/sm90/serving_calls.cu"
