// How an endpoint learns of a fault, words it, and tells its peers.
#include <cstdio>
#include <cstdlib>
#include <sstream>
#include <stdexcept>
#include <thread>

#include "ffi/cuda/side_channel.h"
#include "ffi/group/endpoint.h"
#include "kernels/protocol/protocol.h"

namespace jax_overlap {
namespace {

// If an abort word cannot be written in this time, the kernels' own deadlines end their waits.
constexpr double kAbortSeconds = 2;
constexpr std::chrono::nanoseconds kWatchInterval(kReportNs / 4);

}  // namespace

std::optional<Fault> Endpoint::fault() const {
  // The slot's word belongs to the next endpoint once we have detached.
  const u64 live = std::atomic_ref(*slot_.report).load();
  const u64 word = state_ == State::kDetached ? final_report_.load() : live;
  return word == 0 ? std::nullopt : std::optional(Fault::unpack(word));
}

std::string Endpoint::fault_message(const Fault& fault) const {
  const auto who = [&](int rank) {
    const auto& labels = options_.rank_labels;
    return "rank " + std::to_string(rank) +
           (std::size_t(rank) < labels.size() ? " (" + labels[rank] + ")" : "");
  };
  std::ostringstream text;
  text << "jax_overlap: the peer group " << options_.name << " has failed: ";
  switch (fault.kind) {
    case FaultKind::kAbsent:
      text << who(fault.peer) << " did not enter call " << fault.call
           << " within timeout_s=" << options_.timeout_s << ", as " << who(fault.rank)
           << " found. See whether it died, failed or skipped the call; if it is only slow, raise "
              "timeout_s.";
      break;
    case FaultKind::kSilent:
      text << who(fault.peer) << " entered call " << fault.call << ", but its data did not reach "
           << who(fault.rank) << " within timeout_s=" << options_.timeout_s
           << ". See whether it died, and test the link with `jax-overlap doctor`.";
      break;
    case FaultKind::kMismatch:
      text << who(fault.peer) << " and " << who(fault.rank) << " disagree on call " << fault.call
           << ": its collective, shape, dtype, program or place in the program differs, or the "
              "former closed the group "
              "or exited without making it. Make the same calls in the same order on every rank, "
              "from one thread at a time.";
      break;
    case FaultKind::kMisplaced:
      text << who(fault.rank) << " ran call " << fault.call
           << " at another mesh position than it was set up for. Run on the mesh that was passed "
              "to initialize, with its devices in the same order.";
      break;
    case FaultKind::kClosed:
      text << who(fault.rank)
           << " closed the group while a call was pending. Wait for results before close(), and "
              "make the same calls on every rank.";
      break;
    case FaultKind::kBadRows:
      text << "in call " << fault.call << ", rows on " << who(fault.rank)
           << " names a token that does not exist. Keep each entry before group_sizes.sum() "
              "between 0 and ranks * tokens - 1.";
      break;
    case FaultKind::kBadSizes:
      text << "in call " << fault.call << ", group_sizes on " << who(fault.rank)
           << " has a negative entry, or sums past len(rows). Count each expert's rows, and give "
              "rows room for all of them. In mixture_of_experts the cause is that chosen names an "
              "expert that does not exist: keep it between -1 and the number of all ranks' experts "
              "less one.";
      break;
    default:
      text << "the kernel of " << who(fault.rank) << " stalled in call " << fault.call
           << " for timeout_s=" << options_.timeout_s
           << ". Raise timeout_s if the GPU is shared or being debugged; otherwise report a bug.";
  }
  text << " Results from that call on are invalid. ";
  if (options_.traps) {
    text << "Its execution fails with a CUDA error, after which this process cannot use the GPU. "
            "Restart the process.";
  } else {
    text << "To go on, close() the group on every process and initialize it again.";
  }
  return text.str();
}

std::string Endpoint::trouble() const {
  if (const auto found = fault()) return fault_message(*found);
  if (state_ == State::kActive) return {};
  return "jax_overlap: the peer group " + options_.name +
         " is closed; call jax_overlap.initialize again";
}

// Nobody joins the thread, since the child of a fork would not have it.
void Endpoint::start_watching() {
  std::thread([weak = weak_from_this()] {
    const auto goes_on = [&] {
      const auto endpoint = weak.lock();
      return endpoint && endpoint->watch();
    };
    while (goes_on()) std::this_thread::sleep_for(kWatchInterval);
  }).detach();
}

// Returns whether to look again.
bool Endpoint::watch() {
  if (state_ != State::kActive) return false;
  print_fault();
  Household& household = *options_.household;
  if (!household.has_failed()) return true;
  // This device may wait in one of XLA's collectives for one that has trapped. That never ends.
  if (household.has_several() && !drain(patience())) {
    std::fprintf(stderr,
                 "jax_overlap: CUDA device %d still waits for a GPU that has failed, so this "
                 "process ends. Mend the fault above, and start it again.\n",
                 options_.device);
    std::_Exit(EXIT_FAILURE);
  }
  return household.has_several();
}

void Endpoint::print_fault() {
  const auto found = options_.traps ? fault() : std::nullopt;
  if (found && options_.household->is_first_failure()) {
    std::fprintf(stderr, "%s\n", fault_message(*found).c_str());
  }
}

void Endpoint::fail(const Fault& fault) {
  meeting_->cancel(fault);
  u64 none = 0;
  if (state_ == State::kActive &&
      std::atomic_ref(*slot_.report).compare_exchange_strong(none, fault.pack())) {
    post_abort(fault);
  }
}

// Enters the next call with a signature that no plan has. Its slot is free: we finished our last
// call, so every peer had entered that one and is done with the call before.
void Endpoint::take_leave() {
  const std::lock_guard lock(mutex_);
  if (state_ != State::kActive || fault()) return;
  try {
    SideChannel channel(options_.device, kAbortSeconds);
    Group group{};
    channel.read(&group, slot_.group, sizeof(group));
    Call call{};
    begin_call(call, &group, options_.ranks, 0, options_.position);
    for (int peer = 0; peer < options_.ranks; ++peer) {
      if (local_ranks_ >> peer & 1) continue;
      channel.write(&call.mailbox[peer]->signature[call.parity()][call.distance_at(peer)],
                    &call.signature, sizeof(call.signature));
    }
  } catch (const std::runtime_error&) {
    // The peers' own deadlines end their waits.
  }
}

void Endpoint::post_abort(const Fault& fault) {
  const std::lock_guard lock(mutex_);
  const u64 word = fault.pack();
  // Our own mailbox comes first, since a write to a dead peer's may fail.
  for (int distance = 0; distance < options_.ranks; ++distance) {
    Mailbox* mailbox = peers_[(options_.rank + distance) % options_.ranks].mailbox;
    if (mailbox == nullptr) continue;
    try {
      SideChannel(options_.device, kAbortSeconds).write(&mailbox->abort, &word, sizeof(word));
    } catch (const std::runtime_error&) {
      return;
    }
  }
}

}  // namespace jax_overlap
