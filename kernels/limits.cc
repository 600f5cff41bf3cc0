#include "kernels/limits.h"

#include <algorithm>
#include <bit>

#include "kernels/group.h"
#include "kernels/plan.h"

namespace jax_overlap {
namespace {

using std::int64_t;
using std::to_string;

// Keeps every row, column and queue index within 31 bits.
constexpr int64_t kMaxExtent = int64_t{1} << 26;
constexpr int64_t kMaxQueue = int64_t{1} << 29;
// What NVLink moves in about the time that a second hop takes.
constexpr int kDefaultHopBytes = 2 << 20;

int64_t strips_of(int64_t columns) { return ceil_div<int64_t>(columns, kStripColumns); }

int64_t gemm_rows(const Problem& problem) {
  const bool whole = problem.collective == Collective::kAllReduce;
  return problem.outer * problem.rows * (whole ? 1 : problem.ranks);
}

std::string check_extent(const std::string& engine, const char* name, int64_t size) {
  if (size < 1 || size > kMaxExtent) {
    return engine + " needs " + name + " between 1 and " + to_string(kMaxExtent) + ", and it is " +
           to_string(size) + "; use engine='xla'";
  }
  return {};
}

std::string check_width(const std::string& engine, const char* name, int64_t size) {
  if (size % kVectorElements != 0) {
    return engine + " needs " + name + " to be a multiple of " + to_string(kVectorElements) +
           " on each rank, and it is " + to_string(size) + "; pad it to " +
           to_string(ceil_div<int64_t>(size, kVectorElements) * kVectorElements);
  }
  return check_extent(engine, name, size);
}

bool fits_mailbox(const Problem& problem) {
  const int64_t rows = gemm_rows(problem);
  const int64_t owned = ceil_div<int64_t>(rows, problem.ranks);
  const int64_t blocks = ceil_div<int64_t>(rows, kBlockRows);
  int64_t strips = 0;
  for (int64_t columns : problem.n) strips += strips_of(columns);
  if (blocks * strips > kMaxQueue) return false;
  if (problem.collective == Collective::kAllGather) {
    const int64_t slices = ceil_div<int64_t>(problem.k[0], kSliceDepth);
    return ceil_div<int64_t>(owned, kGatherRows) * slices <= kFlagsPerPeer &&
           blocks * slices <= kRowCounters;
  }
  const int64_t flags = ceil_div<int64_t>(owned, kBlockRows) * strips;
  return 2 * flags <= kFlagsPerPeer && problem.ranks * flags <= kRowCounters;
}

}  // namespace

std::string check_sizes(const Problem& problem, const std::string& engine) {
  if (problem.ranks < 2 || problem.ranks > kMaxRanks) {
    return engine + " takes 2 to " + to_string(kMaxRanks) + " ranks, and the axis has " +
           to_string(problem.ranks) + "; use a smaller axis or engine='xla'";
  }
  if (problem.parts > kMaxParts) {
    return engine + " takes at most " + to_string(kMaxParts) + " weights, and got " +
           to_string(problem.parts) + "; concatenate some of them";
  }
  const bool gather = problem.collective == Collective::kAllGather;
  std::string reason = check_extent(engine, "the leading size", problem.outer);
  if (reason.empty()) reason = check_extent(engine, "the number of rows", problem.rows);
  if (reason.empty()) reason = check_extent(engine, "the number of rows", gemm_rows(problem));
  for (int part = 0; part < problem.parts && reason.empty(); ++part) {
    reason = check_width(engine, "the contracted size K", problem.k[gather ? 0 : part]);
    if (reason.empty())
      reason = check_width(engine, "the output size N", problem.n[gather ? part : 0]);
  }
  return reason;
}

std::string check_limits(const Problem& problem) {
  if (element_bytes(problem.dtype) != kElementBytes) {
    return "the fused kernel takes bfloat16 and float16, not float32; pass dtype=jnp.bfloat16";
  }
  std::string reason = check_sizes(problem, "the fused kernel");
  if (reason.empty() && !fits_mailbox(problem)) {
    reason = "the fused kernel has too few flags for " + to_string(gemm_rows(problem)) +
             " rows of this width (it exchanges 2 GiB, or a few times that, at most); split the "
             "rows over calls";
  }
  return reason;
}

u64 workspace_needed(const Problem& problem) {
  if (problem.collective == Collective::kAllGather) {
    return problem.outer * problem.rows * problem.k[0] * kElementBytes;
  }
  return gemm_rows(problem) * strips_of(problem.n[0]) * kStripRowBytes;
}

bool takes_one_hop(const Problem& problem, const Tuning& tuning) {
  return problem.collective == Collective::kAllReduce &&
         fits_one_hop(workspace_needed(problem), problem.ranks, tuning);
}

bool fits_one_hop(int64_t bytes, int ranks, const Tuning& tuning, int splits) {
  // One hop sends each split ranks - 1 times; two hops send the result 2 (ranks - 1) / ranks times.
  const int64_t extra = bytes * (ranks - 1) * (ranks * splits - 2) / ranks;
  return bytes * splits <= kInboxSlotBytes &&
         extra <= (tuning.hop_bytes != 0 ? tuning.hop_bytes : kDefaultHopBytes);
}

u64 hash_call(const Problem& problem, std::initializer_list<int> schedule) {
  u64 hash = 0;
  const auto mix = [&](auto... values) {
    ((hash = (std::rotl(hash, 29) ^ u64(values)) * 0x9E3779B97F4A7C15), ...);
  };
  mix(problem.collective, problem.dtype, problem.transposed, problem.ranks, problem.outer,
      problem.rows, problem.parts);
  for (int i = 0; i < kMaxParts; ++i) mix(problem.n[i], problem.k[i]);
  for (int choice : schedule) mix(choice);
  return hash;
}

u64 trace_events(const Problem& problem, const Tuning& tuning, int clusters) {
  const Plan plan = make_plan(problem, tuning, clusters);
  return u64(plan.tile_pairs) * kClusterBlocks + plan.transfers;
}

}  // namespace jax_overlap
