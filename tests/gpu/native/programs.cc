#include "tests/gpu/native/programs.h"

#include <utility>

#include "kernels/fused/plan.h"

namespace jax_overlap::streams {

Program on(Engines engines, Program program) {
  std::mt19937 random(program.size());
  for (CallSpec& call : program) {
    call.pipelined =
        engines == Engines::kAlternating ? random() % 2 : engines == Engines::kPipelined;
    const bool fp8 = is_fp8(call.problem.x.dtype);
    if (call.pipelined &&
        (fp8 ? !kPipelinedEngine.refusal(call.problem).empty() : random() % 3 == 0)) {
      call.problem.x_scaling = call.problem.w_scaling = Scaling::kNone;
      call.problem.promotes = false;
      call.problem.set_formats(DType::kFloat32, call.problem.w.layout);
      call.problem.tf32 = random() % 2;
    }
  }
  return program;
}

CallSpec plain_call(Kind collective, int ranks, int rows, int n, int k) {
  Problem problem{
      .kind = collective, .ranks = ranks, .outer = 1, .rows = rows, .parts = 1, .n{n}, .k{k}};
  problem.set_formats(DType::kBFloat16);
  return {problem};
}

CallSpec in_fp8(CallSpec call, Scaling x_scaling, Scaling w_scaling, bool whole_blocks) {
  Problem& problem = call.problem;
  problem.x.dtype = DType::kE4M3;
  problem.w = {DType::kE4M3, Layout::kColumnMajor};
  if (problem.inputs() > 1) x_scaling = w_scaling = Scaling::kNone;
  if (problem.hidden && problem.gathers()) {
    x_scaling = Scaling::kNone;
    w_scaling = std::min(w_scaling, Scaling::kRow);
  }
  problem.x_scaling = x_scaling;
  problem.w_scaling = w_scaling;
  problem.promotes = x_scaling == Scaling::kBlock || w_scaling == Scaling::kBlock;
  const auto round_up = [&](PartSizes& sizes, bool to_blocks, bool split) {
    const std::int64_t unit =
        (to_blocks ? kScaleBlock : kVectorBytes) * (split ? problem.ranks : 1);
    for (std::int64_t& size : sizes) size = ceil_div(size, unit) * unit;
  };
  round_up(problem.k, problem.promotes && whole_blocks, problem.hidden && problem.gathers());
  round_up(problem.n, w_scaling == Scaling::kBlock && (whole_blocks || problem.hidden),
           problem.hidden && problem.scatters());
  return call;
}

Program edge_calls(int ranks) {
  Program program;
  for (int rows : {256, 500, 1, 8, 127, 129}) {
    for (auto [n, k] : {std::pair{512, 512}, {8, 8}, {328, 200}, {1096, 840}}) {
      for (Kind collective : kDenseKinds) {
        CallSpec& call = program.emplace_back(plain_call(collective, ranks, rows, n, k));
        call.problem.epilogue.biased = program.size() % 4 == 1;
        call.tuning.lines = -1;
        call.problem.set_formats(DType(program.size() % 7 >= 4), Layout(program.size() % 5 >= 3));
        const Scaling scaling = Scaling(1 + program.size() / 6 % 3);
        program.push_back(in_fp8(call, scaling, scaling, rows % 8 == 0));
      }
    }
  }
  for (std::size_t i = 0, count = program.size(); i < count; i += 2) {
    program.emplace_back(program[i]).tuning.lines = 1;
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
  const Kind collective = kDenseKinds[between(0, 2)];
  CallSpec call = plain_call(collective, ranks, 0, 0, 0);
  Problem& problem = call.problem;
  const DType dtype = DType(one_in(2));
  problem.set_formats(dtype, Layout(one_in(2)));
  call.problem.epilogue.biased = one_in(2);
  if (collective != Kind::kAllReduce && one_in(3)) problem.outer = between(2, 3);
  problem.rows = size(most_rows / int(problem.outer), 1, kBlockRows);
  if (collective == Kind::kAllReduce && one_in(2)) problem.rows *= ranks;
  problem.parts = one_in(3) ? between(2, kMaxParts) : 1;
  for (int i = 0; i < problem.parts; ++i) {
    const bool gathers = collective == Kind::kAllGather;
    if (i == 0 || gathers) problem.n[i] = size(most_width, vector_elements(dtype), kStripColumns);
    if (i == 0 || !gathers)
      problem.k[i] = size(most_width, vector_elements(dtype), kStepBytes / element_bytes(dtype));
  }

  if (collective == Kind::kAllReduce && one_in(2)) problem.rows = between(1, 20);
  problem.drops_gathered = problem.gathers() && one_in(2);
  if (!problem.epilogue.biased && one_in(3)) problem.out.dtype = DType::kFloat32;
  if (!problem.all_reduces() && one_in(3)) {
    problem.hidden = true;
    problem.rows *= std::exchange(problem.outer, 1) * between(1, ranks);
    const int tile = problem.gathers() ? kSliceBytes / element_bytes(dtype) : kStripColumns;
    const int most = one_in(2) ? most_width : std::max(8, most_width / ranks);
    (problem.gathers() ? problem.k : problem.n)[0] = ranks * size(std::min(most, 600), 8, tile);
  }

  if (one_in(3)) {
    const Scaling scaling = Scaling(between(0, 3));
    call = in_fp8(call, scaling, one_in(3) ? Scaling(between(0, 3)) : scaling, one_in(2));
    problem.promotes |= one_in(3);
    for (Format* format : {&problem.x, &problem.w})
      format->dtype = one_in(3) ? DType::kE5M2 : DType::kE4M3;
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
  if (one_in(3)) tuning.spare_clusters = between(1, 8);
  if (one_in(3)) tuning.hop_bytes = -1;
  tuning.hops = between(0, 2);
  tuning.lines = one_in(2) ? 1 : -1;
  if (one_in(4)) tuning.blocks = between(1, 8);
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
