// The pipelined engine: cuBLASLt multiplies shard by shard while the copy engines pull the next.
//
// Every wait is a signal on the caller's stream, between two matmuls, since a matmul leaves no room
// on any SM. The side stream only copies. All is enqueued in the order of its dependencies, so the
// call also ends where streams take turns.
#include <span>

#include "ffi/cuda/devices.h"
#include "ffi/cuda/runtime.h"
#include "ffi/engines/engine.h"
#include "ffi/engines/pipelined/blas.h"
#include "ffi/engines/pipelined/layout.h"
#include "kernels/pipelined/steps.h"

namespace jax_overlap {
namespace {

// A reduction offers each piece of a shard under a flag of its own, from kOfferedFlag up.
constexpr int kSummedFlag = 0, kOfferedFlag = 1;
constexpr Piece kAllRows{.owner = -1};

class Pipeline final : public Launcher {
 public:
  explicit Pipeline(const CardShare& share);

  void prepare(const Member& member, const Launch& call) override;
  void enqueue(const Member& member, const Launch& call, cudaStream_t stream) override;

 private:
  class Run;

  Blas blas_;
  std::shared_ptr<CUstream_st> side_;
  std::shared_ptr<CUevent_st> event_;
};

class Pipeline::Run {
 public:
  Run(Pipeline& pipeline, const Member& member, const Launch& call, cudaStream_t stream)
      : pipeline_(pipeline),
        member_(member),
        call_(call),
        problem_(call.problem),
        layout_(call.problem, call.tuning),
        pieces_(layout_.by_shard ? layout_.pieces(member.rank) : std::vector{kAllRows}),
        name_{member.group, call.operands.position, call.problem.ranks, layout_.hash},
        main_(stream),
        side_(pipeline.side_.get()) {}

  void prepare() {
    for (const Piece& piece : pieces_) {
      for_each_gemm(piece, [&](const Gemm& gemm, const GemmOperands& operands) {
        pipeline_.blas_.prepare(gemm, operands, side_);
      });
    }
  }

  void enqueue() {
    const Realignment& realignment = call_.realignment;
    copy_stand_ins({realignment.input, std::size_t(realignment.inputs)});
    // The workspace is free once every rank has left the last call.
    signal({.enters = true}, main_);
    gathers() ? gather() : reduce();
    check_cuda(launch_leave(name_, results(), main_), "ending a pipelined call");
    copy_stand_ins({realignment.result, std::size_t(realignment.results)});
  }

 private:
  bool gathers() const { return layout_.gathers; }
  int ahead(int distance) const { return (member_.rank + distance) % problem_.ranks; }
  u64 width_of(int owner) const { return layout_.rows_of(owner) * layout_.row_bytes; }
  std::byte* own_workspace() const { return member_.workspaces[member_.rank]; }

  // One owner's rows in an array that has all ranks', and a shard on its own.
  Runs rows_in(const void* array, int owner) const {
    return {bytes_at(array, layout_.first_row(owner) * layout_.row_bytes),
            layout_.batch_rows * layout_.row_bytes};
  }
  Runs shard_at(const void* array) const {
    return {bytes_at(array), layout_.share * layout_.row_bytes};
  }

  void copy_stand_ins(std::span<const Realignment::Copy> copies) {
    for (const auto& [to, from, bytes] : copies) {
      check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, main_), "aligning an array");
    }
  }

  void gather() {
    const Operands& io = call_.operands;
    Copies staging = no_copies();
    add(staging, shard_at(io.x[0]), shard_at(own_workspace()), member_.rank);
    add(staging, shard_at(io.x[0]), rows_in(io.gathered, member_.rank), member_.rank);
    hold_back(call_.instruments.delayed_transfer == 0, main_);
    copy_on_sms(staging);
    exchange(kOfferedFlag);

    const auto from = [&](int owner) { return shard_at(member_.workspaces[owner]); };
    if (!layout_.by_shard) {
      pull_on_sms(from, io.gathered);
      return multiply(kAllRows);
    }
    order(main_, side_);
    for (std::size_t i = 0; i < pieces_.size(); ++i) {
      if (i > 0) order(side_, main_);
      if (i + 1 < pieces_.size()) {
        const Piece& next = pieces_[i + 1];
        copy_on_engine(from(next.owner), rows_in(io.gathered, next.owner), next, side_);
      }
      multiply(pieces_[i]);
    }
  }

  void reduce() {
    const Operands& io = call_.operands;
    const int first_owner = layout_.one_hop ? 0 : member_.rank;
    const bool spreads = problem_.all_reduces() && !layout_.one_hop;
    Sum sum{problem_.partial.dtype, problem_.ranks, u64(problem_.outer),
            layout_.one_hop ? layout_.workspace_bytes : width_of(member_.rank), layout_.row_bytes};
    for (int rank = 0; rank < problem_.ranks; ++rank) {
      sum.from[rank] = rows_in(member_.workspaces[rank], first_owner);
    }
    if (layout_.by_shard) {
      multiply_and_pull(sum.from);
    } else {
      multiply(kAllRows);
      exchange(kOfferedFlag);
      hold_back(call_.instruments.delayed_transfer == 0, main_);
    }
    sum.epilogue = io.epilogue[0];
    sum.to = spreads ? rows_in(io.out[0], member_.rank).start : bytes_at(io.out[0]);
    sum.also_to = spreads ? rows_in(own_workspace(), member_.rank).start : nullptr;
    check_cuda(launch_sum(sum, main_), "summing partial products");
    if (!spreads) return;

    exchange(kSummedFlag);
    const auto from = [&](int owner) { return rows_in(member_.workspaces[owner], owner); };
    if (!layout_.by_shard) return pull_on_sms(from, io.out[0]);
    for (int step = 1; step < problem_.ranks; ++step) {
      const Piece shard{ahead(step), problem_.ranks + step, 0, 0, layout_.share};
      copy_on_engine(from(shard.owner), rows_in(io.out[0], shard.owner), shard, main_);
    }
  }

  // Own rows come last, beside the last copy. `partials` are redirected to their local copies.
  void multiply_and_pull(Runs (&partials)[kMaxRanks]) {
    const u64 shard_bytes = problem_.outer * layout_.share * layout_.row_bytes;
    for (const Piece& piece : pieces_) {
      multiply(piece);
      if (piece.step == 0) break;
      const int writer = ahead(problem_.ranks - piece.step);
      signal({.flag = kOfferedFlag + piece.index,
              .readers = 1u << piece.owner,
              .writers = 1u << writer},
             main_);
      order(main_, side_);
      Piece own = piece;
      own.owner = member_.rank;
      partials[writer] =
          shard_at(bytes_at(call_.scratch, kBlasWorkspaceBytes + (piece.step - 1) * shard_bytes));
      copy_on_engine(rows_in(member_.workspaces[writer], member_.rank), partials[writer], own,
                     side_);
    }
    order(side_, main_);
  }

  // A gather has one matmul per weight. A reduction adds its parts' products in the workspace.
  template <typename Visit>
  void for_each_gemm(const Piece& piece, Visit visit) const {
    const Operands& io = call_.operands;
    const bool all = piece.owner == kAllRows.owner;
    const std::int64_t rows = all ? problem_.outer * layout_.batch_rows : layout_.rows_of(piece);
    const u64 skipped = all ? 0 : layout_.first_row(piece.owner) + piece.first;
    const Format product = gathers() ? problem_.out : problem_.partial;
    for (int part = 0; rows > 0 && part < problem_.parts; ++part) {
      const std::int64_t n = problem_.n_of(part), k = problem_.k_of(part);
      const void* bias = gathers() ? io.epilogue[part].bias : nullptr;
      const void* x = gathers() ? io.gathered : io.x[part];
      const void* to = gathers() ? io.out[part] : own_workspace();
      visit(Gemm{problem_.x.dtype, problem_.w, product.dtype, problem_.tf32, bias != nullptr,
                 !gathers() && part > 0, all ? 1 : problem_.outer, layout_.batch_rows, rows, n, k},
            GemmOperands{bytes_at(x, skipped * k * problem_.x.bytes()), io.w[part], bias,
                         bytes_at(to, skipped * n * product.bytes()), call_.scratch});
    }
  }

  void multiply(const Piece& piece) {
    hold_back(call_.instruments.delayed_tile == piece.step, main_);
    for_each_gemm(piece, [&](const Gemm& gemm, const GemmOperands& operands) {
      pipeline_.blas_.enqueue(gemm, operands, main_);
    });
  }

  void signal(const Signal& what, cudaStream_t stream) {
    check_cuda(launch_signal(name_, what, stream), "signalling the peers");
  }

  void exchange(int flag) {
    const u32 peers = ((1u << problem_.ranks) - 1) & ~(1u << member_.rank);
    signal({.flag = flag, .readers = peers, .writers = peers}, main_);
  }

  void hold_back(bool chosen, cudaStream_t stream) {
    if (chosen && call_.instruments.delay_ns != 0) signal({call_.instruments.delay_ns}, stream);
  }

  // What is enqueued on `later` from now on follows what `earlier` holds now.
  void order(cudaStream_t earlier, cudaStream_t later) {
    check_cuda(cudaEventRecord(pipeline_.event_.get(), earlier), "marking a stream");
    check_cuda(cudaStreamWaitEvent(later, pipeline_.event_.get(), 0), "ordering two streams");
  }

  Copies no_copies() const { return {0, u64(problem_.outer)}; }

  void add(Copies& copies, const Runs& from, const Runs& to, int owner) const {
    copies.from[copies.count] = from;
    copies.to[copies.count] = to;
    copies.width[copies.count++] = width_of(owner);
  }

  void copy_on_sms(const Copies& copies) {
    check_cuda(launch_copies(copies, main_), "copying shards");
  }

  // With nothing to overlap, one kernel is quicker than a copy for each peer.
  template <typename From>
  void pull_on_sms(From from, void* to) {
    Copies pulls = no_copies();
    for (int step = 1; step < problem_.ranks; ++step) {
      add(pulls, from(ahead(step)), rows_in(to, ahead(step)), ahead(step));
    }
    hold_back(call_.instruments.delayed_transfer == 1, main_);
    copy_on_sms(pulls);
  }

  // `from` and `to` are the piece's whole shard.
  void copy_on_engine(Runs from, Runs to, const Piece& piece, cudaStream_t stream) {
    hold_back(call_.instruments.delayed_transfer == piece.step, stream);
    const u64 width = layout_.rows_of(piece) * layout_.row_bytes;
    if (width == 0) return;
    from.start += piece.first * layout_.row_bytes;
    to.start += piece.first * layout_.row_bytes;
    check_cuda(problem_.outer == 1
                   ? cudaMemcpyAsync(to.start, from.start, width, cudaMemcpyDefault, stream)
                   : cudaMemcpy2DAsync(to.start, to.pitch, from.start, from.pitch, width,
                                       problem_.outer, cudaMemcpyDefault, stream),
               "pulling a shard");
  }

  Results results() const {
    Results all{};
    for_each_result(problem_, call_.operands, [&](void* array, u64 bytes) {
      all.start[all.count] = array;
      all.bytes[all.count++] = bytes;
    });
    return all;
  }

  Pipeline& pipeline_;
  const Member& member_;
  const Launch& call_;
  const Problem& problem_;
  const ShardLayout layout_;
  const std::vector<Piece> pieces_;
  const CallName name_;
  const cudaStream_t main_, side_;
};

int usable_sms(const CardShare& share) {
  if (share.reserved_sms == 0) return 0;
  return device_facts(share.device).multiprocessors - share.reserved_sms;
}

Pipeline::Pipeline(const CardShare& share) : blas_(usable_sms(share)) {
  check_cuda(load_steps(), "loading the pipelined engine's kernels");
  cudaStream_t stream = nullptr;
  check_cuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
  side_ = {stream, cudaStreamDestroy};
  cudaEvent_t event = nullptr;
  check_cuda(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "creating an event");
  event_ = {event, cudaEventDestroy};
}

void Pipeline::prepare(const Member& member, const Launch& call) {
  Run(*this, member, call, nullptr).prepare();
}

void Pipeline::enqueue(const Member& member, const Launch& call, cudaStream_t stream) {
  Run(*this, member, call, stream).enqueue();
}

Needs needs(const Problem& problem, const Tuning& tuning) {
  const ShardLayout layout(problem, tuning);
  return {layout.workspace_bytes, layout.scratch_bytes, layout.one_hop};
}

std::unique_ptr<Launcher> make_launcher(const CardShare& share) {
  return std::make_unique<Pipeline>(share);
}

}  // namespace

const Engine kPipelinedEngine{"pipelined", check_pipelined_limits, needs, make_launcher};

}  // namespace jax_overlap
