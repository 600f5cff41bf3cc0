// The layout of a rank's memory in every transport: guard, mailbox, guard, workspace, guard.
#pragma once

#include "ffi/transport/transport.h"

namespace jax_overlap {

class GuardedMemory : public PeerMemory {
 public:
  static constexpr u64 kGuardBytes = 4 * alignof(Mailbox);

  static u64 bytes_for(u64 workspace_bytes) {
    return sizeof(Mailbox) + workspace_bytes + 3 * kGuardBytes;
  }
  // `start` is aligned as a Mailbox.
  static Window window_at(std::byte* start, std::shared_ptr<const void> owner);

  bool guards_intact() const final;

 protected:
  GuardedMemory(int device, u64 workspace_bytes, double seconds)
      : device_(device), workspace_bytes_(workspace_bytes), seconds_(seconds) {}

  // Zeroes the mailbox and writes the guards. `start` is as the device addresses it.
  void prepare(std::byte* start);

  const int device_;
  std::byte* start_ = nullptr;

 private:
  std::array<std::byte*, 3> guards() const;

  const u64 workspace_bytes_;
  const double seconds_;
};

}  // namespace jax_overlap
