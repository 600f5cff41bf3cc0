// The memory through which the ranks of one group meet. The host allocates and fills it; the
// kernels read it. docs/internals/protocol.md has the protocol.
#pragma once

#include "kernels/common/limits.h"

namespace jax_overlap {

inline constexpr int kFlagsPerPeer = 1 << 17;
inline constexpr int kRowCounters = 1 << 18;
inline constexpr int kInboxBytes = 32 << 20;
inline constexpr int kSpillBytes = 16 << 20;

// What peers write into a rank's memory. It starts zeroed. Arrays of kMaxRanks are indexed by the
// writer's distance, (writer - owner) mod ranks.
struct alignas(1024) Mailbox {
  u64 abort;                                 // A peer's Fault, packed.
  alignas(128) u64 probe[kMaxRanks];         // Set-up's proof of the link.
  alignas(128) u64 signature[2][kMaxRanks];  // By the call's parity.
  alignas(128) u64 flag[kMaxRanks][kFlagsPerPeer];
  // By the call's parity. Packets and lines, which their reader clears: between calls, all is zero.
  alignas(1024) std::byte inbox[2][kInboxBytes];
};

// A line of lines.h, and its bytes with its tail.
inline constexpr int kLineCells = 8, kLineBytes = 132;

// An inbox is shared out among its writers, by their distance.
JO_HOST_DEVICE constexpr int inbox_slot_bytes(int ranks) {
  constexpr int kUnit = 1024;
  return kInboxBytes / kUnit / ranks * kUnit;
}

enum class FaultKind : u32 {
  kNone = 0,
  kAbsent = 1,     // `peer` did not enter the call in time.
  kSilent = 2,     // `peer` entered the call, and its data did not come in time.
  kMismatch = 3,   // `peer` entered the call with another collective, shape, dtype or tiling.
  kMisplaced = 4,  // `rank` ran at another mesh position than it was set up for.
  kStalled = 5,    // A wait inside `rank`'s own kernel ran out.
  kClosed = 6,     // `rank`'s group was closed.
  kBadRows = 7,    // A grouped matmul's `rows` on `rank` named a token that does not exist.
  kBadSizes = 8,   // Its `group_sizes` held a negative size, or summed past its rows.
};

// One word, so that a single store publishes it.
struct Fault {
  FaultKind kind;
  int rank;  // Who noticed.
  int peer;
  u64 call;  // The low 48 bits of the sequence number.

  JO_HOST_DEVICE constexpr u64 pack() const {
    return u64(kind) << 56 | u64(rank) << 52 | u64(peer) << 48 | (call & kCallMask);
  }
  JO_HOST_DEVICE static constexpr Fault unpack(u64 word) {
    return {FaultKind(word >> 56), int(word >> 52 & 15), int(word >> 48 & 15), word & kCallMask};
  }
  static constexpr u64 kCallMask = (u64{1} << 48) - 1;
};

// One rank's view of its group, in device memory. CUDA graphs keep this struct's address and can
// outlive the group, so the host never frees it and reuses it when the group is opened again.
// Kernels reach all other group memory through it. A closed group has `open == 0`, and no kernel
// follows its pointers.
struct Group {
  int open;
  int rank;
  int position;  // The device's row-major index in the whole mesh.
  int traps;     // A failed call ends in a trap, so that no later kernel reads its results.
  u64 timeout_ns;
  u64* report;                      // Host-visible: the first Fault, packed.
  Mailbox* mailbox[kMaxRanks];      // By rank, this one's included.
  std::byte* workspace[kMaxRanks];  // By rank, 1024-byte aligned. Its content needs no clearing.
  u32* rows_done;    // kRowCounters, in this rank's own memory. They are zero between calls.
  std::byte* spill;  // kSpillBytes, likewise. The splits of a tile leave their sums there.

  // The mirror rig's simulated link. Zero everywhere else.
  float link_ns_per_byte;
  u32 link_latency_ns;
  int rehearses;  // The peers' workspaces hold noise, and nothing that depends on the call.

  u64 sequence;  // The number of the next call. Any start from 1 up, the same on every rank.
  u64 fault;     // Sticky: the first Fault, packed.

  // Zero between calls. Each has its own cache line, since every CTA hits it.
  alignas(128) u32 blocks_entered;
  alignas(128) u32 blocks_exited;
  alignas(128) u32 next_tile;
  u32 clusters_entered;
  alignas(128) u32 next_transfer;
  alignas(128) u32 next_stage;
  alignas(128) u32 realignments_claimed;
  u32 realignments_done;
  alignas(128) u64 link_busy_until;
};

}  // namespace jax_overlap
