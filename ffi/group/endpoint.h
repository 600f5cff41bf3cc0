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
#include <future>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "ffi/engines/engine.h"
#include "ffi/group/household.h"
#include "ffi/group/meeting.h"
#include "ffi/group/registry.h"
#include "ffi/transport/transport.h"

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
  int clusters = 0;  // Per launch. Zero takes all that the card holds.
  int reserved_sms = 0;
  // For messages: the group's name, by default its key, and where each rank lives.
  std::string name{};
  std::vector<std::string> rank_labels{};
  std::shared_ptr<Household> household{};  // By default, one of its own.
  const Transport* transport = &kPeerTransport;
  // A failed call traps, which ends the CUDA context, and the fault goes to standard error.
  // Otherwise it fills its results with NaN.
  bool traps = false;
  bool rehearses = false;
};

// What a probe found out about one peer.
struct LinkProof {
  bool store_arrived;    // The peer's store reached our mailbox.
  bool load_matched;     // Our load from the peer's workspace gave what the peer had put there.
  bool packets_arrived;  // So did the burst that it stored before.
};

class Endpoint : public std::enable_shared_from_this<Endpoint> {
 public:
  // Allocates, and loads the fused kernels if the card can run them.
  static std::shared_ptr<Endpoint> create(EndpointOptions options);
  ~Endpoint();

  // `clusters` holds the number in use.
  const EndpointOptions& options() const { return options_; }
  Group* group() const { return slot_.group; }
  Window window() const;

  // Set-up.

  std::string handle();
  // A rank in this process. Its memory stays until we have detached.
  void connect(Endpoint& peer);
  // A rank in another process.
  void connect(int rank, const std::string& handle);
  // Memory that the caller keeps alive until we have detached.
  void connect(int rank, Window window);

  // Every rank sends; once all have, every rank reads. Both use SMs. The result is by rank.
  void send_probe(u64 nonce);
  std::vector<LinkProof> read_probe(u64 nonce);
  // Bytes per second of SM loads from all of `ranks` at once, kept up for about `seconds`.
  double pull_rate(const std::vector<int>& ranks, double seconds);

  // Writes group() and enters the registry, which keeps this endpoint alive until it detaches.
  void activate();

  // Calls.

  // Throws if a group of this household had failed or closed when `execution` began.
  void admit(std::int64_t execution);
  // Meets the group's other ranks in this process, unless it has in this execution. launch() does
  // it too, but a CUDA graph cannot, so a program calls this before its first graph.
  void enter(std::int64_t execution);
  // Throws if `engine` cannot take the call in this group.
  Needs needs(const Engine& engine, const Launch& launch) const;
  // Enqueues one call. The endpoint's device must be current. `execution` is the run of the
  // program, for which all ranks in this process pass the same.
  void launch(const Engine& engine, Launch launch, std::int64_t execution, cudaStream_t stream);
  // How often this rank's thread has waited for the others, and has launched into a graph.
  u64 meetings() const { return meetings_; }
  u64 captures() const { return captures_; }

  // For rigs that enqueue by themselves. A launcher is made on first use, on the current device.
  Launcher& launcher(const Engine& engine);
  Member member() const;
  void realign(Launch& launch);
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

  static constexpr std::int64_t kNoExecution = -1;  // As XLA has it.

  explicit Endpoint(EndpointOptions options);

  double patience() const;
  const std::shared_ptr<PeerMemory>& memory() const;
  void require_vacant(int rank) const;
  void require_connected() const;
  void require_active() const;
  std::string trouble() const;
  void meet(std::int64_t execution);
  void keep_in_step();
  Meeting::Visit visit();
  void conclude(const std::optional<Fault>& ended);
  void follow_last_call(cudaStream_t stream);
  void fail(const Fault& fault);
  void post_abort(const Fault& fault);
  void start_watching();
  bool watch();
  void print_fault();

  EndpointOptions options_;
  Slot& slot_;
  std::atomic<State> state_ = State::kConnecting;
  std::atomic<u64> final_report_ = 0;

  mutable std::mutex mutex_;  // Guards the next four.
  std::shared_ptr<PeerMemory> memory_;
  std::shared_ptr<void> private_memory_;
  std::array<Window, kMaxRanks> peers_;
  bool exported_ = false;

  // All ranks in this process use the meeting that the lowest of them made.
  const std::shared_ptr<Meeting> own_meeting_ = std::make_shared<Meeting>();
  std::shared_ptr<Meeting> meeting_ = own_meeting_;
  u32 local_ranks_ = 0;

  std::atomic<std::int64_t> admitted_ = kNoExecution;
  std::atomic<u64> meetings_ = 0, captures_ = 0;

  std::recursive_mutex launch_mutex_;  // Guards the next four, and the slot's copies.
  std::map<const Engine*, std::unique_ptr<Launcher>> launchers_;
  std::optional<std::int64_t> execution_;  // The last one in which the ranks met.
  u64 launches_ = 0;
  std::optional<cudaStream_t> last_stream_;

  std::mutex drain_mutex_;
  std::future<bool> drained_;
  std::atomic<bool> context_lost_ = false;  // As the last drain found.
};

}  // namespace jax_overlap
