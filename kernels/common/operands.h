// Where a call's arrays are.
#pragma once

#include "kernels/common/problem.h"

namespace jax_overlap {

// What becomes of an output's float32 sums before they are rounded. epilogue.cuh applies it.
struct Epilogue {
  const void* bias;  // Or null.
};

// Device pointers. Kernels take them aligned to kVectorBytes, but for the scales.
struct Operands {
  const void* x[kMaxParts];
  const void* w[kMaxParts];
  Epilogue epilogue[kMaxParts];  // One for each output.
  void* out[kMaxParts];
  void* gathered;
  const float* x_scale;
  const float* w_scale[kMaxParts];
  float* gathered_scale;
  const int* position;  // The caller's row-major index in the mesh.
};

// These call visit(pointer, bytes) for each array, in the order of a custom call's buffers. There
// the scales follow the other inputs, and the other results.
template <typename Visit>
constexpr void for_each_input(const Problem& problem, auto& operands, Visit visit) {
  for (int i = 0; i < problem.inputs(); ++i) {
    visit(operands.x[i], u64(problem.input_rows()) * problem.input_columns(i) * problem.x.bytes());
  }
  for (int i = 0; i < problem.parts; ++i) {
    visit(operands.w[i], u64(problem.k_of(i)) * problem.n_of(i) * problem.w.bytes());
  }
  for (int i = 0; problem.biased && i < problem.outputs(); ++i) {
    visit(operands.epilogue[i].bias, u64(problem.output_columns(i)) * problem.bias.bytes());
  }
}

template <typename Visit>
constexpr void for_each_result(const Problem& problem, auto& operands, Visit visit) {
  const u64 rows = problem.output_rows();
  for (int i = 0; i < problem.outputs(); ++i) {
    visit(operands.out[i], rows * problem.output_columns(i) * problem.out.bytes());
  }
  if (problem.gathers()) visit(operands.gathered, rows * problem.k[0] * problem.x.bytes());
}

template <typename Visit>
constexpr void for_each_input_scale(const Problem& problem, auto& operands, Visit visit) {
  if (problem.x_scales() != 0) visit(operands.x_scale, problem.x_scales() * sizeof(float));
  for (int i = 0; i < problem.parts && problem.w_scales(i) != 0; ++i) {
    visit(operands.w_scale[i], problem.w_scales(i) * sizeof(float));
  }
}

template <typename Visit>
constexpr void for_each_result_scale(const Problem& problem, auto& operands, Visit visit) {
  const u64 bytes = problem.ranks * problem.staged_scales() * sizeof(float);
  if (bytes != 0) visit(operands.gathered_scale, bytes);
}

// A visitor that points each array at what `source` returns for its bytes.
constexpr auto placed_by(auto& source) {
  return [&source]<typename T>(T*& array, u64 bytes) {
    array = static_cast<T*>(static_cast<void*>(source(bytes)));
  };
}

// Gives each array the address that `input` or `result` returns for its bytes.
template <typename Input, typename Result>
constexpr Operands lay_out(const Problem& problem, Input input, Result result) {
  Operands operands{};
  for_each_input(problem, operands, placed_by(input));
  for_each_input_scale(problem, operands, placed_by(input));
  for_each_result(problem, operands, placed_by(result));
  for_each_result_scale(problem, operands, placed_by(result));
  return operands;
}

// XLA passes a slice of a larger buffer in place, at any offset. Operands then points at an aligned
// stand-in, which the engine fills before it reads an input, and empties after it wrote a result.
struct Realignment {
  struct Copy {
    std::byte* to;
    const std::byte* from;
    u64 bytes;
  };

  int inputs, results;
  Copy input[3 * kMaxParts], result[kMaxParts + 1];
};

}  // namespace jax_overlap
