// What the warps of a thread block share: its memory, its barriers, and the waits on them.
#pragma once

#include "kernels/fused/exchange.cuh"
#include "kernels/fused/sm90/arguments.h"
#include "kernels/fused/sm90/ptx.cuh"

namespace jax_overlap::sm90 {

// Warps: the loader, the steward, the movers, then two warpgroups that multiply 64 rows each.
inline constexpr int kLoaderWarp = 0, kStewardWarp = 1, kFirstMoverWarp = 2;
inline constexpr int kFirstMathWarp = kFirstMoverWarp + kMoverWarps, kMathWarps = 8;
static_assert(kBlockThreads == 32 * (kFirstMathWarp + kMathWarps));
static_assert(kFirstMathWarp == 4, "wgmma and setmaxnreg work on aligned groups of four warps");

// Per thread: a math warp's, with one set of sums or two, and what that leaves each other warp.
inline constexpr int kWideRegisters = 192, kPromotingRegisters = 216;
template <int kMath>
inline constexpr int kRegistersBeside = 3 * kLaunchRegisters - 2 * kMath;

// A finished tile leaves in rounds of this many panels.
inline constexpr int kOutboxPanels = 2;
inline constexpr int kOutboxPanelBytes = kBlockRows * kPanelRowBytes;
// The last round is handed over at these steps of the next tile, one warpgroup at a time. By then
// the one before has left, even if all SMs store at once.
inline constexpr int kFirstHandOverStep = 3, kLastHandOverStep = 5;
inline constexpr int kTileSlots = 4;
inline constexpr int kWarpRows = kBlockRows / kMathWarps;

// Where a tile's operands come from, in the form that costs the loader least.
struct alignas(16) Sources {
  struct alignas(16) Strip {
    const TensorMap* map;
    int column;
  };

  const TensorMap* x;
  int row;
  int depth;
  u32 step_bytes;   // From both blocks.
  int own_strips;   // Those that this block loads.
  int ready_steps;  // Grows while a gather's rows arrive.
  Strip strips[kMaxTileStrips];
};

struct alignas(1024) Shared {
  std::byte ring[kRingBytes];
  // Follows the ring, since the tensor cores may read past a short last stage.
  std::byte outbox[kOutboxPanels][kOutboxPanelBytes];
  int tickets[kTileSlots];
  Tile tiles[kTileSlots];
  Sources sources[kTileSlots];

  // Barriers, named for what has happened.
  u64 stage_loaded[kMaxStages];
  u64 stage_consumed[kMaxStages];  // In both blocks, since either may load into both.
  u64 tile_wanted;
  u64 ticket_drawn[kTileSlots];
  u64 tile_posted[kTileSlots];
  u64 tile_read[kTileSlots];  // In both blocks; the first block's is used.
  u64 outbox_filled;
  u64 outbox_drained;

  // Scales in blocks, of this step and the next: a math warp's rows, then its tile's strips.
  alignas(16) float step_scales[kMathWarps][2][kWarpRows + kMaxTileStrips];

  Exchange exchange;
  u32 patience;  // Of waits on barriers. Zero once one has run out.
};

static_assert(sizeof(Shared) <= kSharedBytes);

JO_DEVICE Shared& shared() { return *reinterpret_cast<Shared*>(ptx::shared_memory()); }

JO_DEVICE u32 address_of(const u64& barrier) { return ptx::shared_address(&barrier); }

// By one thread: a warp would take its lanes in turn, with a fence for each. The arguments count
// the threads that fill a stage, a block's loaders, and the blocks that ask for the next tile.
JO_DEVICE void init_barriers(int fillers = 1, int loaders = 1, int askers = 1) {
  Shared& block = shared();
#pragma unroll
  for (int i = 0; i < kMaxStages; ++i) {
    ptx::barrier_init(address_of(block.stage_loaded[i]), fillers);
    ptx::barrier_init(address_of(block.stage_consumed[i]), kClusterBlocks * kMathWarps);
  }
#pragma unroll
  for (int i = 0; i < kTileSlots; ++i) {
    ptx::barrier_init(address_of(block.ticket_drawn[i]), 1);
    ptx::barrier_init(address_of(block.tile_posted[i]), 32);
    ptx::barrier_init(address_of(block.tile_read[i]), kClusterBlocks * (kMathWarps + loaders));
  }
  ptx::barrier_init(address_of(block.tile_wanted), askers * loaders);
  ptx::barrier_init(address_of(block.outbox_filled), kMathWarps);
  ptx::barrier_init(address_of(block.outbox_drained), 1);
  ptx::publish_barriers();
}

// Barriers depend only on this cluster's warps, whose waits on peers end at their own deadline, so
// this one's is a backstop. Once it has passed, the block waits for nothing more.
JO_DEVICE bool wait_at(u32 barrier, u32 parity) {
  return ptx::wait_for_phase(barrier, parity, ptx::shared_address(&shared().patience));
}

JO_DEVICE bool wait_for(const u64& barrier, u32 parity) {
  return wait_at(address_of(barrier), parity);
}

// By one thread, once the call has begun.
JO_DEVICE void set_patience() {
  Shared& block = shared();
  block.patience = u32(local_timeout_ns(block.exchange.call) >> (ptx::kPatienceShift - 1)) + 2;
}

JO_DEVICE bool stalled() { return *static_cast<volatile u32*>(&shared().patience) == 0; }

// The next tile is claimed this many steps before the loader needs it. A short tile's successor is
// claimed at once, since the steward spends most of such a tile storing the one before.
inline constexpr int kClaimAhead = 10, kShortTileSteps = 32;

JO_DEVICE int claim_step(const Plan& plan) {
  return plan.steps <= kShortTileSteps ? 0 : plan.steps - kClaimAhead;
}

// A place in a ring of barriers.
struct Cursor {
  int slot = 0;
  u32 parity = 0;

  JO_DEVICE void advance(int slots) {
    if (++slot == slots) {
      slot = 0;
      parity ^= 1;
    }
  }
};

// The loader and each math warp read every tile that the cluster claims.
JO_DEVICE void release_tile_if(bool condition, const Cursor& cursor) {
  const u32 barrier = address_of(shared().tile_read[cursor.slot]);
  ptx::arrive_in_cluster_if(condition, ptx::in_block(barrier, 0));
}

JO_DEVICE Tile next_tile(Cursor& cursor) {
  Shared& block = shared();
  wait_for(block.tile_posted[cursor.slot], cursor.parity);
  const Tile posted = block.tiles[cursor.slot];
  const int strips = stalled() ? 0 : posted.strips;
  const Tile tile{ptx::from_lane_0(posted.block), ptx::from_lane_0(posted.strip),
                  ptx::from_lane_0(strips), ptx::from_lane_0(posted.ticket)};
  // Nobody waits for the end marker's slot, and the other block may be leaving.
  release_tile_if(tile.strips != 0 && ptx::lane() == 0, cursor);
  cursor.advance(kTileSlots);
  return tile;
}

// The copy engine is slow to fill in rows that do not exist, so the last block's loads start
// earlier, by whole swizzle periods. The tensor cores then run past the loaded rows into whatever
// follows them, and nothing stores those results.
JO_DEVICE int skipped_rows(const Arguments& arguments, const Tile& tile) {
  return max(0, block_start(arguments.plan, tile.block) - arguments.last_box_row) & -kSwizzleRows;
}

}  // namespace jax_overlap::sm90
