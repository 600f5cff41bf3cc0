// How the ranks of a group come to address each other's mailbox and workspace. Kernels and engines
// see only the addresses.
#pragma once

#include <memory>
#include <string>

#include "kernels/protocol/group.h"

namespace jax_overlap {

// One rank's memory, as some device addresses it.
struct Window {
  Mailbox* mailbox = nullptr;
  std::byte* workspace = nullptr;
  std::shared_ptr<const void> owner{};  // Keeps the addresses valid.
};

// A rank's own mailbox, which starts zeroed, and its workspace.
class PeerMemory : public std::enable_shared_from_this<PeerMemory> {
 public:
  virtual ~PeerMemory() = default;

  // For a rank on any device of this process, this one's included.
  virtual Window window_for(int device) = 0;
  // Bytes that another process passes to Transport::open().
  virtual std::string handle() const = 0;
  // For tests: whether the bytes on either side of both are untouched.
  virtual bool guards_intact() const = 0;
};

struct Transport {
  // `seconds` bounds each wait for the device.
  std::shared_ptr<PeerMemory> (*allocate)(int device, u64 workspace_bytes, double seconds);
  Window (*open)(int device, const std::string& handle);
};

// Device memory, reached by peer access within a process and by CUDA IPC between processes.
extern const Transport kPeerTransport;
// Pinned host memory, which needs no peer access. Loads and stores are atomic there, and
// read-modify-writes are not, so none touches a mailbox.
extern const Transport kHostTransport;

}  // namespace jax_overlap
