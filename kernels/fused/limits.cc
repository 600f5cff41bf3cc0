#include "kernels/fused/limits.h"

#include "kernels/fused/plan.h"
#include "kernels/protocol/group.h"

namespace jax_overlap {
namespace {

using std::int64_t;

// Keeps every queue index within 31 bits.
constexpr int64_t kMaxQueue = int64_t{1} << 29;

int64_t strips_of(int64_t columns) { return ceil_div<int64_t>(columns, kStripColumns); }

bool has_enough_flags(const Problem& problem) {
  const int64_t rows = problem.gemm_rows();
  const int64_t owned = ceil_div<int64_t>(rows, problem.ranks);
  const int64_t blocks = ceil_div<int64_t>(rows, kBlockRows);
  int64_t strips = 0;
  for (int64_t columns : problem.n) strips += strips_of(columns);
  if (blocks * strips > kMaxQueue) return false;
  if (problem.gathers()) {
    const int64_t slices = ceil_div<int64_t>(problem.exchanged_row_bytes(), kSliceBytes);
    return ceil_div<int64_t>(owned, kGatherRows) * slices <= kFlagsPerPeer &&
           blocks * slices <= kRowCounters;
  }
  const int64_t flags = ceil_div<int64_t>(owned, kBlockRows) * strips;
  return 2 * flags <= kFlagsPerPeer && problem.ranks * flags <= kRowCounters;
}

}  // namespace

std::string check_limits(const Problem& problem) {
  const std::string engine = "the fused kernel";
  std::string reason = check_uniform(problem, engine, {DType::kBFloat16, DType::kFloat16});
  if (reason.empty()) reason = check_sizes(problem, engine);
  if (reason.empty() && !has_enough_flags(problem)) {
    reason = "the fused kernel has too few flags for " + std::to_string(problem.gemm_rows()) +
             " rows of this width (it exchanges 2 GiB, or a few times that, at most); split the "
             "rows over calls";
  }
  return reason;
}

u64 workspace_needed(const Problem& problem) {
  if (problem.gathers()) return problem.input_rows() * problem.exchanged_row_bytes();
  return problem.gemm_rows() * strips_of(problem.n[0]) * kStripRowBytes;
}

bool takes_one_hop(const Problem& problem, const Tuning& tuning) {
  return problem.all_reduces() && fits_one_hop(workspace_needed(problem), problem.ranks, tuning);
}

}  // namespace jax_overlap
