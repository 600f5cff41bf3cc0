// The rigs that run the kernels on one GPU, for the benchmark and the tests.
#pragma once

#include <nanobind/nanobind.h>

namespace jax_overlap {

void bind_rig(nanobind::module_& module);

}  // namespace jax_overlap
