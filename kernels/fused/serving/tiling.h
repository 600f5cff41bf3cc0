// Chooses the tiles of one of the serving kernel's matmuls.
#pragma once

#include "kernels/fused/serving/plan.h"

namespace jax_overlap::serving {

// What paces a matmul, beside its own tiles.
struct Pace {
  double feed_ns;   // Its steps' rows arrive evenly over this time.
  int errands;      // Or as fast as the warps that it leaves free can run these.
  double drain_ns;  // Its tiles take this long to leave.
  bool waits;       // Its first rows come late enough for the ring to fill with the weight.
  double memory_bytes_per_ns = 3900;  // Tiles are chosen for the faster memory, an H200's.
};

// Knobs. Zero leaves a choice open.
struct Wishes {
  int tile_strips, pairing, splits, blocks;
};

// Returns it with its tiles.
Matmul choose_tiles(const Matmul& whole, const Pace& pace, const Wishes& wishes,
                    const Target& target);

double tiles_ns(const Matmul& matmul, const Pace& pace, const Target& target);

}  // namespace jax_overlap::serving
