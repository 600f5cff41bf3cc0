// One collective matmul, as a rank sees it.
#pragma once

#include "kernels/portable.h"

namespace jax_overlap {

inline constexpr int kMaxParts = 4;

enum class Collective : int { kAllGather = 0, kReduceScatter = 1, kAllReduce = 2 };
// The last is stored as float and multiplied as TF32. The fused kernel takes the first two.
enum class DType : int { kBFloat16 = 0, kFloat16 = 1, kFloat32 = 2, kTensorFloat32 = 3 };

JO_HOST_DEVICE constexpr u64 element_bytes(DType dtype) { return dtype >= DType::kFloat32 ? 4 : 2; }

// All arrays are dense and row-major. A weight is [k, n], or [n, k] when `transposed`.
//
//   all-gather      x [outer, rows, k[0]]           -> out_i [outer, ranks * rows, n[i]] per
//   weight,
//                                                      gathered [outer, ranks * rows, k[0]]
//   reduce-scatter  x_i [outer, ranks * rows, k[i]] -> out [outer, rows, n[0]], summed over parts
//   all-reduce      x_i [1, rows, k[i]]             -> out [1, rows, n[0]], summed over parts
//
// Unused entries of `n` and `k` are zero.
struct Problem {
  Collective collective;
  DType dtype;
  bool transposed;
  int ranks;
  std::int64_t outer;
  std::int64_t rows;
  int parts;
  std::int64_t n[kMaxParts];
  std::int64_t k[kMaxParts];
};

// Device pointers, 16-byte aligned.
struct Operands {
  const void* x[kMaxParts];
  const void* w[kMaxParts];
  const void* bias[kMaxParts];  // One per output, or null.
  void* out[kMaxParts];
  void* gathered;
  const int* position;  // The caller's row-major index in the mesh.
};

// Overrides of the planner's choices. Zero leaves a choice to it. Every rank passes the same.
struct Tuning {
  int tile_strips;   // Tile width, in strips of 64 columns: 1 to 4.
  int tail_strips;   // Width of the last tiles.
  int tail_columns;  // How many tile columns are cut to that width; negative for none.
  int group_rows;    // Blocks of 128 rows that sweep the weight together.
  int lead_rows;     // The same, for an all-gather's first sweep.
  int piece_rows;    // Rows that a warp sums at a time: 8, 16, 32, 64 or 128.
  int gather_lag;    // Pieces by which an all-reduce's gather trails its sum.
  int hop_bytes;     // Extra bytes that an all-reduce may send to save a hop; negative for none.
  int pairing;       // A cluster's two tiles: side by side if positive, stacked if negative.
  int movers;        // Warps that transfer while tiles are being multiplied.
  int splits;        // Ranges of K that a one-hop all-reduce multiplies and sends apart.
  int by_shard;      // The pipelined engine: a matmul per shard if positive, one if negative.
  int shard_pieces;  // The pipelined engine: matmuls for the shard that nothing hides, up to 8.
};

// Hooks for tests and for the timeline. All zero in normal use.
struct Instruments {
  u64* trace;  // trace_events() rows of a TraceEvent each.
  // Holds back one tile's store and one transfer, named by their place in the queue.
  int delayed_tile;
  int delayed_transfer;
  u32 delay_ns;
};

enum class TraceKind : u64 { kTile = 1, kStage = 2, kPull = 3, kSum = 4 };

// Times are the card's nanosecond clock. Rows that nothing wrote stay zero.
struct TraceEvent {
  TraceKind kind;
  u64 block;
  u64 claimed;  // The work was taken from its queue.
  u64 ready;    // Its first input had arrived.
  u64 done;
};

}  // namespace jax_overlap
