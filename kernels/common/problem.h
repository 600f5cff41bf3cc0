// One collective matmul, as a rank sees it. jax_overlap/_engines/problem.py is its twin.
#pragma once

#include <array>

#include "kernels/common/scaling.h"

namespace jax_overlap {

inline constexpr int kMaxRanks = 8;
inline constexpr int kMaxParts = 4;

enum class Collective : int { kAllGather, kReduceScatter, kAllReduce };

constexpr std::array<std::string_view, 3> names_of(Collective) {
  return {"all_gather", "reduce_scatter", "all_reduce"};
}

// One size for each part. Unused entries are zero.
using PartSizes = std::array<std::int64_t, kMaxParts>;

// The struct, its decoding, its hash and the plan cache's key all come from this list.
#define JO_PROBLEM_FIELDS(FIELD)                                                      \
  FIELD(Collective, collective)                                                       \
  FIELD(Format, x)       /* And the gathered x. */                                    \
  FIELD(Format, w)       /* Of [k, n]: a column-major weight is stored [n, k]. */     \
  FIELD(Format, bias)    /* If `biased`, there is one [n] for each output. */         \
  FIELD(Format, partial) /* A reduction's partial products, as they travel. */        \
  FIELD(Format, out)                                                                  \
  FIELD(Scaling, x_scaling)                                                           \
  FIELD(Scaling, w_scaling)                                                           \
  FIELD(bool, promotes) /* FP8 products are added in float32 after every 128 of K. */ \
  FIELD(bool, biased)                                                                 \
  FIELD(bool, tf32)           /* float32 operands may be multiplied as TF32. */       \
  FIELD(bool, hidden)         /* The ranks split K of a gather, or N of a scatter. */ \
  FIELD(bool, drops_gathered) /* Nothing reads the gathered x after the call. */      \
  FIELD(int, ranks)                                                                   \
  FIELD(std::int64_t, outer)                                                          \
  FIELD(std::int64_t, rows)                                                           \
  FIELD(int, parts)                                                                   \
  FIELD(PartSizes, n)                                                                 \
  FIELD(PartSizes, k)

//   all-gather      x [outer, rows, k[0]]           -> out_i [outer, ranks * rows, n[i]],
//                                                      gathered [outer, ranks * rows, k[0]]
//   reduce-scatter  x_i [outer, ranks * rows, k[i]] -> out [outer, rows, n[0]], summed over parts
//   all-reduce      x_i [1, rows, k[i]]             -> out [1, rows, n[0]], summed over parts
//
// With `hidden`, outer is 1, and k and n are still those of the whole matmul:
//
//   all-gather      x [1, rows, k[0] / ranks] -> out_i [1, rows, n[i]], gathered [1, rows, k[0]]
//   reduce-scatter  x_i [1, rows, k[i]]       -> out [1, rows, n[0] / ranks]
//
// Each part has a weight. The methods are all that a collective implies about sizes.
struct Problem {
  JO_PROBLEM_FIELDS(JO_DECLARE_FIELD)

  template <typename Visit>
  static constexpr void for_each_field(auto& self, Visit visit){JO_PROBLEM_FIELDS(JO_VISIT_FIELD)}

  JO_ORDERED(Problem)

      JO_HOST_DEVICE constexpr bool gathers() const {
    return collective == Collective::kAllGather;
  }
  JO_HOST_DEVICE constexpr bool scatters() const {
    return collective == Collective::kReduceScatter;
  }
  JO_HOST_DEVICE constexpr bool all_reduces() const { return collective == Collective::kAllReduce; }
  JO_HOST_DEVICE constexpr bool transposed() const { return w.layout == Layout::kColumnMajor; }

  // A gather's parts share their input, and a reduction's their output.
  JO_HOST_DEVICE constexpr int inputs() const { return gathers() ? 1 : parts; }
  JO_HOST_DEVICE constexpr int outputs() const { return gathers() ? parts : 1; }
  JO_HOST_DEVICE constexpr std::int64_t k_of(int part) const { return k[gathers() ? 0 : part]; }
  JO_HOST_DEVICE constexpr std::int64_t n_of(int part) const { return n[gathers() ? part : 0]; }

  // The rows that the rank multiplies, that it is given, and that it returns.
  JO_HOST_DEVICE constexpr std::int64_t gemm_rows() const {
    return outer * rows * (all_reduces() || hidden ? 1 : ranks);
  }
  JO_HOST_DEVICE constexpr std::int64_t input_rows() const {
    return gathers() ? outer * rows : gemm_rows();
  }
  JO_HOST_DEVICE constexpr std::int64_t output_rows() const {
    return scatters() ? outer * rows : gemm_rows();
  }

  // The columns of an x that it is given, and of an output that it returns.
  JO_HOST_DEVICE constexpr std::int64_t input_columns(int input) const {
    return k[input] / (hidden && gathers() ? ranks : 1);
  }
  JO_HOST_DEVICE constexpr std::int64_t output_columns(int output) const {
    return n[output] / (hidden && scatters() ? ranks : 1);
  }

  // Narrower operands give partial products and results in float32.
  JO_HOST_DEVICE constexpr bool widens() const { return out.bytes() == 4 && x.bytes() < 4; }

  // How many scales each operand has, and a gather stages and returns. See scaling.h.
  JO_HOST_DEVICE constexpr std::int64_t scale_columns() const {
    return x_scaling == Scaling::kBlock ? scale_blocks(k[0]) : x_scaling != Scaling::kNone;
  }
  JO_HOST_DEVICE constexpr std::int64_t x_scales() const {
    return x_scaling == Scaling::kTensor ? 1 : scale_columns() * input_rows();
  }
  JO_HOST_DEVICE constexpr std::int64_t w_scales(int part) const {
    if (w_scaling == Scaling::kBlock) return scale_blocks(k_of(part)) * scale_blocks(n_of(part));
    return w_scaling == Scaling::kRow ? n_of(part) : w_scaling == Scaling::kTensor;
  }
  JO_HOST_DEVICE constexpr std::int64_t staged_scales() const {
    return gathers() ? scale_columns() * input_rows() : 0;
  }

  // A gather stages its shard, and after it the scales.
  JO_HOST_DEVICE constexpr u64 shard_bytes() const {
    return input_rows() * input_columns(0) * x.bytes();
  }
  JO_HOST_DEVICE constexpr u64 staged_bytes() const {
    return shard_bytes() + staged_scales() * sizeof(float);
  }

  // A whole row of what the ranks exchange: the gathered x, or a partial product.
  JO_HOST_DEVICE constexpr u64 exchanged_row_bytes() const {
    return gathers() ? k[0] * x.bytes() : n[0] * partial.bytes();
  }

  // Gives every array this dtype. All but the weight become row-major.
  constexpr void set_formats(DType dtype, Layout weight = Layout::kRowMajor) {
    x = bias = partial = out = {dtype, Layout::kRowMajor};
    w = {dtype, weight};
  }
};

}  // namespace jax_overlap
