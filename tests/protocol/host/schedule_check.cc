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
    for (int half = 0; half < kClusterBlocks; ++half) {
      const Tile tile = tile_at(plan, rank, ticket, half);
      const int end = std::min(tile.strip + tile.strips, plan.strips);
      for (int strip = tile.strip; strip < end && tile.block < plan.blocks; ++strip) {
        visit(tile.block, strip);
      }
    }
  }
}

void check_rows(const Problem& problem, const Plan& plan) {
  const bool whole = problem.collective == Collective::kAllReduce;
  EXPECT(plan.total_rows == problem.outer * problem.rows * (whole ? 1 : problem.ranks));
  EXPECT(plan.dealt_rows >= plan.total_rows);
  EXPECT(plan.dealt_rows == plan.owned_rows * (plan.one_hop ? 1 : plan.ranks));
  EXPECT(plan.blocks == ceil_div(plan.dealt_rows, kBlockRows) * plan.splits);
  EXPECT(plan.splits == 1 || (plan.one_hop && plan.side_by_side && plan.blocks == plan.splits));
  EXPECT(plan.splits * plan.ranks <= kMaxRanks);
  const int segment = whole ? plan.owned_rows : int(problem.rows);
  for (int row = 0; row < plan.dealt_rows; ++row) {
    const OwnedRow at = owner_of(plan, row);
    EXPECT(at.owner == row / segment % plan.ranks);
    EXPECT(at.local == row / segment / plan.ranks * segment + row % segment);
    EXPECT(at.run_after == segment - row % segment);
    EXPECT(row_of(plan, at.owner, at.local) == row);
  }
}

void check_columns(const Problem& problem, const Plan& plan) {
  const bool gather = problem.collective == Collective::kAllGather;
  int strip = 0, steps = 0;
  for (int output = 0; output < (gather ? problem.parts : 1); ++output) {
    for (int column = 0; column < problem.n[output]; column += kStripColumns) {
      const StripPlace place = locate_strip(plan, strip++);
      EXPECT(place.output == output && place.column == column);
    }
  }
  EXPECT(strip == plan.strips);
  for (; strip < plan.strips + kClusterBlocks * kMaxTileStrips; ++strip) {
    const StripPlace place = locate_strip(plan, strip);
    EXPECT(place.output < plan.outputs && place.column >= problem.n[place.output]);
  }
  for (int part = 0; part < (gather ? 1 : problem.parts); ++part) {
    EXPECT(plan.part_steps[part] * plan.splits ==
           ceil_div(int(problem.k[part]) * problem.x.bytes(), kStepBytes));
    steps += plan.part_steps[part];
  }
  EXPECT(steps == plan.steps);
}

void check_tiles(const Plan& plan, int rank) {
  EXPECT(plan.tile_strips <= kMaxTileStrips);
  for (int ticket = 0; ticket < plan.tile_pairs; ++ticket) {
    const Tile first = tile_at(plan, rank, ticket, 0), second = tile_at(plan, rank, ticket, 1);
    // An empty tile would end the queue, and a wider one would overrun its stage of the ring.
    EXPECT(first.strips >= 1 && first.strips <= plan.tile_strips);
    EXPECT(first.block < plan.blocks && first.strip < plan.strips);
    // Each block loads half of what the two share.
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

// Returns the ticket that posts each staged flag. Every rank has to stage alike.
std::map<int, int> check_stages(const Problem& problem, const Plan& plan) {
  EXPECT(u64(plan.owned_rows) * plan.row_bytes <= workspace_needed(problem));
  EXPECT(plan.slices == ceil_div(int(problem.k[0]) * problem.x.bytes(), kSliceBytes));
  Coverage staged(ceil_div(plan.owned_rows, kGatherRows), plan.slices);
  Indices flags(kFlagsPerPeer);
  std::map<int, int> ticket_of_flag;
  for (int ticket = 0; ticket < plan.transfers; ++ticket) {
    const Transfer stage = transfer_at(plan, 0, ticket);
    for (int rank = 1; rank < plan.ranks; ++rank) {
      const Transfer other = transfer_at(plan, rank, ticket);
      EXPECT(other.kind == stage.kind);
      EXPECT(stage.kind == TransferKind::kPull ||
             (other.row == stage.row && other.column == stage.column));
    }
    if (stage.kind != TransferKind::kStage) continue;
    EXPECT(stage.row % kGatherRows == 0);
    staged.add(stage.row / kGatherRows, stage.column);
    flags.take(staged_flag(plan, stage.row, stage.column));
    ticket_of_flag[staged_flag(plan, stage.row, stage.column)] = ticket;
  }
  EXPECT(staged.all(1));
  return ticket_of_flag;
}

void check_pulls(const Plan& plan, int rank, const std::map<int, int>& ticket_of_flag) {
  Coverage pulled(plan.blocks * kGatherPiecesPerBlock, plan.slices);
  // The last block zeroes this many counters.
  Coverage counted(plan.blocks * plan.slices, 1);
  EXPECT(plan.blocks * plan.slices <= kRowCounters);
  for (int ticket = 0; ticket < plan.transfers; ++ticket) {
    const Transfer pull = transfer_at(plan, rank, ticket);
    if (pull.kind == TransferKind::kStage) continue;
    EXPECT(pull.kind == TransferKind::kPull && pull.row % kGatherRows == 0);
    pulled.add(pull.row / kGatherRows, pull.column);
    counted.add(arrival_counter(plan, pull.row / kBlockRows, pull.column), 0);
    int checked_flag = -1;
    for (int row = pull.row; row < pull.row + kGatherRows; ++row) {
      const OwnedRow source = owner_of(plan, std::min(row, plan.total_rows - 1));
      const int flag = staged_flag(plan, source.local, pull.column);
      if (source.owner == rank || flag == checked_flag) continue;
      checked_flag = flag;
      // The flag belongs to the piece with this row, which comes earlier in its owner's queue.
      const int posted_by = ticket_of_flag.at(flag);
      const Transfer stage = transfer_at(plan, source.owner, posted_by);
      EXPECT(u32(source.local - stage.row) < kGatherRows && stage.column == pull.column);
      EXPECT(posted_by < ticket);
    }
  }
  EXPECT(pulled.all(1));
  EXPECT(counted.all(kGatherPiecesPerBlock));

  for (int block = 0; block < plan.blocks; ++block) {
    if (!lies_in_own_shard(plan, rank, block)) continue;
    for (int row : {block * kBlockRows, (block + 1) * kBlockRows - 1}) {
      const OwnedRow at = owner_of(plan, row);
      EXPECT(at.owner == rank && at.local == row - rank * plan.segment.value);
    }
  }
}

// ---- Reductions ----

// Returns the flags that the partial tiles post to each owner.
Indices check_partials(const Problem& problem, const Plan& plan) {
  const u64 end = partial_offset(plan.total_rows, plan.strips - 1, plan.total_rows, 0) /
                  kStripRowBytes * kStripRowBytes;
  EXPECT(plan.splits == 1 || split_offset(plan, 1) == int(end));
  EXPECT(end * plan.splits <= (plan.one_hop ? kInboxSlotBytes : workspace_needed(problem)));
  EXPECT(end <= u64{1} << 32);  // The movers' offsets have 32 bits.
  EXPECT(plan.chunks == ceil_div(plan.owned_rows, kBlockRows));
  Indices flags(plan.one_hop ? kInboxFlags : kFlagsPerPeer), counters(kRowCounters);
  for (int chunk = 0; chunk < plan.chunks * plan.splits; ++chunk) {
    for (int strip = 0; strip < plan.strips; ++strip) {
      flags.take(partial_flag(plan, chunk, strip));
      for (int owner = 0; owner < plan.ranks && !plan.one_hop; ++owner) {
        counters.take(partial_counter(plan, owner, chunk, strip));
      }
    }
  }
  if (plan.one_hop) return flags;

  // Shares follow one another without a gap, and each lies in one block and one chunk.
  Coverage stored(plan.ranks, plan.chunks);
  int next = 0;
  for (int row = 0; row < plan.blocks * kBlockRows; ++row) {
    const ChunkShare share = share_from(plan, row);
    if (share.rows == 0) continue;
    EXPECT(row == next);
    next += share.rows;
    EXPECT((next - 1) / kBlockRows == row / kBlockRows);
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
  const bool spreads = plan.collective == Collective::kAllReduce && !plan.one_hop;
  EXPECT(spreads == (plan.transfers > plan.sums));
  EXPECT(plan.piece_rows > 0 && kBlockRows % plan.piece_rows == 0);
  const int pieces = ceil_div(plan.owned_rows, plan.piece_rows);
  Coverage summed(pieces, plan.strips), spread(pieces, plan.strips);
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
      EXPECT(transfer.row / kBlockRows < plan.chunks && transfer.column < plan.strips);
      EXPECT(flags.has(partial_flag(plan, transfer.row / kBlockRows, transfer.column)));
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

// ---- Rotation ----

// Where rank 0 works on `row`, this is where `rank` works.
int rotated(const Plan& plan, int rank, int row) {
  if (plan.one_hop) return row;
  if (plan.collective == Collective::kAllGather) {
    // Segments off the block grid move by the nearest whole blocks above.
    const int shift = ceil_div(rank * plan.segment.value, kBlockRows) * kBlockRows;
    return (row + shift) % (plan.blocks * kBlockRows);
  }
  const OwnedRow at = owner_of(plan, row);
  return row_of(plan, (at.owner + rank) % plan.ranks, at.local);
}

// A reduction's blocks off the grid straddle owners, so no rotation maps them onto one another.
bool rotates(const Plan& plan) {
  return plan.collective == Collective::kAllGather || plan.one_hop ||
         plan.segment.value % kBlockRows == 0;
}

void check_rotation(const Plan& plan, int rank) {
  for (int ticket = 0; ticket < plan.tile_pairs; ++ticket) {
    for (int half = 0; half < kClusterBlocks; ++half) {
      const Tile base = tile_at(plan, 0, ticket, half), tile = tile_at(plan, rank, ticket, half);
      EXPECT(tile.strip == base.strip && tile.strips == base.strips);
      EXPECT((tile.block < plan.blocks) == (base.block < plan.blocks));
      if (base.block >= plan.blocks || !rotates(plan)) continue;
      EXPECT(tile.block * kBlockRows == rotated(plan, rank, base.block * kBlockRows));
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
  EXPECT(plan.movers >= 1);  // A gather's tiles wait for them.
  check_rows(c.problem, plan);
  check_columns(c.problem, plan);
  for (int rank = 0; rank < plan.ranks; ++rank) {
    check_tiles(plan, rank);
    check_rotation(plan, rank);
  }
  if (plan.collective == Collective::kAllGather) {
    const std::map<int, int> ticket_of_flag = check_stages(c.problem, plan);
    for (int rank = 0; rank < plan.ranks; ++rank) check_pulls(plan, rank, ticket_of_flag);
  } else {
    check_sums(plan, check_partials(c.problem, plan));
  }
  ++tally[plan.side_by_side ? "side_by_side" : "stacked"];
  ++tally[plan.segment.value % kBlockRows == 0 ? "on_grid" : "off_grid"];
  ++tally[plan.one_hop ? "one_hop" : "workspace"];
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

Case random_case(Dice& dice, Collective collective) {
  const int ranks = dice.between(2, kMaxRanks);
  const int most_rows = dice.one_of({600, 4000, 16000}), most_width = dice.one_of({512, 4096});
  const Problem problem = dice.problem(collective, ranks, most_rows, most_width);
  const Tuning tuning = dice.tuning();
  return {problem, tuning, dice.one_of({1, 2, 8, 16, 57, 66, dice.between(1, 72)})};
}

void check_shape(Collective collective, int ranks, int rows, int n, int k) {
  const bool whole = collective == Collective::kAllReduce;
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
  for (Collective collective :
       {Collective::kAllGather, Collective::kReduceScatter, Collective::kAllReduce}) {
    for (int ranks : {2, 5, 8}) {
      const bool gather = collective == Collective::kAllGather;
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
    Case c = random_case(dice, Collective(i % 3));
    for (int variant = 0; variant < 4; ++variant) {
      c.problem.set_formats(DType(variant % 2), Layout(variant / 2));
      const Tuning tuning = dice.tuning();
      const Plan plan = make_plan(c.problem, tuning, hopper(c.clusters));
      std::string meaning = describe({c.problem, {}, 0}) + std::to_string(variant);
      if (plan.collective != Collective::kAllGather) {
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
    for (int i = 0; i < number(2); ++i) check(random_case(dice, Collective(number(1))));
  } else if (words[0] == "shape") {
    check_shape(Collective(number(1)), number(2), number(3), number(4), number(5));
  } else if (words[0] == "largest") {
    check_largest();
  } else if (words[0] == "signatures") {
    check_signatures();
  }
  for (const auto& [feature, cases] : tally) std::printf("%s %d\n", feature.c_str(), cases);
  return tally.contains("failures") || tally.empty();
}
