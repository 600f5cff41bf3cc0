// One rank's mailbox and workspace: the allocation, and a peer process's mapping of it.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/group.h"

namespace jax_overlap {

// Plain bytes, to be sent to another process.
struct IpcHandle {
  cudaIpcMemHandle_t allocation;
  u64 mailbox_offset;
};

// One cudaMalloc, since XLA's pool cannot be exported: guard, mailbox, guard, workspace, guard.
// The mailbox starts zeroed. `seconds` bounds each wait for the device.
class PeerMemory {
 public:
  PeerMemory(int device, u64 workspace_bytes, double seconds);
  ~PeerMemory();
  PeerMemory(const PeerMemory&) = delete;
  PeerMemory& operator=(const PeerMemory&) = delete;

  Mailbox* mailbox() const { return mailbox_; }
  std::byte* workspace() const;
  IpcHandle ipc_handle() const;
  bool guards_intact() const;

 private:
  void free() noexcept;

  const int device_;
  const u64 workspace_bytes_;
  const double seconds_;
  void* allocation_ = nullptr;
  Mailbox* mailbox_ = nullptr;
};

// Another process's PeerMemory, as `device` addresses it.
class PeerMapping {
 public:
  PeerMapping(int device, const IpcHandle& handle);
  ~PeerMapping();
  PeerMapping(const PeerMapping&) = delete;
  PeerMapping& operator=(const PeerMapping&) = delete;

  Mailbox* mailbox() const { return mailbox_; }
  std::byte* workspace() const;

 private:
  const int device_;
  void* allocation_ = nullptr;
  Mailbox* mailbox_ = nullptr;
};

}  // namespace jax_overlap
