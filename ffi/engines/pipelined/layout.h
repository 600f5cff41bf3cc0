// Which problems the pipelined engine takes, and how it cuts them into one shard per rank.
//
// A gather stages its shard in the workspace as it is. A reduction stores its whole partial product
// there, row-major. In an all-reduce, rank r owns the ceil(rows / ranks) rows from r times that
// number on, and overwrites their partial product with their sum for the others to pull.
#pragma once

#include <string>
#include <vector>

#include "kernels/common/problem.h"
#include "kernels/common/tuning.h"

namespace jax_overlap {

// Why the engine cannot take `problem`, with the remedy. Empty when it can.
std::string check_pipelined_limits(const Problem& problem);

// What one matmul multiplies and one copy moves: a shard's rows from `first` on, in every batch.
struct Piece {
  int owner;
  int step;   // The owner's distance from this rank.
  int index;  // Within the shard.
  std::int64_t first, most_rows;
};

struct ShardLayout {
  // `problem` must have passed check_pipelined_limits().
  ShardLayout(const Problem& problem, const Tuning& tuning);

  // Within each of the `outer` batches.
  std::int64_t first_row(int owner) const;
  std::int64_t rows_of(int owner) const { return first_row(owner + 1) - first_row(owner); }
  // Zero where the last owner of an all-reduce has no rows left for the piece.
  std::int64_t rows_of(const Piece& piece) const;

  // In the order in which `rank` multiplies them. A gather starts with the rank's own shard, and a
  // reduction ends with it.
  std::vector<Piece> pieces(int rank) const;

  int ranks;
  bool gathers;
  std::int64_t share;       // The rows of a whole shard, in one batch.
  std::int64_t batch_rows;  // Of all ranks.
  u64 row_bytes;            // Of what is exchanged: x, or the partial product.
  bool one_hop;             // An all-reduce in which every rank sums every row.
  bool by_shard;            // One matmul for each shard, with the copies beside them.
  // On a slow link nothing hides the matmul of a gather's last shard, or of a reduction's first. It
  // is cut into pieces of these rows, the shard beside it into pieces of twice as many, and so on.
  std::int64_t piece_rows;
  u64 workspace_bytes;
  u64 scratch_bytes;  // cuBLAS's workspace, then the partial products that have been pulled.
  u64 hash;
};

}  // namespace jax_overlap
