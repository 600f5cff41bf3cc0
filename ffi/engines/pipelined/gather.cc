// The pipelined engine's all-gather.
#include "ffi/engines/pipelined/run.h"

namespace jax_overlap::pipelined {

void Run::gather() {
  const Operands& io = call_.operands;
  const int rank = member_.rank;
  const bool in_pieces = !others_.empty(), sends_later = in_pieces && layout_.relays;
  std::vector<Transfer> staging;
  if (!sends_later) {
    staging.push_back(transfer(shard_at(io.x[0]), shard_at(own_workspace()), rank, layout_.all()));
  }
  // A matmul of the rank's own shard alone reads it in place.
  if (!problem_.drops_gathered || !in_pieces || layout_.interleaves) {
    staging.push_back(transfer(shard_at(io.x[0]), part_of(io.gathered, rank), rank, layout_.all()));
  }
  if (sends_later) order(main_, out_);
  hold_back(call_.instruments.delayed_transfer == 0, sends_later ? out_ : main_);
  copy_on_sms(staging);
  stage_scales();
  if (!sends_later) {
    exchange(kOfferedFlag);
    pull_scales();
  }
  if (in_pieces) return gather_in_pieces();
  pull_into_gathered(layout_.all());
  multiply(own_[0]);
}

// In each beat one piece is multiplied, the next is pulled, and a relay sends the one after that.
// The matmuls of the rank's own shard fill the first beats.
void Run::gather_in_pieces() {
  const int count = int(others_.size()), lead = layout_.relays ? 2 : 1;
  const int first_on_engine = layout_.interleaves ? 1 : 0;
  // Every peer reads the same copy, which goes out in the pieces that the first is pulled in.
  const auto is_sent = [&](int i) {
    return layout_.relays && i >= 0 && i < count && others_[i].index == i;
  };
  for (int beat = 0; beat < count + lead; ++beat) {
    const int pulled = beat + 1 - lead;
    if (is_sent(pulled)) {
      order(out_, main_);
      exchange(kOfferedFlag + pulled);
      if (pulled == 0) pull_scales();
    }
    if (is_sent(pulled) || pulled == first_on_engine) order(main_, in_);
    if (pulled > 0) order(in_, main_);
    if (is_sent(beat)) {
      const Runs x = shard_at(call_.operands.x[0]);
      copy_on_engine(transfer(x, shard_at(own_workspace()), member_.rank, others_[beat]), out_);
    }
    if (pulled >= 0 && pulled < count) pull_into_gathered(others_[pulled]);
    if (beat >= lead) {
      multiply(others_[beat - lead]);
    } else if (!own_.empty()) {
      multiply(own_[beat]);
    }
  }
}

void Run::pull_into_gathered(const Piece& piece) {
  std::vector<Transfer> pulls;
  for (int step = 1; step < problem_.ranks; ++step) {
    const int owner = ahead(step);
    if (piece.owner != owner && piece.owner != Piece::kEveryOwner) continue;
    pulls.push_back(transfer(shard_at(member_.workspaces[owner]),
                             part_of(call_.operands.gathered, owner), owner, piece));
  }
  // No matmul runs beside the first range of rows.
  const bool alone = piece.owner == Piece::kEveryOwner && piece.first == 0;
  hold_back(call_.instruments.delayed_transfer == (alone ? 1 : piece.step), alone ? main_ : in_);
  if (alone) return copy_on_sms(pulls);
  for (const Transfer& pull : pulls) copy_on_engine(pull, in_);
}

void Run::stage_scales() {
  if (problem_.staged_scales() == 0) return;
  const std::int64_t rows = problem_.input_rows();
  auto* staged = reinterpret_cast<float*>(own_workspace() + problem_.shard_bytes());
  copy_scales({1,
               {{{1, problem_.scale_columns(), rows},
                 call_.operands.x_scale,
                 {0, rows, problem_.x_scaling != Scaling::kTensor},
                 staged,
                 {0, rows, 1}}}});
}

void Run::pull_scales() {
  if (problem_.staged_scales() == 0) return;
  ScaleCopies copies{problem_.ranks};
  for (int owner = 0; owner < problem_.ranks; ++owner) {
    copies.each[owner] = {
        {problem_.scale_columns(), problem_.outer, problem_.rows},
        reinterpret_cast<float*>(member_.workspaces[owner] + problem_.shard_bytes()),
        {problem_.input_rows(), problem_.rows, 1},
        call_.operands.gathered_scale + owner * problem_.rows,
        {problem_.gemm_rows(), layout_.batch_rows, 1}};
  }
  copy_scales(copies);
}

}  // namespace jax_overlap::pipelined
