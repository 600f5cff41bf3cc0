// The launches of a call with a Portion. Each reads and writes its rows where they lie.
#pragma once

#include <algorithm>
#include <cstdlib>

#include "kernels/common/launch.h"

namespace jax_overlap {

constexpr std::int64_t count_portions(const Problem& whole) {
  const Problem part = whole.in_portion();
  return ceil_div(whole.outer, part.outer) * ceil_div(whole.rows, part.rows);
}

// All portions have one size, so a last one overlaps the one before it.
inline Launch portion_at(const Launch& call, std::int64_t index) {
  const Problem& whole = call.problem;
  if (!whole.portion.exists()) return call;
  Launch launch = call;
  const Problem& part = launch.problem = whole.in_portion();
  const auto [run, turn] = std::div(index, ceil_div(whole.rows, part.rows));
  const std::int64_t outer = std::min(run * part.outer, whole.outer - part.outer);
  const std::int64_t row = std::min(turn * part.rows, whole.rows - part.rows);
  const std::int64_t batch_rows = whole.gemm_rows() / whole.outer;
  Operands& operands = launch.operands;
  for (int i = 0; i < whole.inputs(); ++i) {
    operands.x[i] = static_cast<const std::byte*>(operands.x[i]) +
                    (outer * batch_rows + row) * whole.k[i] * whole.x.bytes();
  }
  operands.x_gap = batch_rows > whole.rows ? int(whole.rows - part.rows) : 0;
  operands.out[0] = static_cast<std::byte*>(operands.out[0]) +
                    (outer * whole.rows + row) * whole.output_columns(0) * whole.out.bytes();
  if (index > 0) launch.realignment.inputs = 0;
  if (index + 1 < count_portions(whole)) launch.realignment.results = 0;
  return launch;
}

}  // namespace jax_overlap
