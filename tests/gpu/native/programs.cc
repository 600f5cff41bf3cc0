#include "tests/gpu/native/programs.h"

#include <utility>

#include "kernels/fused/plan.h"

namespace jax_overlap::streams {

Program on(Engines engines, Program program) {
  std::mt19937 random(program.size());
  for (CallSpec& call : program) {
    call.pipelined =
        engines == Engines::kAlternating ? random() % 2 : engines == Engines::kPipelined;
    if (call.pipelined && random() % 3 == 0) {
      call.problem.set_formats(DType::kFloat32, call.problem.w.layout);
      call.problem.tf32 = random() % 2;
    }
  }
  return program;
}

CallSpec plain_call(Collective collective, int ranks, int rows, int n, int k) {
  Problem problem{
      .collective = collective, .ranks = ranks, .outer = 1, .rows = rows, .parts = 1, .n{n}, .k{k}};
  problem.set_formats(DType::kBFloat16);
  return {problem};
}

Program edge_calls(int ranks) {
  Program program;
  for (int rows : {256, 500, 1, 8, 127, 129}) {
    for (auto [n, k] : {std::pair{512, 512}, {8, 8}, {328, 200}, {1096, 840}}) {
      for (Collective collective : kCollectives) {
        CallSpec& call = program.emplace_back(plain_call(collective, ranks, rows, n, k));
        call.problem.biased = program.size() % 2 == 0;
        call.problem.set_formats(DType(program.size() % 7 >= 4), Layout(program.size() % 5 >= 3));
      }
    }
  }
  return program;
}

CallSpec random_call(std::mt19937& random, int ranks, int most_rows, int most_width) {
  const auto between = [&](int low, int high) { return low + int(random() % (high - low + 1)); };
  const auto one_in = [&](int odds) { return between(1, odds) == 1; };
  const auto size = [&](int most, int unit, int tile) {
    if (most >= tile && one_in(2)) unit = tile;
    return unit * between(1, most / unit);
  };
  const Collective collective = kCollectives[between(0, 2)];
  CallSpec call = plain_call(collective, ranks, 0, 0, 0);
  Problem& problem = call.problem;
  const DType dtype = DType(one_in(2));
  problem.set_formats(dtype, Layout(one_in(2)));
  call.problem.biased = one_in(2);
  if (collective != Collective::kAllReduce && one_in(3)) problem.outer = between(2, 3);
  problem.rows = size(most_rows / int(problem.outer), 1, kBlockRows);
  if (collective == Collective::kAllReduce && one_in(2)) problem.rows *= ranks;
  problem.parts = one_in(3) ? between(2, kMaxParts) : 1;
  for (int i = 0; i < problem.parts; ++i) {
    const bool gathers = collective == Collective::kAllGather;
    if (i == 0 || gathers) problem.n[i] = size(most_width, vector_elements(dtype), kStripColumns);
    if (i == 0 || !gathers)
      problem.k[i] = size(most_width, vector_elements(dtype), kStepBytes / element_bytes(dtype));
  }

  if (collective == Collective::kAllReduce && one_in(2)) problem.rows = between(1, 20);
  problem.drops_gathered = problem.gathers() && one_in(2);
  if (!problem.biased && one_in(3)) problem.partial.dtype = problem.out.dtype = DType::kFloat32;
  if (!problem.all_reduces() && one_in(3)) {
    problem.hidden = true;
    problem.rows *= std::exchange(problem.outer, 1) * between(1, ranks);
    const int tile = problem.gathers() ? kSliceBytes / element_bytes(dtype) : kStripColumns;
    const int most = one_in(2) ? most_width : std::max(8, most_width / ranks);
    (problem.gathers() ? problem.k : problem.n)[0] = ranks * size(std::min(most, 600), 8, tile);
  }

  Tuning& tuning = call.tuning;
  if (one_in(2)) tuning.tile_strips = between(1, kMaxTileStrips);
  if (one_in(2)) tuning.pairing = between(-1, 1);
  tuning.by_shard = between(-1, 1);
  tuning.relay = one_in(3);
  tuning.shard_pieces = between(0, 8);
  if (one_in(2)) tuning.splits = between(1, 4);
  if (one_in(4)) tuning.movers = between(1, 8);
  if (one_in(4)) tuning.stagers = between(1, 8);
  if (one_in(3)) tuning.hop_bytes = -1;
  tuning.hops = between(0, 2);
  if (one_in(4)) tuning.group_rows = between(1, 8);
  if (one_in(4)) tuning.piece_rows = 8 << between(0, 4);
  if (one_in(4)) tuning.gather_lag = between(1, 16);
  if (one_in(4)) {
    tuning.tail_strips = between(1, kMaxTileStrips);
    tuning.tail_columns = between(1, 3);
  }
  if (one_in(4)) {
    call.slow_rank = between(0, ranks - 1);
    call.delays = {nullptr, between(-1, 2), between(0, 7), u32(between(1, 20000))};
  }
  return call;
}

Program random_calls(std::mt19937& random, int calls, int ranks, int most_rows, int most_width) {
  Program program;
  while (calls-- > 0) program.push_back(random_call(random, ranks, most_rows, most_width));
  return program;
}

}  // namespace jax_overlap::streams
