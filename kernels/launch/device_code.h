// Loads and launches the kernels that the build has compiled and embedded. It needs no driver call
// that came after CUDA 12.0. Every method works on the current device.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <array>
#include <atomic>
#include <mutex>
#include <span>
#include <string_view>

namespace jax_overlap {

inline constexpr int kMostDevices = 64;

// One .cu file, for each architecture. Once loaded, it stays until the process ends.
class DeviceCode {
 public:
  struct Image {
    std::string_view architecture;  // Such as sm_80, sm_90a, or compute_90 for PTX.
    const char* bytes;
  };

  constexpr explicit DeviceCode(std::span<const Image> images) : images_(images) {}

  cudaError_t find(int device, const char* kernel, CUfunction* function);

 private:
  const std::span<const Image> images_;
  std::mutex mutex_;
  std::array<CUmodule, kMostDevices> modules_{};
};

struct Grid {
  dim3 blocks;
  int threads;
};

// An extern "C" kernel with one parameter.
class AnyKernel {
 public:
  constexpr AnyKernel(DeviceCode& code, const char* name, int shared_bytes = 0)
      : code_(code), name_(name), shared_bytes_(shared_bytes) {}

  // A launch does it too, but loading waits for the whole device, where a peer may be spinning.
  cudaError_t load();
  cudaError_t count_registers(int* registers);
  // That the device holds at once. `cluster` is one of them.
  cudaError_t count_clusters(const Grid& cluster, int* clusters);
  cudaError_t launch(const Grid& grid, const void* parameter, cudaStream_t stream);

 private:
  cudaError_t find(CUfunction* function);

  DeviceCode& code_;
  const char* const name_;
  const int shared_bytes_;
  std::array<std::atomic<CUfunction>, kMostDevices> functions_{};
};

template <typename Parameter>
class Kernel : public AnyKernel {
 public:
  using AnyKernel::AnyKernel;

  cudaError_t operator()(const Grid& grid, const Parameter& parameter, cudaStream_t stream) {
    return launch(grid, &parameter, stream);
  }
};

// The driver's function of that name in CUDA 12.0, or null.
void* find_in_driver(const char* name);

#define JO_RETURN_IF_FAILED(call) \
  if (const cudaError_t failure = cudaError_t(call); failure != cudaSuccess) return failure

}  // namespace jax_overlap
