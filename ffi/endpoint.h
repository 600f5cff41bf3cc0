// One rank's end of a peer group. It knows neither XLA nor Python.
//
// Its life: create() on every rank; connect() to each peer; activate(); calls; close(). Between
// processes, close() frees memory that peers have mapped, so every rank first does drain() and
// detach(), and closes only once it has heard that its peers did too.
//
// Failures are std::runtime_error or std::invalid_argument. Every method selects its own device.
#pragma once

#include <array>
#include <atomic>
#include <functional>
#include <future>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "ffi/meeting.h"
#include "ffi/peer_memory.h"
#include "ffi/pipelined/pipeline.h"
#include "ffi/registry.h"
#include "kernels/group.h"
#include "kernels/problem.h"

namespace jax_overlap {

struct EndpointOptions {
  int device = 0;     // The CUDA ordinal.
  std::string key{};  // With `device`, how handlers find this endpoint.
  int position = 0;
  int rank = 0;
  int ranks = 1;
  u64 workspace_bytes = 0;
  double timeout_s = 600;
  u64 first_sequence = 1;
  float link_ns_per_byte = 0;
  u32 link_latency_ns = 0;
  int clusters = 0;  // Block pairs per launch. Zero takes all that the card holds.
  // For messages: the group's name, by default its key, and where each rank lives.
  std::string name{};
  std::vector<std::string> rank_labels{};
};

// What a probe found out about one peer.
struct LinkProof {
  bool store_arrived;  // The peer's store reached our mailbox.
  bool load_matched;   // Our load from the peer's workspace gave what the peer had put there.
};

class Endpoint : public std::enable_shared_from_this<Endpoint> {
 public:
  // Allocates, and loads the fused kernels if the card can run them.
  static std::shared_ptr<Endpoint> create(EndpointOptions options);
  ~Endpoint();

  // `clusters` holds the number in use.
  const EndpointOptions& options() const { return options_; }
  Group* group() const { return slot_.group; }
  Mailbox* mailbox() const;
  std::byte* workspace() const;

  // Set-up.

  IpcHandle ipc_handle();
  // A rank in this process. Its memory stays until we have detached.
  void connect(Endpoint& peer);
  // A rank in another process.
  void connect(int rank, const IpcHandle& handle);
  // Memory that the caller keeps alive until we have detached.
  void connect(int rank, Mailbox* mailbox, std::byte* workspace);

  // Every rank sends; once all have, every rank reads. Both use SMs. The result is by rank.
  void send_probe(u64 nonce);
  std::vector<LinkProof> read_probe(u64 nonce);
  // Bytes per second of SM loads from `rank`'s workspace into ours, which it overwrites.
  double pull_bandwidth(int rank);

  // Writes group() and enters the registry, which keeps this endpoint alive until it detaches.
  void activate();

  // Calls.

  // Throws fault_message() if the group has faulted.
  void check();
  // Enqueues one fused call, meeting the group's other ranks in this process before and after.
  // They must all pass the same `execution`. The endpoint's device must be current.
  void launch(const Problem& problem, const Operands& operands, const Tuning& tuning,
              const Instruments& instruments, u64 execution, cudaStream_t stream);
  // The same for the pipelined engine.
  void launch(const PipelinedCall& call, u64 execution, cudaStream_t stream);

  // For rigs that enqueue by themselves. The pipeline is made on first use, on the current device.
  Pipeline& pipeline();
  Seat seat() const;
  // For the mirror rig: where pipelined calls find `rank`'s workspace from now on.
  void redirect(int rank, std::byte* workspace);

  // The first fault. It does not wait for the device, and keeps its answer after close().
  std::optional<Fault> fault() const;
  std::string fault_message(const Fault& fault) const;

  // For tests. No rank may be in a call during poison(), which fills the workspace with NaN.
  void poison();
  bool guards_intact();

  // Closing.

  // Waits for all work on the device. Returns whether it ended within `seconds`.
  bool drain(double seconds);
  // After drain(): a call that a peer makes without us fails at once, not at its deadline. The
  // calls that we did make are not disturbed.
  void take_leave();
  // Makes the calls that wait, here and at the peers, end with a kClosed fault. It needs no SM.
  void interrupt();
  // Leaves the registry, marks group() closed and lets go of the peers' memory. Returns false if
  // the device stays busy; it may then be called again.
  bool detach();
  // Drains for up to timeout_s, interrupts what is left, detaches and frees. If the device stays
  // busy even so, it frees nothing and returns false.
  bool close();

 private:
  enum class State { kConnecting, kActive, kDetaching, kDetached };

  struct Peer {
    Mailbox* mailbox = nullptr;
    std::byte* workspace = nullptr;
    std::shared_ptr<const void> owner{};
  };

  explicit Endpoint(EndpointOptions options);

  double patience() const;
  const std::shared_ptr<PeerMemory>& memory() const;
  void require_vacant(int rank) const;
  void require_connected() const;
  void launch_together(u64 execution, cudaStream_t stream, const std::function<void()>& prepare,
                       const std::function<void()>& enqueue);
  void meet(u64 execution);
  void follow_last_call(cudaStream_t stream);
  void fail(const Fault& fault);
  void post_abort(const Fault& fault);

  EndpointOptions options_;
  Slot slot_;
  std::atomic<State> state_ = State::kConnecting;
  std::atomic<u64> final_report_ = 0;

  mutable std::mutex mutex_;  // Guards the next three.
  std::shared_ptr<PeerMemory> memory_;
  std::array<Peer, kMaxRanks> peers_;
  bool exported_ = false;

  // All ranks in this process use the meeting that the lowest of them made.
  const std::shared_ptr<Meeting> own_meeting_ = std::make_shared<Meeting>();
  std::shared_ptr<Meeting> meeting_ = own_meeting_;
  u32 local_ranks_ = 0;

  std::mutex launch_mutex_;  // Guards the next three.
  std::unique_ptr<Pipeline> pipeline_;
  u64 launches_ = 0;
  std::optional<cudaStream_t> last_stream_;

  std::mutex drain_mutex_;
  std::future<void> drained_;
};

}  // namespace jax_overlap
