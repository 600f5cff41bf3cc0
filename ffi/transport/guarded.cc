#include "ffi/transport/guarded.h"

#include <algorithm>

#include "ffi/cuda/side_channel.h"

namespace jax_overlap {
namespace {

constexpr int kGuardByte = 0xa5;
static_assert(GuardedMemory::kGuardBytes <= SideChannel::kBufferBytes,
              "a guard is read in one copy");

}  // namespace

Window GuardedMemory::window_at(std::byte* start, std::shared_ptr<const void> owner) {
  return {reinterpret_cast<Mailbox*>(start + kGuardBytes),
          start + sizeof(Mailbox) + 2 * kGuardBytes, std::move(owner)};
}

void GuardedMemory::prepare(std::byte* start) {
  start_ = start;
  SideChannel channel(device_, seconds_);
  channel.fill(window_at(start, nullptr).mailbox, 0, sizeof(Mailbox));
  for (std::byte* guard : guards()) channel.fill(guard, kGuardByte, kGuardBytes);
}

bool GuardedMemory::guards_intact() const {
  SideChannel channel(device_, seconds_);
  return std::ranges::all_of(guards(), [&](std::byte* guard) {
    std::array<unsigned char, kGuardBytes> found;
    channel.read(found.data(), guard, found.size());
    return std::ranges::all_of(found, [](unsigned char byte) { return byte == kGuardByte; });
  });
}

std::array<std::byte*, 3> GuardedMemory::guards() const {
  std::byte* workspace = window_at(start_, nullptr).workspace;
  return {start_, workspace - kGuardBytes, workspace + workspace_bytes_};
}

}  // namespace jax_overlap
