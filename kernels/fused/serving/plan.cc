#include "kernels/fused/serving/plan.h"

#include <algorithm>
#include <bit>

#include "kernels/fused/serving/tiling.h"

namespace jax_overlap::serving {
namespace {

using std::int64_t;

// What NVLink moves in about the time that a second hop takes.
constexpr int64_t kHopBytes = 1 << 20;
// A little less than memory delivers.
constexpr int kPrefetchBytesPerNs = 3000;

int64_t exchanged_columns(const Problem& problem) {
  return problem.gathers() ? problem.k[0] : problem.n[0];
}

int64_t owned_rows(const Problem& problem, bool one_hop) {
  if (!problem.all_reduces()) return problem.outer * problem.rows;
  return one_hop ? problem.rows : ceil_div<int64_t>(problem.rows, problem.ranks);
}

int64_t slot_lines(const Problem& problem, bool one_hop) {
  const int hops = problem.all_reduces() && !one_hop ? 2 : 1;
  return hops * owned_rows(problem, one_hop) *
         ceil_div<int64_t>(exchanged_columns(problem), kStripColumns);
}

bool fits(const Problem& problem, bool one_hop) {
  return slot_lines(problem, one_hop) * kLineBytes <= inbox_slot_bytes(problem.ranks);
}

bool has_steps(const Problem& problem) {
  const Epilogue& epilogue = problem.epilogue;
  const Sequel& sequel = epilogue.sequel;
  if (problem.gathers()) return !epilogue.follows_sum() && problem.preactivations() == 0;
  if (epilogue.activation != Activation::kNone || epilogue.derives()) return false;
  if (sequel.parts() == 0) return true;
  const int unit = vector_elements(problem.x.dtype) * (sequel.gated && sequel.parts() == 1 ? 2 : 1);
  const auto is_whole = [=](int64_t n) { return n % unit == 0 && n >= 0 && n <= 1 << 24; };
  const bool halves = sequel.parts() == 1 || (sequel.parts() == 2 && sequel.n[0] == sequel.n[1]);
  return problem.all_reduces() && epilogue.norm.exists() && sequel.parts() <= kMaxSequels &&
         std::ranges::all_of(sequel.n, is_whole) &&
         (!sequel.gated || (halves && sequel.activation != Activation::kNone));
}

Matmul measure(int rows, int64_t k, const PartSizes& n, bool transposed,
               Activation activation = Activation::kNone, bool gated = false) {
  const Sequel widths{.n = n, .gated = gated};
  Matmul matmul{.rows = rows,
                .steps = int(ceil_div<int64_t>(k, kStripColumns)),
                .transposed = transposed,
                .parts = widths.parts(),
                .activation = activation,
                .gated = gated};
  for (int i = 0; i < widths.outputs(); ++i) {
    matmul.columns[i] = int(widths.output_columns(i));
    matmul.strip_end[i] = matmul.strips += ceil_div(matmul.columns[i], kStripColumns) << gated;
  }
  matmul.up_column = matmul.parts == 1 ? matmul.columns[0] : 0;
  return matmul;
}

void plan_matmuls(const Problem& problem, const Tuning& tuning, const Target& target, Plan& plan) {
  constexpr double kMemoryBytesPerNs = 4450;  // Tiles are chosen for the faster memory, an H200's.
  const auto choose = [&](int which, const Matmul& whole, const Wishes& wishes) {
    plan.matmuls[which] = choose_tiles(whole, wishes, [&](const Matmul& matmul) {
      plan.matmuls[which] = matmul;
      return call_ns(plan, target, kMemoryBytesPerNs);
    });
  };
  const Epilogue& epilogue = problem.epilogue;
  const Sequel& sequel = epilogue.sequel;
  const auto choose_sequel = [&] {
    if (sequel.parts() == 0) return;
    choose(
        1,
        measure(plan.rows, problem.n[0], sequel.n, sequel.transposed, sequel.activation,
                sequel.gated),
        {tuning.sequel_strips, tuning.sequel_pairing, tuning.sequel_splits, tuning.sequel_blocks});
  };
  const int rows =
      problem.gathers() ? plan.rows : plan.owned_rows.value * (plan.one_hop ? 1 : plan.ranks);
  // Each matmul's best tiles depend on how much of the exchange the other hides.
  choose_sequel();
  choose(problem.gathers(),
         measure(rows, problem.k[0], problem.n, problem.transposed(), epilogue.activation,
                 epilogue.gated),
         {tuning.tile_strips, tuning.pairing, tuning.splits, tuning.blocks});
  choose_sequel();
  if (Matmul& second = plan.matmuls[1]; second.pairs > 0) {
    const int64_t bytes = int64_t{tuning.prefetch == 0 ? 12 : std::max(tuning.prefetch, 0)} << 20;
    const int64_t step_bytes = int64_t{second.strips} * second.splits.value * kStripBytes;
    second.step_ns = int(step_bytes / kPrefetchBytesPerNs);
    second.prefetched_steps = int(std::min<int64_t>(bytes / step_bytes, second.steps));
  }
}

// A warp waits for each batch of its loads, so a few rows are shared among many warps. An early
// norm works in place, and a folded one writes no row.
void plan_spans(int warps, Plan& plan) {
  constexpr int kMostRowSpans = 16;
  if (!plan.norm.exists() && !plan.early_norm.exists()) return;
  const bool shares = !plan.early_norm.exists() && !plan.folds;
  const int wanted = shares ? std::clamp(warps / plan.rows, 1, kMostRowSpans) : 1;
  plan.span_columns = ceil_div(plan.columns, wanted * kWarpColumns) * kWarpColumns;
  plan.row_spans = Divisor::of(ceil_div(plan.columns, plan.span_columns));
  plan.spans = plan.rows * plan.row_spans.value;
}

void plan_errands(const Problem& problem, const Tuning& tuning, const Target& target, Plan& plan) {
  const int movers = target.clusters * kClusterCtas * kMoverWarps;
  const int sources = int(std::bit_ceil(unsigned(plan.ranks)));
  plan.pieces = ceil_div(plan.lines, kWarpLines * kPieceCells / sources);
  const int lag =
      plan.kind == Kind::kAllGather ? 2 * movers : std::max(movers / 4 + 1, plan.pieces / 8);
  plan.lag = std::min(plan.pieces, tuning.gather_lag > 0 ? tuning.gather_lag : lag);
  // Consumers help, unless they wait for a sequel's rows.
  plan_spans(movers * (problem.epilogue.sequel.parts() > 0 ? 1 : 4), plan);
  plan.errands = plan.pieces * (1 + plan.spreads) + plan.spans;
  plan.needs_help = plan.errands > movers;
}

}  // namespace

bool can_take(const Problem& problem) {
  return problem.kind <= Kind::kAllReduce && problem.x.bytes() == 2 && !problem.widens() &&
         !problem.hidden && !problem.guest.exists() && !problem.portion.exists() &&
         problem.inputs() == 1 && has_steps(problem) && problem.gemm_rows() <= kMostRows &&
         exchanged_columns(problem) <= kMostColumns && fits(problem, false);
}

// The other kernel does better where tiles need several waves, which it fills evenly. But it has no
// sequel, which gains more.
bool takes(const Problem& problem, const Tuning& tuning) {
  constexpr int kWaveStrips = 132 * kMaxTileStrips;
  if (!can_take(problem)) return false;
  if (tuning.lines != 0) return tuning.lines > 0;
  const int64_t blocks = ceil_div<int64_t>(problem.gemm_rows(), kBlockRows);
  return hop_allowance(tuning) > 0 && (problem.epilogue.sequel.parts() > 0 || blocks == 1 ||
                                       blocks * all_strips(problem) <= kWaveStrips);
}

bool takes_one_hop(const Problem& problem, const Tuning& tuning) {
  if (!problem.all_reduces() || !fits(problem, true)) return false;
  const int64_t extra = slot_lines(problem, true) - slot_lines(problem, false);
  return tuning.hops > 0 ? tuning.hops == 1 : extra * kLineBytes * (problem.ranks - 1) <= kHopBytes;
}

Plan make_plan(const Problem& problem, const Tuning& tuning, const Target& target) {
  const Epilogue& epilogue = problem.epilogue;
  Plan plan{.kind = problem.kind, .ranks = problem.ranks, .by_ranks = Divisor::of(problem.ranks)};
  plan.one_hop = takes_one_hop(problem, tuning);
  plan.owned_rows = Divisor::of(int(owned_rows(problem, plan.one_hop)));
  plan.segment = Divisor::of(plan.owned_rows.value / int(problem.outer));
  plan.rows = int(problem.output_rows());
  plan.columns = int(exchanged_columns(problem));
  plan.strips = ceil_div(plan.columns, kStripColumns);
  plan.spreads = !problem.scatters() && !plan.one_hop;
  plan.lines = plan.strips * plan.owned_rows.value;
  plan.slot_lines = int(slot_lines(problem, plan.one_hop));
  plan.early_norm = epilogue.early_norm;
  plan.norm = epilogue.norm;
  // Without its factor, a row could leave the range of float16.
  plan.folds = epilogue.sequel.folds && !epilogue.early_norm.exists() &&
               problem.out.dtype == DType::kBFloat16;
  plan_errands(problem, tuning, target, plan);
  plan_matmuls(problem, tuning, target, plan);
  plan.signature = hash_call(problem, {kLineBytes, plan.one_hop, plan.lag});
  return plan;
}

}  // namespace jax_overlap::serving
