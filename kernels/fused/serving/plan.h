// How the serving kernel cuts up a call with few rows. Such a call has up to four phases, which
// overlap strip by strip:
//
//   phase                           all-gather   reduce-scatter   all-reduce
//   a matmul, sent to the owners                       x               x
//   their sum                                          x               x
//   the owners' rows, sent to all       x                              x (unless in one hop)
//   a matmul of those                   x                           a sequel
//
// Everything crosses the link in lines. An owner's lines are numbered by strip, then by its row.
#pragma once

#include "kernels/fused/job.h"

namespace jax_overlap::serving {

inline constexpr int kMostRows = 1024;
inline constexpr int kMostColumns = 1 << 16;  // Of what the ranks exchange.
inline constexpr int kMostSplitStrips = 2;  // A wider tile has no registers left to add up splits.
inline constexpr int kWarpRows = 16;
inline constexpr int kStripBytes = kStripColumns * kStepBytes;  // Of a weight, in one step.

// A warp holds a cell of each of kWarpLines lines at once. A piece gives each lane kPieceCells
// cells, from all ranks together. Larger ones take longer to arrive than they save in waits.
inline constexpr int kWarpLines = 32 / kLineCells, kPieceCells = 8;
inline constexpr int kWarpColumns = kWarpLines * kStripColumns;  // One cell for each lane.
// A norm loads so many cells for each lane at once, to sum their squares and to scale them.
inline constexpr int kSquaredCells = 16, kScaledCells = 4;

// What lies where in Group::rows_done.
inline constexpr int kPiecesDone = 0, kSpansDone = 32;
inline constexpr int kStripCounters = 64;  // Lines that are in place, for each strip.

struct Tile {
  int ticket;
  int row, strip;  // Where it starts. That may be past the end, beside a last tile.
  int split;       // It takes every `splits`th step from this one on.
  int steps;
  int number;  // The same for all its splits.
};

// Where a strip of a matmul lies.
struct Strip {
  int part;
  int column;
};

// One of the two. A cluster takes a pair of tiles, which share their rows or their strips.
struct Matmul {
  int rows;  // With those that only fill up an owner's share.
  int block_rows;
  int steps;
  bool transposed;

  // Parts lie side by side in strips. If it is gated, the strips alternate between the halves.
  int parts;
  int columns[kMaxParts];  // Of each output.
  int strip_end[kMaxParts];
  int strips;
  Activation activation;
  bool gated;
  int up_column;  // Where the second half starts in the last part.

  int tile_strips;
  bool side_by_side;
  Divisor splits;
  Divisor pair_rows;
  int pairs;  // Zero if the call lacks this matmul. Splits count apart.
  // While the second matmul waits for its rows, its weight comes a step at a time: into the ring,
  // and then into L2. Any faster, it would queue before the exchange's own loads.
  int step_ns;
  int prefetched_steps;

  JO_HOST_DEVICE int warps() const { return ceil_div(block_rows, kWarpRows); }  // That hold rows.
  JO_HOST_DEVICE int warpgroups() const { return pairs > 0 ? ceil_div(warps(), 4) : 0; }

  // Columns come last, so that the first strips are the first to be done.
  JO_HOST_DEVICE Tile tile_at(int ticket, int half) const {
    const int pair = splits.quotient(ticket), split = ticket - pair * splits.value;
    const int column = pair_rows.quotient(pair), row = pair - column * pair_rows.value;
    return {ticket,
            (side_by_side ? row : kClusterCtas * row + half) * block_rows,
            (side_by_side ? kClusterCtas * column + half : column) * tile_strips,
            split,
            splits.quotient(steps - split + splits.value - 1),
            pair * kClusterCtas + half};
  }

  // In the outputs. Both strips of a gate have one place there.
  JO_HOST_DEVICE Strip in_outputs(int strip) const {
    if (gated) return {0, strip / 2 * kStripColumns};
    Strip found{0, strip * kStripColumns};
    JO_UNROLL
    for (int i = 1; i < kMaxParts; ++i) {
      if (i < parts && strip >= strip_end[i - 1]) {
        found = {i, (strip - strip_end[i - 1]) * kStripColumns};
      }
    }
    return found;
  }

  JO_HOST_DEVICE Strip in_weights(int strip) const {
    const Strip found = in_outputs(strip);
    return gated && strip % 2 != 0 ? Strip{parts - 1, found.column + up_column} : found;
  }
};

struct OwnedRow {
  int owner, local;
};

// What a mover does with a ticket.
struct Errand {
  enum { kSend, kTake, kNorm } kind;  // The first two are a piece's two hops.
  int index;                          // Of the piece, or of the span.
};

struct Plan {
  Kind kind;
  int ranks;
  Divisor by_ranks;
  u64 signature;
  Matmul matmuls[2];  // Before the exchange, and after it.

  // Rows are dealt to the owners in turn, `segment` at a time. In one hop each rank owns them all.
  bool one_hop;
  Divisor segment;
  Divisor owned_rows;
  int rows, columns;  // Of what the exchange leaves on each rank.
  int strips;
  bool spreads;  // Owners send their rows to all ranks.
  int lines;     // Of each owner.
  int slot_lines;

  int pieces;
  int lag;  // By how many pieces the second hop trails the first.
  // A norm's errand is a span of one row. Each reads the whole row, so that none waits for another.
  int spans;
  Divisor row_spans;
  int span_columns;
  int errands;
  bool needs_help;  // There are more errands than the mover warps can take at once.

  Norm early_norm, norm;
  // The second matmul takes y times the norm's scale, and its sums take the rows' factors. So it
  // can start on the first strips, before any row is whole.
  bool folds;

  // Whether the second matmul waits for strips, and not for normed rows.
  JO_HOST_DEVICE bool streams() const { return folds || kind == Kind::kAllGather; }

  JO_HOST_DEVICE int factors() const { return kStripCounters + strips; }
  JO_HOST_DEVICE int counters() const { return factors() + folds * rows; }  // To reset.

  JO_HOST_DEVICE OwnedRow owner_of(int row) const {
    const int run = segment.quotient(row), turn = by_ranks.quotient(run);
    return {run - turn * ranks, row - (run - turn) * segment.value};
  }

  JO_HOST_DEVICE int row_of(OwnedRow at) const {
    return at.local + (segment.quotient(at.local) * (ranks - 1) + at.owner) * segment.value;
  }

  // Each waits only for tiles of the first matmul, and for errands that are earlier on every rank.
  JO_HOST_DEVICE Errand errand_at(int ticket) const {
    const int hops = errands - spans;
    if (ticket >= hops) return {Errand::kNorm, ticket - hops};
    if (!spreads || ticket < lag) return {Errand::kSend, ticket};
    if (ticket >= hops - lag) return {Errand::kTake, ticket - pieces};
    const int later = ticket - lag;
    return later % 2 == 0 ? Errand{Errand::kTake, later / 2}
                          : Errand{Errand::kSend, lag + later / 2};
  }
};

// Whether the kernel can take `problem`, which has passed the other checks of check_limits().
bool can_take(const Problem& problem);
// And whether it should. Where it should not, the caller applies the steps that follow the sum.
bool takes(const Problem& problem, const Tuning& tuning);
bool takes_one_hop(const Problem& problem, const Tuning& tuning);

Plan make_plan(const Problem& problem, const Tuning& tuning, const Target& target);

// About how long the call takes, on NVLink.
double call_ns(const Plan& plan, const Target& target, double memory_bytes_per_ns);

// A trace has a row for each tile of the two matmuls, then one for each errand.
inline u64 trace_events(const Plan& plan) {
  return u64(plan.matmuls[0].pairs + plan.matmuls[1].pairs) * kClusterCtas + plan.errands;
}

}  // namespace jax_overlap::serving
