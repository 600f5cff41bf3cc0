#include "ffi/engines/pipelined/run.h"

#include "ffi/cuda/runtime.h"

namespace jax_overlap::pipelined {

Run::Run(const Member& member, const Launch& call, Blas& blas, const Streams& streams)
    : member_(member),
      call_(call),
      problem_(call.problem),
      layout_(call.problem, call.tuning),
      own_(layout_.own_pieces(member.rank)),
      others_(layout_.other_pieces(member.rank)),
      name_{member.group, call.operands.position, call.problem.ranks, layout_.hash ^ call.identity},
      blas_(blas),
      main_(streams.main),
      in_(streams.in),
      out_(streams.out),
      event_(streams.event) {}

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

std::byte* Run::scratch() const { return bytes_at(call_.operands.scratch, kBlasWorkspaceBytes); }

Runs Run::slot(int step) const {
  const int index = (step == 0 ? problem_.ranks : step) - 1;
  return shard_at(scratch() + index * problem_.outer * layout_.share * layout_.row_bytes);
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

void Run::copy_scales(const ScaleCopies& copies) {
  if (copies.count != 0) check_cuda(launch_scale_copies(copies, main_), "copying scales");
}

void Run::copy_stand_ins(std::span<const Realignment::Copy> copies) {
  for (const auto& [to, from, bytes] : copies) {
    check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, main_), "aligning an array");
  }
}

}  // namespace jax_overlap::pipelined
