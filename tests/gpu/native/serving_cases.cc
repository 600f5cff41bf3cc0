#include "tests/gpu/native/serving_cases.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <functional>
#include <sstream>
#include <utility>

namespace jax_overlap::cases {
namespace {

using std::int64_t;

void draw_form(Dice& dice, int ranks, int scale, Problem& p) {
  const auto width = [&] { return 16 * dice.between(1, scale / (dice.one_in(4) ? 64 : 16)); };
  const auto widths = [&](PartSizes& n, int most, Activation& activation, bool& gated) {
    activation = std::array{Activation::kNone, Activation::kRelu, Activation::kSilu}[dice() % 3];
    gated = activation != Activation::kNone && dice.one_in(2);
    const int parts = dice.between(1, gated ? 2 : most);
    for (int i = 0; i < parts; ++i) n[i] = gated && i > 0 ? n[0] : width() - 8 * !gated;
    return parts;
  };
  const auto norm = [&] {
    return Norm{NormScale(dice.between(1, 2)), dice.one_in(2), std::bit_cast<int>(0.25f)};
  };
  p = {.kind = Kind(std::min(dice.between(0, 4), 2)), .ranks = ranks, .outer = 1, .parts = 1};
  p.set_formats(DType(dice.one_in(4)), Layout(dice.one_in(2)));
  const int rows = dice.between(1, dice.one_in(2) ? 20 : scale);
  if (!p.all_reduces()) p.outer = dice.between(1, 2);
  p.rows = p.all_reduces() ? rows : ceil_div<int>(rows, ranks * p.outer);
  p.k[0] = width() - 8;
  p.n[0] = width() - 8;
  Epilogue& steps = p.epilogue;
  steps.biased = dice.one_in(3);
  if (p.gathers()) {
    p.parts = widths(p.n, kMaxParts, steps.activation, steps.gated);
    // As the kernel for many rows needs it.
    if (steps.activation != Activation::kNone && p.parts > 1) p.w.layout = Layout::kRowMajor;
    return;
  }
  if (dice.one_in(5)) steps.early_norm = norm();
  steps.adds_residual = !dice.one_in(4);
  if (!dice.one_in(5)) steps.norm = norm();
  if (Sequel& sequel = steps.sequel; p.all_reduces() && steps.norm.exists() && !dice.one_in(5)) {
    widths(sequel.n, kMaxSequels, sequel.activation, sequel.gated);
    sequel.transposed = dice.one_in(2);
    sequel.folds = !dice.one_in(4);
  }
}

Tuning draw_tuning(Dice& dice) {
  const auto knob = [&](int least, int most) {
    return dice.one_in(3) ? 0 : dice.between(least, most);
  };
  return {.tile_strips = knob(1, 4),
          .gather_lag = knob(1, 8),
          .pairing = knob(-1, 1),
          .hops = knob(1, 2),
          .splits = knob(1, 5),
          .lines = 1,
          .blocks = knob(1, 3),
          .prefetch = knob(-1, 1),
          .sequel_strips = knob(1, 4),
          .sequel_pairing = knob(-1, 1),
          .sequel_splits = knob(1, 5),
          .sequel_blocks = knob(1, 3)};
}

Values multiply(const Values& x, const Values& w, int64_t k, bool transposed) {
  const int64_t n = w.size() / k;
  Values y(x.size() / k * n);
  for (u64 i = 0; i < y.size(); ++i) {
    for (int j = 0; j < k; ++j)
      y[i] += x[i / n * k + j] * w[transposed ? i % n * k + j : j * n + i % n];
  }
  return y;
}

// `terms` repeat.
Values plus(Values y, const Values& terms) {
  for (u64 i = 0; i < y.size(); ++i) y[i] += terms[i % terms.size()];
  return y;
}

class Drawer {
 public:
  Drawer(Dice& dice, ServingCase& drawn) : dice_(dice), drawn_(drawn), p_(drawn.problem) {}

  void gather() {
    const int64_t k = p_.k[0], run = p_.rows * k;
    Values whole(p_.gemm_rows() * k);
    for (rank_ = 0; rank_ < p_.ranks; ++rank_) {
      const Values x = input(p_.outer * run);
      for (u64 i = 0; i < x.size(); ++i) whole[(i / run * p_.ranks + rank_) * run + i % run] = x[i];
    }
    for (rank_ = 0; rank_ < p_.ranks; ++rank_) {
      std::vector<Values> ys = products(whole, k, p_.n, p_.transposed());
      for (int i = 0; i < p_.parts * p_.epilogue.biased; ++i) ys[i] = plus(ys[i], input(p_.n[i]));
      expect_activated(ys, p_.epilogue.activation, p_.epilogue.gated, true);
      expect(whole, true);
    }
  }

  void reduce() {
    const int64_t n = p_.n[0], run = p_.rows * n;
    Values total(p_.gemm_rows() * n);
    for (rank_ = 0; rank_ < p_.ranks; ++rank_) {
      const Values x = input(p_.gemm_rows() * p_.k[0]);
      total = plus(total, rounded(products(x, p_.k[0], p_.n, p_.transposed())[0]));
    }
    const Epilogue& steps = p_.epilogue;
    const Values shared_bias = dice_.integers(n);
    for (rank_ = 0; rank_ < p_.ranks; ++rank_) {
      Values y(p_.outer * run);
      for (u64 i = 0; i < y.size(); ++i) {
        y[i] = total[p_.scatters() ? (i / run * p_.ranks + rank_) * run + i % run : i];
      }
      y = rounded(steps.biased ? plus(y, input(shared_bias)) : y);
      if (steps.early_norm.exists()) y = normed(y, steps.early_norm);
      y = rounded(steps.adds_residual ? plus(y, input(y.size())) : y);
      expect(y, !steps.early_norm.exists());
      if (!steps.norm.exists()) continue;
      const Sequel& sequel = steps.sequel;
      y = normed(y, steps.norm);
      expect(sequel.folds ? Values() : y, false);
      expect_activated(products(y, n, sequel.n, sequel.transposed), sequel.activation, sequel.gated,
                       false);
    }
  }

 private:
  Values rounded(const Values& values) const {
    return widen(p_.x.dtype, narrow(p_.x.dtype, values));
  }

  Values input(const Values& values, bool wide = false) {
    const auto* bytes = reinterpret_cast<const std::byte*>(values.data());
    drawn_.ranks[rank_].inputs.push_back(wide ? Bytes(bytes, bytes + 4 * values.size())
                                              : narrow(p_.x.dtype, values));
    return values;
  }

  Values input(u64 count) { return input(dice_.integers(count)); }

  void expect(const Values& values, bool exact) {
    const int64_t columns = values.size() / p_.output_rows();
    drawn_.ranks[rank_].results.push_back({rounded(values), columns, exact});
  }

  std::vector<Values> products(const Values& x, int64_t k, const PartSizes& n, bool transposed) {
    std::vector<Values> ys;
    for (int i = 0; i < kMaxParts && n[i] != 0; ++i)
      ys.push_back(multiply(x, input(k * n[i]), k, transposed));
    return ys;
  }

  Values normed(Values y, const Norm& norm) {
    const Values scale = input(dice_.integers(p_.n[0]), norm.scale == NormScale::kWide);
    for (float* row = y.data(); row < y.data() + y.size(); row += scale.size()) {
      double squares = 0;
      for (u64 i = 0; i < scale.size(); ++i) squares += row[i] * row[i];
      const double size = std::sqrt(squares / scale.size() + std::bit_cast<float>(norm.epsilon));
      for (u64 i = 0; i < scale.size(); ++i) row[i] *= (scale[i] + norm.offset) / size;
    }
    return y;
  }

  void expect_activated(std::vector<Values> ys, Activation activation, bool gated, bool exact) {
    if (gated && ys.size() == 1) {
      const Values both = std::exchange(ys, std::vector<Values>(2))[0];
      const u64 half = both.size() / p_.output_rows() / 2;
      for (u64 i = 0; i < both.size(); ++i) ys[i / half % 2].push_back(both[i]);
    }
    for (u64 part = 0; part < ys.size() - gated; ++part) {
      for (u64 i = 0; i < ys[part].size(); ++i) {
        float& y = ys[part][i];
        if (activation == Activation::kRelu) y = std::max(y, 0.0f);
        if (activation == Activation::kSilu) y /= 1 + std::exp(-y);
        if (gated) y *= ys[1][i];
      }
      expect(ys[part], exact && activation != Activation::kSilu);
    }
  }

  Dice& dice_;
  ServingCase& drawn_;
  const Problem& p_;
  int rank_;
};

template <typename Fields>
void print_fields(std::ostream& text, const std::string& prefix, const Fields& fields) {
  Fields::for_each_field(fields, [&]<typename T>(const char* name, const T& field) {
    if constexpr (std::is_same_v<T, PartSizes>) {
      for (const int64_t size : field) size != 0 && text << prefix << name << "=" << size << " ";
    } else if constexpr (std::is_class_v<T>) {
      print_fields(text, prefix + name + ".", field);
    } else if (field != T{}) {
      text << prefix << name << "=" << int64_t(field) << " ";
    }
  });
}

}  // namespace

ServingCase draw_serving(Dice& dice, int ranks, int scale) {
  ServingCase drawn{.tuning = draw_tuning(dice), .ranks = std::vector<ServingRank>(ranks)};
  draw_form(dice, ranks, scale, drawn.problem);
  Drawer drawer(dice, drawn);
  drawn.problem.gathers() ? drawer.gather() : drawer.reduce();
  return drawn;
}

// Where it is not exact, it may be off by four roundings of the largest element.
std::string ServingCase::complaint(int rank, int index, const Bytes& bytes) const {
  const auto& [values, columns, exact] = ranks[rank].results.at(index);
  Values found = widen(problem.x.dtype, bytes);
  found.resize(values.size());
  float largest = 1;
  for (const float value : values) largest = std::max(largest, std::abs(value));
  for (u64 i = 0; !exact && i < values.size(); ++i) {
    if (std::abs(found[i] - values[i]) <= largest / 64) found[i] = values[i];
  }
  const std::string wrong = first_difference(found, values, columns);
  return wrong.empty() ? "" : describe() + "result " + std::to_string(index) + wrong;
}

std::string ServingCase::describe() const {
  std::ostringstream text;
  print_fields(text, "", problem);
  print_fields(text, "", tuning);
  return text.str();
}

}  // namespace jax_overlap::cases
