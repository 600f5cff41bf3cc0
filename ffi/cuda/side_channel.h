// The host's way to a device's memory, beside XLA's streams and under a deadline.
#pragma once

#include <cstddef>
#include <mutex>
#include <span>

#include "ffi/cuda/runtime.h"

namespace jax_overlap {

// One stream and one pinned buffer per device, kept for the life of the process. An object of this
// class has them to itself, and keeps their device current. Every method throws once `seconds`
// have passed since it was made.
//
// read() and write() use a copy engine, so they finish beside a kernel that holds every SM.
class SideChannel {
 public:
  static constexpr std::size_t kBufferBytes = 16 << 10;

  SideChannel(int device, double seconds);

  // At most kBufferBytes each.
  void write(void* to, const void* from, std::size_t bytes);
  void read(void* to, const void* from, std::size_t bytes);

  void fill(void* to, int byte, std::size_t bytes);

  // For launches of the caller's own. Kernels can address the buffer.
  cudaStream_t stream() const;
  std::span<std::byte> buffer() const;
  void wait();

 private:
  struct Resources;
  static Resources& resources_of(int device);

  const DeviceScope scope_;
  const int device_;
  const Clock::time_point deadline_;
  Resources& resources_;
  const std::lock_guard<std::mutex> lock_;
};

}  // namespace jax_overlap
