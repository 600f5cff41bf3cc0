// The mirror's simulation of NVLink. On a real link, each of these steps is one branch not taken.
#pragma once

#include "kernels/common/ptx.cuh"
#include "kernels/protocol/protocol.h"

namespace jax_overlap {

JO_DEVICE void pause_until(u64 time_ns) {
  while (clock_ns() < time_ns) nap(40);
}

// A CTA's view of it, in shared memory.
struct SimulatedLink {
  float ns_per_byte;
  u32 latency_ns;  // Of a round trip. The local access that stands for it takes its own time too.
  volatile u64 stores_landed_ns;

  // By one thread, for a warp that moves `bytes` in `batches` of which each awaits the last. Each
  // is booked on the rank's one clock, no sooner than a round trip from now.
  JO_DEVICE void cross(Group& group, int bytes, int batches) const {
    constexpr u64 kTicksPerNs = 256, kLongestNs = 100000000;
    const auto busy_until = within_rank(group.link_busy_until);
    const u32 ticks = u32(ceilf(bytes * ns_per_byte * kTicksPerNs / batches));
#pragma unroll 1
    for (; batches > 0; --batches) {
      const u64 now = clock_ns();
      busy_until.fetch_max((now + latency_ns) * kTicksPerNs, kRelaxed);
      const u64 end = busy_until.fetch_add(ticks, kRelaxed) + ticks;
      pause_until(now + lesser((end - now * kTicksPerNs) / kTicksPerNs, kLongestNs));
    }
  }

  // After flags have been posted to peers.
  JO_DEVICE void note_remote_stores() {
    if (latency_ns != 0) stores_landed_ns = clock_ns() + latency_ns;
  }

  // Before a fence at system scope, which waits until the peers have acknowledged those.
  JO_DEVICE void await_remote_stores() {
    if (latency_ns != 0) pause_until(stores_landed_ns);
  }
};

}  // namespace jax_overlap
