// The fused kernel's entry points. Plain C++: callers need no CUDA compiler.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/fused/grouped/plan.h"
#include "kernels/fused/job.h"

namespace jax_overlap {

// One folder's kernel. Its functions work on the current device.
struct FusedKernel {
  int architecture;  // As in sm_90. The code runs on no other, not even a later one.
  const Costs* costs;
  // So that no launch has to. Stores the number of clusters that the device holds at once.
  cudaError_t (*load)(int* clusters);
  // `clusters` is at most load()'s.
  cudaError_t (*launch)(const Problem& problem, const Job& job, int clusters, cudaStream_t stream);
  cudaError_t (*launch_grouped)(const GroupedProblem& problem, const grouped::Job& job,
                                int clusters, cudaStream_t stream);
};

namespace sm90 {
extern const FusedKernel kKernel;
}

inline constexpr std::array kFusedKernels{&sm90::kKernel};

// Null where the architecture has none.
inline const FusedKernel* fused_kernel_for(int architecture) {
  for (const FusedKernel* kernel : kFusedKernels) {
    if (kernel->architecture == architecture) return kernel;
  }
  return nullptr;
}

}  // namespace jax_overlap
