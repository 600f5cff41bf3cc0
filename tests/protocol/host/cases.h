// Seeded random inputs for the planner.
#pragma once

#include <initializer_list>
#include <random>
#include <sstream>
#include <string>
#include <utility>

#include "kernels/common/problem.h"
#include "kernels/common/tuning.h"
#include "kernels/fused/sm90/costs.h"

namespace jax_overlap {

inline Target hopper(int clusters) { return {&sm90::kCosts, clusters}; }

inline Problem plain_problem(Kind collective, int ranks, int outer, int rows, int n, int k) {
  Problem problem{
      .kind = collective, .ranks = ranks, .outer = outer, .rows = rows, .parts = 1, .n{n}, .k{k}};
  problem.set_formats(DType::kBFloat16);
  return problem;
}

struct Case {
  Problem problem;
  Tuning tuning;
  int clusters;
};

inline std::string describe(const Case& c) {
  const Problem& p = c.problem;
  std::ostringstream text;
  text << name_of(p.kind) << " ranks=" << p.ranks << " outer=" << p.outer << " rows=" << p.rows
       << " hidden=" << p.hidden << " widens=" << p.widens() << " drops=" << p.drops_gathered;
  for (int i = 0; i < p.parts; ++i) text << " (n=" << p.n[i] << " k=" << p.k[i] << ")";
  text << " clusters=" << c.clusters;
  Tuning::for_each_field(c.tuning,
                         [&](const char* name, int knob) { text << ' ' << name << '=' << knob; });
  return text.str();
}

class Dice {
 public:
  explicit Dice(u64 seed) : engine_(seed) {}

  int between(int least, int most) { return least + int(engine_() % u64(most - least + 1)); }
  int one_of(std::initializer_list<int> values) {
    return values.begin()[between(0, int(values.size()) - 1)];
  }

  // On a multiple of `grid`, next to one, or anywhere; small as often as large.
  int extent(int grid, int most) {
    const int anywhere = between(1, between(0, 1) ? most : ceil_div(most, 8));
    const int on_grid = ceil_div(anywhere, grid) * grid;
    return one_of({anywhere, anywhere, on_grid, on_grid, on_grid, on_grid - 1, on_grid + 1,
                   between(1, grid / 4)});
  }

  // About `most_rows` GEMM rows at most, and `most_width` for each of N and K.
  Problem problem(Kind collective, int ranks, int most_rows, int most_width) {
    Problem p{};
    p.set_formats(DType::kBFloat16);
    p.kind = collective;
    p.ranks = ranks;
    const bool whole = collective == Kind::kAllReduce;
    p.outer = whole ? 1 : one_of({1, 1, 1, 2, 3, between(4, 4 + most_rows / 256)});
    p.rows = extent(128, ceil_div(most_rows, whole ? 1 : int(p.outer) * ranks));
    if (whole && between(0, 3) == 0) p.rows = ceil_div<int>(p.rows, 128 * ranks) * 128 * ranks;
    p.parts = one_of({1, 1, between(2, kMaxParts)});
    const bool gather = collective == Kind::kAllGather;
    (gather ? p.k : p.n)[0] = 8 * extent(8, most_width / 8);
    for (int i = 0; i < p.parts; ++i) {
      (gather ? p.n : p.k)[i] = 8 * extent(8, ceil_div(most_width / 8, p.parts));
    }
    if (whole && p.parts == 1 && between(0, 2) == 0) {  // Decoding, where K may be split.
      p.rows = between(1, 32);
      p.k[0] = ceil_div<int>(p.k[0], 256) * 256;
    }
    p.drops_gathered = gather && between(0, 1);
    if (between(0, 3) == 0) p.out.dtype = DType::kFloat32;
    if (!whole && between(0, 3) == 0) {
      p.hidden = true;
      p.rows *= std::exchange(p.outer, 1);
      (gather ? p.k : p.n)[0] =
          8 * ranks * extent(gather ? 32 : 8, ceil_div(most_width / 8, ranks));
    }
    return p;
  }

  // Half are the planner's own choices. The rest include values out of range, which it must clamp.
  Tuning tuning() {
    Tuning t{};
    t.hop_bytes = one_of({0, -1, 1 << 30});
    t.hops = between(0, 2);
    if (between(0, 1) == 0) return t;
    const auto sometimes = [&](int least, int most) {
      return between(0, 1) ? between(least, most) : 0;
    };
    t.tile_strips = sometimes(-1, 5);
    t.tail_strips = sometimes(-1, 5);
    t.tail_columns = sometimes(-2, 12);
    t.group_rows = sometimes(-1, 40);
    t.lead_rows = sometimes(-1, 24);
    t.piece_rows = sometimes(-1, 200);
    t.gather_lag = sometimes(-1, one_of({3, 1000}));
    t.pairing = between(-1, 1);
    t.splits = sometimes(-1, 5);
    t.movers = sometimes(-1, one_of({2, 300}));
    t.spare_clusters = sometimes(-1, 70);
    t.stagers = sometimes(-1, one_of({2, 300}));
    return t;
  }

 private:
  std::mt19937_64 engine_;
};

}  // namespace jax_overlap
