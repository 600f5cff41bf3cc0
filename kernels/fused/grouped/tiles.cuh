// Turns a ticket into a tile. The tiles depend on `group_sizes`, so each cluster counts them
// itself.
#pragma once

#include "kernels/common/ptx.cuh"
#include "kernels/fused/grouped/plan.h"

namespace jax_overlap::grouped {

inline constexpr int kNoTicket = 0x7fffffff;

JO_DEVICE int running_sum(int value) {
#pragma unroll
  for (int reach = 1; reach < 32; reach *= 2) {
    const int before = __shfl_up_sync(ptx::kAllLanes, value, reach);
    value += ptx::lane() >= reach ? before : 0;
  }
  return value;
}

JO_DEVICE int from_lane(int value, int lane) { return __shfl_sync(ptx::kAllLanes, value, lane); }

// All experts' totals.
struct Census {
  int rows;  // More than the plan has, if the sizes are bad.
  int blocks;
};

// By one whole warp. The sums saturate, so that no sizes make them wrap.
JO_DEVICE Census take_census(const Job& job) {
  const u32 too_many = job.plan.rows + 1;
  u32 rows = 0, blocks = 0;
  for (int expert = ptx::lane(); expert < job.plan.experts; expert += 32) {
    const u32 size = min(u32(job.operands.sizes[expert]), too_many);
    rows = min(rows + size, too_many);
    blocks += ceil_div<u32>(size, kBlockRows);
  }
  return {int(min(__reduce_add_sync(ptx::kAllLanes, rows), too_many)),
          int(__reduce_add_sync(ptx::kAllLanes, blocks))};
}

struct Tile {
  int steps;  // Zero ends the queue.
  int expert;
  int first, count;  // The routed rows that it reads: a block of its expert's, or in dw all.
  int x_column;      // In dw: where its block lies along k.
  int column;
  int out_row, out_rows;  // With no rows, it only keeps the other CTA of its cluster company.
  bool paired;            // The two CTAs load TMA's operand for each other.

  JO_DEVICE bool exists() const { return steps != 0; }
};

// An expert's tiles as a grid. A cluster takes two neighbours `down`, where the operand is
// gathered, so that they share the other operand. An odd last row's neighbours across share
// nothing.
struct Pairing {
  int down, across;

  struct Place {
    int down, across;
    bool paired, idle;
  };

  JO_DEVICE int pairs() const { return down / 2 * across + down % 2 * ceil_div(across, 2); }

  JO_DEVICE Place at(int index, int half, int band_pairs) const {
    if (const int odd = index - down / 2 * across; odd >= 0) {
      return {down - 1, min(2 * odd + half, across - 1), false, 2 * odd + half == across};
    }
    const int first = index / (band_pairs * across) * band_pairs;
    const int height = min(band_pairs, down / 2 - first), rest = index - first * across;
    return {2 * (first + rest % height) + half, rest / height, true, false};
  }
};

// A warp's place in the queue of tiles. Its tickets only grow, so it looks at 32 experts at a time,
// one to a lane, and moves on from there. The sizes must have passed the census.
template <Kind kKind>
class TileQueue {
 public:
  JO_DEVICE explicit TileQueue(const Job& job) : job_(job), plan_(job.plan) {}

  JO_DEVICE Tile at(int ticket, int half) {
    if (ticket == kNoTicket) return {};
    u32 later;
    while ((later = __ballot_sync(ptx::kAllLanes, ticket < ticket_end_)) == 0) {
      if (!move_on()) return {};
    }
    const int lane = __ffs(later) - 1, expert = first_expert_ + lane;
    const int size = from_lane(size_, lane), first = from_lane(row_end_, lane) - size;
    const Pairing grid = grid_of(size);
    const int index = ticket - from_lane(ticket_end_, lane) + grid.pairs();
    const Pairing::Place place = grid.at(index, half, plan_.band_pairs);

    const int row = (kSideways ? place.across : place.down) * kBlockRows;
    const int column = (first_column_ + (kSideways ? place.down : place.across)) * kTileColumns;
    const int rows = min(kBlockRows, (sums_rows(kKind) ? plan_.k : size) - row);
    const int out_rows = place.idle ? 0 : rows;
    if constexpr (sums_rows(kKind)) {
      // An expert with no rows takes one step of zeros.
      const int steps = max(1, ceil_div(size, kStepDepth));
      return {steps,    expert,      first, size, row, column, expert * plan_.k + row,
              out_rows, place.paired};
    } else {
      const int steps = ceil_div(plan_.k, kStepDepth);
      return {steps, expert, first + row, rows, 0, column, first + row, out_rows, place.paired};
    }
  }

 private:
  static constexpr bool kSideways = kKind == Kind::kRowsByTokens;

  JO_DEVICE Pairing grid_of(int size) const {
    const int blocks = ceil_div(sums_rows(kKind) ? plan_.k : size, kBlockRows);
    const int columns = min(plan_.band_columns, plan_.columns - first_column_);
    return kSideways ? Pairing{columns, blocks} : Pairing{blocks, columns};
  }

  JO_DEVICE bool move_on() {
    int rows_before = from_lane(row_end_, 31);
    if ((first_expert_ += 32) >= plan_.experts) {
      if ((first_column_ += plan_.band_columns) >= plan_.columns) return false;
      first_expert_ = rows_before = 0;
    }
    const int expert = first_expert_ + ptx::lane();
    size_ = expert < plan_.experts ? job_.operands.sizes[expert] : 0;
    row_end_ = rows_before + running_sum(size_);
    const int pairs = expert < plan_.experts ? grid_of(size_).pairs() : 0;
    ticket_end_ = from_lane(ticket_end_, 31) + running_sum(pairs);
    return true;
  }

  const Job& job_;
  const Plan& plan_;
  int first_expert_ = -32, first_column_ = 0;
  int size_ = 0, row_end_ = 0, ticket_end_ = 0;  // Of this lane's expert.
};

}  // namespace jax_overlap::grouped
