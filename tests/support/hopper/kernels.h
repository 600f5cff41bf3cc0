// Makes a .cu file of kernels/fused/sm90/ list its kernels for the emulated card.
#pragma once

#include "tests/support/hopper/builtins.h"
#include "tests/support/hopper/driver.h"
// After the built-ins.
#include "kernels/fused/sm90/policies.cuh"

#undef JO_DEFINE_KERNEL
#define JO_DEFINE_KERNEL(name, variant) \
  const bool name = hopper::list_kernel(#name, run_cta<Policies<variant>>);
