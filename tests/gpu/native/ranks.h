// The streams rig: the ranks of a group in one process, each on its own stream and share of the
// SMs, so that they truly run at once. Every result is checked on the device.
#pragma once

#include <array>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "ffi/group/endpoint.h"
#include "ffi/rig/owned.h"
#include "tests/gpu/native/pattern.h"

namespace jax_overlap::streams {

struct CallSpec {
  Problem problem;
  bool pipelined = false;
  Tuning tuning{};
  // Arrays start this many elements off their alignment: the operands in turn, then the results.
  std::array<int, 2> offsets{};
  int slow_rank = -1;  // It enters `pause_ns` late, and runs with `delays`.
  u32 pause_ns = 0;
  Instruments delays{};

  const Engine& engine() const { return pipelined ? kPipelinedEngine : kFusedEngine; }
};

std::string describe(const CallSpec& call);

using Program = std::vector<CallSpec>;
using Stream = std::shared_ptr<CUstream_st>;
using Graph = std::unique_ptr<CUgraphExec_st, cudaError_t (*)(cudaGraphExec_t)>;

// Rank 0 on a few SMs, whose flags come back to it. `take` allocates each peer's workspace.
std::shared_ptr<Endpoint> mirrored_endpoint(int ranks, u64 workspace_bytes,
                                            const std::function<std::byte*(u64)>& take);

struct RanksOptions {
  int ranks;
  int clusters = 0;  // Zero shares the card evenly.
  u64 first_sequence = 1;
  u32 skew_ns = 0;
  double timeout_s = 2;
  std::vector<Stream> streams{};  // By rank. Groups that share a stream share a "device".
};

class Ranks {
 public:
  explicit Ranks(RanksOptions options);
  ~Ranks();

  int clusters() const { return options_.clusters; }
  Endpoint& endpoint(int rank) const { return *ranks_[rank].endpoint; }
  cudaStream_t stream(int rank) const { return options_.streams[rank].get(); }
  Verdict* verdict_at(int rank) const { return static_cast<Verdict*>(ranks_[rank].verdict.get()); }

  // Enqueues on all ranks, call by call, so that no queue fills while a peer's is empty.
  void enqueue(std::span<const CallSpec> program);
  // For one rank, after prepare() on all.
  void prepare(int rank, std::span<const CallSpec> program);
  void enqueue_on(int rank, std::span<const CallSpec> program);
  // A graph per rank.
  std::vector<Graph> capture(std::span<const CallSpec> program);
  std::vector<Graph> capture(const std::function<void(int)>& enqueue_on_rank);
  void enqueue(const std::vector<Graph>& graphs);

  void wait();
  Verdict verdict(int rank);
  // Waits, and says what went wrong, if anything did: faults, results, guards, unchecked calls.
  std::string complaints(u64 calls);

 private:
  struct Rank {
    std::shared_ptr<Endpoint> endpoint;
    rig::Memory operands, results, scratch, verdict;
  };

  Drawn place(int rank, std::span<const CallSpec> program, int index) const;
  Launch launch_of(int rank, const CallSpec& call, const Operands& operands) const;
  void enqueue_step(int rank, std::span<const CallSpec> program, int index);

  RanksOptions options_;
  std::vector<Rank> ranks_;
};

}  // namespace jax_overlap::streams
