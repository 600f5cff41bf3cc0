// The pipelined engine's reduce-scatter and all-reduce.
#include "ffi/cuda/runtime.h"
#include "ffi/engines/pipelined/run.h"

namespace jax_overlap::pipelined {

void Run::reduce() {
  const Operands& io = call_.operands;
  const int first_owner = layout_.one_hop ? 0 : member_.rank;
  const u64 width =
      layout_.one_hop ? layout_.workspace_bytes : layout_.rows_of(member_.rank) * layout_.row_bytes;
  Sum sum{problem_.out.dtype, problem_.ranks, u64(problem_.outer), width, layout_.row_bytes};
  for (int rank = 0; rank < problem_.ranks; ++rank) {
    sum.from[rank] = part_of(member_.workspaces[rank], first_owner);
  }
  if (layout_.relays) {
    sum.from[member_.rank] = layout_.by_shard ? slot(0) : part_of(scratch(), first_owner);
  }
  if (layout_.by_shard) {
    reduce_in_pieces(sum.from);
  } else {
    multiply(own_[0]);
    const Transfer product{{scratch(), 0}, {own_workspace(), 0}, layout_.workspace_bytes, 1};
    if (layout_.relays) copy_on_sms({&product, 1});
    exchange(kOfferedFlag);
    hold_back(call_.instruments.delayed_transfer == 0, main_);
  }
  sum.epilogue = io.epilogue[0];
  if (problem_.scatters() || layout_.one_hop) {
    sum.to = bytes_at(io.out[0]);
    return check_cuda(launch_sum(sum, main_), "summing partial products");
  }
  // A relay pulls the peers' sums of one piece while it writes its own of the next.
  const std::int64_t rows = layout_.relays ? layout_.piece_rows : layout_.share;
  for (int index = 0; index * rows < layout_.share; ++index) {
    sum_and_spread(sum, {member_.rank, 0, index, index * rows, rows});
  }
}

// In each beat one piece is multiplied and the last is pulled. A relay sends that one instead, and
// pulls the one before. The matmuls of the rank's own rows fill the last beats. `partials` are
// redirected to their local copies.
void Run::reduce_in_pieces(Runs (&partials)[kMaxRanks]) {
  const int count = int(others_.size()), lag = layout_.relays;
  for (int beat = 0; beat < count + lag; ++beat) {
    multiply(beat < count ? others_[beat] : own_[0]);
    if (layout_.relays && beat > 0) order(out_, main_);
    if (layout_.relays && beat < count) {
      const Piece& sent = others_[beat];
      order(main_, out_);
      hold_back(call_.instruments.delayed_transfer == 0, out_);
      copy_on_engine(
          transfer(slot(sent.step), part_of(own_workspace(), sent.owner), sent.owner, sent), out_);
    }
    if (beat < lag) continue;

    // What a relay pulls takes the place of what it has just sent.
    const Piece& piece = others_[beat - lag];
    const int writer = ahead(problem_.ranks - piece.step);
    signal(
        {.flag = kOfferedFlag + piece.index, .readers = 1u << piece.owner, .writers = 1u << writer},
        main_);
    order(main_, in_);
    partials[writer] = slot(piece.step);
    hold_back(call_.instruments.delayed_transfer == piece.step, in_);
    copy_on_engine(transfer(part_of(member_.workspaces[writer], member_.rank), partials[writer],
                            member_.rank, piece),
                   in_);
  }
  multiply(own_.back());
  order(in_, main_);
}

// The second step of an all-reduce.
void Run::sum_and_spread(const Sum& all, const Piece& piece) {
  void* out = call_.operands.out[0];
  const u64 skipped = piece.first * layout_.row_bytes;
  Sum sum = all;
  for (Runs& term : std::span(sum.from, sum.count)) term.start += skipped;
  sum.width = layout_.rows_of(piece) * layout_.row_bytes;
  sum.to = part_of(out, member_.rank).start + skipped;
  sum.also_to = part_of(own_workspace(), member_.rank).start + skipped;
  check_cuda(launch_sum(sum, main_), "summing partial products");
  exchange(kSummedFlag + piece.index);

  std::vector<Transfer> pulls;
  for (int step = 1; step < problem_.ranks; ++step) {
    const int owner = ahead(step);
    pulls.push_back(
        transfer(part_of(member_.workspaces[owner], owner), part_of(out, owner), owner, piece));
  }
  if (!layout_.by_shard) {
    hold_back(call_.instruments.delayed_transfer == 1, main_);
    return copy_on_sms(pulls);
  }
  const cudaStream_t stream = piece.most_rows < layout_.share ? in_ : main_;
  order(main_, stream);
  for (int step = 1; step < problem_.ranks; ++step) {
    hold_back(call_.instruments.delayed_transfer == problem_.ranks + step, stream);
    copy_on_engine(pulls[step - 1], stream);
  }
  if (piece.first + piece.most_rows >= layout_.share) order(stream, main_);
}

}  // namespace jax_overlap::pipelined
