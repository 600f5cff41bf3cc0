// The fused kernel's entry points. Plain C++: callers need no CUDA compiler.
#pragma once

#include <cuda_runtime_api.h>

#include <variant>

#include "kernels/fused/grouped/plan.h"
#include "kernels/fused/serving/plan.h"

namespace jax_overlap {

using AnyPlan = std::variant<Plan, grouped::Plan, serving::Plan>;

// `problem` must have passed check_limits(), and `target` has at least one cluster.
inline AnyPlan plan_for(const Problem& problem, const Tuning& tuning, const Target& target) {
  if (is_grouped(problem.kind)) return grouped::make_plan(problem, tuning, target);
  if (problem.epilogue.follows_sum() || serving::takes(problem, tuning)) {
    return serving::make_plan(problem, tuning, target);
  }
  return make_plan(problem.in_portion(), tuning, target);
}

inline u64 trace_events(const AnyPlan& plan) {
  if (const auto* small = std::get_if<serving::Plan>(&plan)) return serving::trace_events(*small);
  const Plan* dense = std::get_if<Plan>(&plan);
  return dense != nullptr ? trace_events(*dense) : 1;
}

// One folder's kernel. Its functions work on the current device.
struct FusedKernel {
  int architecture;  // As in sm_90. The code runs on no other, not even a later one.
  const Costs* costs;
  // So that no launch has to. Stores the number of clusters that the device holds at once.
  cudaError_t (*load)(int* clusters);
  // `clusters` is at most load()'s.
  cudaError_t (*launch)(const Launch& launch, const AnyPlan& plan, Group* group, int clusters,
                        cudaStream_t stream);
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
