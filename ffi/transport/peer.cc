// The transport through the peers' device memory.
#include <algorithm>
#include <array>
#include <cstring>
#include <stdexcept>

#include "ffi/cuda/devices.h"
#include "ffi/cuda/runtime.h"
#include "ffi/cuda/side_channel.h"
#include "ffi/transport/transport.h"

namespace jax_overlap {
namespace {

constexpr u64 kGuardBytes = 4 * alignof(Mailbox);
constexpr int kGuardByte = 0xa5;
// IPC shares whole pages. Owning all of ours keeps other allocations out of a peer's reach.
constexpr u64 kPageBytes = 2 << 20;
static_assert(kGuardBytes <= SideChannel::kBufferBytes, "a guard is read in one copy");

struct Handle {
  cudaIpcMemHandle_t allocation;
  u64 mailbox_offset;
};

Window window_at(std::byte* mailbox, std::shared_ptr<const void> owner) {
  return {reinterpret_cast<Mailbox*>(mailbox), mailbox + sizeof(Mailbox) + kGuardBytes,
          std::move(owner)};
}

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

// One cudaMalloc, since XLA's pool cannot be exported: guard, mailbox, guard, workspace, guard.
class CardMemory final : public PeerMemory {
 public:
  CardMemory(int device, u64 workspace_bytes, double seconds)
      : device_(device), workspace_bytes_(workspace_bytes), seconds_(seconds) {
    const u64 needed = alignof(Mailbox) + sizeof(Mailbox) + workspace_bytes + 3 * kGuardBytes;
    allocation_ = allocate_on(device, ceil_div(needed, kPageBytes) * kPageBytes, "peer memory");
    const u64 padding = -reinterpret_cast<std::uintptr_t>(allocation_.get()) % alignof(Mailbox);
    mailbox_offset_ = padding + kGuardBytes;
    SideChannel channel(device, seconds);
    channel.fill(mailbox(), 0, sizeof(Mailbox));
    for (std::byte* guard : guards()) channel.fill(guard, kGuardByte, kGuardBytes);
  }

  Window window_for(int device) override {
    enable_peer_access(device, device_);
    return window_at(mailbox(), shared_from_this());
  }

  std::string handle() const override {
    const DeviceScope scope(device_);
    Handle handle{{}, mailbox_offset_};
    check_cuda(cudaIpcGetMemHandle(&handle.allocation, allocation_.get()),
               "exporting a CUDA IPC handle");
    return {reinterpret_cast<const char*>(&handle), sizeof(handle)};
  }

  bool guards_intact() const override {
    SideChannel channel(device_, seconds_);
    return std::ranges::all_of(guards(), [&](std::byte* guard) {
      std::array<unsigned char, kGuardBytes> found;
      channel.read(found.data(), guard, found.size());
      return std::ranges::all_of(found, [](unsigned char byte) { return byte == kGuardByte; });
    });
  }

 private:
  std::byte* mailbox() const { return bytes_at(allocation_.get(), mailbox_offset_); }

  std::array<std::byte*, 3> guards() const {
    std::byte* workspace = window_at(mailbox(), nullptr).workspace;
    return {mailbox() - kGuardBytes, workspace - kGuardBytes, workspace + workspace_bytes_};
  }

  const int device_;
  const u64 workspace_bytes_;
  const double seconds_;
  std::shared_ptr<void> allocation_;
  u64 mailbox_offset_;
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
  return window_at(bytes_at(mapping, handle.mailbox_offset),
                   own_on(device, mapping, cudaIpcCloseMemHandle));
}

}  // namespace

const Transport kPeerTransport{allocate, open};

}  // namespace jax_overlap
