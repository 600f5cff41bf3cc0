#include "ffi/rig/mirror.h"

#include <algorithm>
#include <atomic>
#include <stdexcept>

#include "ffi/cuda/devices.h"
#include "ffi/cuda/side_channel.h"

namespace jax_overlap::rig {
namespace {

constexpr u64 kWorkspaceAlignment = 4096;
constexpr double kCopySeconds = 60;

std::atomic<Mirror*> live_mirror = nullptr;

void require_room(u64 bytes, u64 room) {
  if (bytes > room) {
    throw std::invalid_argument("the mirror rig was asked for " + std::to_string(bytes) +
                                " bytes and holds " + std::to_string(room) + "; make it larger");
  }
}

}  // namespace

Mirror::Mirror(int device, int peers, u64 workspace_bytes, double timeout_s, bool through_host)
    : peers_(peers),
      stride_(ceil_div(workspace_bytes, kWorkspaceAlignment) * kWorkspaceAlignment),
      options_{.device = device,
               .workspace_bytes = workspace_bytes,
               .timeout_s = timeout_s,
               .clusters = fused_clusters(device),
               .name = "of the mirror rig",
               .transport = through_host ? &kHostTransport : &kPeerTransport} {
  if (options_.clusters == 0) {
    throw std::runtime_error("the fused kernel needs an sm_90 card such as the H100, and this is " +
                             device_facts(device).name);
  }
  const DeviceScope scope(device);
  device_memory_ = allocate(peers_ * stride_, /*on_host=*/false);
  live_mirror = this;
}

Mirror::~Mirror() {
  try {
    close();
  } catch (const std::exception&) {
    // The context is gone, and the memory with it.
  }
}

Mirror& Mirror::live() {
  if (Mirror* mirror = live_mirror) return *mirror;
  throw std::runtime_error("this program needs the mirror rig, which is not set up");
}

Endpoint& Mirror::endpoint() const {
  if (!endpoint_) throw std::runtime_error("the mirror rig has no group; open one first");
  return *endpoint_;
}

std::byte* Mirror::peer_workspace(int rank) const {
  const Memory& memory = on_host_ ? host_memory_ : device_memory_;
  if (!memory) throw std::runtime_error("the mirror rig is closed");
  return static_cast<std::byte*>(memory.get()) + (rank - 1) * stride_;
}

void Mirror::open(const std::string& key, int ranks, int clusters, bool rehearses) {
  require_room((ranks - 1) * stride_, peers_ * stride_);
  close_group();
  options_.key = key;
  options_.ranks = ranks;
  options_.clusters = clusters;
  options_.rehearses = rehearses;
  auto fresh = Endpoint::create(options_);
  for (int rank = 1; rank < ranks; ++rank) {
    fresh->connect(rank, Window{fresh->window().mailbox, peer_workspace(rank)});
  }
  fresh->activate();
  endpoint_ = std::move(fresh);
}

void Mirror::use(bool on_host, float ns_per_byte, u32 latency_ns) {
  Group* on_device = endpoint().group();
  if (on_host && !host_memory_) {
    const DeviceScope scope(options_.device);
    host_memory_ = allocate(peers_ * stride_, /*on_host=*/true);
  }
  on_host_ = on_host;
  SideChannel channel(options_.device, kCopySeconds);
  Group group;
  channel.read(&group, on_device, sizeof(group));
  for (int rank = 1; rank < options_.ranks; ++rank) {
    endpoint().redirect(rank, group.workspace[rank] = peer_workspace(rank));
  }
  group.link_ns_per_byte = options_.link_ns_per_byte = ns_per_byte;
  group.link_latency_ns = options_.link_latency_ns = latency_ns;
  channel.write(on_device, &group, sizeof(group));
}

void Mirror::fill(const void* source, int peers, u64 bytes) {
  require_room(bytes, stride_);
  require_room(peers * stride_, peers_ * stride_);
  endpoint().poison();
  SideChannel channel(options_.device, kCopySeconds);
  for (int peer = 0; peer < peers; ++peer) {
    const std::byte* from = static_cast<const std::byte*>(source) + peer * bytes;
    check_cuda(
        cudaMemcpyAsync(peer_workspace(peer + 1), from, bytes, cudaMemcpyDefault, channel.stream()),
        "filling a peer's workspace");
  }
  channel.wait();
}

void Mirror::flood(const void* source, u64 bytes) {
  SideChannel channel(options_.device, kCopySeconds);
  const u64 all = peers_ * stride_;
  for (u64 done = 0; done < all; done += bytes) {
    check_cuda(cudaMemcpyAsync(peer_workspace(1) + done, source, std::min(bytes, all - done),
                               cudaMemcpyDefault, channel.stream()),
               "filling the peers' workspaces");
  }
  channel.wait();
}

std::string Mirror::fault() const {
  const auto found = endpoint().fault();
  return found ? endpoint().fault_message(*found) : "";
}

void Mirror::close_group() {
  if (const auto closing = std::move(endpoint_); closing && !closing->close()) {
    // A kernel may still read the peers' memory, so it stays until the process ends.
    static_cast<void>(device_memory_.release());
    static_cast<void>(host_memory_.release());
  }
}

void Mirror::close() {
  Mirror* self = this;
  live_mirror.compare_exchange_strong(self, nullptr);
  if (!device_memory_) return;
  close_group();
  const DeviceScope scope(options_.device);
  device_memory_.reset();
  host_memory_.reset();
}

void Mirror::transfer(void* to, u64 bytes, u64 sent, cudaStream_t stream) const {
  require_room(bytes, peers_ * stride_);
  if (sent != 0) {
    require_room(sent, std::min(bytes, options_.workspace_bytes));
    check_cuda(
        cudaMemcpyAsync(endpoint().member().workspaces[0], to, sent, cudaMemcpyDefault, stream),
        "copying for the peers");
  }
  check_cuda(cudaMemcpyAsync(to, peer_workspace(1), bytes, cudaMemcpyDefault, stream),
             "copying from the peers");
}

void Mirror::copy_workspace(void* to, u64 bytes, cudaStream_t stream) const {
  require_room(bytes, options_.workspace_bytes);
  check_cuda(cudaMemcpyAsync(to, endpoint().window().workspace, bytes, cudaMemcpyDefault, stream),
             "copying the workspace");
}

}  // namespace jax_overlap::rig
