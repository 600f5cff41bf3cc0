// The steps between a matmul's float32 sums and its output. epilogue.cuh has their arithmetic, and
// jax_overlap/_engines/epilogue.py their plain expressions.
#pragma once

#include "kernels/common/dtype.h"

namespace jax_overlap {

inline constexpr int kMaxParts = 4;

// One size for each part. Unused entries are zero.
using PartSizes = std::array<std::int64_t, kMaxParts>;

enum class Activation : int { kNone, kSilu, kGelu, kGeluExact, kRelu, kRelu2 };

constexpr std::array<std::string_view, 6> names_of(Activation) {
  return {"none", "silu", "gelu", "gelu_exact", "relu", "relu2"};
}

// Where the two inputs of a gated activation lie: in two arrays, or in the halves of one's columns.
enum class Gating : int { kNone, kApart, kJoined };

constexpr std::array<std::string_view, 3> names_of(Gating) { return {"none", "apart", "joined"}; }

// An RMSNorm over each row. Its scale has the output's dtype, or float32 if it is wide.
enum class NormScale : int { kNone, kNarrow, kWide };

constexpr std::array<std::string_view, 3> names_of(NormScale) { return {"none", "narrow", "wide"}; }

#define JO_NORM_FIELDS(FIELD)                               \
  FIELD(NormScale, scale)                                   \
  FIELD(bool, offset) /* It multiplies by 1 + the scale. */ \
  FIELD(int, epsilon) /* The bits of a float32. */

struct Norm {
  JO_HOST_DEVICE constexpr bool exists() const { return scale != NormScale::kNone; }
  JO_HOST_DEVICE constexpr int scale_bytes() const { return 2 * int(scale); }
  JO_FIELDS(Norm, JO_NORM_FIELDS)
};

// The matmuls that read an all-reduce's normed result, in the same launch. Their outputs follow it.
inline constexpr int kMaxSequels = 3;

#define JO_SEQUEL_FIELDS(FIELD) \
  FIELD(PartSizes, n)           \
  FIELD(bool, transposed)       \
  FIELD(Activation, activation) \
  FIELD(bool, gated)            \
  FIELD(bool, folds) /* Nothing else reads the normed result, so it may lack its rows' factors. */

struct Sequel {
  JO_HOST_DEVICE constexpr int parts() const {
    int count = 0;
    while (count < kMaxParts && n[count] != 0) ++count;
    return count;
  }
  JO_HOST_DEVICE constexpr int outputs() const { return gated ? 1 : parts(); }
  JO_HOST_DEVICE constexpr std::int64_t output_columns(int output) const {
    return gated ? (n[0] + n[1]) / 2 : n[output];
  }
  JO_FIELDS(Sequel, JO_SEQUEL_FIELDS)
};

// The steps that a call has. They apply in this order.
//
// With `gated`, the products' columns are two halves, and the one output is the activated first
// half times the second. With `keeps`, the activation's inputs follow as further outputs.
//
// With `derivative`, the one product is the gradient of that activation's value. The outputs are
// the gradients of its inputs, which the call reads, and with `restores` then the value itself. A
// dispatch also `weighs` each row of both by the router's gate, and returns the gates' gradients as
// float32 sums over each strip.
//
// The last four follow a reduction: a norm of the sum, the residual, a norm whose result is a
// second output, and the sequel.
#define JO_EPILOGUE_FIELDS(FIELD) \
  FIELD(bool, biased)             \
  FIELD(Activation, activation)   \
  FIELD(bool, gated)              \
  FIELD(bool, keeps)              \
  FIELD(Activation, derivative)   \
  FIELD(Gating, gating)           \
  FIELD(bool, restores)           \
  FIELD(bool, weighs)             \
  FIELD(Norm, early_norm)         \
  FIELD(bool, adds_residual)      \
  FIELD(Norm, norm)               \
  FIELD(Sequel, sequel)

struct Epilogue {
  JO_HOST_DEVICE constexpr bool derives() const { return derivative != Activation::kNone; }
  // Whether it has steps that only the serving kernel can apply.
  JO_HOST_DEVICE constexpr bool follows_sum() const {
    return early_norm.exists() || adds_residual || norm.exists() || sequel.parts() > 0;
  }
#ifndef __CUDACC__
  // Whether it has no step but a bias, which every dense kernel can add.
  constexpr bool is_plain() const { return *this == Epilogue{.biased = biased}; }
#endif
  JO_FIELDS(Epilogue, JO_EPILOGUE_FIELDS)
};

// What the steps read for one product. Each is null if its step is absent.
struct EpilogueOperands {
  const void* bias;
};

// Calls visit(member, bytes for each column of a product) for the operands that the steps have.
template <typename Visit>
constexpr void for_each_operand(const Epilogue& epilogue, DType out, Visit visit) {
  if (epilogue.biased) visit(&EpilogueOperands::bias, element_bytes(out));
}

}  // namespace jax_overlap
