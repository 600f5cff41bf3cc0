#include "kernels/common/limits.h"

#include <algorithm>
#include <bit>

namespace jax_overlap {
namespace {

using std::int64_t;
using std::to_string;

// Keeps every row, column and queue index within 31 bits.
constexpr int64_t kMaxExtent = int64_t{1} << 26;
// What NVLink moves in about the time that a second hop takes.
constexpr int kDefaultHopBytes = 2 << 20;
// Rows are whole vectors, and never shorter steps than these, so wider dtypes take the same shapes.
constexpr int kFewestRowElements = 8;

std::string check_ranks(const std::string& engine, int ranks) {
  if (ranks >= 2 && ranks <= kMaxRanks) return {};
  return engine + " takes 2 to " + to_string(kMaxRanks) + " ranks, and the axis has " +
         to_string(ranks) + "; use a smaller axis or engine='xla'";
}

std::string check_extent(const std::string& engine, const char* name, int64_t size) {
  if (size < 1 || size > kMaxExtent) {
    return engine + " needs " + name + " between 1 and " + to_string(kMaxExtent) + ", and it is " +
           to_string(size) + "; use engine='xla'";
  }
  return {};
}

// For the length of a row in each of `arrays`.
std::string check_width(const std::string& engine, const char* name, int64_t size,
                        std::initializer_list<Format> arrays) {
  int64_t unit = kFewestRowElements;
  for (const Format& array : arrays) unit = std::max<int64_t>(unit, vector_elements(array.dtype));
  if (size % unit != 0) {
    return engine + " needs " + name + " to be a multiple of " + to_string(unit) +
           " on each rank, and it is " + to_string(size) + "; pad it to " +
           to_string(ceil_div(size, unit) * unit);
  }
  return check_extent(engine, name, size);
}

std::string check_scales(const Problem& problem, const std::string& engine) {
  const bool x_blocks = problem.x_scaling == Scaling::kBlock;
  const bool w_blocks = problem.w_scaling == Scaling::kBlock;
  if (problem.x_scaling == Scaling::kNone && problem.w_scaling == Scaling::kNone) return {};
  if (problem.inputs() > 1) return engine + " sums no scaled products; concatenate their operands";
  if (problem.gathers() && problem.hidden && (problem.x_scaling != Scaling::kNone || w_blocks)) {
    return engine +
           " takes no scale that may change along a gathered hidden dimension; split the tokens "
           "instead";
  }
  if ((x_blocks || w_blocks) && !problem.promotes) {
    return engine + " adds blocks in float32; pass precision='highest'";
  }
  if (w_blocks && problem.hidden && problem.scatters() &&
      problem.output_columns(0) % kScaleBlock != 0) {
    return engine + " needs each rank's share of the hidden dimension to be whole blocks of " +
           to_string(kScaleBlock) + "; pad it, or scale by rows";
  }
  return {};
}

struct Hash {
  u64 value = 0;

  template <typename Field>
  void mix(const Field& field) {
    if constexpr (std::is_same_v<Field, PartSizes>) {
      for (int64_t size : field) mix(size);
    } else if constexpr (std::is_class_v<Field>) {
      Field::for_each_field(field, [&](const char*, const auto& inner) { mix(inner); });
    } else {
      value = (std::rotl(value, 29) ^ u64(field)) * 0x9E3779B97F4A7C15;
    }
  }
};

}  // namespace

std::string check_sizes(const Problem& problem, const std::string& engine) {
  if (std::string reason = check_ranks(engine, problem.ranks); !reason.empty()) return reason;
  if (problem.parts < 1 || problem.parts > kMaxParts) {
    return engine + " takes at most " + to_string(kMaxParts) + " weights, and got " +
           to_string(problem.parts) + "; concatenate some of them";
  }
  std::string reason = check_extent(engine, "the leading size", problem.outer);
  if (reason.empty()) reason = check_extent(engine, "the number of rows", problem.rows);
  if (reason.empty()) reason = check_extent(engine, "the number of rows", problem.gemm_rows());
  for (int part = 0; part < problem.parts && reason.empty(); ++part) {
    reason =
        check_width(engine, "the contracted size K", problem.k_of(part), {problem.x, problem.w});
    if (reason.empty()) {
      reason =
          check_width(engine, "the output size N", problem.n_of(part), {problem.w, problem.out});
    }
  }
  if (reason.empty() && is_grouped(problem.kind)) {
    if (is_routed(problem.kind)) {
      reason = check_extent(engine, "the number of tokens", problem.all_tokens());
    }
    return reason.empty() ? check_extent(engine, "the number of experts", problem.experts) : reason;
  }
  if (!reason.empty() || !problem.hidden) return reason;
  const int64_t width = problem.gathers() ? problem.k[0] : problem.n[0];
  if (problem.all_reduces() || problem.outer != 1 || width % problem.ranks != 0) {
    return engine + " was given a hidden dimension that the ranks cannot split; use engine='xla'";
  }
  return check_width(engine, "the split hidden dimension", width / problem.ranks, {problem.x});
}

std::string check_formats(const Problem& problem, const std::string& engine,
                          std::initializer_list<DType> dtypes) {
  const bool fp8 = is_fp8(problem.x.dtype) && is_fp8(problem.w.dtype);
  if (!fp8 && std::ranges::count(dtypes, problem.x.dtype) == 0) {
    return engine + " does not take " + std::string(name_of(problem.x.dtype)) +
           "; pass dtype=jnp." + std::string(name_of(*dtypes.begin()));
  }
  Problem served = problem;
  if (fp8) {
    const DType others = problem.out.bytes() == 2 ? problem.out.dtype : DType::kBFloat16;
    served.set_formats(others, Layout::kColumnMajor);
    served.x.dtype = problem.x.dtype;
    served.w.dtype = problem.w.dtype;
  } else {
    served.set_formats(problem.x.dtype, problem.w.layout);
    served.x_scaling = served.w_scaling = Scaling::kNone;
    served.promotes = false;
  }
  if (served != problem && !problem.epilogue.biased) served.out.dtype = DType::kFloat32;
  if (served == problem) return check_scales(problem, engine);
  return engine + " takes row-major arrays of one dtype; pass dtype= to cast them";
}

int64_t hop_allowance(const Tuning& tuning) {
  return tuning.hop_bytes != 0 ? tuning.hop_bytes : kDefaultHopBytes;
}

bool fits_one_hop(int64_t bytes, int ranks, const Tuning& tuning) {
  // One hop sends the result ranks - 1 times, and two hops 2 (ranks - 1) / ranks times.
  const int64_t extra = bytes * (ranks - 1) * (ranks - 2) / ranks;
  return bytes <= kOneHopBytes && extra <= hop_allowance(tuning);
}

u64 hash_call(const Problem& problem, std::initializer_list<int> schedule) {
  Hash hash;
  hash.mix(problem);
  for (int choice : schedule) hash.mix(choice);
  return hash.value;
}

}  // namespace jax_overlap
