// What the warps of a CTA share: its memory, its barriers, and the waits on them.
#pragma once

#include "kernels/fused/exchange.cuh"
#include "kernels/fused/sm90/ptx.cuh"
#include "kernels/fused/sm90/variants.h"

namespace jax_overlap::sm90 {

// Warps: the loader, the steward, the movers, and two warpgroups of consumers, 64 rows each.
inline constexpr int kLoaderWarp = 0, kStewardWarp = 1, kFirstMoverWarp = 2;
inline constexpr int kFirstConsumerWarp = kFirstMoverWarp + kMoverWarps, kConsumerWarps = 8;
static_assert(kCtaThreads == 32 * (kFirstConsumerWarp + kConsumerWarps));
static_assert(kFirstConsumerWarp == 4, "wgmma and setmaxnreg work on aligned groups of four warps");

// A finished tile leaves in rounds of this many panels.
inline constexpr int kOutboxPanels = 2;
inline constexpr int kOutboxPanelBytes = kBlockRows * kPanelRowBytes;
// The last round is handed over at these steps of the next tile, one warpgroup at a time. By then
// the one before has left, even if all SMs store at once.
inline constexpr int kFirstHandOverStep = 3, kLastHandOverStep = 5;
inline constexpr int kTileSlots = 4;
inline constexpr int kWarpRows = kBlockRows / kConsumerWarps;

// What every variant has.
struct Shared {
  std::byte ring[kRingBytes];
  // Follows the ring, since the tensor cores may read past a short last stage.
  std::byte outbox[kOutboxPanels][kOutboxPanelBytes];
  int tickets[kTileSlots];

  // Barriers, named for what has happened.
  u64 stage_loaded[kMaxStages];
  u64 stage_consumed[kMaxStages];  // In both CTAs, since either may load into both.
  u64 tile_wanted;
  u64 ticket_drawn[kTileSlots];
  u64 tile_posted[kTileSlots];
  u64 tile_read[kTileSlots];  // In both CTAs; the first's is used.
  u64 outbox_filled;
  u64 outbox_drained;

  Exchange exchange;
  u32 patience;  // Of waits on barriers. Zero once one has run out.
};

template <typename K>
struct Memory {
  Shared shared;
  K::Scheduler::Memory scheduler;
  K::Loader::Memory loader;
  K::Epilogue::Memory epilogue;
  K::Exchange::Memory exchange;
};

JO_DEVICE Shared& shared() { return *reinterpret_cast<Shared*>(ptx::shared_memory()); }

template <typename K>
JO_DEVICE Memory<K>& memory() {
  return *reinterpret_cast<Memory<K>*>(ptx::shared_memory());
}

JO_DEVICE u32 address_of(const u64& barrier) { return ptx::shared_address(&barrier); }

// By one thread: a warp would take its lanes in turn, with a fence for each. The arguments count
// the threads that fill a stage, a CTA's loaders, and the CTAs that ask for the next tile.
JO_DEVICE void init_barriers(int fillers, int loaders, int askers) {
  Shared& cta = shared();
#pragma unroll
  for (int i = 0; i < kMaxStages; ++i) {
    ptx::barrier_init(address_of(cta.stage_loaded[i]), fillers);
    ptx::barrier_init(address_of(cta.stage_consumed[i]), kClusterCtas * kConsumerWarps);
  }
#pragma unroll
  for (int i = 0; i < kTileSlots; ++i) {
    ptx::barrier_init(address_of(cta.ticket_drawn[i]), 1);
    ptx::barrier_init(address_of(cta.tile_posted[i]), 32);
    ptx::barrier_init(address_of(cta.tile_read[i]), kClusterCtas * (kConsumerWarps + loaders));
  }
  ptx::barrier_init(address_of(cta.tile_wanted), askers * loaders);
  ptx::barrier_init(address_of(cta.outbox_filled), kConsumerWarps);
  ptx::barrier_init(address_of(cta.outbox_drained), 1);
  ptx::publish_barriers();
}

// Barriers depend only on this cluster's warps, whose waits on peers end at their own deadline, so
// this one's is a backstop. Once it has passed, the CTA waits for nothing more.
JO_DEVICE bool wait_at(u32 barrier, u32 parity) {
  return ptx::wait_for_phase(barrier, parity, ptx::shared_address(&shared().patience));
}

JO_DEVICE bool wait_for(const u64& barrier, u32 parity) {
  return wait_at(address_of(barrier), parity);
}

// By one thread, once the call has begun.
JO_DEVICE void set_patience() {
  Shared& cta = shared();
  cta.patience = u32(local_timeout_ns(cta.exchange.call) >> (ptx::kPatienceShift - 1)) + 2;
}

JO_DEVICE bool stalled() { return *static_cast<volatile u32*>(&shared().patience) == 0; }

// Where in a tile the loader asks for the next. A short tile's successor is claimed at once, since
// the steward spends most of such a tile storing the one before.
template <typename K>
JO_DEVICE int claim_step(int steps) {
  constexpr int kShortTileSteps = 32;
  return steps <= kShortTileSteps ? 0 : steps - K::Loader::kClaimAhead;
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

// The loader and each consumer read every tile that the cluster claims.
JO_DEVICE void release_tile_if(bool condition, const Cursor& cursor) {
  const u32 barrier = address_of(shared().tile_read[cursor.slot]);
  ptx::arrive_in_cluster_if(condition, ptx::in_cta(barrier, 0));
}

// The steward's own waits end at their deadline, so this one's is a backstop. It is for one lane,
// or for a whole warp whose lanes leave it together.
template <bool kWholeWarp = false>
JO_DEVICE int await_step(int& ready_steps, int step) {
  const auto least = [](int value) {
    return kWholeWarp ? __reduce_min_sync(ptx::kAllLanes, value) : value;
  };
  const u64 start = clock_ns();
  int ready;
  while ((ready = least(within_cta(ready_steps).load(kAcquire))) <= step && least(!stalled())) {
    nap(20);
    if ((clock_ns() - start) >> ptx::kPatienceShift >= shared().patience) shared().patience = 0;
  }
  return ready;
}

// The other CTA's consumers signal a loader's barriers, so its CTA must outlast them.
JO_DEVICE void await_empty_ring(Cursor ring, int stages) {
#pragma unroll 1
  for (int i = 0; i < stages; ++i, ring.advance(stages)) {
    wait_for(shared().stage_consumed[ring.slot], ring.parity ^ 1);
  }
}

// Where a step's operands lie, in the 16 bytes that descriptors count.
struct Stages {
  u32 x, w, pitch;
};

}  // namespace jax_overlap::sm90
