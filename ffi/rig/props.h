// The parameters of the kernels that the crowd and the stopwatch launch.
#pragma once

#include "kernels/common/portable.h"

namespace jax_overlap {

class DeviceCode;

namespace device_code {
extern DeviceCode props;
}

namespace rig {

// In pinned host memory.
struct Board {
  static constexpr int kMostBlocks = 1024;

  u32 gave_up;
  u32 arrived[kMostBlocks];
};

struct Hold {
  Board* board;
  u32* released;
};

// In pinned host memory. Each word holds the number of a lap.
struct Gate {
  alignas(128) u64 opened;  // The host has enqueued all of this lap.
  alignas(128) u64 passed;  // The device saw that before its deadline.
};

struct Lap {
  Gate* gate;
  u64 number;
};

struct Ballast {
  void* zeros;
  u64 bytes;
};

}  // namespace rig
}  // namespace jax_overlap
