// What every architecture's fused kernel takes as its argument.
#pragma once

#include "kernels/common/launch.h"
#include "kernels/fused/plan.h"
#include "kernels/protocol/group.h"

namespace jax_overlap {

struct Job {
  Plan plan;
  Operands operands;
  Instruments instruments;
  Group* group;
  Realignment realignment;
};

// How the tensor cores' sums become a tile's.
enum class Arithmetic { k16Bit, kFp8, kPromotedFp8 };

// What a kernel is compiled for. A bias has the dtype `kNarrow`, and so have the partial products
// and the outputs unless the plan is `wide`. So have the operands, unless they are FP8.
template <DType kNarrow, Layout kWeight, Arithmetic kArithmetic>
struct Formats {
  static constexpr DType kOut = kNarrow;
  static constexpr bool kTransposed = kWeight == Layout::kColumnMajor;
  static constexpr bool kFp8 = kArithmetic != Arithmetic::k16Bit;
  static constexpr bool kPromotes = kArithmetic == Arithmetic::kPromotedFp8;
  // Vectors that a mover's lane has in flight. A second set of sums leaves it fewer registers.
  static constexpr int kBatch = kPromotes ? 8 : 16;
};

}  // namespace jax_overlap
