// Loads and launches the fused kernel's variants.
#include <ranges>

#include "kernels/fused/fused.h"
#include "kernels/fused/sm90/costs.h"
#include "kernels/fused/sm90/kernel.cuh"

namespace jax_overlap::sm90 {
namespace {

// check_limits() admits these and no others.
const Variants kVariants[] = {variants_of<Layout::kRowMajor, Arithmetic::k16Bit>(),
                              variants_of<Layout::kColumnMajor, Arithmetic::k16Bit>(), kFp8Variants,
                              kPromotedFp8Variants};

cudaLaunchConfig_t launch_config(int clusters, cudaStream_t stream) {
  cudaLaunchConfig_t config{};
  config.gridDim = clusters * kClusterBlocks;
  config.blockDim = kBlockThreads;
  config.dynamicSmemBytes = sizeof(Shared);
  config.stream = stream;
  return config;
}

cudaError_t load(int* clusters) {
  cudaError_t error = load_map_encoder();
  for (const auto& [describes, kernel] : std::views::join(kVariants)) {
    const cudaLaunchConfig_t config = launch_config(1, nullptr);
    if (error != cudaSuccess) return error;
    error =
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Shared));
    if (error != cudaSuccess) return error;
    cudaFuncAttributes attributes;
    error = cudaFuncGetAttributes(&attributes, kernel);
    if (error != cudaSuccess) return error;
    // With fewer, the math warps would wait for theirs for ever.
    if (attributes.numRegs != kLaunchRegisters) return cudaErrorInvalidKernelImage;
    error = cudaOccupancyMaxActiveClusters(clusters, kernel, &config);
  }
  return error;
}

cudaError_t launch(const Problem& problem, const Job& job, int clusters, cudaStream_t stream) {
  Arguments arguments{};
  const cudaError_t error = make_arguments(problem, job, arguments);
  if (error != cudaSuccess) return error;
  const cudaLaunchConfig_t config = launch_config(clusters, stream);
  for (const auto& [describes, kernel] : std::views::join(kVariants)) {
    if (describes(problem)) return cudaLaunchKernelEx(&config, kernel, arguments);
  }
  return cudaErrorInvalidDeviceFunction;
}

}  // namespace

const FusedKernel kKernel{90, &kCosts, load, launch};

}  // namespace jax_overlap::sm90
