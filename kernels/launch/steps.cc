#include "kernels/pipelined/steps.h"

#include <algorithm>

#include "kernels/launch/device_code.h"

namespace jax_overlap {

namespace device_code {
extern DeviceCode steps;
}

namespace {

constinit Kernel<Named<Signal>> signal_peers{device_code::steps, "signal_peers"};
constinit Kernel<Copies> copy_runs{device_code::steps, "copy_runs"};
constinit Kernel<ScaleCopies> copy_scales{device_code::steps, "copy_scales"};
// In the order of DType.
constinit Kernel<Sum> sums[] = {{device_code::steps, "sum_bf16"},
                                {device_code::steps, "sum_f16"},
                                {device_code::steps, "sum_f32"}};
constinit Kernel<Named<Results>> leave{device_code::steps, "leave"};

// For `arrays` of up to `items` each.
Grid grid_for(u64 items, int arrays = 1) {
  constexpr u64 kMostBlocks = 2048;
  return {dim3(std::clamp<u64>(ceil_div<u64>(items, kStepThreads), 1, kMostBlocks), arrays),
          kStepThreads};
}

}  // namespace

cudaError_t load_steps() {
  for (AnyKernel* kernel : std::initializer_list<AnyKernel*>{
           &signal_peers, &copy_runs, &copy_scales, &sums[0], &sums[1], &sums[2], &leave}) {
    JO_RETURN_IF_FAILED(kernel->load());
  }
  return cudaSuccess;
}

cudaError_t launch_signal(const CallName& name, const Signal& signal, cudaStream_t stream) {
  return signal_peers({1, kMaxRanks}, {name, signal}, stream);
}

cudaError_t launch_copies(const Copies& copies, cudaStream_t stream) {
  const u64 widest = *std::max_element(copies.width, copies.width + copies.count);
  return copy_runs(grid_for(copies.runs * widest / kVectorBytes, copies.count), copies, stream);
}

cudaError_t launch_scale_copies(const ScaleCopies& copies, cudaStream_t stream) {
  const u64 most =
      std::ranges::max(std::span(copies.each, copies.count), {}, &ScaleCopy::count).count();
  return copy_scales(grid_for(most, copies.count), copies, stream);
}

cudaError_t launch_sum(const Sum& sum, cudaStream_t stream) {
  return sums[int(sum.dtype)](grid_for(sum.runs * sum.width / kVectorBytes), sum, stream);
}

cudaError_t launch_leave(const CallName& name, const Results& results, cudaStream_t stream) {
  return leave({1, kStepThreads}, {name, results}, stream);
}

}  // namespace jax_overlap
