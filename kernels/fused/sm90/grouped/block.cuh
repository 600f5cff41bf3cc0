// What a grouped kernel's warps share, beyond the dense kernel's ring, outbox and barriers.
#pragma once

#include "kernels/fused/grouped/tiles.cuh"
#include "kernels/fused/sm90/block.cuh"
#include "kernels/fused/sm90/grouped/arguments.h"

namespace jax_overlap::sm90 {

// Every tile is as wide as can be, so the stages have one size.
inline constexpr int kGroupedRowsBytes = kBlockRows * kStepBytes;
inline constexpr int kGroupedStageBytes = kGroupedRowsBytes + kMaxTileStrips * kStageStripBytes;
inline constexpr int kGroupedStages = kRingBytes / kGroupedStageBytes;

struct GroupedShared {
  grouped::Tile tiles[kTileSlots];
  int ready_steps[kTileSlots];  // Grows while a dispatch's tokens arrive.
  // Of the first rows of the tile that was posted last. All loaders have read them by the time
  // they ask for the next.
  u32 tokens[kBlockRows];
  grouped::Census census;
};

// Shared memory is full, but 16-bit operands have no scales.
JO_DEVICE GroupedShared& grouped_shared() {
  static_assert(sizeof(GroupedShared) <= sizeof(Shared::step_scales));
  return reinterpret_cast<GroupedShared&>(shared().step_scales);
}

// Unlike the dense kernel's, the steward must read a tile's tokens before it can post it.
JO_DEVICE int claim_step(const grouped::Tile& tile) {
  constexpr int kGroupedClaimAhead = 16;
  return tile.steps <= kShortTileSteps ? 0 : tile.steps - kGroupedClaimAhead;
}

// The copy engine is slow to fill in rows that do not exist, so a combine's last box starts this
// many rows before its tile, as in the dense kernel.
JO_DEVICE int skipped_rows(const GroupedArguments& arguments, const grouped::Tile& tile) {
  return max(0, tile.first + arguments.box_rows - arguments.plan.rows) & -kSwizzleRows;
}

// What `rows` holds for a tile's `row`, or past its end for its last. The load has no condition,
// which would make the warp wait for it at once.
JO_DEVICE u32 token_of(const grouped::Job& job, const grouped::Tile& tile, int row) {
  return job.operands.rows[max(0, tile.first + min(row, tile.count - 1))];
}

// A token that exists. If that is another, the call has failed or will.
JO_DEVICE u32 in_range(const grouped::Plan& plan, u32 token) {
  return min(token, u32(plan.all_tokens - 1));
}

// For a whole warp. It returns no steps at the end of the queue.
JO_DEVICE int await_tile(const Cursor& cursor) {
  wait_for(shared().tile_posted[cursor.slot], cursor.parity);
  return ptx::from_lane_0(stalled() ? 0 : grouped_shared().tiles[cursor.slot].steps);
}

}  // namespace jax_overlap::sm90
