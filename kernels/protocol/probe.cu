#include "kernels/common/ptx.cuh"
#include "kernels/protocol/probe.h"

namespace jax_overlap {

// The same kind of access as the protocol's flags: acquire and release at system scope.
extern "C" __global__ void move_words(const __grid_constant__ WordMoves moves) {
  const u64 word = across_ranks(*const_cast<u64*>(moves.from[threadIdx.x])).load(kAcquire);
  across_ranks(*moves.to[threadIdx.x]).store(word, kRelease);
}

extern "C" __global__ void prove_packets(const __grid_constant__ PacketProof proof) {
  proof.step(blockIdx.y, blockIdx.x * blockDim.x + threadIdx.x);
}

// Neighbouring CTAs read from different peers, so that all links are busy all the time.
extern "C" __global__ void read_peers(const __grid_constant__ Reads reads) {
  const std::byte* from = reads.from[blockIdx.x % reads.count];
  const u64 stride = u64(gridDim.x / reads.count) * blockDim.x * kVectorBytes;
  u32 seen = 0;
#pragma unroll 4
  for (u64 at = (blockIdx.x / reads.count * blockDim.x + threadIdx.x) * kVectorBytes;
       at < reads.bytes; at += stride) {
    const uint4 vector = ptx::load_fresh(from + at);
    seen |= vector.x | vector.y | vector.z | vector.w;
  }
  if (seen == 1 && reads.sink != nullptr) *reads.sink = seen;
}

}  // namespace jax_overlap
