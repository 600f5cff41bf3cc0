// What the planner knows about one architecture's fused kernel. Each kernels/fused/sm*/ has one.
#pragma once

namespace jax_overlap {

// Times are in cycles of an SM under load.
struct Costs {
  double cycles_per_ns;

  // A step takes as long as its multiplications, as its bytes from L2, or as the loader's loop.
  double cycles_per_strip, cycles_per_step[2];  // Of stacked tiles, and of tiles side by side.
  double l2_bytes_per_cycle;
  double abreast_bytes_per_cycle;  // The same, for a reduction's tiles side by side.
  double shortest_step;
  double cycles_per_tile;            // Beside its steps.
  double delivery_cycles_per_strip;  // From a partial tile's last step to its flag.

  double link_bytes_per_cycle;   // The card's NVLink.
  double mover_bytes_per_cycle;  // One warp's.
  double spare_movers;           // How many movers the consumers of a CTA without tiles are worth.
  int fewest_movers;
  int most_movers;  // As many as keep the link full.

  double first_pull_cycles;  // Until a gather's first slice has arrived.
  int prefetch_bytes;        // What memory delivers while a call starts up.

  int band_blocks;     // Blocks of rows that sweep the weight together.
  int resident_steps;  // Up to this depth a band's rows stay in L2 while the weight passes through.

  constexpr double multiplying_step(int strips, bool side_by_side) const {
    return strips * cycles_per_strip + cycles_per_step[side_by_side];
  }
};

// The part of a card that a group's calls run on. All ranks agree on it, since it shapes the plan.
struct Target {
  const Costs* costs;
  int clusters;
};

}  // namespace jax_overlap
