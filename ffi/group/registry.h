// What this process keeps for each (device, key): the memory that outlives a group, and the open
// endpoint. Nothing here is destroyed at exit, when the CUDA runtime may be gone.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "ffi/group/aligned_copies.h"
#include "kernels/protocol/group.h"

namespace jax_overlap {

class Endpoint;

// Never freed: a CUDA graph keeps `group`, and may run after the group has closed or reopened.
struct Slot {
  Group* group = nullptr;  // Device memory.
  u64* report = nullptr;   // Pinned host memory that kernels can write.
  AlignedCopies aligned_copies;
};

namespace registry {

// Reserves the slot, allocating it on first use. Throws if it is taken.
Slot& claim(int device, const std::string& key);
void release(int device, const std::string& key);

// Sets what find() returns for a claimed slot. Null withdraws it.
void publish(int device, const std::string& key, std::shared_ptr<Endpoint> endpoint);

// Throws, with the remedy, if no endpoint is published.
std::shared_ptr<Endpoint> find(int device, std::string_view key);

}  // namespace registry
}  // namespace jax_overlap
