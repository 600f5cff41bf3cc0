#include "ffi/engines/pipelined/layout.h"

#include <algorithm>
#include <limits>

#include "ffi/engines/pipelined/blas.h"
#include "kernels/common/limits.h"

namespace jax_overlap {
namespace {

// Each shard's matmul reads the whole weight, which fewer rows than these do not repay.
constexpr std::int64_t kFewestShardRows = 256, kFewestBatchRows = 128;
// Of a two-dimensional copy, and of a matmul's batches.
constexpr u64 kLargestPitch = std::numeric_limits<std::int32_t>::max();
constexpr std::int64_t kMostBatches = 65535;
// Where the ranges of a hidden gather end, in eighths of its rows. Nothing hides the pull of the
// first, nor on a slow link the matmul of the last, and each range costs a copy from every peer.
constexpr std::array kRangeEnds{1, 3, 6, 8};

}  // namespace

std::pair<std::int64_t, std::int64_t> Piece::columns_of(std::int64_t n) const {
  if (columns == Columns::kAll) return {0, n};
  constexpr std::int64_t kWidestTile = 256, kVector = 8;
  const std::int64_t unit = n >= 2 * kWidestTile ? kWidestTile : kVector;
  const std::int64_t half = ceil_div(n, 2 * unit) * unit;
  return columns == Columns::kLeft ? std::pair(std::int64_t{0}, half) : std::pair(half, n - half);
}

std::string check_pipelined_limits(const Problem& problem) {
  const std::string engine = "the pipelined engine";
  const std::string reason =
      check_uniform(problem, engine, {DType::kBFloat16, DType::kFloat16, DType::kFloat32});
  return reason.empty() ? check_sizes(problem, engine) : reason;
}

ShardLayout::ShardLayout(const Problem& problem, const Tuning& tuning)
    : ranks(problem.ranks),
      gathers(problem.gathers()),
      interleaves(gathers && problem.hidden),
      relays(tuning.relay > 0),
      gemm_rows(problem.gemm_rows()) {
  const bool whole = problem.all_reduces();
  share = whole ? ceil_div<std::int64_t>(problem.rows, problem.ranks) : problem.rows;
  batch_rows = whole ? problem.rows : problem.rows * problem.ranks;
  row_bytes = problem.exchanged_row_bytes() / (problem.hidden ? problem.ranks : 1);
  workspace_bytes = problem.outer * (gathers ? share : batch_rows) * row_bytes;
  one_hop = whole && fits_one_hop(workspace_bytes, problem.ranks, tuning);

  // An owner's columns take all of x, as its rows take all of the weight.
  const std::int64_t thickness = interleaves      ? share / std::ssize(kRangeEnds)
                                 : problem.hidden ? std::min(share, problem.output_columns(0))
                                                  : problem.outer * share;
  const bool repays = share >= kFewestBatchRows && thickness >= kFewestShardRows;
  const bool possible = !one_hop && rows_of(problem.ranks - 1) > 0 &&
                        problem.outer <= kMostBatches &&
                        (problem.outer == 1 || batch_rows * row_bytes <= kLargestPitch);
  by_shard = possible && (tuning.by_shard != 0 ? tuning.by_shard > 0 : repays);
  const int cuts = by_shard ? std::clamp(tuning.shard_pieces, 1, kMostPieces) : 1;
  piece_rows = std::min(share, ceil_div(share, cuts * kFewestBatchRows) * kFewestBatchRows);
  const int slots = gathers ? 0 : relays ? ranks : by_shard ? ranks - 1 : 0;
  scratch_bytes = kBlasWorkspaceBytes + slots * problem.outer * share * row_bytes;
  hash = hash_call(problem,
                   {/*no fused plan has this*/ -1, one_hop, by_shard, relays, int(piece_rows)});
}

std::int64_t ShardLayout::first_row(int owner) const { return std::min(owner * share, batch_rows); }

std::int64_t ShardLayout::rows_of(const Piece& piece) const {
  return std::clamp<std::int64_t>(rows_of(piece.owner) - piece.first, 0, piece.most_rows);
}

std::vector<Piece> ShardLayout::own_pieces(int rank) const {
  if (!by_shard) return {all()};
  if (interleaves) return {};
  if (!relays) return {{rank, 0, 0, 0, share}};
  return {{rank, 0, 0, 0, share, Piece::Columns::kLeft},
          {rank, 0, 0, 0, share, Piece::Columns::kRight}};
}

std::vector<Piece> ShardLayout::other_pieces(int rank) const {
  std::vector<Piece> pieces;
  if (!by_shard) return pieces;
  if (interleaves) {
    std::int64_t first = 0;
    for (const int eighths : kRangeEnds) {
      const std::int64_t blocks = ceil_div(share * eighths, kRangeEnds.back() * kFewestBatchRows);
      const std::int64_t end = std::min(share, blocks * kFewestBatchRows);
      const int index = int(pieces.size());
      if (end > first) pieces.push_back({Piece::kEveryOwner, index + 1, index, first, end - first});
      first = end;
    }
    return pieces;
  }
  for (int step = 1; step < ranks; ++step) {
    const std::int64_t rows = piece_rows << (relays ? 0 : gathers ? ranks - 1 - step : step - 1);
    for (int index = 0; index * rows < share; ++index) {
      pieces.push_back({(rank + step) % ranks, step, index, index * rows, rows});
    }
  }
  return pieces;
}

}  // namespace jax_overlap
