#include "kernels/fused/sm90/serving/arguments.h"

#include <algorithm>

namespace jax_overlap::sm90 {
namespace {

struct Factors {
  const void* x;
  int rows;
  u64 k;
  const void* const* w;
  PartSizes n;
};

bool describe(const serving::Matmul& matmul, const Factors& it, MatmulMaps& maps, RingForm& ring) {
  const int box_rows = std::min(matmul.block_rows, it.rows);
  const int strips_bytes = matmul.tile_strips * kStageStripBytes;
  ring.rows_bytes = ceil_div(box_rows, kSwizzleRows) * kSwizzleRows * kStepBytes;
  ring.stage_bytes = ring.rows_bytes + strips_bytes;
  ring.stages = std::min(kMostServingStages, kRingBytes / ring.stage_bytes);
  ring.loaded_bytes = box_rows * kStepBytes + strips_bytes;
  ring.last_row = (it.rows - 1) / matmul.block_rows * matmul.block_rows;
  bool encoded = encode(maps.x, it.x, it.rows, it.k, box_rows);
  for (int i = 0; i < matmul.parts; ++i) {
    encoded &= matmul.transposed ? encode(maps.w[i], it.w[i], it.n[i], it.k, kStripColumns)
                                 : encode(maps.w[i], it.w[i], it.k, it.n[i], kStepDepth);
  }
  return encoded;
}

}  // namespace

ServingArguments make_arguments(const Problem& problem, const JobOf<serving::Plan>& job) {
  const Operands& operands = job.operands;
  ServingArguments arguments{{job, serving::arrays_of(problem, operands)}};
  const int rows = int(problem.gemm_rows());
  const auto add = [&](int which, const Factors& factors) {
    return describe(job.plan.matmuls[which], factors, arguments.maps[which],
                    arguments.rings[which]);
  };
  const bool gathers = problem.gathers();
  arguments.encoded = add(gathers, {gathers ? operands.gathered : operands.x[0], rows,
                                    u64(problem.k[0]), operands.w, problem.n});
  if (const Sequel& sequel = problem.epilogue.sequel; sequel.parts() > 0) {
    arguments.encoded &=
        add(1, {operands.normed, rows, u64(problem.n[0]), operands.sequel, sequel.n});
  }
  return arguments;
}

}  // namespace jax_overlap::sm90
