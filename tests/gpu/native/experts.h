// The streams rig's scenarios for the grouped matmuls. Each returns how many calls it checked.
#pragma once

#include "kernels/common/portable.h"

namespace jax_overlap::streams {

// Random calls of all kinds, back to back, on ranks that run at once.
u64 experts();

// For compute-sanitizer, which runs one kernel at a time: a single rank whose flags come back to
// it. The last calls have bad routing.
u64 experts_on_mirror();

}  // namespace jax_overlap::streams
