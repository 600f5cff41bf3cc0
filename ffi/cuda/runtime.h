// What all users of the CUDA runtime here share: errors with context, the current device,
// memory and deadlines.
#pragma once

#include <cuda_runtime_api.h>

#include <chrono>
#include <cstddef>
#include <memory>
#include <string_view>

namespace jax_overlap {

using Clock = std::chrono::steady_clock;

Clock::time_point deadline_after(double seconds);

// Throws std::runtime_error, saying that `action` failed and why, unless `status` is success.
void check_cuda(cudaError_t status, std::string_view action);

inline std::byte* bytes_at(const void* base, std::size_t offset = 0) {
  return static_cast<std::byte*>(const_cast<void*>(base)) + offset;
}

int current_device();

// Both let go on `device`. `what` names the memory in an error.
std::shared_ptr<void> allocate_on(int device, std::size_t bytes, std::string_view what);
std::shared_ptr<void> own_on(int device, void* memory, cudaError_t (*release)(void*));

using OwnedStream = std::unique_ptr<CUstream_st, cudaError_t (*)(cudaStream_t)>;
using OwnedEvent = std::unique_ptr<CUevent_st, cudaError_t (*)(cudaEvent_t)>;

// Both are on the current device. The stream does not wait for the default one.
OwnedStream make_stream();
OwnedEvent make_event(unsigned flags = cudaEventDefault);

// Makes `device` current on this thread, then puts back the context that was there. Putting back
// a device number instead would create a context on device 0 in a thread that had none.
class DeviceScope {
 public:
  explicit DeviceScope(int device);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  void* previous_context_ = nullptr;
};

}  // namespace jax_overlap
