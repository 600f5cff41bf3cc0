// The grouped kernels' own source, for the emulated card.
#include "tests/support/hopper/builtins.h"
#include "tests/support/hopper/driver.h"
// After the built-ins.
#include "kernels/fused/sm90/grouped/kernel.cuh"

#undef JO_GROUPED_KERNEL
#define JO_GROUPED_KERNEL(name, kind, dtype, transposed) \
  const bool name =                                      \
      hopper::list_kernel(#name, run_grouped_block<Grouped::kind, DType::dtype, transposed>);

#include "kernels/fused/sm90/experts.cu"
