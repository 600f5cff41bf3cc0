// Checks plans and the queues that schedule.h reads from them. It assumes no choice of the
// planner's, only what the kernel needs from every plan.
//
//   schedule_check random COLLECTIVE COUNT
//   schedule_check shape COLLECTIVE RANKS ROWS N K
//   schedule_check largest
//   schedule_check signatures

#include <algorithm>
#include <cstdio>
#include <map>
#include <set>
#include <vector>

#include "kernels/fused/limits.h"
#include "kernels/fused/schedule.h"
#include "kernels/protocol/group.h"
#include "tests/protocol/host/cases.h"
#include "tests/protocol/host/expect.h"

namespace jax_overlap {
namespace {

// Counts how often each cell of a grid is visited.
class Coverage {
 public:
  Coverage(int rows, int columns) : rows_(rows), columns_(columns), visits_(u64(rows) * columns) {}

  void add(int row, int column, int count = 1) {
    EXPECT(row >= 0 && row < rows_ && column >= 0 && column < columns_);
    visits_[u64(row) * columns_ + column] += count;
  }
  int at(int row, int column) const { return visits_.at(u64(row) * columns_ + column); }
  bool all(int count) const {
    return std::all_of(visits_.begin(), visits_.end(), [&](int seen) { return seen == count; });
  }

 private:
  int rows_, columns_;
  std::vector<int> visits_;
};

// One of the mailbox's arrays, in which no two things may share an index.
class Indices {
 public:
  explicit Indices(int size) : taken_(size) {}

  void take(int index) {
    EXPECT(index >= 0 && index < int(taken_.size()) && !taken_[index]);
    taken_[index] = true;
  }
  bool has(int index) const { return taken_.at(index); }

 private:
  std::vector<bool> taken_;
};

// Calls visit(block, strip) for what the rank's tiles compute, in the queue's order.
template <typename Visit>
void for_each_strip(const Plan& plan, int rank, Visit visit) {
  for (int ticket = 0; ticket < plan.tile_pairs; ++ticket) {
    for (int half = 0; half < kClusterCtas; ++half) {
      const Tile tile = tile_at(plan, rank, ticket, half);
      const int end = std::min(tile.strip + tile.strips, plan.strips);
      for (int strip = tile.strip; strip < end && tile.block < plan.blocks; ++strip) {
        visit(tile.block, strip);
      }
    }
  }
}

void check_rows(const Problem& problem, const Plan& plan) {
  const bool whole = problem.kind == Kind::kAllReduce;
  EXPECT(plan.total_rows ==
         problem.outer * problem.rows * (whole || problem.hidden ? 1 : problem.ranks));
  EXPECT(plan.dealt_rows >= plan.total_rows);
  EXPECT(plan.dealt_rows == plan.owned_rows * (plan.deals_rows ? plan.ranks : 1));
  EXPECT(plan.splits == 1 || (plan.pushes() && plan.side_by_side && plan.blocks == plan.splits));
  EXPECT(plan.splits * plan.ranks <= kMaxRanks);
  int next = 0;
  for (int block = 0; block < plan.blocks / plan.splits; ++block) {
    EXPECT(block_start(plan, block) == next);
    const int rows = block_end(plan, block) - next;
    EXPECT(rows > 0 && rows <= kBlockRows);
    EXPECT(!plan.on_grid || owner_of(plan, next).run_after >= rows);
    next += rows;
  }
  EXPECT(next == plan.dealt_rows);
  const int segment = whole ? plan.owned_rows : int(problem.rows);
  for (int row = 0; row < plan.dealt_rows; ++row) {
    const OwnedRow at = owner_of(plan, row);
    EXPECT(at.owner == row / segment % plan.ranks);
    EXPECT(at.local == row / segment / plan.ranks * segment + row % segment);
    EXPECT(at.run_after == segment - row % segment);
    EXPECT(row_of(plan, at.owner, at.local) == row);
  }
}

// Each pair of strips has the same columns of the two halves.
void check_gated_columns(const Problem& problem, const Plan& plan) {
  const int half = int(problem.output_columns(0));
  EXPECT(plan.strips == 2 * ceil_div(half, kStripColumns));
  for (int strip = 0; strip < plan.strips; strip += 2) {
    const StripPlace gate = locate_strip(plan, strip), up = locate_strip(plan, strip + 1);
    EXPECT(gate.product == 0 && gate.column == strip / 2 * kStripColumns);
    EXPECT(up.product == problem.parts - 1 && up.column == gate.column + (up.product == 0) * half);
  }
}

void check_columns(const Problem& problem, const Plan& plan) {
  if (problem.epilogue.gated) return check_gated_columns(problem, plan);
  const bool gather = problem.kind == Kind::kAllGather;
  int strip = 0, steps = 0;
  const int owners = problem.hidden && !gather ? problem.ranks : 1;
  for (int output = 0; output < problem.outputs(); ++output) {
    const int columns = int(problem.n[output]) / owners;
    for (int column = 0; column < columns; column += kStripColumns) {
      for (int owner = 0; owner < owners; ++owner) {
        const int own_panel = column / kStripColumns << plan.wide;
        EXPECT(gather || partial_panel(plan, owner, own_panel) == strip << plan.wide);
        const StripPlace place = locate_strip(plan, strip++);
        EXPECT(place.product == output && place.column == owner * columns + column);
      }
    }
  }
  EXPECT(strip == plan.strips);
  for (; gather && strip < plan.strips + kClusterCtas * kMaxTileStrips; ++strip) {
    const StripPlace place = locate_strip(plan, strip);
    EXPECT(place.product < plan.products && place.column >= problem.n[place.product]);
  }
  for (int part = 0; part < (gather ? 1 : problem.parts); ++part) {
    EXPECT(plan.part_steps[part] * plan.splits ==
           ceil_div(int(problem.k[part]) * problem.x.bytes(), kStepBytes));
    steps += plan.part_steps[part];
  }
  EXPECT(steps == plan.steps);
  EXPECT(plan.prefetched_steps < plan.part_steps[0]);  // The last may be short.
}

void check_tiles(const Plan& plan, int rank) {
  EXPECT(plan.tile_strips <= kMaxTileStrips);
  for (int ticket = 0; ticket < plan.tile_pairs; ++ticket) {
    const Tile first = tile_at(plan, rank, ticket, 0), second = tile_at(plan, rank, ticket, 1);
    // An empty tile would end the queue, and a wider one would overrun its stage of the ring.
    EXPECT(first.strips >= 1 && first.strips <= plan.tile_strips);
    EXPECT(first.block < plan.blocks && first.strip < plan.strips);
    EXPECT(!plan.epilogue.gated || (first.strips | first.strip | second.strip) % 2 == 0);
    // Each CTA loads half of what the two share.
    EXPECT(first.strips == second.strips);
    EXPECT(plan.side_by_side ? first.block == second.block : first.strip == second.strip);
  }
  EXPECT(tile_at(plan, rank, plan.tile_pairs, 0).strips == 0);
  EXPECT(tile_at(plan, rank, plan.tile_pairs, 1).strips == 0);
  Coverage computed(plan.blocks, plan.strips);
  for_each_strip(plan, rank, [&](int block, int strip) { computed.add(block, strip); });
  EXPECT(computed.all(1));
}

// ---- All-gather ----

// Returns the stage that posts each flag. Stages wait for nothing, and every rank makes the same.
std::map<int, Transfer> check_stages(const Problem& problem, const Plan& plan) {
  EXPECT(plan.movers >= 1 && plan.stagers >= 1);  // Tiles wait for both.
  EXPECT(plan.piece_rows <= kGatherRows &&
         plan.piece_rows * plan.pieces_per_chunk.value == kBlockRows);
  EXPECT(u64(plan.owned_rows) * plan.shard_row_bytes.value <= workspace_needed(problem));
  EXPECT(plan.slices == ceil_div(int(problem.k[0]) * problem.x.bytes(), kSliceBytes));
  Coverage staged(ceil_div(plan.owned_rows, plan.piece_rows),
                  ceil_div(plan.shard_row_bytes.value, kSliceBytes));
  Indices flags(kFlagsPerPeer);
  std::map<int, Transfer> stage_of_flag;
  for (int ticket = 0; ticket < plan.stages; ++ticket) {
    const Transfer stage = stage_at(plan, ticket);
    EXPECT(stage.row % plan.piece_rows == 0);
    staged.add(stage.row / plan.piece_rows, stage.column);
    flags.take(staged_flag(plan, stage.row, stage.column));
    stage_of_flag[staged_flag(plan, stage.row, stage.column)] = stage;
  }
  EXPECT(staged.all(1));
  return stage_of_flag;
}

void check_pulls(const Plan& plan, int rank, const std::map<int, Transfer>& stage_of_flag) {
  const int pieces = plan.pieces_per_chunk.value;
  Coverage pulled(plan.blocks * pieces, plan.slices);
  // The last block zeroes this many counters.
  Coverage counted(plan.blocks * plan.slices, 1);
  EXPECT(plan.blocks * plan.slices <= kRowCounters);
  for (int ticket = 0; ticket < plan.transfers; ++ticket) {
    const Transfer pull = transfer_at(plan, rank, ticket);
    EXPECT(pull.kind == TransferKind::kPull && pull.row % plan.piece_rows == 0);
    pulled.add(pull.row / plan.piece_rows, pull.column);
    counted.add(arrival_counter(plan, pull.row / kBlockRows, pull.column), 0);
    const int start = slice_at(plan, rank, pull.column) * kSliceBytes;
    // A piece's corners await the flags of the stages that hold them.
    for (int row : {pull.row, pull.row + plan.piece_rows - 1}) {
      for (int byte : {start, std::min(start + kSliceBytes, plan.row_bytes) - kVectorBytes}) {
        const ShardPlace source = origin_of(plan, std::min(row, plan.total_rows - 1), byte);
        const int slice = source.byte / kSliceBytes;
        const Transfer& stage = stage_of_flag.at(staged_flag(plan, source.row, slice));
        EXPECT(u32(source.row - stage.row) < u32(plan.piece_rows) && stage.column == slice);
        EXPECT(source.owner != rank || !is_read_in_place(plan, rank, source.row, source.byte));
      }
    }
  }
  // What no pull brings, tiles read from the rank's own x.
  for (int block = 0; block < plan.blocks; ++block) {
    for (int place = 0; place < plan.slices; ++place) {
      const bool own = place < plan.own_slices || lies_in_own_shard(plan, rank, block);
      EXPECT(counted.at(arrival_counter(plan, block, place), 0) == (own ? 0 : pieces));
      for (int i = 0; i < pieces; ++i) EXPECT(pulled.at(block * pieces + i, place) == !own);
      if (!own) continue;
      const int start = slice_at(plan, rank, place) * kSliceBytes;
      const ShardPlace first = origin_of(plan, block * kBlockRows, start);
      const int last_row = std::min((block + 1) * kBlockRows, plan.total_rows) - 1;
      const ShardPlace last =
          origin_of(plan, last_row, std::min(start + kSliceBytes, plan.row_bytes) - kVectorBytes);
      EXPECT(first.owner == rank && last.owner == rank &&
             last.row - first.row == last_row % kBlockRows);
      EXPECT(is_read_in_place(plan, rank, first.row, first.byte) &&
             is_read_in_place(plan, rank, last.row, last.byte));
    }
  }
}

// A tile's legs take each step once, in the order of the slices that it waits for.
void check_legs(const Plan& plan, int rank) {
  Coverage taken(plan.steps, 1);
  for (int step = 0, index = 0, place = 0; step < plan.steps; ++index) {
    const Leg leg = leg_at(plan, rank, index);
    EXPECT(index < kMaxParts && leg.end > step && leg.end <= plan.steps);
    EXPECT(leg.x_start == leg.w_start - (leg.x == 1 ? rank * plan.shard_row_bytes.value : 0));
    for (int byte = leg.w_start; step < leg.end; ++step, byte += kStepBytes) {
      place += step == steps_in(plan, rank, place + 1);
      EXPECT(byte / kSliceBytes == slice_at(plan, rank, place) &&
             (leg.x == 1) == (place < plan.own_slices));
      taken.add(byte / kStepBytes, 0);
    }
  }
  EXPECT(taken.all(1) && steps_in(plan, rank, plan.slices) == plan.steps);
}

// ---- Reductions ----

// Returns the flags that the partial tiles post to each owner.
Indices check_partials(const Problem& problem, const Plan& plan) {
  const u64 end = u64(plan.total_rows) * (plan.strips << plan.wide) * kPanelRowBytes;
  EXPECT(end <= workspace_needed(problem));
  EXPECT(end <= u64{1} << 32);  // The movers' offsets have 32 bits.
  EXPECT(plan.chunks == ceil_div(plan.owned_rows, kBlockRows));
  Indices flags(kFlagsPerPeer), counters(kRowCounters);
  for (int chunk = 0; chunk < plan.chunks; ++chunk) {
    for (int strip = 0; strip < plan.own_strips; ++strip) {
      flags.take(partial_flag(plan, chunk, strip));
      for (int owner = 0; owner < plan.ranks; ++owner) {
        counters.take(partial_counter(plan, owner, chunk, strip));
      }
    }
  }
  if (plan.hidden) return flags;

  // Shares follow one another without a gap, and each lies in one block and one chunk.
  Coverage stored(plan.ranks, plan.chunks);
  int next = 0;
  for (int row = 0, block = 0; row < plan.dealt_rows; ++row) {
    block += row == block_end(plan, block);
    const ChunkShare share = share_from(plan, row);
    if (share.rows == 0) continue;
    EXPECT(row == next);
    next += share.rows;
    EXPECT(next <= block_end(plan, block));
    for (int inside = row; inside < next; ++inside) {
      const OwnedRow at = owner_of(plan, inside);
      EXPECT(at.owner == share.owner && at.local / kBlockRows == share.chunk);
    }
    EXPECT(share.chunk_rows == std::min(kBlockRows, plan.owned_rows - share.chunk * kBlockRows));
    stored.add(share.owner, share.chunk, share.rows);
    EXPECT(stored.at(share.owner, share.chunk) <= share.chunk_rows);
  }
  EXPECT(next == plan.dealt_rows);
  return flags;
}

// Tiles of a reduction wait for no transfer, and sums only for tiles. So the queues cannot block
// one another if every spread comes after its sum, and all ranks share one order.
void check_sums(const Plan& plan, Indices flags) {
  const bool spreads = plan.kind == Kind::kAllReduce;
  EXPECT(spreads == (plan.transfers > plan.sums));
  EXPECT(plan.piece_rows > 0 && kBlockRows % plan.piece_rows == 0);
  const int pieces = ceil_div(plan.owned_rows, plan.piece_rows);
  const int panels = plan.own_strips << plan.wide;
  Coverage summed(pieces, panels), spread(pieces, panels);
  std::vector<Transfer> sum_of_piece(plan.sums, {TransferKind::kStage, 0, 0, 0});
  for (int ticket = 0; ticket < plan.transfers; ++ticket) {
    const Transfer transfer = transfer_at(plan, 0, ticket);
    const Transfer last_rank = transfer_at(plan, plan.ranks - 1, ticket);
    EXPECT(last_rank.kind == transfer.kind && last_rank.piece == transfer.piece);
    EXPECT(last_rank.row == transfer.row && last_rank.column == transfer.column);
    EXPECT(transfer.row % plan.piece_rows == 0);
    Transfer& sum = sum_of_piece.at(transfer.piece);
    if (transfer.kind == TransferKind::kSum) {
      // Even a piece past the last row awaits its chunk's flag.
      EXPECT(transfer.row / kBlockRows < plan.chunks && transfer.column < panels);
      EXPECT(
          flags.has(partial_flag(plan, transfer.row / kBlockRows, transfer.column >> plan.wide)));
      if (spreads) flags.take(summed_flag(plan, transfer.piece));
      sum = transfer;
    } else {
      EXPECT(transfer.kind == TransferKind::kSpread && sum.kind == TransferKind::kSum);
      EXPECT(sum.row == transfer.row && sum.column == transfer.column);
    }
    if (transfer.row >= plan.owned_rows) continue;
    Coverage& covered = transfer.kind == TransferKind::kSum ? summed : spread;
    covered.add(transfer.row / plan.piece_rows, transfer.column);
  }
  EXPECT(summed.all(1));
  EXPECT(spread.all(spreads ? 1 : 0));
}

// Every word of the output has one cell in each of a slot's arrays, and all of those fit.
void check_cells(const Plan& plan) {
  const int arrays = plan.splits + (plan.route == Route::kTwoHops);
  EXPECT(std::int64_t(arrays) * plan.cells * kVectorBytes <= inbox_slot_bytes(plan.ranks));
  EXPECT(plan.transfers == ceil_div(plan.cells, kCellsPerPiece));
  constexpr int kWordBytes = 4;
  Coverage words(plan.owned_rows, plan.row_bytes / kWordBytes);
  for (int cell = 0; cell < plan.cells; ++cell) {
    const CellPlace at = locate_cell(plan, cell);
    EXPECT(cell_index(plan, 1, at.group, at.local_row, at.across) == plan.cells + cell);
    for (int word : {0, 1}) {
      const int byte = at.group * kGroupBytes + word_offset(plan.wide, at.across, word);
      if (byte < plan.row_bytes) words.add(at.local_row, byte / kWordBytes);
    }
  }
  EXPECT(words.all(1));
}

// ---- Rotation ----

// Where rank 0 works on `row`, this is where `rank` works.
int rotated(const Plan& plan, int rank, int row) {
  if (!plan.deals_rows || plan.pushes()) return row;
  if (plan.gathers() && !plan.on_grid) {
    // Segments off the block grid move by the nearest whole blocks above.
    const int shift = ceil_div(rank * plan.segment.value, kBlockRows) * kBlockRows;
    return (row + shift) % (plan.blocks * kBlockRows);
  }
  const OwnedRow at = owner_of(plan, row);
  return row_of(plan, (at.owner + rank) % plan.ranks, at.local);
}

// A reduction's blocks off the grid straddle owners, so no rotation maps them onto one another.
bool rotates(const Plan& plan) {
  return plan.gathers() || !plan.deals_rows || plan.pushes() || plan.on_grid;
}

void check_rotation(const Plan& plan, int rank) {
  for (int ticket = 0; ticket < plan.tile_pairs; ++ticket) {
    for (int half = 0; half < kClusterCtas; ++half) {
      const Tile base = tile_at(plan, 0, ticket, half), tile = tile_at(plan, rank, ticket, half);
      EXPECT(tile.strip == base.strip && tile.strips == base.strips);
      EXPECT((tile.block < plan.blocks) == (base.block < plan.blocks));
      if (base.block >= plan.blocks || !rotates(plan)) continue;
      EXPECT(block_start(plan, tile.block) == rotated(plan, rank, block_start(plan, base.block)));
    }
  }
  for (int ticket = 0; ticket < plan.transfers; ++ticket) {
    const Transfer base = transfer_at(plan, 0, ticket), own = transfer_at(plan, rank, ticket);
    EXPECT(own.kind == base.kind && own.column == base.column && own.piece == base.piece);
    // Only a pull names one of the GEMM's rows; the others count within their owner's.
    EXPECT(own.row ==
           (base.kind == TransferKind::kPull ? rotated(plan, rank, base.row) : base.row));
  }
}

// ---- Cases ----

// How many cases had each feature, so that the caller can tell that all were reached.
std::map<std::string, int> tally;

void check_plan(const Case& c) {
  EXPECT(check_limits(c.problem).empty());
  const Plan plan = make_plan(c.problem, c.tuning, hopper(c.clusters));
  EXPECT(plan.spare_clusters >= 0 && plan.spare_clusters < c.clusters);
  check_rows(c.problem, plan);
  check_columns(c.problem, plan);
  for (int rank = 0; rank < plan.ranks; ++rank) {
    check_tiles(plan, rank);
    check_rotation(plan, rank);
  }
  if (plan.kind == Kind::kAllGather) {
    const std::map<int, Transfer> stage_of_flag = check_stages(c.problem, plan);
    for (int rank = 0; rank < plan.ranks; ++rank) {
      check_pulls(plan, rank, stage_of_flag);
      check_legs(plan, rank);
    }
  } else if (plan.pushes()) {
    check_cells(plan);
  } else {
    check_sums(plan, check_partials(c.problem, plan));
  }
  ++tally[plan.side_by_side ? "side_by_side" : "stacked"];
  ++tally[plan.padding != 0 ? "padded" : plan.on_grid ? "on_grid" : "off_grid"];
  ++tally[!plan.pushes() ? "workspace" : plan.deals_rows ? "two_hops" : "one_hop"];
  if (plan.hidden) ++tally["hidden"];
  if (plan.wide) ++tally["wide"];
  if (plan.tail_strips < plan.tile_strips) ++tally["narrow_tail"];
  if (plan.splits > 1) ++tally["split"];
  if (plan.tile_sweep.middle > 0) ++tally["several_bands"];
}

void check(const Case& c) {
  ++tally["cases"];
  try {
    check_plan(c);
  } catch (const std::exception& error) {
    constexpr int kMostReports = 10;
    if (++tally["failures"] > kMostReports) return;
    std::fprintf(stderr, "%s\n  in %s\n", error.what(), describe(c).c_str());
  }
}

Case random_case(Dice& dice, Kind collective) {
  const int ranks = dice.between(2, kMaxRanks);
  const int most_rows = dice.one_of({600, 4000, 16000}), most_width = dice.one_of({512, 4096});
  Problem problem = dice.problem(collective, ranks, most_rows, most_width);
  if (problem.gathers() && !problem.widens() && problem.parts <= 2 && dice.between(0, 2) == 0) {
    problem.epilogue = {.activation = Activation::kSilu, .gated = true};
    problem.n[problem.parts - 1] = problem.n[0] * (problem.parts == 1 ? 2 : 1);
  }
  const Tuning tuning = dice.tuning();
  return {problem, tuning, dice.one_of({1, 2, 8, 16, 57, 66, dice.between(1, 72)})};
}

void check_shape(Kind collective, int ranks, int rows, int n, int k) {
  const bool whole = collective == Kind::kAllReduce;
  Dice dice(1);
  for (int outer : {1, whole ? 1 : 4}) {
    const int segment = whole ? rows : rows / ranks / outer;
    const Problem problem = plain_problem(collective, ranks, outer, segment, n, k);
    for (int clusters : {1, 8, 57, 66}) check({problem, {}, clusters});
    for (int i = 0; i < 4; ++i) check({problem, dice.tuning(), 66});
  }
}

// The most rows that check_limits() accepts, where the flags and counters run out.
void check_largest() {
  for (Kind collective : {Kind::kAllGather, Kind::kReduceScatter, Kind::kAllReduce}) {
    for (int ranks : {2, 5, 8}) {
      const bool gather = collective == Kind::kAllGather;
      const int wide = 32768, n = gather ? 64 : wide, k = gather ? wide : 64;
      Problem problem = plain_problem(collective, ranks, 1, 0, n, k);
      for (int step = 1 << 26; step > 0; step /= 2) {
        problem.rows += step;
        if (!check_limits(problem).empty()) problem.rows -= step;
      }
      check({problem, {}, 66});
    }
  }
}

// Ranks whose problems or flag numbers differ must not take each other for a match.
void check_signatures() {
  std::map<u64, std::string> seen;
  Dice dice(2);
  for (int i = 0; i < 3000; ++i) {
    Case c = random_case(dice, Kind(i % 3));
    for (int variant = 0; variant < 4; ++variant) {
      c.problem.set_formats(DType(variant % 2), Layout(variant / 2));
      const Tuning tuning = dice.tuning();
      const Plan plan = make_plan(c.problem, tuning, hopper(c.clusters));
      std::string meaning = describe({c.problem, {}, 0}) + std::to_string(variant);
      if (plan.kind != Kind::kAllGather) {
        for (int ticket = 0; ticket < plan.transfers; ticket += 1 + plan.transfers / 16) {
          const Transfer t = transfer_at(plan, 0, ticket);
          for (int value : {int(t.kind), t.row, t.column}) meaning += ' ' + std::to_string(value);
        }
      }
      // A signature carries the hash's top 48 bits.
      EXPECT(seen.emplace(plan.signature >> 16, meaning).first->second == meaning);
      ++tally["cases"];
    }
  }
}

}  // namespace
}  // namespace jax_overlap

int main(int count, char** arguments) {
  using namespace jax_overlap;
  const std::vector<std::string> words(arguments + 1, arguments + count);
  const auto number = [&](int i) { return std::stoi(words.at(i)); };
  if (words.at(0) == "random") {
    Dice dice(number(1));
    for (int i = 0; i < number(2); ++i) check(random_case(dice, Kind(number(1))));
  } else if (words[0] == "shape") {
    check_shape(Kind(number(1)), number(2), number(3), number(4), number(5));
  } else if (words[0] == "largest") {
    check_largest();
  } else if (words[0] == "signatures") {
    check_signatures();
  }
  for (const auto& [feature, cases] : tally) std::printf("%s %d\n", feature.c_str(), cases);
  return tally.contains("failures") || tally.empty();
}
