// The dense kernels' own source in 16 bits, for the emulated card.
#include "tests/support/hopper/builtins.h"
#include "tests/support/hopper/driver.h"
// After the built-ins.
#include "kernels/fused/sm90/kernel.cuh"

#undef JO_FUSED_KERNEL
#define JO_FUSED_KERNEL(name, dtype, layout, arithmetic) \
  const bool name = hopper::list_kernel(                 \
      #name, run_block<Formats<DType::dtype, Layout::layout, Arithmetic::arithmetic>>);

#include "kernels/fused/sm90/half.cu"
