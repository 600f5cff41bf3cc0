// The streams rig's scenarios for the serving kernel's norms and sequels. Each returns how many
// calls it checked.
#pragma once

#include "kernels/common/portable.h"

namespace jax_overlap::streams {

// Random calls between pulled ones, on ranks that run at once. The host checks a first run, and
// each of `replays` under skew must give the same bits.
u64 serving_calls(int ranks, int scale, int replays);

// An absent or mismatched rank leaves only NaN.
u64 serving_faults();

// For compute-sanitizer: a single rank whose lines come back to it.
u64 serving_on_mirror();

}  // namespace jax_overlap::streams
