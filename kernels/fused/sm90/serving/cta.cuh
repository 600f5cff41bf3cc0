// What the warps of the serving kernel's CTA share, beyond what all kernels' do.
#pragma once

#include "kernels/fused/serving/post.cuh"
#include "kernels/fused/sm90/cta.cuh"
#include "kernels/fused/sm90/outbox.cuh"
#include "kernels/fused/sm90/serving/arguments.h"

namespace jax_overlap::sm90 {

// Rows and weights have a loader each, so that weights stream while the rows are on their way.
inline constexpr int kWeightWarp = kLoaderWarp, kRowWarp = kStewardWarp;

// One matmul's. The two use the ring one after the other, each cut into its own stages.
struct MatmulBarriers {
  u64 loaded[kMostServingStages];
  u64 consumed[kMostServingStages];  // In both CTAs, since either may load into both.
  // A ticket is drawn once both CTAs have begun the last tile, so no reader falls a lap behind.
  u64 drawn[kTileSlots];
  int tickets[kTileSlots];
};

struct ServingMemory {
  Shared shared;
  MatmulBarriers barriers[2];
};
static_assert(sizeof(ServingMemory) <= kSharedBytes);

JO_DEVICE MatmulBarriers& barriers_of(int which) {
  return reinterpret_cast<ServingMemory*>(ptx::shared_memory())->barriers[which];
}

// By one thread of each consumer warp.
JO_DEVICE void init_serving_barriers(const ServingArguments& arguments, int warp) {
  constexpr int kWarps = kConsumerWarps / 2;
  static_assert(kTileSlots == kWarps && kMostServingStages % kWarps == 0);
  const int which = warp / kWarps, groups = arguments.plan.matmuls[which].warpgroups();
  if (groups == 0) return;
  MatmulBarriers& own = barriers_of(which);
#pragma unroll
  for (int i = 0; i < kMostServingStages; i += kWarps) {
    ptx::barrier_init(address_of(own.loaded[i + warp % kWarps]), 1);
    ptx::barrier_init(address_of(own.consumed[i + warp % kWarps]), kClusterCtas * 4 * groups);
  }
  ptx::barrier_init(address_of(own.drawn[warp % kWarps]), 1);
  ptx::publish_barriers();
}

// The tiles that the cluster claims, as each of its warps reads them.
class TileReader {
 public:
  JO_DEVICE TileReader(const ServingArguments& arguments, int which)
      : arguments(arguments),
        which(which),
        matmul(arguments.plan.matmuls[which]),
        form(arguments.rings[which]),
        barriers(barriers_of(which)) {}

  const ServingArguments& arguments;
  const int which;  // Of the two matmuls. It is a constant once all is inlined.
  const serving::Matmul& matmul;
  const RingForm& form;
  MatmulBarriers& barriers;
  serving::Tile tile;
  Cursor slot;

  // Among those of both matmuls.
  JO_DEVICE int pair_number() const {
    return which * arguments.plan.matmuls[0].pairs + tile.ticket;
  }

  // False when they have run out.
  JO_DEVICE bool next() {
    wait_for(barriers.drawn[slot.slot], slot.parity);
    const int ticket = ptx::from_lane_0(stalled() ? matmul.pairs : barriers.tickets[slot.slot]);
    slot.advance(kTileSlots);
    tile = matmul.tile_at(ticket, ptx::cta_in_cluster());
    return ticket < matmul.pairs;
  }

  // Until both CTAs have consumed every step before `ring`.
  JO_DEVICE void await_empty(Cursor ring) const {
#pragma unroll 1
    for (int i = 0; i < form.stages; ++i, ring.advance(form.stages)) {
      wait_for(barriers.consumed[ring.slot], ring.parity ^ 1);
    }
  }
};

}  // namespace jax_overlap::sm90
