// The matmuls of one piece of a pipelined call.
#include <algorithm>

#include "ffi/cuda/runtime.h"
#include "ffi/engines/pipelined/run.h"

namespace jax_overlap::pipelined {

Run::Matmul Run::matmul_of(const Piece& piece, int part) const {
  const Operands& io = call_.operands;
  const bool gathers = problem_.gathers(), all = piece.owner == Piece::kEveryOwner;
  const bool by_columns = problem_.hidden && !gathers;
  const std::int64_t rows = all ? piece.most_rows : layout_.rows_of(piece);
  const u64 skipped = piece.first + (all ? 0 : layout_.first_row(piece.owner));
  const Format product = problem_.out;
  const std::int64_t k = problem_.k_of(part), n = problem_.output_columns(gathers ? part : 0);
  const auto [left, columns] = piece.columns_of(n, is_fp8(problem_.x.dtype));
  const u64 x_row = k * problem_.x.bytes(), out_row = n * product.bytes();

  Runs x{bytes_at(gathers ? io.gathered : io.x[part], skipped * x_row), layout_.batch_rows * x_row};
  if (by_columns) {
    x = {bytes_at(io.x[part], piece.first * x_row), 0};
  } else if (gathers && piece.owner == member_.rank) {
    x = shard_at(io.x[0]);
  }
  const void* whole = gathers ? io.out[part] : layout_.relays ? scratch() : own_workspace();
  Runs to{bytes_at(whole, skipped * out_row),
          (by_columns ? layout_.share : layout_.batch_rows) * out_row};
  if (!gathers && !all && layout_.relays) {
    to = slot(piece.step);
    to.start += piece.first * out_row;
  }
  const std::int64_t column_step = problem_.transposed() ? k : 1;
  const std::int64_t w_left = left + (by_columns && !all ? piece.owner * n : 0);
  const void* bias = gathers ? io.epilogue[part].bias : nullptr;
  return {Gemm{.x = problem_.x.dtype,
               .w = problem_.w,
               .out = product.dtype,
               .scaling = layout_.scaling,
               .promotes = problem_.promotes,
               .tf32 = problem_.tf32,
               .biased = bias != nullptr,
               .adds = !gathers && part > 0,
               .m = rows,
               .n = columns,
               .k = k,
               .w_columns = problem_.n_of(part),
               .out_columns = n,
               .batches = !all         ? problem_.outer
                          : by_columns ? problem_.ranks
                                       : 1,
               .x_step = std::int64_t(x.pitch / problem_.x.bytes()),
               .w_step = by_columns ? n * column_step : 0,
               .out_step = std::int64_t(to.pitch / product.bytes())},
          GemmOperands{x.start, bytes_at(io.w[part], w_left * column_step * problem_.w.bytes()),
                       bias != nullptr ? bytes_at(bias, left * product.bytes()) : nullptr,
                       to.start + left * product.bytes(), call_.operands.scratch}};
}

// `own` says that it reads the rank's own shard of a gather in place.
void Run::add_scales(Matmul& matmul, int part, bool own) const {
  using std::int64_t;
  const Operands& io = call_.operands;
  const Gemm& gemm = matmul.gemm;
  const bool pulled = problem_.gathers() && !own;
  const auto lines_into = [&](const void* array, const void* at) {
    return int((bytes_at(at) - bytes_at(array)) / gemm.k);
  };
  const int row = lines_into(pulled ? io.gathered : io.x[0], matmul.operands.x);
  const int column = lines_into(io.w[part], matmul.operands.w);
  const int rows = int(pulled ? problem_.gemm_rows() : problem_.input_rows());
  const Scaling of_x = pulled ? Scaling::kRow : problem_.x_scaling, of_w = problem_.w_scaling;
  const float *x = pulled ? io.gathered_scale : io.x_scale, *w = io.w_scale[part];
  if (x != nullptr) x += x_scale_index(of_x, rows, row, 0);
  if (w != nullptr) w += w_scale_index(of_w, int(gemm.w_columns), column, 0);
  auto* x_to = reinterpret_cast<float*>(bytes_at(call_.operands.scratch, layout_.x_scales_at));
  auto* w_to = reinterpret_cast<float*>(bytes_at(call_.operands.scratch, layout_.w_scales_at));
  matmul.operands.x_scale = x_to;
  matmul.operands.w_scale = w_to;

  if (gemm.scaling == Scaling::kBlock) {
    const int64_t depth = gemm.k / kScaleBlock;
    matmul.scales = {2,
                     {{{1, depth, gemm.m}, x, {0, rows, 1}, x_to, {0, gemm.m, 1}},
                      {{1, gemm.n / kScaleBlock, depth},
                       w,
                       {0, 1, gemm.w_columns / kScaleBlock},
                       w_to,
                       {0, padded_blocks(gemm.k), 1}}}};
    return;
  }
  const bool lines = gemm.scaling == Scaling::kRow;
  matmul.scales = {
      2,
      {{{1, 1, lines ? gemm.m : 1}, x, {0, 0, of_x == Scaling::kRow}, x_to, {0, 0, 1}},
       {{1, 1, lines ? gemm.n : 1}, w, {0, 0, of_w == Scaling::kRow}, w_to, {0, 0, 1}}}};
}

// A gather has one matmul per weight. A reduction adds up its parts' products. cuBLAS gives all
// batches the same scales, so those that differ in theirs go one by one.
std::vector<Run::Matmul> Run::matmuls_of(const Piece& piece) const {
  std::vector<Matmul> matmuls;
  for (int part = 0; part < problem_.parts; ++part) {
    Matmul next = matmul_of(piece, part);
    Gemm& gemm = next.gemm;
    if (gemm.m == 0 || gemm.n == 0) continue;
    const std::int64_t count = gemm.scaling >= Scaling::kRow ? std::exchange(gemm.batches, 1) : 1;
    for (std::int64_t i = 0; i < count; ++i) {
      if (gemm.scaling != Scaling::kNone) add_scales(next, part, piece.owner == member_.rank);
      matmuls.push_back(next);
      GemmOperands& operands = next.operands;
      operands.x = bytes_at(operands.x, gemm.x_step);
      operands.w = bytes_at(operands.w, gemm.w_step);
      operands.out = bytes_at(operands.out, gemm.out_step * element_bytes(gemm.out));
    }
  }
  return matmuls;
}

void Run::prepare() {
  const auto load = [&](const Piece& piece) {
    for (const Matmul& matmul : matmuls_of(piece)) blas_.prepare(matmul.gemm, matmul.operands, in_);
  };
  std::ranges::for_each(own_, load);
  std::ranges::for_each(others_, load);
}

void Run::multiply(const Piece& piece) {
  hold_back(call_.instruments.delayed_tile == piece.step, main_);
  for (const Matmul& matmul : matmuls_of(piece)) {
    copy_scales(matmul.scales);
    blas_.enqueue(matmul.gemm, matmul.operands, main_);
  }
}

}  // namespace jax_overlap::pipelined
