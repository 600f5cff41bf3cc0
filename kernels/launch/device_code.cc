#include "kernels/launch/device_code.h"

#include <cstdlib>

namespace jax_overlap {
namespace {

// The runtime and the driver number their errors alike.
#define JO_DRIVER(function, ...)                                                                \
  [&] {                                                                                         \
    static const auto found = reinterpret_cast<decltype(&function)>(find_in_driver(#function)); \
    return found != nullptr ? cudaError_t(found(__VA_ARGS__)) : cudaErrorInsufficientDriver;    \
  }()

// Machine code runs on later cards of its major version, unless its name ends in "a". An older
// driver so never sees the code for a card that it does not know.
const char* image_for(std::span<const DeviceCode::Image> images, int architecture) {
  const char *machine_code = nullptr, *ptx = nullptr;
  for (const auto& [name, bytes] : images) {
    const int oldest = std::atoi(name.substr(name.find('_') + 1).data());
    if (oldest > architecture) continue;
    if (name.starts_with("compute")) {
      ptx = bytes;
    } else if (name.ends_with('a') ? oldest == architecture : oldest / 10 == architecture / 10) {
      machine_code = bytes;
    }
  }
  return machine_code != nullptr ? machine_code : ptx;
}

}  // namespace

void* find_in_driver(const char* name) {
  constexpr unsigned kCudaVersion = 12000;
  void* function = nullptr;
  cudaGetDriverEntryPointByVersion(name, &function, kCudaVersion, cudaEnableDefault, nullptr);
  return function;
}

cudaError_t DeviceCode::find(int device, const char* kernel, CUfunction* function) {
  const std::lock_guard lock(mutex_);
  CUmodule& module = modules_[device];
  if (module == nullptr) {
    int major = 0, minor = 0;
    JO_RETURN_IF_FAILED(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device));
    JO_RETURN_IF_FAILED(cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device));
    const char* image = image_for(images_, 10 * major + minor);
    if (image == nullptr) return cudaErrorNoKernelImageForDevice;
    JO_RETURN_IF_FAILED(cudaSetDevice(device));  // This thread may have no context yet.
    JO_RETURN_IF_FAILED(JO_DRIVER(cuModuleLoadData, &module, image));
  }
  return JO_DRIVER(cuModuleGetFunction, function, module, kernel);
}

cudaError_t AnyKernel::find(CUfunction* function) {
  int device = 0;
  JO_RETURN_IF_FAILED(cudaGetDevice(&device));
  if (device >= kMostDevices) return cudaErrorInvalidDevice;
  if ((*function = functions_[device]) != nullptr) return cudaSuccess;
  JO_RETURN_IF_FAILED(code_.find(device, name_, function));
  JO_RETURN_IF_FAILED(JO_DRIVER(cuFuncSetAttribute, *function,
                                CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes_));
  functions_[device] = *function;
  return cudaSuccess;
}

cudaError_t AnyKernel::load() {
  CUfunction function;
  return find(&function);
}

cudaError_t AnyKernel::count_registers(int* registers) {
  CUfunction function;
  JO_RETURN_IF_FAILED(find(&function));
  return JO_DRIVER(cuFuncGetAttribute, registers, CU_FUNC_ATTRIBUTE_NUM_REGS, function);
}

cudaError_t AnyKernel::count_clusters(const Grid& cluster, int* clusters) {
  CUfunction function;
  JO_RETURN_IF_FAILED(find(&function));
  const CUlaunchConfig config{cluster.blocks.x,       1, 1, unsigned(cluster.threads), 1, 1,
                              unsigned(shared_bytes_)};
  return JO_DRIVER(cuOccupancyMaxActiveClusters, clusters, function, &config);
}

cudaError_t AnyKernel::launch(const Grid& grid, const void* parameter, cudaStream_t stream) {
  CUfunction function;
  JO_RETURN_IF_FAILED(find(&function));
  void* parameters[] = {const_cast<void*>(parameter)};
  return JO_DRIVER(cuLaunchKernel, function, grid.blocks.x, grid.blocks.y, 1, grid.threads, 1, 1,
                   shared_bytes_, stream, parameters, nullptr);
}

}  // namespace jax_overlap
