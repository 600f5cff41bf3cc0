// Overrides of an engine's own choices. Zero leaves a choice to it. Every rank passes the same.
#pragma once

#include "kernels/common/portable.h"

namespace jax_overlap {

// A new knob goes here, and in its engine's `knobs` in jax_overlap/_engines/.
#define JO_KNOBS(KNOB)                                                                             \
  /* Both engines. */                                                                              \
  KNOB(int,                                                                                        \
       hop_bytes) /* Extra bytes that an all-reduce may send to save a hop; negative: none. */     \
  /* The fused engine. */                                                                          \
  KNOB(int, tile_strips)  /* Tile width, in strips of 64 columns: 1 to 4. */                       \
  KNOB(int, tail_strips)  /* Width of the last tiles. */                                           \
  KNOB(int, tail_columns) /* How many tile columns are cut to that width; negative for none. */    \
  KNOB(int, group_rows)   /* Blocks of 128 rows that sweep the weight together. */                 \
  KNOB(int, lead_rows)    /* The same, for an all-gather's first sweep. */                         \
  KNOB(int, piece_rows)   /* Rows that a warp sums at a time: 8, 16, 32, 64 or 128. */             \
  KNOB(int, gather_lag)   /* Pieces by which an all-reduce's gather trails its sum. */             \
  KNOB(int, pairing) /* A cluster's two tiles: side by side if positive, stacked if negative. */   \
  KNOB(int, movers)  /* Warps that transfer while tiles are being multiplied. */                   \
  KNOB(int, stagers) /* Warps that stage a gather's shard. */                                      \
  KNOB(int, spare_clusters) /* Clusters that only transfer; negative for none. */                  \
  KNOB(int, hops)           /* That a small all-reduce's packets take: 1 or 2. */                  \
  KNOB(int, splits)         /* Ranges of K that such a call multiplies and sends apart. */         \
  KNOB(int, lines)  /* The serving kernel: wherever it can if positive, and never if negative. */  \
  KNOB(int, blocks) /* Into how many it cuts the rows. */                                          \
  KNOB(int, prefetch) /* MiB of a weight that it brings into L2 while it waits; negative: none. */ \
  KNOB(int,                                                                                        \
       sequel_strips) /* These four are tile_strips, pairing, splits and blocks of a sequel. */    \
  KNOB(int, sequel_pairing)                                                                        \
  KNOB(int, sequel_splits)                                                                         \
  KNOB(int, sequel_blocks)                                                                         \
  /* The pipelined engine. */                                                                      \
  KNOB(int, by_shard) /* A matmul for each shard if positive, one for all if negative. */          \
  KNOB(int, relay)    /* Only copies touch the workspaces if positive, as host memory needs. */    \
  KNOB(int, shard_pieces) /* Matmuls for the shard that nothing hides, up to 8. */

struct Tuning {
  JO_FIELDS(Tuning, JO_KNOBS)
};

}  // namespace jax_overlap
