#include "kernels/fused/sm90/grouped/arguments.h"

namespace jax_overlap::sm90 {

cudaError_t make_arguments(const GroupedProblem& problem, const grouped::Job& job,
                           GroupedArguments& arguments) {
  static_assert(kStepDepth == kStripColumns, "a weight's box is square, whichever way it lies");
  if (!can_encode()) return cudaErrorInsufficientDriver;
  static_cast<grouped::Job&>(arguments) = job;
  arguments.box_rows = lesser(job.plan.rows, kBlockRows);
  const u64 rows = problem.rows, n = problem.n, k = problem.k;
  const bool local = is_local(problem.grouped), flipped = problem.transposed;
  const bool combines = problem.is(Grouped::kCombine);
  const void* out = combines ? job.operands.scratch + job.plan.products_at : job.operands.out;
  bool encoded =
      encode_windows(arguments.out, out, local ? problem.experts * k : rows, n, kBlockRows);
  if (combines || problem.is(Grouped::kRowsByTokens)) {
    encoded &=
        encode(arguments.x, job.operands.x, rows, k, local ? kStepDepth : arguments.box_rows, 1);
  }
  if (problem.is(Grouped::kTokensByRows)) {
    encoded &= encode(arguments.w, job.operands.w, rows, n, kStepDepth, 1);
  } else if (!local) {
    encoded &= encode(arguments.w, job.operands.w, flipped ? n : k, flipped ? k : n, kStepDepth,
                      problem.experts);
  }
  return encoded ? cudaSuccess : cudaErrorInvalidValue;
}

}  // namespace jax_overlap::sm90
