#include "ffi/cuda/runtime.h"

#include <algorithm>
#include <stdexcept>
#include <string>

namespace jax_overlap {
namespace {

// Looked up at run time, so that the library loads where there is no driver to link against.
template <typename Function>
Function* driver_function(const char* name) {
  constexpr unsigned kCudaVersion = 12000;
  void* address = nullptr;
  check_cuda(
      cudaGetDriverEntryPointByVersion(name, &address, kCudaVersion, cudaEnableDefault, nullptr),
      "reaching the CUDA driver");
  if (address == nullptr) {
    throw std::runtime_error(std::string("the CUDA driver lacks ") + name + "; update it");
  }
  return reinterpret_cast<Function*>(address);
}

struct ContextCalls {
  int (*get)(void**) = driver_function<int(void**)>("cuCtxGetCurrent");
  int (*set)(void*) = driver_function<int(void*)>("cuCtxSetCurrent");
};

const ContextCalls& context_calls() {
  static const ContextCalls calls;
  return calls;
}

}  // namespace

Clock::time_point deadline_after(double seconds) {
  constexpr double kLongest = 1e9;  // Keeps the sum below within the clock's range.
  const std::chrono::duration<double> span(std::clamp(seconds, 0.0, kLongest));
  return Clock::now() + std::chrono::duration_cast<Clock::duration>(span);
}

void check_cuda(cudaError_t status, std::string_view action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or the next launch on this thread would report it again.
  throw std::runtime_error(std::string(action) + " failed: " + cudaGetErrorString(status) + " (" +
                           cudaGetErrorName(status) + ")");
}

int current_device() {
  int device = 0;
  check_cuda(cudaGetDevice(&device), "asking for the current CUDA device");
  return device;
}

std::shared_ptr<void> allocate_on(int device, std::size_t bytes, std::string_view what) {
  const DeviceScope scope(device);
  void* memory = nullptr;
  check_cuda(cudaMalloc(&memory, bytes),
             "allocating " + std::to_string(bytes >> 20) + " MiB of " + std::string(what));
  return own_on(device, memory, cudaFree);
}

std::shared_ptr<void> own_on(int device, void* memory, cudaError_t (*release)(void*)) {
  return {memory, [=](void* owned) {
            try {
              const DeviceScope scope(device);
              check_cuda(release(owned), "releasing memory");
            } catch (const std::exception&) {
              // The context is gone, and the memory with it.
            }
          }};
}

OwnedStream make_stream() {
  cudaStream_t stream = nullptr;
  check_cuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
  return {stream, cudaStreamDestroy};
}

OwnedEvent make_event(unsigned flags) {
  cudaEvent_t event = nullptr;
  check_cuda(cudaEventCreateWithFlags(&event, flags), "creating an event");
  return {event, cudaEventDestroy};
}

DeviceScope::DeviceScope(int device) {
  context_calls().get(&previous_context_);
  check_cuda(cudaSetDevice(device), "selecting CUDA device " + std::to_string(device));
}

DeviceScope::~DeviceScope() { context_calls().set(previous_context_); }

}  // namespace jax_overlap
