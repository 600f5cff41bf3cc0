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
constexpr int kMostPieces = 8;

}  // namespace

std::string check_pipelined_limits(const Problem& problem) {
  const std::string engine = "the pipelined engine";
  const std::string reason =
      check_uniform(problem, engine, {DType::kBFloat16, DType::kFloat16, DType::kFloat32});
  return reason.empty() ? check_sizes(problem, engine) : reason;
}

ShardLayout::ShardLayout(const Problem& problem, const Tuning& tuning)
    : ranks(problem.ranks), gathers(problem.gathers()) {
  const bool whole = problem.all_reduces();
  share = whole ? ceil_div<std::int64_t>(problem.rows, problem.ranks) : problem.rows;
  batch_rows = whole ? problem.rows : problem.rows * problem.ranks;
  row_bytes = problem.exchanged_row_bytes();
  workspace_bytes = problem.outer * (gathers ? share : batch_rows) * row_bytes;
  one_hop = whole && fits_one_hop(workspace_bytes, problem.ranks, tuning);

  const bool repays = share >= kFewestBatchRows && problem.outer * share >= kFewestShardRows;
  const bool possible = !one_hop && rows_of(problem.ranks - 1) > 0 &&
                        problem.outer <= kMostBatches &&
                        (problem.outer == 1 || batch_rows * row_bytes <= kLargestPitch);
  by_shard = possible && (tuning.by_shard != 0 ? tuning.by_shard > 0 : repays);
  const int cuts = by_shard ? std::clamp(tuning.shard_pieces, 1, kMostPieces) : 1;
  piece_rows = std::min(share, ceil_div(share, cuts * kFewestBatchRows) * kFewestBatchRows);
  const u64 pulled = by_shard && !gathers ? (problem.ranks - 1) * problem.outer * share : 0;
  scratch_bytes = kBlasWorkspaceBytes + pulled * row_bytes;
  hash = hash_call(problem, {/*no fused plan has this*/ -1, one_hop, by_shard, int(piece_rows)});
}

std::int64_t ShardLayout::first_row(int owner) const { return std::min(owner * share, batch_rows); }

std::int64_t ShardLayout::rows_of(const Piece& piece) const {
  return std::clamp<std::int64_t>(rows_of(piece.owner) - piece.first, 0, piece.most_rows);
}

std::vector<Piece> ShardLayout::pieces(int rank) const {
  std::vector<Piece> all;
  for (int turn = 0; turn < ranks; ++turn) {
    const int step = gathers ? turn : (turn + 1) % ranks;
    const std::int64_t rows = step == 0 ? share : piece_rows << (gathers ? ranks - 1 - turn : turn);
    for (int index = 0; index * rows < share; ++index) {
      all.push_back({(rank + step) % ranks, step, index, index * rows, rows});
    }
  }
  return all;
}

}  // namespace jax_overlap
