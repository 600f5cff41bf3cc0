// An endpoint's set-up and closing. endpoint_calls.cc and endpoint_faults.cc have what lies
// between.
#include "ffi/group/endpoint.h"

#include <algorithm>
#include <bit>
#include <cstddef>
#include <stdexcept>
#include <thread>
#include <tuple>
#include <utility>

#include "ffi/cuda/runtime.h"
#include "ffi/cuda/side_channel.h"

namespace jax_overlap {
namespace {

// How long a device may take over work that waits for no peer.
constexpr double kIdleWorkSeconds = 5;
constexpr double kLongestTimeout = 1e9;
constexpr u64 kCounterBytes = kRowCounters * sizeof(u32);

EndpointOptions completed(EndpointOptions options) {
  const auto require = [](bool holds, const std::string& what) {
    if (!holds) throw std::invalid_argument("an endpoint needs " + what);
  };
  require(options.ranks >= 1 && options.ranks <= kMaxRanks,
          "1 to " + std::to_string(kMaxRanks) + " ranks, not " + std::to_string(options.ranks));
  require(
      options.rank >= 0 && options.rank < options.ranks,
      "a rank below " + std::to_string(options.ranks) + ", not " + std::to_string(options.rank));
  require(options.workspace_bytes <= kLargestWorkspace, "a workspace that a device can address");
  require(options.timeout_s > 0, "a positive timeout_s");
  require(options.first_sequence >= 1, "a first_sequence of at least 1");
  const int most = fused_clusters(options.device);
  require(options.clusters >= 0 && options.clusters <= most,
          "at most the " + std::to_string(most) + " clusters that its card holds, not " +
              std::to_string(options.clusters));
  if (options.clusters == 0) options.clusters = most;
  if (!options.household) options.household = std::make_shared<Household>();
  if (options.name.empty()) options.name = "'" + options.key + "'";
  options.timeout_s = std::min(options.timeout_s, kLongestTimeout);
  return options;
}

void write_open(SideChannel& channel, Group* group, int open) {
  channel.write(reinterpret_cast<std::byte*>(group) + offsetof(Group, open), &open, sizeof(open));
}

// cudaDeviceSynchronize has no deadline, so it gets a thread that may be left behind. The result is
// false after an error, which also means that nothing runs any more.
std::future<bool> synchronize_in_background(int device) {
  std::packaged_task<bool()> task([device] {
    return cudaSetDevice(device) == cudaSuccess && cudaDeviceSynchronize() == cudaSuccess;
  });
  std::future<bool> done = task.get_future();
  std::thread(std::move(task)).detach();
  return done;
}

}  // namespace

std::shared_ptr<Endpoint> Endpoint::create(EndpointOptions options) {
  const std::shared_ptr<Endpoint> endpoint(new Endpoint(completed(std::move(options))));
  endpoint->options_.household->join([member = std::weak_ptr(endpoint)] {
    const auto alive = member.lock();
    return alive ? alive->trouble() : std::string();
  });
  return endpoint;
}

Endpoint::Endpoint(EndpointOptions options)
    : options_(std::move(options)),
      slot_(registry::claim(options_.device, options_.key)),
      local_ranks_(u32{1} << options_.rank) {
  try {
    // The probe keeps one word at the start of the workspace.
    const u64 bytes = std::max<u64>(options_.workspace_bytes, sizeof(u64));
    memory_ = options_.transport->allocate(options_.device, bytes, patience());
    private_memory_ = allocate_on(options_.device, kCounterBytes + kSpillBytes, "counters");
    SideChannel(options_.device, patience())
        .fill(private_memory_.get(), 0, kCounterBytes + kSpillBytes);
  } catch (...) {
    registry::release(options_.device, options_.key);
    throw;
  }
  std::atomic_ref(*slot_.report).store(0);
  peers_[options_.rank] = memory_->window_for(options_.device);
}

Endpoint::~Endpoint() {
  // Memory that a kernel or another process may still use stays until the process ends.
  if (!detach()) new auto(std::tuple(memory_, private_memory_, peers_));
  // Only close() knows that CUDA is still there.
  for (auto& [engine, launcher] : launchers_) static_cast<void>(launcher.release());
  if (exported_ && memory_) new auto(memory_);
}

double Endpoint::patience() const { return std::max(options_.timeout_s, kIdleWorkSeconds); }

const std::shared_ptr<PeerMemory>& Endpoint::memory() const {
  if (!memory_) throw std::runtime_error("the peer group " + options_.name + " is closed");
  return memory_;
}

Window Endpoint::window() const {
  const std::lock_guard lock(mutex_);
  return memory()->window_for(options_.device);
}

std::string Endpoint::handle() {
  const std::lock_guard lock(mutex_);
  std::string handle = memory()->handle();
  exported_ = true;
  return handle;
}

void Endpoint::require_vacant(int rank) const {
  if (state_ != State::kConnecting) {
    throw std::invalid_argument("peers are connected before an endpoint is activated or closed");
  }
  if (rank < 0 || rank >= options_.ranks || peers_[rank].mailbox != nullptr) {
    throw std::invalid_argument("rank " + std::to_string(rank) + " is not a peer that rank " +
                                std::to_string(options_.rank) + " of " +
                                std::to_string(options_.ranks) + " has yet to connect");
  }
}

void Endpoint::require_connected() const {
  for (int rank = 0; rank < options_.ranks; ++rank) {
    if (peers_[rank].mailbox == nullptr) {
      throw std::invalid_argument("rank " + std::to_string(options_.rank) +
                                  " is not connected to rank " + std::to_string(rank));
    }
  }
}

void Endpoint::connect(Endpoint& peer) {
  const int rank = peer.options_.rank;
  if (peer.options_.ranks != options_.ranks ||
      peer.options_.workspace_bytes != options_.workspace_bytes) {
    throw std::invalid_argument("peers must have the same ranks and workspace_bytes");
  }
  const std::shared_ptr<PeerMemory> theirs = [&] {
    const std::lock_guard lock(peer.mutex_);
    return peer.memory();
  }();
  const std::lock_guard lock(mutex_);
  require_vacant(rank);
  peers_[rank] = theirs->window_for(options_.device);
  if (rank < std::countr_zero(local_ranks_)) meeting_ = peer.own_meeting_;
  local_ranks_ |= u32{1} << rank;
}

void Endpoint::connect(int rank, const std::string& handle) {
  const std::lock_guard lock(mutex_);
  require_vacant(rank);
  peers_[rank] = options_.transport->open(options_.device, handle);
}

void Endpoint::connect(int rank, Window window) {
  const std::lock_guard lock(mutex_);
  require_vacant(rank);
  peers_[rank] = std::move(window);
}

void Endpoint::activate() {
  const std::lock_guard lock(mutex_);
  if (state_ != State::kConnecting) throw std::invalid_argument("an endpoint is activated once");
  require_connected();
  Group group{};
  group.rank = options_.rank;
  group.position = options_.position;
  group.traps = options_.traps;
  group.timeout_ns = u64(options_.timeout_s * 1e9);
  group.report = slot_.report;
  for (int rank = 0; rank < options_.ranks; ++rank) {
    group.mailbox[rank] = peers_[rank].mailbox;
    group.workspace[rank] = peers_[rank].workspace;
  }
  group.rows_done = static_cast<u32*>(private_memory_.get());
  group.spill = bytes_at(private_memory_.get()) + kCounterBytes;
  group.link_ns_per_byte = options_.link_ns_per_byte;
  group.link_latency_ns = options_.link_latency_ns;
  group.rehearses = options_.rehearses;
  group.sequence = options_.first_sequence;

  state_ = State::kActive;  // From here on, detach() has something to undo.
  SideChannel channel(options_.device, patience());
  static_assert(sizeof(Group) <= SideChannel::kBufferBytes, "a group is written in one copy");
  channel.write(slot_.group, &group, sizeof(group));
  write_open(channel, slot_.group, 1);
  registry::publish(options_.device, options_.key, shared_from_this());
  if (options_.traps) start_watching();
}

void Endpoint::poison() {
  const std::lock_guard lock(mutex_);
  constexpr int kNanByte = 0xff;  // In every floating-point format that we take.
  SideChannel(options_.device, patience())
      .fill(memory()->window_for(options_.device).workspace, kNanByte, options_.workspace_bytes);
}

bool Endpoint::guards_intact() {
  const std::lock_guard lock(mutex_);
  return memory()->guards_intact();
}

bool Endpoint::drain(double seconds) {
  const auto deadline = deadline_after(seconds);
  const std::lock_guard lock(drain_mutex_);
  // A sync that an earlier call began does not cover what was enqueued since.
  if (drained_.valid() && drained_.wait_until(deadline) != std::future_status::ready) return false;
  drained_ = synchronize_in_background(options_.device);
  if (drained_.wait_until(deadline) != std::future_status::ready) return false;
  context_lost_ = !drained_.get();
  return true;
}

void Endpoint::interrupt() {
  const Fault closed{FaultKind::kClosed, options_.rank, options_.rank, 0};
  meeting_->cancel(closed);
  post_abort(fault().value_or(closed));
}

bool Endpoint::detach() {
  const auto self = weak_from_this().lock();  // The registry's may be the last reference.
  // A launch under way holds the peers' addresses, so it ends first, and none follows.
  if (State active = State::kActive; state_.compare_exchange_strong(active, State::kDetaching)) {
    meeting_->cancel({FaultKind::kClosed, options_.rank, options_.rank, 0});
    const std::lock_guard launch_has_ended(launch_mutex_);
  }
  const std::lock_guard lock(mutex_);
  if (state_ == State::kDetached) return true;
  if (state_ != State::kConnecting) {
    registry::publish(options_.device, options_.key, nullptr);
    try {
      SideChannel channel(options_.device, kIdleWorkSeconds);
      write_open(channel, slot_.group, 0);
    } catch (const std::runtime_error&) {
      if (!drain(kIdleWorkSeconds) || !context_lost_) return false;
    }
  }
  // A kernel that started before the write above still follows the pointers.
  if (!drain(kIdleWorkSeconds)) return false;
  peers_ = {};
  final_report_ = std::atomic_ref(*slot_.report).load();
  state_ = State::kDetached;
  print_fault();
  registry::release(options_.device, options_.key);
  return true;
}

bool Endpoint::close() {
  const auto self = shared_from_this();
  if (state_ == State::kActive && !drain(options_.timeout_s)) {
    interrupt();
    drain(kIdleWorkSeconds);
  }
  if (!detach()) return false;
  const std::scoped_lock lock(launch_mutex_, mutex_);
  if (!launchers_.empty() && !context_lost_) {
    const DeviceScope scope(options_.device);
    launchers_.clear();
  }
  memory_.reset();
  private_memory_.reset();
  return true;
}

}  // namespace jax_overlap
