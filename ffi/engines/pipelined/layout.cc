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

// One matmul of cuBLAS's has one scale for all its rows, where a gather's shards have one each.
bool needs_shards(const Problem& problem) {
  return problem.gathers() && problem.x_scaling == Scaling::kTensor &&
         problem.w_scaling <= Scaling::kTensor;
}

std::string check_fp8(const Problem& problem, const std::string& engine) {
  constexpr int kBlockRowUnit = 8;
  const std::string remedy = ", since cuBLASLt has none; use engine='fused' or 'xla'";
  if (problem.x.dtype == DType::kE5M2 && problem.w.dtype == DType::kE5M2) {
    return engine + " has no matmul of float8_e5m2 by float8_e5m2" + remedy;
  }
  const bool blocks = problem.x_scaling == Scaling::kBlock;
  if (blocks != (problem.w_scaling == Scaling::kBlock)) {
    return engine + " has no matmul with scales in blocks for one operand alone" + remedy;
  }
  if (blocks && problem.rows % (kBlockRowUnit * (problem.all_reduces() ? problem.ranks : 1)) != 0) {
    return engine +
           " has no matmul with scales in blocks unless each rank's rows are a multiple of " +
           std::to_string(kBlockRowUnit) + remedy;
  }
  const auto ragged = [](std::int64_t size) { return size % kScaleBlock != 0; };
  if (blocks && (ragged(problem.k[0]) || std::ranges::any_of(problem.n, ragged))) {
    return engine + " has no matmul with scales in blocks unless they divide K and N" + remedy;
  }
  if (needs_shards(problem) && !ShardLayout(problem, {}).by_shard) {
    return engine + " has no matmul for so many batches of scaled shards" + remedy;
  }
  return {};
}

}  // namespace

std::pair<std::int64_t, std::int64_t> Piece::columns_of(std::int64_t n, bool fp8) const {
  if (columns == Columns::kAll) return {0, n};
  constexpr std::int64_t kWidestTile = 256, kVector = 8;
  const std::int64_t unit = n >= 2 * kWidestTile ? kWidestTile : fp8 ? kScaleBlock : kVector;
  const std::int64_t half = std::min(n, ceil_div(n, 2 * unit) * unit);
  return columns == Columns::kLeft ? std::pair(std::int64_t{0}, half) : std::pair(half, n - half);
}

std::string check_pipelined_limits(const Problem& problem) {
  const std::string engine = "the pipelined engine";
  if (is_grouped(problem.kind)) return "only the fused engine has a grouped matmul";
  if (is_local(problem.kind) || problem.guest.exists()) {
    return "only the fused engine has a matmul without a collective";
  }
  if (problem.portion.exists()) return "only the fused engine takes portions";
  if (!problem.epilogue.is_plain()) return engine + " has no epilogue but a bias";
  std::string reason = check_sizes(problem, engine);
  if (reason.empty())
    reason = check_formats(problem, engine, {DType::kBFloat16, DType::kFloat16, DType::kFloat32});
  return reason.empty() ? check_fp8(problem, engine) : reason;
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
  workspace_bytes = gathers ? problem.staged_bytes() : problem.outer * batch_rows * row_bytes;
  one_hop = whole && fits_one_hop(workspace_bytes, problem.ranks, tuning);

  // An owner's columns take all of x, as its rows take all of the weight.
  const std::int64_t thickness = interleaves      ? share / std::ssize(kRangeEnds)
                                 : problem.hidden ? std::min(share, problem.output_columns(0))
                                                  : problem.outer * share;
  const bool possible = !one_hop && rows_of(problem.ranks - 1) > 0 &&
                        problem.outer <= kMostBatches &&
                        (problem.outer == 1 || batch_rows * row_bytes <= kLargestPitch);
  repays = possible && share >= kFewestBatchRows && thickness >= kFewestShardRows;
  by_shard =
      possible && (needs_shards(problem) || (tuning.by_shard != 0 ? tuning.by_shard > 0 : repays));
  const int cuts = by_shard ? std::clamp(tuning.shard_pieces, 1, kMostPieces) : 1;
  piece_rows = std::min(share, ceil_div(share, cuts * kFewestBatchRows) * kFewestBatchRows);
  const int slots = gathers ? 0 : relays ? ranks : by_shard ? ranks - 1 : 0;
  scaling = std::max(problem.x_scaling, problem.w_scaling);
  const auto room = [&](std::int64_t by_row, std::int64_t by_block) {
    const std::int64_t counts[] = {0, 1, by_row, by_block};
    return ceil_div<u64>(counts[int(scaling)] * sizeof(float), kVectorBytes) * kVectorBytes;
  };
  const std::int64_t widest = std::ranges::max(problem.n);
  x_scales_at = kBlasWorkspaceBytes + slots * problem.outer * share * row_bytes;
  w_scales_at = x_scales_at + room(gemm_rows, gemm_rows * problem.scale_columns());
  scratch_bytes = w_scales_at + room(widest, widest / kScaleBlock * padded_blocks(problem.k[0]));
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
