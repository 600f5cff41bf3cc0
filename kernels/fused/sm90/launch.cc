// Loads and launches the fused kernel's variants.
#include "kernels/fused/fused.h"
#include "kernels/fused/sm90/arguments.h"
#include "kernels/fused/sm90/costs.h"
#include "kernels/fused/sm90/grouped/arguments.h"
#include "kernels/launch/device_code.h"

namespace jax_overlap::device_code {
extern DeviceCode half, fp8, experts;
}

namespace jax_overlap::sm90 {
namespace {

// check_limits() admits these and no others. Each comes for bfloat16, then for float16.
constinit Kernel<Arguments> variants[] = {
    {device_code::half, "fused_bf16", kSharedBytes},
    {device_code::half, "fused_f16", kSharedBytes},
    {device_code::half, "fused_bf16_transposed", kSharedBytes},
    {device_code::half, "fused_f16_transposed", kSharedBytes},
    {device_code::fp8, "fused_fp8_to_bf16", kSharedBytes},
    {device_code::fp8, "fused_fp8_to_f16", kSharedBytes},
    {device_code::fp8, "fused_fp8_promoted_to_bf16", kSharedBytes},
    {device_code::fp8, "fused_fp8_promoted_to_f16", kSharedBytes}};

Kernel<Arguments>& variant_for(const Problem& problem) {
  const int pair = is_fp8(problem.x.dtype) ? 2 + problem.promotes : problem.transposed();
  return variants[2 * pair + (problem.bias.dtype == DType::kFloat16)];
}

constinit Kernel<GroupedArguments> grouped_variants[] = {
    {device_code::experts, "dispatch_bf16", kSharedBytes},
    {device_code::experts, "dispatch_f16", kSharedBytes},
    {device_code::experts, "dispatch_transposed_bf16", kSharedBytes},
    {device_code::experts, "dispatch_transposed_f16", kSharedBytes},
    {device_code::experts, "combine_bf16", kSharedBytes},
    {device_code::experts, "combine_f16", kSharedBytes},
    {device_code::experts, "combine_transposed_bf16", kSharedBytes},
    {device_code::experts, "combine_transposed_f16", kSharedBytes},
    {device_code::experts, "tokens_by_rows_bf16", kSharedBytes},
    {device_code::experts, "tokens_by_rows_f16", kSharedBytes},
    {device_code::experts, "rows_by_tokens_bf16", kSharedBytes},
    {device_code::experts, "rows_by_tokens_f16", kSharedBytes}};

Kernel<GroupedArguments>& variant_for(const GroupedProblem& problem) {
  const int kind = int(problem.grouped);
  const int pair = is_local(problem.grouped) ? kind + 2 : 2 * kind + problem.transposed;
  return grouped_variants[2 * pair + (problem.dtype == DType::kFloat16)];
}

Grid grid_of(int clusters) { return {dim3(clusters * kClusterBlocks), kBlockThreads}; }

cudaError_t load_one(AnyKernel& variant) {
  int registers = 0;
  JO_RETURN_IF_FAILED(variant.count_registers(&registers));
  // With fewer, the math warps would wait for theirs for ever.
  return registers == kLaunchRegisters ? cudaSuccess : cudaErrorInvalidKernelImage;
}

cudaError_t load(int* clusters) {
  for (AnyKernel& variant : variants) JO_RETURN_IF_FAILED(load_one(variant));
  for (AnyKernel& variant : grouped_variants) JO_RETURN_IF_FAILED(load_one(variant));
  return variants[0].count_clusters(grid_of(1), clusters);
}

template <typename KernelArguments>
cudaError_t launch(const auto& problem, const auto& job, int clusters, cudaStream_t stream) {
  KernelArguments arguments{};
  JO_RETURN_IF_FAILED(make_arguments(problem, job, arguments));
  return variant_for(problem)(grid_of(clusters), arguments, stream);
}

}  // namespace

const FusedKernel kKernel{90, &kCosts, load, launch<Arguments>, launch<GroupedArguments>};

}  // namespace jax_overlap::sm90
