#include "ffi/peer_memory.h"

#include <algorithm>
#include <array>
#include <exception>
#include <string>

#include "ffi/runtime.h"
#include "ffi/side_channel.h"

namespace jax_overlap {
namespace {

constexpr u64 kGuardBytes = 4 * alignof(Mailbox);
constexpr int kGuardByte = 0xa5;
// IPC shares whole pages. Owning all of ours keeps other allocations out of a peer's reach.
constexpr u64 kPageBytes = 2 << 20;
static_assert(kGuardBytes <= SideChannel::kBufferBytes, "a guard is read in one copy");

std::byte* workspace_after(Mailbox* mailbox) {
  return bytes_at(mailbox, sizeof(Mailbox) + kGuardBytes);
}

std::array<std::byte*, 3> guards_around(Mailbox* mailbox, u64 workspace_bytes) {
  std::byte* workspace = workspace_after(mailbox);
  return {bytes_at(mailbox, 0) - kGuardBytes, workspace - kGuardBytes, workspace + workspace_bytes};
}

// For destructors. A failure here means that the context is gone, and the memory with it.
void release(int device, cudaError_t (*how)(void*), void* allocation) noexcept {
  try {
    const DeviceScope scope(device);
    check_cuda(how(allocation), "releasing peer memory");
  } catch (const std::exception&) {
  }
}

}  // namespace

PeerMemory::PeerMemory(int device, u64 workspace_bytes, double seconds)
    : device_(device), workspace_bytes_(workspace_bytes), seconds_(seconds) {
  const u64 needed = alignof(Mailbox) + sizeof(Mailbox) + workspace_bytes + 3 * kGuardBytes;
  const u64 bytes = ceil_div(needed, kPageBytes) * kPageBytes;
  const DeviceScope scope(device);
  check_cuda(cudaMalloc(&allocation_, bytes),
             "allocating " + std::to_string(bytes >> 20) + " MiB of peer memory");
  const u64 padding = -reinterpret_cast<std::uintptr_t>(allocation_) % alignof(Mailbox);
  mailbox_ = reinterpret_cast<Mailbox*>(bytes_at(allocation_, padding + kGuardBytes));
  try {
    SideChannel channel(device, seconds);
    channel.fill(mailbox_, 0, sizeof(Mailbox));
    for (std::byte* guard : guards_around(mailbox_, workspace_bytes)) {
      channel.fill(guard, kGuardByte, kGuardBytes);
    }
  } catch (...) {
    free();
    throw;
  }
}

PeerMemory::~PeerMemory() { free(); }

void PeerMemory::free() noexcept { release(device_, cudaFree, allocation_); }

std::byte* PeerMemory::workspace() const { return workspace_after(mailbox_); }

IpcHandle PeerMemory::ipc_handle() const {
  const DeviceScope scope(device_);
  IpcHandle handle{};
  check_cuda(cudaIpcGetMemHandle(&handle.allocation, allocation_), "exporting a CUDA IPC handle");
  handle.mailbox_offset = bytes_at(mailbox_, 0) - bytes_at(allocation_, 0);
  return handle;
}

bool PeerMemory::guards_intact() const {
  SideChannel channel(device_, seconds_);
  return std::ranges::all_of(guards_around(mailbox_, workspace_bytes_), [&](std::byte* guard) {
    std::array<unsigned char, kGuardBytes> found;
    channel.read(found.data(), guard, found.size());
    return std::ranges::all_of(found, [](unsigned char byte) { return byte == kGuardByte; });
  });
}

PeerMapping::PeerMapping(int device, const IpcHandle& handle) : device_(device) {
  const DeviceScope scope(device);
  check_cuda(cudaIpcOpenMemHandle(&allocation_, handle.allocation, cudaIpcMemLazyEnablePeerAccess),
             "opening a CUDA IPC handle");
  mailbox_ = reinterpret_cast<Mailbox*>(bytes_at(allocation_, handle.mailbox_offset));
}

PeerMapping::~PeerMapping() { release(device_, cudaIpcCloseMemHandle, allocation_); }

std::byte* PeerMapping::workspace() const { return workspace_after(mailbox_); }

}  // namespace jax_overlap
