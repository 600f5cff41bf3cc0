#include "kernels/fused/sm90/dense/arguments.h"

#include <algorithm>

namespace jax_overlap::sm90 {
namespace {

Corner corner_of(const Problem& problem, const Plan& plan) {
  const u32 depth = plan.prefetched_steps * kStepDepth, columns = plan.columns[0];
  const u64 range = u64(plan.steps) * kStepBytes;
  if (problem.transposed()) {
    return {int(depth > 0 ? columns : 0), depth * kOperandBytes,
            u32(problem.k[0] * problem.w.bytes()), range};
  }
  return {int(depth), columns * kOperandBytes, u32(problem.n[0] * kOperandBytes),
          range * problem.n[0]};
}

// A stack's other slots would be lost if it were not updated in place.
bool stacks_are_in_place(const Problem& problem, const Operands& operands) {
  const int stacks = problem.slots > 0 && problem.epilogue.keeps ? problem.parts : 0;
  return std::equal(operands.preactivation, operands.preactivation + stacks, operands.out + 1);
}

}  // namespace

TrainingArguments make_arguments(const Problem& problem, const Job& job) {
  TrainingArguments arguments{{{}, job}};
  const Plan& plan = job.plan;
  const Operands& operands = job.operands;
  const int box_rows = arguments.box_rows = std::min(plan.total_rows, kBlockRows);
  arguments.last_box_row = plan.total_rows - box_rows;
  arguments.rows_bytes = ceil_div(box_rows, kSwizzleRows) * kSwizzleRows * kStepBytes;
  const int widest = std::max(plan.tile_strips, plan.guest.tile_strips);
  arguments.stage_bytes = arguments.rows_bytes + widest * kStageStripBytes;
  arguments.stages = std::min(kMaxStages, kRingBytes / arguments.stage_bytes);

  arguments.corner = corner_of(problem, plan);

  const bool gather = problem.gathers();
  const auto depth = [&](u64 k) { return k * problem.x.bytes() / kOperandBytes; };
  bool& encoded = arguments.encoded = stacks_are_in_place(problem, operands);
  if (gather) {
    encoded &=
        encode(arguments.x[0], operands.gathered, plan.total_rows, depth(problem.k[0]), box_rows);
    encoded &= encode(arguments.x[1], operands.x[0], plan.owned_rows,
                      depth(problem.input_columns(0)), box_rows);
  }
  for (int i = 0; i < problem.parts; ++i) {
    const u64 n = problem.n_of(i), k = depth(problem.k_of(i));
    encoded &= problem.transposed() ? encode(arguments.w[i], operands.w[i], n, k, kStripColumns)
                                    : encode(arguments.w[i], operands.w[i], k, n, kStepDepth);
    if (!gather && i < problem.inputs()) {
      const int rows = plan.total_rows + (plan.ranks - 1) * operands.x_gap;
      encoded &= encode(arguments.x[i], operands.x[i], rows, k, box_rows);
    }
  }
  if (const Guest& guest = problem.guest; guest.exists()) {
    encoded &= encode(arguments.guest[0], operands.guest[0], guest.depth, guest.rows, kStepDepth);
    encoded &=
        encode(arguments.guest[1], operands.guest[1], guest.depth, guest.columns, kStepDepth);
    encoded &=
        encode(arguments.guest_out, operands.guest_out, guest.rows, guest.columns, kBlockRows);
  }
  if (finish_for(problem) == Finish::kDeferred) {
    arguments.hidden = hidden_arrays_of(problem, operands, plan.steps);
    return arguments;
  }
  for (int i = 0; problem.shares_x() && i < problem.outputs(); ++i) {
    const u64 columns = problem.output_columns(i) << plan.wide;
    encoded &= encode(arguments.out[i], operands.out[i], plan.total_rows, columns, kBlockRows);
  }
  return arguments;
}

}  // namespace jax_overlap::sm90
