// A pushed all-reduce's transfers. Each lane sums one cell of the inbox. If the call takes two hops,
// it then sends that sum to the peers, and takes the same cell of theirs.
#pragma once

#include "kernels/common/epilogue.cuh"
#include "kernels/fused/movers/turn.cuh"

namespace jax_overlap {

template <typename Formats>
class CellPiece {
 public:
  JO_DEVICE CellPiece(Turn& turn, const Transfer& transfer)
      : turn_(turn),
        plan_(turn.plan),
        call_(turn.call),
        cell_(transfer.piece * kCellsPerPiece + ptx::lane_now()),
        place_(locate_cell(plan_, cell_)) {}

  JO_DEVICE bool run() {
    Cell* const* slots = turn_.exchange.incoming;
    const int rank = call_.rank, ranks = plan_.ranks;
    const u32 exists = cell_ < plan_.cells ? ~0u : 0u;
    const int hop_bytes =
        __popc(__ballot_sync(ptx::kAllLanes, exists)) * int(sizeof(Cell)) * (ranks - 1);
    const Epilogue& epilogue = turn_.job.operands.epilogue[0];
    Terms terms[2] = {};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (has_work(epilogue) && has_word(i)) terms[i] = Terms::load(epilogue, byte_of(i) / kBytes);
    }

    Cell cells[kMaxRanks] = {};
    const u32 sources = ((1u << ranks * plan_.splits) - 1) & exists;
    if (plan_.movers) { Cell own[1]; await_cells(call_, slots + rank, exists & 1, cell_, own, rank); }  // LAB
    if (!turn_.begin(await_cells(call_, slots, sources, cell_, cells), hop_bytes * plan_.splits)) {
      return false;
    }
    const u32 sum[2] = {add(cells, 0, terms[0]), add(cells, 1, terms[1])};

    const bool again = plan_.route == Route::kTwoHops;
    const u32 peers = again ? ((1u << ranks) - 1) & ~(1u << rank) & exists : 0;
    const int second = cell_ + cell_index(plan_, plan_.splits, 0, 0, 0);
    const u32 mark = mark_of(call_);
#pragma unroll
    for (int peer = 0; peer < kMaxRanks; ++peer) {
      post_cell_if(peers >> peer & 1, turn_.exchange.outgoing[peer] + second, mark, sum[0], sum[1]);
    }
    store(rank, sum[0], sum[1]);
    clear_cells(slots, sources, cell_);
    if (!again) return true;

    if (!Turn::all_arrived(await_cells(call_, slots, peers, second, cells))) return false;
    turn_.cross_link(hop_bytes);
#pragma unroll
    for (int peer = 0; peer < kMaxRanks; ++peer) {
      if (peers >> peer & 1) store(peer, cells[peer].word(0), cells[peer].word(1));
    }
    clear_cells(slots, peers, second);
    return true;
  }

 private:
  static_assert(kCellsPerPiece == 32, "one per lane");
  static constexpr int kBytes = element_bytes(Formats::kOut);
  using Terms = ColumnTerms<Formats::kOut, u32>;

  JO_DEVICE int byte_of(int word) const {
    return place_.group * kGroupBytes + word_offset(plan_.wide, place_.across, word);
  }

  JO_DEVICE bool has_word(int word) const { return byte_of(word) < plan_.row_bytes; }

  // In the order of the slots, so that every rank gets the same bits.
  JO_DEVICE u32 add(const Cell (&cells)[kMaxRanks], int word, const Terms& terms) const {
    float sums[2] = {};
    if (plan_.wide) {
#pragma unroll
      for (const Cell& cell : cells) Word<DType::kFloat32>::add(sums, cell.word(word));
      return Word<DType::kFloat32>::pack(sums);
    }
#pragma unroll
    for (const Cell& cell : cells) Word<Formats::kOut>::add(sums, cell.word(word));
    terms.apply(sums);
    return Word<Formats::kOut>::pack(sums);
  }

  JO_DEVICE void store(int owner, u32 first, u32 second) const {
    const int row = place_.local_row + (plan_.deals_rows ? owner * plan_.owned_rows : 0);
    if (row >= plan_.total_rows) return;
    std::byte* to = static_cast<std::byte*>(turn_.job.operands.out[0]) + row * plan_.row_bytes;
    if (has_word(0)) *reinterpret_cast<u32*>(to + byte_of(0)) = first;
    if (has_word(1)) *reinterpret_cast<u32*>(to + byte_of(1)) = second;
  }

  Turn& turn_;
  const Plan& plan_;
  Call& call_;
  const int cell_;
  const CellPlace place_;
};

}  // namespace jax_overlap
