// A pushed all-reduce's transfers. Each lane sums one cell of the inbox. If the call takes two
// hops, it then sends that sum to the peers, and takes the same cell of theirs.
#pragma once

#include "kernels/common/epilogue.cuh"
#include "kernels/fused/movers/turn.cuh"

namespace jax_overlap {

template <typename Config>
class CellPiece {
 public:
  JO_DEVICE CellPiece(Turn& turn, const Transfer& transfer)
      : turn_(turn),
        plan_(turn.plan),
        call_(turn.call),
        cell_(transfer.piece * kCellsPerPiece + ptx::lane_now()),
        place_(locate_cell(plan_, cell_)),
        to_(ptx::worked_out_now(static_cast<std::byte*>(turn.job.operands.out[0]) +
                                place_.local_row * plan_.row_bytes + byte_of(0))),
        rows_{ptx::worked_out_now(rows_with(0)), ptx::worked_out_now(rows_with(1))} {}

  JO_DEVICE bool run() {
    Cell* const* slots = turn_.exchange.incoming;
    const int rank = call_.rank, ranks = plan_.ranks;
    const u32 exists = cell_ < plan_.cells ? ~0u : 0u;
    const int hop_bytes =
        __popc(__ballot_sync(ptx::kAllLanes, exists)) * int(sizeof(Cell)) * (ranks - 1);
    const EpilogueOperands& epilogue = turn_.job.operands.epilogue[0];
    Terms terms[2] = {};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (has_work(epilogue) && has_word(i)) terms[i] = Terms::load(epilogue, byte_of(i) / kBytes);
    }

    Cell cells[kMaxRanks];
    const u32 sources = ((1u << ranks * plan_.splits) - 1) & exists;
    if (!turn_.begin(await_cells(call_, slots, sources, cell_, cells), hop_bytes * plan_.splits)) {
      return false;
    }
    const u32 sum[2] = {add(cells, 0, terms[0]), add(cells, 1, terms[1])};

    if (plan_.route == Route::kOneHop) {
      store_if(true, 0, sum[0], sum[1]);
      clear_cells(slots, sources, cell_);
      return true;
    }

    const u32 peers = ((1u << ranks) - 1) & ~(1u << rank) & exists;
    const int second = cell_ + cell_index(plan_, plan_.splits, 0, 0, 0);
    const u32 mark = mark_of(call_);
#pragma unroll
    for (int peer = 0; peer < kMaxRanks; ++peer) {
      post_cell_if(peers >> peer & 1, turn_.exchange.outgoing[peer] + second, mark, sum[0], sum[1]);
    }
    store_if(true, rank, sum[0], sum[1]);
    clear_cells(slots, sources, cell_);
    if (!all_arrived(await_cells(call_, slots, peers, second, cells))) return false;
    turn_.cross_link(hop_bytes);
#pragma unroll
    for (int peer = 0; peer < kMaxRanks; ++peer) {
      store_if(peers >> peer & 1, peer, cells[peer].word(0), cells[peer].word(1));
    }
    clear_cells(slots, peers, second);
    return true;
  }

 private:
  static_assert(kCellsPerPiece == 32, "one per lane");
  static constexpr int kBytes = element_bytes(Config::kOut);
  using Terms = ColumnTerms<Config::kOut, u32>;

  JO_DEVICE int byte_of(int word) const {
    return place_.group * kGroupBytes + word_offset(plan_.wide, place_.across, word);
  }

  JO_DEVICE bool has_word(int word) const { return byte_of(word) < plan_.row_bytes; }

  // In the order of the slots, so that every rank gets the same bits.
  JO_DEVICE u32 add(const Cell (&cells)[kMaxRanks], int word, const Terms& terms) const {
    float sums[2] = {};
    if (plan_.wide) {
#pragma unroll
      for (int i = 0; i < kMaxRanks; ++i) Word<DType::kFloat32>::add(sums, cells[i].word(word));
      return Word<DType::kFloat32>::pack(sums);
    }
#pragma unroll
    for (int i = 0; i < kMaxRanks; ++i) Word<Config::kOut>::add(sums, cells[i].word(word));
    terms.apply(sums);
    return Word<Config::kOut>::pack(sums);
  }

  // The output's rows from this cell's on, or none if the word lies past their end.
  JO_DEVICE int rows_with(int word) const {
    return cell_ < plan_.cells && has_word(word) ? plan_.total_rows - place_.local_row : 0;
  }

  JO_DEVICE void store_if(bool condition, int owner, u32 first, u32 second) const {
    const int row = owner * plan_.owned_rows;
    std::byte* to = to_ + u32(row * plan_.row_bytes);
    ptx::store_word_if(condition && row < rows_[0], to, first);
    ptx::store_word_if(condition && row < rows_[1], to + word_offset(plan_.wide, 0, 1), second);
  }

  Turn& turn_;
  const Plan& plan_;
  Call& call_;
  const int cell_;
  const CellPlace place_;
  std::byte* const to_;  // In the first owner's rows.
  const int rows_[2];
};

}  // namespace jax_overlap
