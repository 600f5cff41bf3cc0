// CUDA resources that the rig owns. Each is made on the current device.
#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <string>

#include "ffi/cuda/runtime.h"
#include "kernels/common/portable.h"

namespace jax_overlap::rig {

using Memory = std::unique_ptr<void, cudaError_t (*)(void*)>;

// Kernels address host memory by the host's own pointer.
inline Memory allocate(u64 bytes, bool on_host) {
  void* pointer = nullptr;
  check_cuda(on_host ? cudaHostAlloc(&pointer, bytes, cudaHostAllocPortable | cudaHostAllocMapped)
                     : cudaMalloc(&pointer, bytes),
             "allocating " + std::to_string(bytes >> 20) + " MiB of " +
                 (on_host ? "pinned host" : "device") + " memory outside XLA's pool");
  return {pointer, on_host ? cudaFreeHost : cudaFree};
}

}  // namespace jax_overlap::rig
