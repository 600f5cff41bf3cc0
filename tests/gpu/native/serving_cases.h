// Calls of the serving kernel with all their data and results, drawn on the host.
#pragma once

#include "tests/gpu/native/cases.h"

namespace jax_overlap::cases {

struct Expected {
  Values values;  // None where the call promises none.
  std::int64_t columns;
  bool exact;
};

struct ServingRank {
  std::vector<Bytes> inputs;
  std::vector<Expected> results;
};

// Where one rank's arrays are.
struct ServingArrays {
  Operands operands;
  std::vector<std::pair<void*, u64>> results;
};

struct ServingCase {
  Problem problem;
  Tuning tuning;
  std::vector<ServingRank> ranks;

  // `upload` takes an input's host address and bytes, and `allocate` a result's bytes.
  ServingArrays place(int rank, auto upload, auto allocate) const {
    ServingArrays arrays;
    const Bytes* next = ranks[rank].inputs.data();
    arrays.operands = lay_out(
        problem, [&](u64 bytes) { return upload(next++->data(), bytes); },
        [&](u64 bytes) { return arrays.results.emplace_back(allocate(bytes), bytes).first; });
    return arrays;
  }

  // Empty if the rank's result `index` is right.
  std::string complaint(int rank, int index, const Bytes& found) const;
  std::string describe() const;
};

// Any collective, steps and tuning. Residuals and scales differ between ranks. What no norm or
// smooth activation has touched is exact. `scale` is about the most rows and columns.
ServingCase draw_serving(Dice& dice, int ranks, int scale);

}  // namespace jax_overlap::cases
