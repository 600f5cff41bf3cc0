// The steps between a matmul's float32 sums and its output. epilogue.cuh has their arithmetic, and
// jax_overlap/_engines/epilogue.py their plain expressions.
#pragma once

#include "kernels/common/dtype.h"

namespace jax_overlap {

// The steps that a call has. They apply in this order.
#define JO_EPILOGUE_FIELDS(FIELD) FIELD(bool, biased)

struct Epilogue {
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
