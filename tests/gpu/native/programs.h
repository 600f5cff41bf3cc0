// The calls that the scenarios make. All draws are seeded.
#pragma once

#include <random>

#include "tests/gpu/native/ranks.h"

namespace jax_overlap::streams {

inline constexpr Kind kDenseKinds[] = {Kind::kAllGather, Kind::kReduceScatter, Kind::kAllReduce};

enum class Engines { kFused, kPipelined, kAlternating };

// Gives the calls their engines. Of the pipelined calls, one in three of 16 bits is in float32
// instead, and so is any in FP8 that cuBLASLt lacks.
Program on(Engines engines, Program program);

// `rows` is per rank in a gather or a scatter, and the whole in an all-reduce.
CallSpec plain_call(Kind collective, int ranks, int rows, int n, int k);

// The same call in FP8, with K and N rounded up as that needs.
CallSpec in_fp8(CallSpec call, Scaling x_scaling, Scaling w_scaling, bool whole_blocks = true);

// Each collective at 1, 8, 127, 129, 256 and 512 rows, with N and K on and off the tile size,
// in 16 bits and in FP8.
Program edge_calls(int ranks);

// Any collective, dtype, layout, number of parts and tuning, up to these sizes. One call in four
// holds back a tile or a transfer of one rank.
CallSpec random_call(std::mt19937& random, int ranks, int most_rows, int most_width);
Program random_calls(std::mt19937& random, int calls, int ranks, int most_rows, int most_width);

}  // namespace jax_overlap::streams
