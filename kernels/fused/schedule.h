// A rank's two queues, tiles and transfers, as pure functions of the place in the queue.
//
// Nothing in a queue depends on anything later in any rank's queues, in the order: staging, pulls,
// gather tiles; and partial tiles, sums, their gathers. That is why any one cluster finishes a
// call.
#pragma once

#include "kernels/fused/plan.h"

namespace jax_overlap {

JO_HOST_DEVICE int wrap(int value, int modulus) {
  return value >= modulus ? value - modulus : value;
}

// ---- Rows ----

struct OwnedRow {
  int owner;
  int local;      // Among the owner's rows.
  int run_after;  // How many rows from this one on stay in its segment.
};

JO_HOST_DEVICE OwnedRow owner_of(const Plan& plan, int row) {
  const int segment = plan.segment.quotient(row);
  const int offset = row - segment * plan.segment.value;
  const int turn = plan.by_ranks.quotient(segment);
  return {segment - turn * plan.ranks, turn * plan.segment.value + offset,
          plan.segment.value - offset};
}

JO_HOST_DEVICE int row_of(const Plan& plan, int owner, int local) {
  if (plan.one_hop) return local;
  return local + (plan.segment.quotient(local) * (plan.ranks - 1) + owner) * plan.segment.value;
}

// The first block that starts in or after the rank's first segment.
JO_HOST_DEVICE int first_block(const Plan& plan, int rank) {
  return ceil_div(rank * plan.segment.value, kBlockRows);
}

// A gather starts with the rank's own rows and goes round.
JO_HOST_DEVICE int gather_block(const Plan& plan, int rank, int place) {
  return wrap(first_block(plan, rank) + place, plan.blocks);
}

JO_HOST_DEVICE bool lies_in_own_shard(const Plan& plan, int rank, int block) {
  return u32(block - first_block(plan, rank)) < u32(plan.own_blocks);
}

// A reduction takes one block of each owner in turn, so all ranks finish a chunk at about the same
// time and the link is busy evenly.
JO_HOST_DEVICE int reduction_block(const Plan& plan, int rank, int place) {
  if (!plan.striped) return place;
  const int round = plan.by_ranks.quotient(place);
  int stripe = plan.by_ranks.remainder(place + rank + 1);
  if (plan.segment.value % kBlockRows == 0) {
    return row_of(plan, stripe, round * kBlockRows) / kBlockRows;
  }
  // Off the block grid, stripes only approximate owners, and the last round visits the longer ones.
  if (round == plan.by_ranks.quotient(plan.blocks)) {
    const int longer = plan.by_ranks.remainder(plan.blocks);
    stripe = ceil_div(((place + rank + 1) % longer + 1) * plan.ranks, longer) - 1;
  }
  return plan.by_ranks.quotient(stripe * plan.blocks) + round;
}

// ---- Tiles ----

// A pair's second tile may lie past the last block or strip. It then runs on zeros, for the sake
// of the loads that it shares, and stores nothing.
struct alignas(16) Tile {
  int block;
  int strip;
  int strips;  // Zero past the end of the queue.
  int ticket;
};

JO_HOST_DEVICE Tile tile_at(const Plan& plan, int rank, int ticket, int half) {
  if (ticket >= plan.tile_pairs) return {0, 0, 0, ticket};
  const Sweep::Place place = plan.tile_sweep.at(ticket);
  const int across = plan.side_by_side ? kClusterBlocks : 1;
  const int narrow = place.in_last_band ? place.column - plan.wide_columns : -1;
  int strip = place.column * plan.tile_strips * across;
  int strips = plan.tile_strips;
  if (narrow >= 0) {
    strip -= narrow * (plan.tile_strips - plan.tail_strips) * across;
    strips = plan.tail_strips;
  }
  const int left = plan.strips - strip;
  strips = lesser(strips, plan.side_by_side ? ceil_div(left, kClusterBlocks) : left);
  int block = place.row;
  if (plan.side_by_side) {
    strip += half * strips;
  } else {
    block = block * kClusterBlocks + half;
  }
  if (block < plan.blocks) {
    block = plan.collective == Collective::kAllGather ? gather_block(plan, rank, block)
                                                      : reduction_block(plan, rank, block);
  }
  return {block, strip, strips, ticket};
}

JO_HOST_DEVICE int first_step(const Plan& plan, const Tile& tile) {
  return plan.splits > 1 ? tile.block * plan.steps : 0;
}

struct StripPlace {
  int output;
  int column;  // At or past the output's width for a strip that does not exist.
};

JO_HOST_DEVICE StripPlace locate_strip(const Plan& plan, int strip) {
  int output = 0, first = 0;
  for (int i = 0; i + 1 < kMaxParts; ++i) {
    if (i + 1 < plan.outputs && strip >= plan.strip_end[i]) {
      output = i + 1;
      first = plan.strip_end[i];
    }
  }
  return {output, (strip - first) * kStripColumns};
}

// Where a range of K lies in an inbox slot.
JO_HOST_DEVICE int split_offset(const Plan& plan, int split) {
  return split * plan.total_rows * plan.strips * kStripRowBytes;
}

// The rows that a partial tile adds to one chunk.
struct ChunkShare {
  int owner;
  int chunk;
  int rows;  // Zero where the row asked about starts no share.
  int chunk_rows;
};

JO_HOST_DEVICE ChunkShare share_from(const Plan& plan, int row) {
  if (row >= plan.dealt_rows) return {};
  const OwnedRow at = owner_of(plan, row);
  const int in_block = row % kBlockRows, in_chunk = at.local % kBlockRows;
  if (in_block != 0 && in_chunk != 0 && at.run_after != plan.segment.value) return {};
  return {at.owner, at.local / kBlockRows,
          lesser(at.run_after, lesser(kBlockRows - in_block, kBlockRows - in_chunk)),
          lesser(kBlockRows, plan.owned_rows - (at.local - in_chunk))};
}

// ---- Transfers ----

enum class TransferKind : int {
  kStage,   // A piece of the rank's shard, to its workspace.
  kPull,    // A piece of the gathered x, from its owners.
  kSum,     // A piece of the rank's rows, summed over every rank's partial product.
  kSpread,  // The same piece of every other rank's finished rows, to the output.
};

struct Transfer {
  TransferKind kind;
  int row;     // The first: of the GEMM's rows for a pull, else of the owner's.
  int column;  // A slice of K in a gather, a strip in a reduction.
  int piece;   // Reductions: the piece's number, the same on every rank.
};

JO_HOST_DEVICE Transfer gather_transfer(const Plan& plan, int rank, int ticket) {
  // After the first stage_lead slices, staging alternates with the first band's pulls.
  const int staged = plan.staged.value, later = ticket - plan.stage_lead * staged;
  if (later < 0) {
    return {TransferKind::kStage, plan.staged.remainder(ticket) * kGatherRows,
            plan.staged.quotient(ticket), 0};
  }
  const int turn = plan.turn.quotient(later), piece = plan.turn.remainder(later);
  const int slices_staged = lesser(plan.stage_lead + turn + 1, plan.slices);
  if (plan.stage_lead + turn < plan.slices && piece < staged) {
    return {TransferKind::kStage, piece * kGatherRows, slices_staged - 1, 0};
  }
  // Tiles read the leading own blocks from x, so those are copied last.
  ticket -= slices_staged * staged;
  const int cell = ticket / kGatherPiecesPerBlock;
  const int own_cell = cell - plan.transfer_sweep.rows() * plan.slices;
  int block, slice;
  if (own_cell < 0) {
    const Sweep::Place place = plan.transfer_sweep.at(cell);
    block = plan.own_blocks + place.row;
    slice = place.column;
  } else {
    block = own_cell / plan.slices;
    slice = own_cell % plan.slices;
  }
  const int row = gather_block(plan, rank, block) * kBlockRows;
  return {TransferKind::kPull, row + ticket % kGatherPiecesPerBlock * kGatherRows, slice, 0};
}

JO_HOST_DEVICE Transfer reduction_transfer(const Plan& plan, int ticket) {
  // After the first gather_lag sums, spreads and sums alternate until the sums run out.
  TransferKind kind = TransferKind::kSum;
  int piece = ticket;
  if (const int later = ticket - plan.gather_lag; later >= 0) {
    const int alternating = plan.sums - plan.gather_lag;
    if (later < 2 * alternating && later % 2 == 1) {
      piece = plan.gather_lag + later / 2;
    } else {
      kind = TransferKind::kSpread;
      piece = later < 2 * alternating ? later / 2 : later - alternating;
    }
  }
  const Sweep::Place place = plan.transfer_sweep.at(plan.pieces_per_chunk.quotient(piece));
  const int chunk = wrap(place.row + plan.first_chunk, plan.chunks);
  const int row = chunk * kBlockRows + plan.pieces_per_chunk.remainder(piece) * plan.piece_rows;
  return {kind, row, place.column, piece};
}

JO_HOST_DEVICE Transfer transfer_at(const Plan& plan, int rank, int ticket) {
  return plan.collective == Collective::kAllGather ? gather_transfer(plan, rank, ticket)
                                                   : reduction_transfer(plan, ticket);
}

// ---- Flags and counters ----

JO_HOST_DEVICE int staged_flag(const Plan& plan, int local_row, int slice) {
  return local_row / kGatherRows * plan.slices + slice;
}

JO_HOST_DEVICE int arrival_counter(const Plan& plan, int block, int slice) {
  return block * plan.slices + slice;
}

JO_HOST_DEVICE int partial_flag(const Plan& plan, int chunk, int strip) {
  return chunk * plan.strips + strip;
}

JO_HOST_DEVICE int partial_counter(const Plan& plan, int owner, int chunk, int strip) {
  return partial_flag(plan, owner * plan.chunks + chunk, strip);
}

JO_HOST_DEVICE int summed_flag(const Plan& plan, int piece) {
  return plan.chunks * plan.strips + piece;
}

}  // namespace jax_overlap
