// Decodes the integer lists in which jax_overlap/_problem.py describes a call.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <stdexcept>

#include "kernels/problem.h"

namespace jax_overlap {

// Keeps the true number of parts when it is past kMaxParts, so that check_limits() can say so.
inline Problem decode_problem(std::span<const std::int64_t> words) {
  constexpr std::size_t kHead = 8;
  if (words.size() < kHead || u64(words[0]) > u64(Collective::kAllReduce) ||
      u64(words[1]) > u64(DType::kTensorFloat32) || words[6] < 1 || words[7] < 1 ||
      words.size() != kHead + std::size_t(words[6] + words[7])) {
    throw std::invalid_argument(
        "the call's description is malformed; compile it again with this version of jax_overlap");
  }
  const auto n = words.subspan(kHead, words[6]);
  const auto k = words.subspan(kHead + words[6]);
  Problem problem{};
  problem.collective = Collective(words[0]);
  problem.dtype = DType(words[1]);
  problem.transposed = words[2] != 0;
  problem.ranks = int(words[3]);
  problem.outer = words[4];
  problem.rows = words[5];
  problem.parts = int(std::max(n.size(), k.size()));
  std::copy_n(n.begin(), std::min<std::size_t>(n.size(), kMaxParts), problem.n);
  std::copy_n(k.begin(), std::min<std::size_t>(k.size(), kMaxParts), problem.k);
  return problem;
}

// Missing entries stay automatic.
inline Tuning decode_tuning(std::span<const std::int64_t> words) {
  const auto at = [&](std::size_t i) { return i < words.size() ? int(words[i]) : 0; };
  return {at(0), at(1), at(2), at(3),  at(4),  at(5), at(6),
          at(7), at(8), at(9), at(10), at(11), at(12)};
}

}  // namespace jax_overlap
