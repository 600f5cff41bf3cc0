#include "ffi/engines/pipelined/run.h"

#include <algorithm>

#include "ffi/cuda/runtime.h"

namespace jax_overlap::pipelined {

Run::Run(const Member& member, const Launch& call, Blas& blas, const Streams& streams)
    : member_(member),
      call_(call),
      problem_(call.problem),
      layout_(call.problem, call.tuning),
      own_(layout_.own_pieces(member.rank)),
      others_(layout_.other_pieces(member.rank)),
      name_{member.group, call.operands.position, call.problem.ranks, layout_.hash},
      blas_(blas),
      main_(streams.main),
      in_(streams.in),
      out_(streams.out),
      event_(streams.event) {}

// A gather has one matmul per weight. A reduction adds up its parts' products.
template <typename Visit>
void Run::for_each_gemm(const Piece& piece, Visit visit) const {
  const Operands& io = call_.operands;
  const bool gathers = problem_.gathers(), all = piece.owner == Piece::kEveryOwner;
  const bool by_columns = problem_.hidden && !gathers;
  const std::int64_t rows = all ? piece.most_rows : layout_.rows_of(piece);
  const u64 skipped = piece.first + (all ? 0 : layout_.first_row(piece.owner));
  const Format product = gathers ? problem_.out : problem_.partial;
  for (int part = 0; part < problem_.parts; ++part) {
    const std::int64_t k = problem_.k_of(part), n = problem_.output_columns(gathers ? part : 0);
    const auto [left, columns] = piece.columns_of(n);
    if (rows == 0 || columns == 0) continue;
    const u64 x_row = k * problem_.x.bytes(), out_row = n * product.bytes();

    Runs x{bytes_at(gathers ? io.gathered : io.x[part], skipped * x_row),
           layout_.batch_rows * x_row};
    if (by_columns) {
      x = {bytes_at(io.x[part], piece.first * x_row), 0};
    } else if (gathers && piece.owner == member_.rank) {
      x = shard_at(io.x[0]);
    }
    const void* whole = gathers ? io.out[part] : layout_.relays ? scratch() : own_workspace();
    Runs to{bytes_at(whole, skipped * out_row),
            (by_columns ? layout_.share : layout_.batch_rows) * out_row};
    if (!gathers && !all && layout_.relays) {
      to = slot(piece.step);
      to.start += piece.first * out_row;
    }
    const std::int64_t column_step = problem_.transposed() ? k : 1;
    const std::int64_t w_left = left + (by_columns && !all ? piece.owner * n : 0);
    const void* bias = gathers ? io.epilogue[part].bias : nullptr;
    visit(Gemm{.x = problem_.x.dtype,
               .w = problem_.w,
               .out = product.dtype,
               .tf32 = problem_.tf32,
               .biased = bias != nullptr,
               .adds = !gathers && part > 0,
               .m = rows,
               .n = columns,
               .k = k,
               .w_columns = problem_.n_of(part),
               .out_columns = n,
               .batches = !all         ? problem_.outer
                          : by_columns ? problem_.ranks
                                       : 1,
               .x_step = std::int64_t(x.pitch / problem_.x.bytes()),
               .w_step = by_columns ? n * column_step : 0,
               .out_step = std::int64_t(to.pitch / product.bytes())},
          GemmOperands{x.start, bytes_at(io.w[part], w_left * column_step * problem_.w.bytes()),
                       bias != nullptr ? bytes_at(bias, left * problem_.bias.bytes()) : nullptr,
                       to.start + left * product.bytes(), call_.scratch});
  }
}

void Run::prepare() {
  const auto load = [&](const Piece& piece) {
    for_each_gemm(piece, [&](const Gemm& gemm, const GemmOperands& operands) {
      blas_.prepare(gemm, operands, in_);
    });
  };
  std::ranges::for_each(own_, load);
  std::ranges::for_each(others_, load);
}

void Run::enqueue() {
  const Realignment& realignment = call_.realignment;
  copy_stand_ins({realignment.input, std::size_t(realignment.inputs)});
  // The workspace is free once every rank has left the last call.
  signal({.enters = true}, main_);
  problem_.gathers() ? gather() : reduce();
  Results results{};
  for_each_result(problem_, call_.operands, [&](void* array, u64 bytes) {
    results.start[results.count] = array;
    results.bytes[results.count++] = bytes;
  });
  check_cuda(launch_leave(name_, results, main_), "ending a pipelined call");
  copy_stand_ins({realignment.result, std::size_t(realignment.results)});
}

Runs Run::part_of(const void* array, int owner) const {
  const u64 row = layout_.row_bytes;
  if (layout_.interleaves) return {bytes_at(array, owner * row), problem_.ranks * row};
  return {bytes_at(array, layout_.first_row(owner) * row), layout_.batch_rows * row};
}

Runs Run::shard_at(const void* array) const {
  return {bytes_at(array), (layout_.interleaves ? 1 : layout_.share) * layout_.row_bytes};
}

std::byte* Run::scratch() const { return bytes_at(call_.scratch, kBlasWorkspaceBytes); }

Runs Run::slot(int step) const {
  const int index = (step == 0 ? problem_.ranks : step) - 1;
  return shard_at(scratch() + index * problem_.outer * layout_.share * layout_.row_bytes);
}

void Run::multiply(const Piece& piece) {
  hold_back(call_.instruments.delayed_tile == piece.step, main_);
  for_each_gemm(piece, [&](const Gemm& gemm, const GemmOperands& operands) {
    blas_.enqueue(gemm, operands, main_);
  });
}

void Run::signal(const Signal& what, cudaStream_t stream) {
  check_cuda(launch_signal(name_, what, stream), "signalling the peers");
}

void Run::exchange(int flag) {
  const u32 peers = ((1u << problem_.ranks) - 1) & ~(1u << member_.rank);
  signal({.flag = flag, .readers = peers, .writers = peers}, main_);
}

void Run::hold_back(bool chosen, cudaStream_t stream) {
  if (chosen && call_.instruments.delay_ns != 0) signal({call_.instruments.delay_ns}, stream);
}

void Run::order(cudaStream_t earlier, cudaStream_t later) {
  if (earlier == later) return;
  check_cuda(cudaEventRecord(event_, earlier), "marking a stream");
  check_cuda(cudaStreamWaitEvent(later, event_, 0), "ordering two streams");
}

Run::Transfer Run::transfer(Runs from, Runs to, int owner, Piece piece) const {
  piece.owner = owner;
  const u64 rows = layout_.rows_of(piece), row = layout_.row_bytes;
  for (Runs* side : {&from, &to}) {
    side->start += piece.first * (layout_.interleaves ? side->pitch : row);
  }
  if (layout_.interleaves) return {from, to, row, rows};
  return {from, to, rows * row, u64(problem_.outer)};
}

void Run::copy_on_engine(const Transfer& what, cudaStream_t stream) {
  const auto& [from, to, width, runs] = what;
  if (width == 0) return;
  const bool dense = runs == 1 || (from.pitch == width && to.pitch == width);
  check_cuda(dense ? cudaMemcpyAsync(to.start, from.start, runs * width, cudaMemcpyDefault, stream)
                   : cudaMemcpy2DAsync(to.start, to.pitch, from.start, from.pitch, width, runs,
                                       cudaMemcpyDefault, stream),
             "copying a shard");
}

void Run::copy_on_sms(std::span<const Transfer> all) {
  if (all.empty()) return;
  Copies copies{0, all[0].runs};
  for (const Transfer& one : all) {
    copies.from[copies.count] = one.from;
    copies.to[copies.count] = one.to;
    copies.width[copies.count++] = one.width;
  }
  check_cuda(launch_copies(copies, main_), "copying shards");
}

void Run::copy_stand_ins(std::span<const Realignment::Copy> copies) {
  for (const auto& [to, from, bytes] : copies) {
    check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, main_), "aligning an array");
  }
}

}  // namespace jax_overlap::pipelined
