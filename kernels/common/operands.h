// Where a call's arrays are.
#pragma once

#include "kernels/common/problem.h"

namespace jax_overlap {

// Device pointers, by the names that jax_overlap/_engines/problem.py gives the arrays.
struct Operands {
  const void* x[kMaxParts];
  const void* w[kMaxParts];
  EpilogueOperands epilogue[kMaxParts];
  const void *early_norm_scale, *residual, *norm_scale;
  const void* sequel[kMaxSequels];
  const void* preactivation[2];  // Stacks that the call adds to are also among its outputs.
  const void* guest[2];
  const float* x_scale;
  const float* w_scale[kMaxParts];
  const int *rows, *sizes;
  const float* gates;
  const int* slot;      // Of the stacks. It is clamped, as XLA clamps a slice.
  const int* position;  // The caller's row-major index in the mesh.
  int x_gap;            // A portion of a reduce-scatter: the rows of x between two owners' rows.

  void* out[kMaxParts];
  void* gate_sums;
  void* normed;
  void* sequel_out[kMaxSequels];
  void* gathered;
  void* guest_out;
  float* gathered_scale;
  std::byte* scratch;  // As many bytes as the engine asks for. It may hold anything.
};

inline constexpr int kMostResults = kMaxParts + 2;

// These two call visit(pointer, bytes) for each array that must be aligned to kVectorBytes.
template <typename Visit>
constexpr void for_each_input(const Problem& problem, auto& operands, Visit visit) {
  for (int i = 0; i < problem.inputs(); ++i) {
    visit(operands.x[i], u64(problem.input_rows()) * problem.input_columns(i) * problem.x.bytes());
  }
  for (int i = 0; i < problem.parts; ++i) {
    visit(operands.w[i], u64(problem.weight_rows(i)) * problem.n_of(i) * problem.w.bytes());
  }
  for_each_operand(problem.epilogue, problem.out.dtype, [&](auto member, u64 bytes) {
    for (int i = 0; i < problem.products(); ++i) {
      visit(operands.epilogue[i].*member, problem.product_columns(i) * bytes);
    }
  });
  const Epilogue& steps = problem.epilogue;
  const u64 row_bytes = problem.n[0] * problem.out.bytes();
  if (steps.early_norm.exists()) {
    visit(operands.early_norm_scale, problem.n[0] * steps.early_norm.scale_bytes());
  }
  if (steps.adds_residual) visit(operands.residual, problem.output_rows() * row_bytes);
  if (steps.norm.exists()) visit(operands.norm_scale, problem.n[0] * steps.norm.scale_bytes());
  for (int i = 0; i < steps.sequel.parts(); ++i) {
    visit(operands.sequel[i], steps.sequel.n[i] * row_bytes);
  }
  const bool reads = problem.epilogue.derives() || problem.slots > 0;
  for (int i = 0; i < reads * problem.preactivations(); ++i) {
    visit(operands.preactivation[i], problem.preactivation_bytes());
  }
  if (const Guest& guest = problem.guest; guest.exists()) {
    visit(operands.guest[0], u64(guest.depth) * guest.rows * problem.x.bytes());
    visit(operands.guest[1], u64(guest.depth) * guest.columns * problem.x.bytes());
  }
}

template <typename Visit>
constexpr void for_each_result(const Problem& problem, auto& operands, Visit visit) {
  const u64 rows = problem.output_rows(), gathered = problem.gathered_rows();
  for (int i = 0; i < problem.outputs(); ++i) {
    const u64 bytes = rows * problem.output_columns(i) * problem.out.bytes();
    visit(operands.out[i], problem.epilogue.keeps && i > 0 ? problem.preactivation_bytes() : bytes);
  }
  if (problem.epilogue.weighs)
    visit(operands.gate_sums, rows * problem.gate_sums() * sizeof(float));
  const u64 column_bytes = rows * problem.out.bytes();
  if (problem.epilogue.norm.exists()) visit(operands.normed, problem.n[0] * column_bytes);
  for (int i = 0; i < problem.epilogue.sequel.outputs(); ++i) {
    visit(operands.sequel_out[i], problem.epilogue.sequel.output_columns(i) * column_bytes);
  }
  if (gathered != 0) visit(operands.gathered, gathered * problem.k[0] * problem.x.bytes());
  if (const Guest& guest = problem.guest; guest.exists()) {
    visit(operands.guest_out, u64(guest.rows) * guest.columns * problem.x.bytes());
  }
}

// Gives each array the address that `input` or `result` returns for its bytes, in the order of a
// custom call's buffers.
template <typename Input, typename Result>
constexpr Operands lay_out(const Problem& problem, Input input, Result result) {
  const auto placed_by = [](auto& source) {
    return [&source]<typename T>(T*& array, u64 bytes) {
      if (bytes != 0) array = static_cast<T*>(static_cast<void*>(source(bytes)));
    };
  };
  const auto in = placed_by(input);
  Operands operands{};
  for_each_input(problem, operands, in);
  in(operands.gates, problem.epilogue.weighs * problem.rows * sizeof(float));
  in(operands.x_scale, problem.x_scales() * sizeof(float));
  for (int i = 0; i < problem.parts; ++i) {
    in(operands.w_scale[i], problem.w_scales(i) * sizeof(float));
  }
  in(operands.rows, is_routed(problem.kind) * problem.rows * sizeof(int));
  in(operands.sizes, problem.experts * sizeof(int));
  in(operands.gates, problem.is(Kind::kCombine) * problem.rows * sizeof(float));
  in(operands.slot, (problem.slots > 0) * sizeof(int));
  for_each_result(problem, operands, placed_by(result));
  const u64 scales = problem.ranks * problem.staged_scales();
  placed_by(result)(operands.gathered_scale, scales * sizeof(float));
  return operands;
}

// XLA passes a slice of a larger buffer in place, at any offset. Operands then points at an aligned
// copy, which the engine fills before it reads an input, and empties after it wrote a result.
struct Realignment {
  struct Copy {
    std::byte* to;
    const std::byte* from;
    u64 bytes;
  };

  int inputs, results;
  Copy input[3 * kMaxParts], result[kMostResults];
};

}  // namespace jax_overlap
