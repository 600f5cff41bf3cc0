#include "tests/gpu/native/pattern.h"

#include <algorithm>

#include "ffi/cuda/runtime.h"
#include "kernels/launch/device_code.h"

namespace jax_overlap::device_code {
extern DeviceCode pattern;
}

namespace jax_overlap::streams {
namespace {

constexpr int kMostBlocks = 64;

constinit Kernel<Step> step{device_code::pattern, "step"};
constinit Kernel<Repeat> repeated{device_code::pattern, "repeated"};
constinit Kernel<Advance> advance{device_code::pattern, "advance"};

}  // namespace

void load_pattern_kernels() {
  check_cuda(step.load(), "loading the rig's kernels");
  check_cuda(repeated.load(), "loading the rig's kernels");
  check_cuda(advance.load(), "loading the rig's kernels");
}

void between_calls(const Drawn& ended, const Drawn& next, int rank, u32 pause_ns, u32 skew_ns,
                   Verdict* verdict, cudaStream_t stream) {
  const Sizes results = sizes_of(ended.problem), operands = sizes_of(next.problem);
  const u64 most = std::max({results.out[0], results.gathered, operands.x[0], operands.w[0]});
  const dim3 blocks(std::clamp<u64>(ceil_div<u64>(most, kThreads), 1, kMostBlocks));
  check_cuda(step({blocks, kThreads}, {ended, next, rank, pause_ns, skew_ns, verdict}, stream),
             "launching a check");
}

void after_repeat(const Repeat& repeat, cudaStream_t stream) {
  check_cuda(repeated({1, kThreads}, repeat, stream), "launching a check");
}

void end_program(int calls, Verdict* verdict, cudaStream_t stream) {
  check_cuda(advance({1, 1}, {calls, verdict}, stream), "ending a program");
}

}  // namespace jax_overlap::streams
