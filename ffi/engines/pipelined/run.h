// One call of the pipelined engine: cuBLASLt multiplies piece by piece while the copy engines move
// the next. gather.cc and reduce.cc have the two schedules, matmuls.cc their matmuls, and run.cc
// their other steps.
//
// Every wait is a signal on the caller's stream, between two matmuls, since a matmul leaves no room
// on any SM. The other streams only copy. All is enqueued in the order of its dependencies, so the
// call also ends where streams take turns.
#pragma once

#include <span>
#include <vector>

#include "ffi/engines/engine.h"
#include "ffi/engines/pipelined/blas.h"
#include "ffi/engines/pipelined/layout.h"
#include "kernels/pipelined/steps.h"

namespace jax_overlap::pipelined {

struct Streams {
  cudaStream_t main;
  cudaStream_t in, out;  // Pulls from the peers; a relay's copies into the rank's own workspace.
  cudaEvent_t event;
};

class Run {
 public:
  Run(const Member& member, const Launch& call, Blas& blas, const Streams& streams);

  void prepare();
  void enqueue();

 private:
  // Each piece of a shard has a flag of its own, from one of these up.
  static constexpr int kOfferedFlag = 0, kSummedFlag = kMostPieces;

  struct Transfer {
    Runs from, to;
    u64 width, runs;
  };

  struct Matmul {
    Gemm gemm;
    GemmOperands operands;
    ScaleCopies scales;  // Into the scratch, in the form that cuBLAS takes.
  };

  void gather();
  void gather_in_pieces();
  void pull_into_gathered(const Piece& piece);
  void stage_scales();
  void pull_scales();

  void reduce();
  void reduce_in_pieces(Runs (&partials)[kMaxRanks]);
  void sum_and_spread(const Sum& all, const Piece& piece);

  int ahead(int distance) const { return (member_.rank + distance) % problem_.ranks; }
  std::byte* own_workspace() const { return member_.workspaces[member_.rank]; }
  // One owner's part of an array that has all ranks', and a shard on its own.
  Runs part_of(const void* array, int owner) const;
  Runs shard_at(const void* array) const;
  // The scratch for partial products: all of it, and the shard that a step pulls or relays.
  std::byte* scratch() const;
  Runs slot(int step) const;

  std::vector<Matmul> matmuls_of(const Piece& piece) const;
  Matmul matmul_of(const Piece& piece, int part) const;
  void add_scales(Matmul& matmul, int part, bool own) const;
  void multiply(const Piece& piece);

  void signal(const Signal& what, cudaStream_t stream);
  void exchange(int flag);
  void hold_back(bool chosen, cudaStream_t stream);
  // What is enqueued on `later` from now on follows what `earlier` holds now.
  void order(cudaStream_t earlier, cudaStream_t later);

  // `from` and `to` are the whole shard of `owner`.
  Transfer transfer(Runs from, Runs to, int owner, Piece piece) const;
  void copy_on_engine(const Transfer& what, cudaStream_t stream);
  // With nothing to overlap, one kernel is quicker than a copy for each.
  void copy_on_sms(std::span<const Transfer> all);
  void copy_scales(const ScaleCopies& copies);
  void copy_stand_ins(std::span<const Realignment::Copy> copies);

  const Member& member_;
  const Launch& call_;
  const Problem& problem_;
  const ShardLayout layout_;
  // In the order of their matmuls. A gather starts with the rank's own, and a reduction ends so.
  const std::vector<Piece> own_, others_;
  const CallName name_;
  Blas& blas_;
  const cudaStream_t main_, in_, out_;
  const cudaEvent_t event_;
};

}  // namespace jax_overlap::pipelined
