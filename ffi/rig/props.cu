#include "ffi/rig/props.h"
#include "kernels/protocol/protocol.h"

namespace jax_overlap::rig {

// In pairs, so that what is left can hold clusters where the card has them.
#if __CUDA_ARCH__ >= 900
#define JO_IN_PAIRS __cluster_dims__(2, 1, 1)
#else
#define JO_IN_PAIRS
#endif

extern "C" __global__ void JO_IN_PAIRS hold_multiprocessors(const Hold hold) {
  constexpr u64 kLongestNs = 20'000'000'000;
  across_ranks(hold.board->arrived[blockIdx.x]).store(1, kRelaxed);
  const u64 deadline = clock_ns() + kLongestNs;
  while (across_ranks(*hold.released).load(kRelaxed) == 0) {
    if (clock_ns() > deadline) return across_ranks(hold.board->gave_up).store(1, kRelaxed);
    nap(10000);
  }
}

extern "C" __global__ void wait_at_gate(const Lap lap) {
  constexpr u64 kLongestNs = 30'000'000;
  const u64 deadline = clock_ns() + kLongestNs;
  while (across_ranks(lap.gate->opened).load(kRelaxed) < lap.number) {
    if (clock_ns() > deadline) return;
    nap(1000);
  }
  across_ranks(lap.gate->passed).store(lap.number, kRelaxed);
}

// Reads, so that it leaves no dirty lines for the timed work to write back. The store is only there
// to keep the loads.
extern "C" __global__ void evict(const Ballast ballast) {
  uint4* vectors = static_cast<uint4*>(ballast.zeros);
  u32 seen = 0;
  for (u64 i = blockIdx.x * blockDim.x + threadIdx.x; i < ballast.bytes / sizeof(uint4);
       i += gridDim.x * blockDim.x) {
    const uint4 vector = vectors[i];
    seen |= vector.x | vector.y | vector.z | vector.w;
  }
  if (seen != 0) vectors->x = 0;
}

}  // namespace jax_overlap::rig
