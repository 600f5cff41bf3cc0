// The fused engine: one launch of the kernel that the card's architecture has.
#include "kernels/fused/fused.h"

#include <map>
#include <mutex>
#include <stdexcept>
#include <utility>

#include "ffi/cuda/devices.h"
#include "ffi/cuda/runtime.h"
#include "ffi/engines/engine.h"
#include "kernels/fused/limits.h"
#include "kernels/quantize/quantize.h"

namespace jax_overlap {
namespace {

class FusedLauncher final : public Launcher {
 public:
  FusedLauncher(const FusedKernel& kernel, int clusters) : kernel_(kernel), clusters_(clusters) {}

  void enqueue(const Member& member, const Launch& launch, cudaStream_t stream) override {
    check_cuda(kernel_.launch(launch, cached_plan(launch), member.group, clusters_, stream),
               "launching the fused kernel");
  }

  u64 trace_events(const Launch& launch) override {
    return jax_overlap::trace_events(cached_plan(launch));
  }

 private:
  const AnyPlan& cached_plan(const Launch& launch) {
    constexpr std::size_t kMostPlans = 1024;
    const std::pair key(launch.problem, launch.tuning);
    if (const auto found = plans_.find(key); found != plans_.end()) return found->second;
    if (plans_.size() >= kMostPlans) plans_.clear();
    return plans_[key] = plan_for(launch.problem, launch.tuning, {kernel_.costs, clusters_});
  }

  const FusedKernel& kernel_;
  const int clusters_;
  std::map<std::pair<Problem, Tuning>, AnyPlan> plans_;
};

Needs needs(const Problem& whole, const Tuning& tuning) {
  const Problem problem = whole.in_portion();
  if (is_grouped(problem.kind)) {
    const grouped::Plan plan = grouped::outline(problem);
    return {plan.workspace_bytes, plan.scratch_bytes};
  }
  if (serving::takes(problem, tuning)) {
    return {workspace_needed(problem), 0, serving::takes_one_hop(problem, tuning), true, true};
  }
  const Route route = route_of(problem, tuning);
  return {workspace_needed(problem), 0, route == Route::kOneHop, route != Route::kPulled};
}

std::unique_ptr<Launcher> make_launcher(const CardShare& share) {
  const int architecture = architecture_of(share.device);
  const FusedKernel* kernel = fused_kernel_for(architecture);
  if (kernel == nullptr || share.clusters == 0) {
    throw std::invalid_argument("jax_overlap: the fused kernel does not run on this sm_" +
                                std::to_string(architecture) + " card; use engine=\"xla\"");
  }
  return std::make_unique<FusedLauncher>(*kernel, share.clusters);
}

}  // namespace

const Engine kFusedEngine{"fused", check_limits, needs, make_launcher};

int fused_clusters(int device) {
  static std::mutex mutex;
  static std::map<int, int> loaded;
  const std::lock_guard lock(mutex);
  if (const auto found = loaded.find(device); found != loaded.end()) return found->second;
  int clusters = 0;
  if (const FusedKernel* kernel = fused_kernel_for(architecture_of(device))) {
    const DeviceScope scope(device);
    check_cuda(kernel->load(&clusters), "loading the fused kernels");
    check_cuda(load_quantizer(), "loading the quantizer");
  }
  return loaded[device] = clusters;
}

}  // namespace jax_overlap
