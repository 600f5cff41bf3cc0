// The rig's own kernels: they draw a call's operands, check its results and disturb the ranks.
//
// Operands are small integers that depend on the call's number and the rank, so results are exact
// and data left by another call is wrong. Weights are sparse, which keeps the check cheap.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/common/operands.h"

namespace jax_overlap::streams {

// Results lie in memory that is all NaN between calls, with this much of it around each.
inline constexpr int kMoatBytes = 1024;
inline constexpr int kNanByte = 0xff;

// The results that follow the outputs.
inline constexpr int kGathered = kMaxParts, kGatheredScales = kMaxParts + 1;

// One rank's view of one call. `parts` is zero for no call.
struct Drawn {
  Problem problem;
  Operands operands;
  int index;  // In its program.
};

// What a rank's checks found, in device memory.
struct Verdict {
  u64 epoch;  // Calls in the programs that have ended.
  unsigned long long checked, wrong, nans, moat_hits;
  // The first wrong element.
  int index, array, row, column;
  float got, expected;
};

// How many elements each array of a call has.
struct Sizes {
  int inputs, outputs;
  u64 x[kMaxParts], w[kMaxParts], out[kMaxParts], gathered, gathered_scales;
};

JO_HOST_DEVICE Sizes sizes_of(const Problem& problem) {
  Sizes sizes{problem.inputs(), problem.outputs()};
  for (int i = 0; i < problem.parts; ++i) {
    sizes.x[i] = problem.input_rows() * problem.input_columns(i);
    sizes.w[i] = problem.k_of(i) * problem.n_of(i);
    sizes.out[i] = problem.output_rows() * problem.output_columns(i);
  }
  sizes.gathered = problem.gathers() ? problem.gemm_rows() * problem.k[0] : 0;
  sizes.gathered_scales = problem.ranks * problem.staged_scales();
  return sizes;
}

// The kernels' parameters.
inline constexpr int kThreads = 256;

struct Step {
  Drawn ended, next;
  int rank;
  u32 pause_ns, skew_ns;
  Verdict* verdict;
};

struct Repeat {
  struct {
    u32* found;
    const u32* first;
    u64 words;
  } results[kMostResults];
  int rank;
  u32 skew_ns;
  Verdict* verdict;
};

struct Advance {
  int calls;
  Verdict* verdict;
};

// A lazy load would wait behind a kernel that spins.
void load_pattern_kernels();

// Checks `ended` and returns its results to NaN, draws `next`, and idles for `pause_ns` plus a
// random time of up to `skew_ns`.
void between_calls(const Drawn& ended, const Drawn& next, int rank, u32 pause_ns, u32 skew_ns,
                   Verdict* verdict, cudaStream_t stream);

// Checks that a call's results have the bits that they first had, returns them to NaN, and idles.
void after_repeat(const Repeat& repeat, cudaStream_t stream);

void end_program(int calls, Verdict* verdict, cudaStream_t stream);

}  // namespace jax_overlap::streams
