#include "ffi/group/registry.h"

#include <map>
#include <mutex>
#include <stdexcept>
#include <utility>

#include "ffi/cuda/runtime.h"

namespace jax_overlap::registry {
namespace {

struct Entry {
  Slot slot;  // Only the claimant touches it.
  bool claimed = false;
  std::shared_ptr<Endpoint> endpoint;
};

// The mutex is never held across a CUDA call: handlers take it while kernels spin.
struct Table {
  std::mutex mutex;
  std::map<int, std::map<std::string, Entry, std::less<>>> entries;
};

Table& table() {
  static auto& instance = *new Table;
  return instance;
}

std::string name(int device, std::string_view key) {
  return "the peer group '" + std::string(key) + "' on CUDA device " + std::to_string(device);
}

Slot& reserve(int device, const std::string& key) {
  const std::lock_guard lock(table().mutex);
  Entry& entry = table().entries[device][key];
  if (std::exchange(entry.claimed, true)) {
    throw std::runtime_error(name(device, key) +
                             " is still in use; close it first, or restart the process if its "
                             "device is stuck");
  }
  return entry.slot;
}

void allocate(int device, Slot& slot) {
  const DeviceScope scope(device);
  if (slot.group == nullptr) {
    check_cuda(cudaMalloc(reinterpret_cast<void**>(&slot.group), sizeof(Group)),
               "allocating a group's state");
  }
  if (slot.report == nullptr) {
    check_cuda(cudaHostAlloc(reinterpret_cast<void**>(&slot.report), sizeof(u64),
                             cudaHostAllocPortable | cudaHostAllocMapped),
               "allocating pinned host memory");
  }
}

}  // namespace

Slot& claim(int device, const std::string& key) {
  Slot& slot = reserve(device, key);
  try {
    allocate(device, slot);
  } catch (...) {
    release(device, key);
    throw;
  }
  return slot;
}

void release(int device, const std::string& key) {
  const std::lock_guard lock(table().mutex);
  table().entries[device][key].claimed = false;
}

void publish(int device, const std::string& key, std::shared_ptr<Endpoint> endpoint) {
  // The old endpoint leaves with the argument, after the lock is gone.
  const std::lock_guard lock(table().mutex);
  table().entries[device][key].endpoint.swap(endpoint);
}

std::shared_ptr<Endpoint> find(int device, std::string_view key) {
  const std::lock_guard lock(table().mutex);
  const auto& on_device = table().entries[device];
  const auto found = on_device.find(key);
  if (found != on_device.end() && found->second.endpoint) return found->second.endpoint;
  throw std::runtime_error(
      "jax_overlap: this program needs " + name(device, key) +
      (found == on_device.end() ? ", which was never set up" : ", which is closed") +
      "; call jax_overlap.initialize with the mesh, axis and workspace_bytes that it was compiled "
      "for, or compile it again");
}

}  // namespace jax_overlap::registry
