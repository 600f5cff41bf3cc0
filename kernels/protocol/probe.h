// Small kernels that prove and measure a link with the loads and stores of real SMs. They run on
// sm_80 and newer, and never wait.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/protocol/packets.h"

namespace jax_overlap {

// `*to[i] = *from[i]` for each i below `count`.
struct WordMoves {
  static constexpr int kCapacity = 2 * kMaxRanks;
  int count;
  const u64* from[kCapacity];
  u64* to[kCapacity];
};

cudaError_t launch_word_moves(const WordMoves& moves, cudaStream_t stream);

// A burst of packets for each of `count` inboxes. Their marks are none that a call has.
struct PacketProof {
  static constexpr int kCells = 2048;
  int count;
  Cell* cells[kMaxRanks];
  u32 tokens[kMaxRanks];
  u64* spoiled;  // Null to post them. Else each burst is cleared, and its word set if it was wrong.

  JO_HOST_DEVICE void step(int inbox, int index) const {
    const u32 token = tokens[inbox] + index, mark = 1;
    Cell *cell = cells[inbox] + index, seen{};
    if (spoiled == nullptr) return post_cell_if(true, cell, mark, token, ~token);
    load_cell_if(true, cell, seen);
    if (!is_marked(seen, mark) || seen.word(0) != token || seen.word(1) != ~token) {
      across_ranks(spoiled[inbox]).store(1, kRelaxed);
    }
    store_cell_if(true, cell, 0, 0);
  }
};

cudaError_t launch_packet_proof(const PacketProof& proof, cudaStream_t stream);

// Loads `bytes` from each of `from` at once, as the fused kernel pulls. All are multiples of 16.
struct Reads {
  int count;
  const std::byte* from[kMaxRanks];
  u64 bytes;
  u32* sink;  // Null. It keeps the compiler from dropping the loads.
};

cudaError_t launch_reads(const Reads& reads, cudaStream_t stream);

}  // namespace jax_overlap
