// The loader: one thread that streams each tile's operands into the ring. Its loop bounds the speed
// of narrow tiles, and a pause of one step stalls the tensor cores.
#pragma once

#include "kernels/fused/sm90/block.cuh"

namespace jax_overlap::sm90 {

// The steward's own waits end at their deadline, so this one's is a backstop. It is for one lane,
// or for a whole warp whose lanes leave it together.
template <bool kWholeWarp = false>
JO_DEVICE int await_step(int& ready_steps, int step) {
  const auto least = [](int value) {
    return kWholeWarp ? __reduce_min_sync(ptx::kAllLanes, value) : value;
  };
  const u64 start = clock_ns();
  int ready;
  while ((ready = least(within_block(ready_steps).load(kAcquire))) <= step && least(!stalled())) {
    nap(20);
    if ((clock_ns() - start) >> ptx::kPatienceShift >= shared().patience) shared().patience = 0;
  }
  return ready;
}

// Returns false if a wait ran out. Tiles side by side share their rows, so each block loads every
// other step of those for both.
template <bool kTransposed, bool kSideBySide>
JO_DEVICE bool load_tile(const Arguments& arguments, Sources& sources, Cursor& ring) {
  constexpr int kMostStrips = kSideBySide ? kMaxTileStrips : kMaxTileStrips / kClusterBlocks;
  constexpr int kStripPitch = kStageStripBytes * (kSideBySide ? 1 : kClusterBlocks);
  const Plan& plan = arguments.plan;
  Shared& block = shared();
  const int half = ptx::block_in_cluster();
  const u32 x_to = ptx::shared_address(block.ring);
  const u32 w_to = x_to + arguments.rows_bytes + (kSideBySide ? 0 : half * kStageStripBytes);
  const u64 x_policy = ptx::cache_policy(false), w_policy = ptx::cache_policy(plan.streams_weight);
  const int claim_at = half == 0 ? claim_step(plan) : -1;
  const int own_strips = sources.own_strips, row = sources.row;
  const u32 step_bytes = sources.step_bytes;
  Sources::Strip strips[kMostStrips];
#pragma unroll
  for (int i = 0; i < kMostStrips; ++i) strips[i] = sources.strips[i];

  int ready = within_block(sources.ready_steps).load(kAcquire);
  const Leg* leg = block.exchange.legs;
  const TensorMap* x = sources.x + leg->x;
  int leg_end = leg->end;
  int x_depth = sources.depth + leg->x_start / kOperandBytes;
  int depth = sources.depth + leg->w_start / kOperandBytes;
  // Each round is a run of steps in which nothing but the depth and the stage change.
#pragma unroll 1
  for (int step = 0; step < plan.steps;) {
    if (step == leg_end) {
      const Leg next = *++leg;
      leg_end = next.end;
      x = sources.x + next.x;
      x_depth = next.x_start / kOperandBytes;
      depth = next.w_start / kOperandBytes;
#pragma unroll
      for (Sources::Strip& strip : strips) strip.map += plan.depth_parts > 1;
    }
    if (step == ready && (ready = await_step(sources.ready_steps, step)) == step) return false;
    const int end = min(min(leg_end, ready), step + arguments.stages - ring.slot);
    u32 stage = ring.slot * arguments.stage_bytes;
#pragma unroll 1
    do {
      if (!wait_for(block.stage_consumed[ring.slot], ring.parity ^ 1)) return false;
      const u32 loaded = address_of(block.stage_loaded[ring.slot++]);
      ptx::arrive_expecting(loaded, step_bytes);
      if (!kSideBySide || step % kClusterBlocks == half) {
        ptx::load_box<kSideBySide>(x_to + stage, x, x_depth, row, loaded, x_policy);
      }
#pragma unroll
      for (int i = 0; i < kMostStrips; ++i) {
        if (i >= own_strips) break;
        ptx::load_box<!kSideBySide>(w_to + stage + i * kStripPitch, strips[i].map,
                                    kTransposed ? depth : strips[i].column,
                                    kTransposed ? strips[i].column : depth, loaded, w_policy);
      }
      ptx::arrive_if(step == claim_at, address_of(block.tile_wanted));
      stage += arguments.stage_bytes;
      x_depth += kStepDepth;
      depth += kStepDepth;
    } while (++step < end);
    if (ring.slot == arguments.stages) ring = {0, ring.parity ^ 1};
  }
  return true;
}

template <bool kTransposed, bool kSideBySide>
JO_DEVICE void run_loader(const Arguments& arguments) {
  Shared& block = shared();
  Cursor ring;
  for (Cursor tiles;; tiles.advance(kTileSlots)) {
    if (!wait_for(block.tile_posted[tiles.slot], tiles.parity)) return;
    if (block.tiles[tiles.slot].strips == 0) break;
    if (!load_tile<kTransposed, kSideBySide>(arguments, block.sources[tiles.slot], ring)) return;
    release_tile_if(true, tiles);
  }
  // The other block's math warps signal these barriers, so this block must outlast them.
#pragma unroll 1
  for (int i = 0; i < arguments.stages; ++i, ring.advance(arguments.stages)) {
    wait_for(block.stage_consumed[ring.slot], ring.parity ^ 1);
  }
}

}  // namespace jax_overlap::sm90
