// What an engine is to the rest of ffi/. jax_overlap/_engines/interface.py is its twin.
#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <memory>
#include <string>
#include <string_view>

#include "kernels/common/launch.h"
#include "kernels/protocol/group.h"

namespace jax_overlap {

// One rank's place in its group. A graph that holds one of `workspaces` must not outlive the group.
struct Member {
  Group* group;
  int rank;
  std::array<std::byte*, kMaxRanks> workspaces;
};

// What a group's calls may use of one device.
struct CardShare {
  int device;
  int clusters;      // The fused kernel's. Zero where the card cannot run it.
  int reserved_sms;  // Left to other work. `clusters` allows for them.
};

// An engine's state on one rank. Its device is current in every method, and one thread at a time
// uses it.
class Launcher {
 public:
  virtual ~Launcher() = default;

  // Does all that may wait for the device, so no peer in this process may be waiting for us.
  virtual void prepare(const Member&, const Launch&) {}
  virtual void enqueue(const Member& member, const Launch& launch, cudaStream_t stream) = 0;
  // The rows that Instruments::trace must have.
  virtual u64 trace_events(const Launch&) { return 0; }
};

// What one call takes. Tuning never changes `workspace_bytes`.
struct Needs {
  u64 workspace_bytes;
  u64 scratch_bytes;  // XLA allocates it, as a result that nothing reads.
  bool one_hop;       // An all-reduce in which every rank sums every row.
  bool pushes;        // An all-reduce that sends packets to the peers' inboxes.
  bool lines;         // The serving kernel takes it, and sends lines there.
};

struct Engine {
  std::string_view name;
  // Why it cannot take `problem`, with the remedy. Empty when it can.
  std::string (*refusal)(const Problem& problem);
  Needs (*needs)(const Problem& problem, const Tuning& tuning);
  // Throws std::invalid_argument if the card cannot run the engine.
  std::unique_ptr<Launcher> (*make_launcher)(const CardShare& share);
};

extern const Engine kFusedEngine, kPipelinedEngine;
inline constexpr std::array kEngines{&kFusedEngine, &kPipelinedEngine};

// Loads the fused kernels. Returns the clusters that the card holds, or 0 if it cannot run them.
int fused_clusters(int device);

}  // namespace jax_overlap
