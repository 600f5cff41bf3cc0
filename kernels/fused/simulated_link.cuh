// The mirror's simulation of NVLink. On a real link, each of these steps is one branch not taken.
#pragma once

#include "kernels/common/ptx.cuh"
#include "kernels/protocol/protocol.h"

namespace jax_overlap {

JO_DEVICE void pause_until(u64 time_ns) {
  while (clock_ns() < time_ns) nap(40);
}

JO_DEVICE void pause_together_until(u64 time_ns) {
  while (__any_sync(ptx::kAllLanes, clock_ns() < time_ns)) nap(40);
}

// A CTA's view of it, in shared memory.
struct SimulatedLink {
  float ns_per_byte;
  u32 latency_ns;  // Of a round trip. The local access that stands for it takes its own time too.
  volatile u64 stores_landed_ns;

  // By one thread, for a warp that moves `bytes` in `batches` of which each awaits the last.
  JO_DEVICE void cross(Group& group, int bytes, int batches) const {
#pragma unroll 1
    for (int i = 0; i < batches; ++i) pause_until(book(group, float(bytes) / batches, clock_ns()));
  }

  // The time, for the tail of a line. Its reader books it on the link.
  JO_DEVICE u32 stamp() const { return latency_ns != 0 ? u32(clock_ns() / kStampNs) : 0; }

  // By a whole warp, for lines of which the last was sent `stamps` ago.
  JO_DEVICE void land(Group& group, int bytes, u32 stamps) const {
    const u64 sent = clock_ns() - stamps * kStampNs;
    pause_together_until(ptx::from_lane_0(ptx::lane() == 0 ? book(group, bytes, sent) : 0));
  }

  // After flags have been posted to peers.
  JO_DEVICE void note_remote_stores() {
    if (latency_ns != 0) stores_landed_ns = clock_ns() + latency_ns;
  }

  // Before a fence at system scope, which waits until the peers have acknowledged those.
  JO_DEVICE void await_remote_stores() {
    if (latency_ns != 0) pause_until(stores_landed_ns);
  }

 private:
  static constexpr u32 kStampNs = 128;

  // Books them on the rank's one clock, no sooner than a round trip after `start_ns`. Returns
  // when they have crossed.
  JO_DEVICE u64 book(Group& group, float bytes, u64 start_ns) const {
    constexpr u64 kTicksPerNs = 256, kLongestNs = 100000000;
    const auto busy_until = within_rank(group.link_busy_until);
    const u32 ticks = u32(ceilf(bytes * ns_per_byte * kTicksPerNs));
    busy_until.fetch_max((start_ns + latency_ns) * kTicksPerNs, kRelaxed);
    const u64 end = busy_until.fetch_add(ticks, kRelaxed) + ticks;
    return start_ns + lesser((end - start_ns * kTicksPerNs) / kTicksPerNs, kLongestNs);
  }
};

}  // namespace jax_overlap
