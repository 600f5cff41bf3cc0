// The sizes of tiles and clusters, and what else a fused kernel is compiled for.
#pragma once

#include "kernels/common/problem.h"

namespace jax_overlap {

// A tile is a block of rows by some strips of columns. The CTAs of a cluster take one tile each.
// Flags and the workspace count in these units, so all variants share them.
inline constexpr int kBlockRows = 128;
inline constexpr int kMaxTileStrips = 4;
inline constexpr int kStepBytes = 128;  // Of each row of x, per pipeline stage.
inline constexpr int kClusterCtas = 2;
inline constexpr int kMoverWarps = 2;  // Per CTA.

// How the tensor cores' sums become a tile's.
enum class Arithmetic { k16Bit, kFp8, kPromotedFp8 };

// Which steps of an epilogue it can apply: a bias alone, also the activation, or those and the
// gate. `kDeferred` takes any activation or its derivative, once the sums have been rounded.
// `kHosting` applies none, and also multiplies a guest. `kServing` is the serving kernel, which
// has one variant for each dtype.
enum class Finish { kPlain, kActivated, kGated, kDeferred, kHosting, kServing };

// One kernel serves the three collectives and the local matmul.
inline constexpr Kind kDense = Kind::kAllGather;

struct Variant {
  // Of a bias, and of the partial products and outputs unless the plan is `wide`. The operands have
  // it too, unless they are FP8.
  DType dtype;
  Kind kind;
  Layout weight;
  Arithmetic arithmetic;
  Finish finish;

  // Its tiles' widths are multiples of this many strips. A gate's strips come in pairs.
  constexpr int strip_unit() const {
    return is_grouped(kind) ? kMaxTileStrips : finish == Finish::kGated ? 2 : 1;
  }

  JO_ORDERED(Variant)
};

#ifndef __CUDACC__
constexpr Finish finish_for(const Problem& problem) {
  const Epilogue& epilogue = problem.epilogue;
  if (problem.guest.exists()) return Finish::kHosting;
  if (epilogue.is_plain()) return Finish::kPlain;
  if (problem.preactivations() > 0 || problem.transposed()) return Finish::kDeferred;
  return epilogue.gated ? Finish::kGated : Finish::kActivated;
}

constexpr Variant variant_for(const Problem& problem) {
  const Arithmetic fp8 = problem.promotes ? Arithmetic::kPromotedFp8 : Arithmetic::kFp8;
  const bool narrow = !is_fp8(problem.x.dtype);
  const bool half = (narrow ? problem.x : problem.out).dtype == DType::kFloat16;
  return {half ? DType::kFloat16 : DType::kBFloat16,
          is_grouped(problem.kind) ? problem.kind : kDense, problem.w.layout,
          narrow ? Arithmetic::k16Bit : fp8, finish_for(problem)};
}
#endif

// A variant, as device code reads it.
template <Variant kVariant>
struct ConfigOf {
  static constexpr Kind kKind = kVariant.kind;
  static constexpr DType kOut = kVariant.dtype;
  static constexpr bool kTransposed = kVariant.weight == Layout::kColumnMajor;
  static constexpr bool kFp8 = kVariant.arithmetic != Arithmetic::k16Bit;
  static constexpr bool kPromotes = kVariant.arithmetic == Arithmetic::kPromotedFp8;
  static constexpr bool kGated = kVariant.finish == Finish::kGated;
  static constexpr bool kActivates = kGated || kVariant.finish == Finish::kActivated;
  static constexpr bool kDefers = kVariant.finish == Finish::kDeferred;
  static constexpr bool kOnlyGathers = kActivates || kDefers;
  static constexpr bool kHosts = kVariant.finish == Finish::kHosting;
  static constexpr int kStripUnit = kVariant.strip_unit();
  // Vectors that a mover's lane has in flight. A second set of sums leaves it fewer registers.
  static constexpr int kBatch = kPromotes ? 8 : 16;
};

}  // namespace jax_overlap
