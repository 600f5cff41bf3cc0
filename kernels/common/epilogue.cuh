// Applies an Epilogue. Every kernel that turns float32 sums into an output goes through here.
#pragma once

#include "kernels/common/elements.cuh"
#include "kernels/common/epilogue.h"

namespace jax_overlap {

JO_DEVICE bool has_work(const EpilogueOperands& epilogue) { return epilogue.bias != nullptr; }

// What an epilogue needs for the output columns of one `Unit`, a u32 or a uint4. A kernel loads it
// early, so that the load hides behind other work, and applies it last.
template <DType kBias, typename Unit>
struct ColumnTerms {
  static constexpr int kColumns = sizeof(Unit) / element_bytes(kBias);

  Unit bias;

  // `column` is a multiple of kColumns. Not __ldg: this kernel may have realigned the array.
  JO_DEVICE static ColumnTerms load(const EpilogueOperands& epilogue, int column) {
    return {static_cast<const Unit*>(epilogue.bias)[column / kColumns]};
  }

  JO_DEVICE ColumnTerms of_lane(int lane) const { return {__shfl_sync(0xffffffff, bias, lane)}; }

  JO_DEVICE void apply(float* sums) const {
    if constexpr (sizeof(Unit) == sizeof(u32)) {
      Word<kBias>::add(sums, bias);
    } else {
      Vector<kBias>::add(*reinterpret_cast<float (*)[kColumns]>(sums), bias);
    }
  }
};

// A vector of a reduction's output. It adds in order, so the bits depend on neither timing nor the
// rank that adds.
template <DType kPartial, DType kOut>
class VectorSum {
 public:
  static_assert(element_bytes(kPartial) == element_bytes(kOut), "a vector of each has one width");

  JO_DEVICE VectorSum(const EpilogueOperands& epilogue, int column)
      : applies_(has_work(epilogue)), terms_(applies_ ? Terms::load(epilogue, column) : Terms{}) {}

  template <int kCount>
  JO_DEVICE uint4 of(const uint4 (&partials)[kCount]) const {
    float sums[Vector<kOut>::kElements] = {};
#pragma unroll
    for (const uint4& partial : partials) Vector<kPartial>::add(sums, partial);
    if (applies_) terms_.apply(sums);
    return Vector<kOut>::pack(sums);
  }

 private:
  using Terms = ColumnTerms<kOut, uint4>;

  const bool applies_;
  const Terms terms_;
};

}  // namespace jax_overlap
