// Small kernels that prove and measure a link with the loads and stores of real SMs. They run on
// sm_80 and newer, and never wait.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/protocol/group.h"

namespace jax_overlap {

// `*to[i] = *from[i]` for each i below `count`.
struct WordMoves {
  static constexpr int kCapacity = 2 * kMaxRanks;
  int count;
  const u64* from[kCapacity];
  u64* to[kCapacity];
};

cudaError_t launch_word_moves(const WordMoves& moves, cudaStream_t stream);

// Copies with loads, as the fused kernel pulls. Both pointers and `bytes` are multiples of 16.
cudaError_t launch_pull(void* to, const void* from, u64 bytes, cudaStream_t stream);

}  // namespace jax_overlap
