// The pipelined engine: cuBLASLt multiplies shard by shard while the copy engines pull the next.
//
// Every wait is a signal on the caller's stream, between two matmuls, since a matmul leaves no room
// on any SM. The side stream only copies. All is enqueued in the order of its dependencies, so the
// call also ends where streams take turns.
#pragma once

#include <array>
#include <memory>

#include "ffi/pipelined/blas.h"
#include "kernels/group.h"

namespace jax_overlap {

struct PipelinedCall {
  Problem problem;
  Operands operands;
  Tuning tuning;
  Instruments instruments;  // A tile is a shard's matmul and a transfer its copy. It has no trace.
  void* scratch;            // ShardLayout::scratch_bytes.
};

// One rank's place in its group. Copies take these addresses from the host, so a graph that holds
// them must not outlive the group.
struct Seat {
  Group* group;
  int rank;
  std::array<std::byte*, kMaxRanks> workspaces;
};

// Its device must be current in every method, and one thread at a time may use it.
class Pipeline {
 public:
  Pipeline();

  // Does all that may wait for the device, so no peer in this process may be waiting for us.
  void prepare(const Seat& seat, const PipelinedCall& call);
  void enqueue(const Seat& seat, const PipelinedCall& call, cudaStream_t stream);

 private:
  class Run;

  Blas blas_;
  std::shared_ptr<CUstream_st> side_;
  std::shared_ptr<CUevent_st> event_;
};

}  // namespace jax_overlap
