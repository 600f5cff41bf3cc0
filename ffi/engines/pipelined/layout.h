// Which problems the pipelined engine takes, and how it cuts them into one shard per rank.
//
// A gather stages its shard in the workspace as it is. A reduction stores its whole partial product
// there, row-major. In an all-reduce, rank r owns the ceil(rows / ranks) rows from r times that
// number on, and overwrites their partial product with their sum for the others to pull.
//
// Where the ranks split the hidden dimension, a shard is an owner's columns of all rows. A
// reduce-scatter stores them owner by owner. A gather is cut into ranges of rows instead, each with
// every owner's columns, so that a result is rounded once.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "kernels/common/problem.h"
#include "kernels/common/tuning.h"

namespace jax_overlap {

// Why the engine cannot take `problem`, with the remedy. Empty when it can.
std::string check_pipelined_limits(const Problem& problem);

inline constexpr int kMostPieces = 8;  // Of one shard.

// What one matmul multiplies and one copy moves: a shard's rows from `first` on, in every batch.
struct Piece {
  static constexpr int kEveryOwner = -1;

  int owner;
  int step;   // The owner's distance from this rank.
  int index;  // Within the shard.
  std::int64_t first, most_rows;
  enum class Columns { kAll, kLeft, kRight } columns = Columns::kAll;

  // The first of a product's `n` columns that its matmul gives, and how many.
  std::pair<std::int64_t, std::int64_t> columns_of(std::int64_t n, bool fp8) const;
};

struct ShardLayout {
  // `problem` must have passed check_pipelined_limits().
  ShardLayout(const Problem& problem, const Tuning& tuning);

  // Within each of the `outer` batches.
  std::int64_t first_row(int owner) const;
  std::int64_t rows_of(int owner) const { return first_row(owner + 1) - first_row(owner); }
  // Zero where the last owner of an all-reduce has no rows left for the piece.
  std::int64_t rows_of(const Piece& piece) const;

  Piece all() const { return {Piece::kEveryOwner, 0, 0, 0, gemm_rows}; }
  // What `rank` multiplies with no transfer of its own: its shard, or else the whole call. A relay
  // makes two matmuls of its shard, since the way out and the way back each need one beside them.
  std::vector<Piece> own_pieces(int rank) const;
  // The rest, in the order in which `rank` multiplies it.
  std::vector<Piece> other_pieces(int rank) const;

  int ranks;
  bool gathers;
  bool interleaves;  // A gather of the hidden dimension.
  bool relays;       // The workspaces are slow, so only copies touch them.
  std::int64_t gemm_rows;
  std::int64_t share;       // The rows of a whole shard, in one batch.
  std::int64_t batch_rows;  // Of all ranks.
  u64 row_bytes;            // Of a shard of what is exchanged: x, or the partial product.
  bool one_hop;             // An all-reduce in which every rank sums every row.
  bool repays;              // Its shards are large enough to overlap.
  bool by_shard;            // One matmul for each shard, with the copies beside them.
  // On a slow link nothing hides the matmul of a gather's last shard, or of a reduction's first. It
  // is cut into pieces of these rows, the shard beside it into pieces of twice as many, and so on.
  // A relay cuts every shard alike.
  std::int64_t piece_rows;
  Scaling scaling;  // What cuBLAS is told. The coarser operand's scales are repeated to match.
  u64 workspace_bytes;
  // The scratch holds cuBLAS's workspace, the partial products that are pulled or relayed, and from
  // these offsets on, one matmul's scales.
  u64 x_scales_at, w_scales_at;
  u64 scratch_bytes;
  u64 hash;
};

}  // namespace jax_overlap
