#include "ffi/cuda/side_channel.h"

#include <cstring>
#include <map>
#include <stdexcept>
#include <string>
#include <thread>

namespace jax_overlap {

struct SideChannel::Resources {
  std::mutex mutex;
  cudaStream_t stream = nullptr;
  void* buffer = nullptr;
};

SideChannel::Resources& SideChannel::resources_of(int device) {
  static std::mutex mutex;
  static auto& by_device = *new std::map<int, Resources>;
  const std::lock_guard lock(mutex);
  return by_device[device];
}

SideChannel::SideChannel(int device, double seconds)
    : scope_(device),
      device_(device),
      deadline_(deadline_after(seconds)),
      resources_(resources_of(device)),
      lock_(resources_.mutex) {
  if (resources_.stream == nullptr) {
    check_cuda(cudaStreamCreateWithFlags(&resources_.stream, cudaStreamNonBlocking),
               "creating a stream");
  }
  if (resources_.buffer == nullptr) {
    check_cuda(cudaHostAlloc(&resources_.buffer, kBufferBytes,
                             cudaHostAllocPortable | cudaHostAllocMapped),
               "allocating pinned host memory");
  }
  wait();  // A copy that outlived its deadline may still use the buffer.
}

void SideChannel::write(void* to, const void* from, std::size_t bytes) {
  std::memcpy(resources_.buffer, from, bytes);
  check_cuda(cudaMemcpyAsync(to, resources_.buffer, bytes, cudaMemcpyDefault, stream()),
             "writing to device memory");
  wait();
}

void SideChannel::read(void* to, const void* from, std::size_t bytes) {
  check_cuda(cudaMemcpyAsync(resources_.buffer, from, bytes, cudaMemcpyDefault, stream()),
             "reading device memory");
  wait();
  std::memcpy(to, resources_.buffer, bytes);
}

void SideChannel::fill(void* to, int byte, std::size_t bytes) {
  check_cuda(cudaMemsetAsync(to, byte, bytes, stream()), "filling device memory");
  wait();
}

cudaStream_t SideChannel::stream() const { return resources_.stream; }

std::span<std::byte> SideChannel::buffer() const {
  return {static_cast<std::byte*>(resources_.buffer), kBufferBytes};
}

void SideChannel::wait() {
  cudaError_t status;
  while ((status = cudaStreamQuery(stream())) == cudaErrorNotReady) {
    if (Clock::now() > deadline_) {
      throw std::runtime_error("CUDA device " + std::to_string(device_) +
                               " did not finish a small transfer in time; look for a stuck kernel "
                               "or an Xid error with nvidia-smi and dmesg");
    }
    std::this_thread::sleep_for(std::chrono::microseconds(20));
  }
  check_cuda(status, "waiting for the device");
}

}  // namespace jax_overlap
