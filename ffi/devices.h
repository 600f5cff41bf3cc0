// What the CUDA runtime says about the cards that this process sees.
#pragma once

#include <string>

#include "kernels/portable.h"

namespace jax_overlap {

struct DeviceFacts {
  std::string uuid;
  std::string name;
  int major;
  int minor;
  int multiprocessors;
  u64 total_bytes;

  // The fused kernel is sm_90a code, which runs on this architecture and no later one.
  bool runs_fused() const { return major == 9 && minor == 0; }
};

enum class PeerLink { kNone, kPcie, kNvlink };

// These three create no context, so they may be asked about another process's card.
int device_count();
DeviceFacts device_facts(int device);
// What the driver advertises. Only a probe shows whether it works.
PeerLink peer_link(int device, int peer);

u64 free_bytes(int device);

// Loads the fused kernels. Returns the block pairs that the card holds, or 0 if it cannot run them.
int fused_clusters(int device);

}  // namespace jax_overlap
