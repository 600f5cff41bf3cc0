// Calls with all their data and their exact results, drawn on the host. The streams rig and the
// emulated card run the same ones.
#pragma once

#include <random>
#include <string>
#include <vector>

#include "kernels/common/launch.h"

namespace jax_overlap::cases {

using Bytes = std::vector<std::byte>;
using Values = std::vector<float>;

Bytes narrow(DType dtype, const Values& values);
Values widen(DType dtype, const Bytes& bytes);

struct Dice : std::mt19937 {
  using std::mt19937::mt19937;

  int between(int low, int high) { return low + int((*this)() % (high - low + 1)); }
  bool one_in(int odds) { return between(1, odds) == 1; }
  // From -2 to 2, so that sums are exact in any order.
  Values integers(u64 count);
};

inline Kind grouped_kind(int index) {
  return std::array{Kind::kDispatch, Kind::kCombine, Kind::kTokensByRows,
                    Kind::kRowsByTokens}[index];
}

struct GroupedRank {
  Bytes x, w, preactivation;
  std::vector<int> rows, sizes;
  Values gates;
  Values expected;
  u64 pulled_bytes;  // Of the distinct remote tokens, or sums, that it needs.

  // Calls lay_out() with `upload`, which takes an input's host address and bytes.
  Operands place(const Problem& problem, auto upload, auto result) const {
    std::vector<const void*> inputs{x.data(), w.data(), rows.data(), sizes.data(), gates.data()};
    if (problem.epilogue.weighs)
      inputs.insert(inputs.begin() + 2, {preactivation.data(), gates.data()});
    auto next = inputs.begin();
    return lay_out(problem, [&](u64 bytes) { return upload(*next++, bytes); }, result);
  }
};

struct GroupedCase {
  Problem problem;
  Tuning tuning;
  std::vector<GroupedRank> ranks;

  std::string describe() const;
};

// Any dtype, layout and tuning. Routing is uneven, with empty experts and empty ranks, and at times
// has one expert or one token. Padding and the tokens that no row names hold NaN. `scale` is about
// the most rows and columns. Unless `exact`, gates span many magnitudes, so the order of a sum
// shows.
GroupedCase draw_grouped(Dice& dice, Kind kind, int ranks, int scale, bool exact = true);

// Empty if there is none.
std::string first_difference(const Values& found, const Values& expected, std::int64_t columns);

}  // namespace jax_overlap::cases
