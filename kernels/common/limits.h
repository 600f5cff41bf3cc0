// The limits and choices that all engines share.
#pragma once

#include <initializer_list>
#include <string>

#include "kernels/common/problem.h"
#include "kernels/common/tuning.h"

namespace jax_overlap {

// The largest all-reduce in which every rank may sum every row.
inline constexpr int kOneHopBytes = 512 << 10;
inline constexpr u64 kLargestWorkspace = u64{1} << 48;
// As in sm_80. CMakeLists.txt builds for no older one.
inline constexpr int kOldestArchitecture = 80;

// Each says why no engine can take a call, with the remedy, or nothing. `engine` starts it.
std::string check_sizes(const Problem& problem, const std::string& engine);
// For an engine whose arrays all have one of `dtypes`, and are row-major but for the weight. Or x
// and a column-major w are FP8, maybe with scales, and the other arrays have 16 bits. Without a
// bias, the partial products and the results may be float32 instead.
std::string check_formats(const Problem& problem, const std::string& engine,
                          std::initializer_list<DType> dtypes);

// The bytes that a rank may receive, beyond the least that an all-reduce needs, to save a hop.
std::int64_t hop_allowance(const Tuning& tuning);
// Whether every rank should read all of every partial product, of `bytes`.
bool fits_one_hop(std::int64_t bytes, int ranks, const Tuning& tuning);

// For a call's signature. `schedule` holds the choices on which the ranks must agree.
u64 hash_call(const Problem& problem, std::initializer_list<int> schedule);

}  // namespace jax_overlap
