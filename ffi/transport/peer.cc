// The transport through the peers' device memory.
#include <cstring>
#include <stdexcept>

#include "ffi/cuda/devices.h"
#include "ffi/cuda/runtime.h"
#include "ffi/transport/guarded.h"

namespace jax_overlap {
namespace {

// IPC shares whole pages. Owning all of ours keeps other allocations out of a peer's reach.
constexpr u64 kPageBytes = 2 << 20;

struct Handle {
  cudaIpcMemHandle_t allocation;
  u64 offset;
};

void enable_peer_access(int device, int peer) {
  if (device == peer) return;
  const std::string pair =
      "from CUDA device " + std::to_string(device) + " to CUDA device " + std::to_string(peer);
  if (peer_link(device, peer) == PeerLink::kNone) {
    throw std::runtime_error("the driver offers no peer access " + pair);
  }
  // It stays on afterwards: XLA and NCCL share the setting.
  const DeviceScope scope(device);
  const cudaError_t status = cudaDeviceEnablePeerAccess(peer, 0);
  if (status == cudaErrorPeerAccessAlreadyEnabled) {
    cudaGetLastError();
  } else {
    check_cuda(status, "enabling peer access " + pair);
  }
}

// One cudaMalloc, since XLA's pool cannot be exported.
class CardMemory final : public GuardedMemory {
 public:
  CardMemory(int device, u64 workspace_bytes, double seconds)
      : GuardedMemory(device, workspace_bytes, seconds) {
    const u64 needed = alignof(Mailbox) + bytes_for(workspace_bytes);
    allocation_ = allocate_on(device, ceil_div(needed, kPageBytes) * kPageBytes, "peer memory");
    prepare(bytes_at(allocation_.get(), padding()));
  }

  Window window_for(int device) override {
    enable_peer_access(device, device_);
    return window_at(start_, shared_from_this());
  }

  std::string handle() const override {
    const DeviceScope scope(device_);
    Handle handle{{}, padding()};
    check_cuda(cudaIpcGetMemHandle(&handle.allocation, allocation_.get()),
               "exporting a CUDA IPC handle");
    return {reinterpret_cast<const char*>(&handle), sizeof(handle)};
  }

 private:
  u64 padding() const {
    return -reinterpret_cast<std::uintptr_t>(allocation_.get()) % alignof(Mailbox);
  }

  std::shared_ptr<void> allocation_;
};

std::shared_ptr<PeerMemory> allocate(int device, u64 workspace_bytes, double seconds) {
  return std::make_shared<CardMemory>(device, workspace_bytes, seconds);
}

Window open(int device, const std::string& bytes) {
  Handle handle;
  if (bytes.size() != sizeof(handle)) {
    throw std::invalid_argument("an IPC handle has " + std::to_string(sizeof(handle)) +
                                " bytes, not " + std::to_string(bytes.size()));
  }
  std::memcpy(&handle, bytes.data(), sizeof(handle));
  const DeviceScope scope(device);
  void* mapping = nullptr;
  check_cuda(cudaIpcOpenMemHandle(&mapping, handle.allocation, cudaIpcMemLazyEnablePeerAccess),
             "opening a CUDA IPC handle");
  return GuardedMemory::window_at(bytes_at(mapping, handle.offset),
                                  own_on(device, mapping, cudaIpcCloseMemHandle));
}

}  // namespace

const Transport kPeerTransport{allocate, open};

}  // namespace jax_overlap
