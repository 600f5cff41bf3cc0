// What the CUDA runtime says about the cards that this process sees.
#pragma once

#include <string>

#include "kernels/common/portable.h"

namespace jax_overlap {

struct DeviceFacts {
  std::string uuid;
  std::string name;
  int major;
  int minor;
  int multiprocessors;
  u64 total_bytes;
};

enum class PeerLink { kNone, kPcie, kNvlink };

// These create no context, so they may be asked about another process's card.
int device_count();
DeviceFacts device_facts(int device);
int architecture_of(int device);  // As in sm_90.
// What the driver advertises. Only a probe shows whether it works.
PeerLink peer_link(int device, int peer);

u64 free_bytes(int device);

}  // namespace jax_overlap
