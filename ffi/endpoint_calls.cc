// An endpoint's launches, and the faults that end them.
#include <bit>
#include <cstddef>
#include <sstream>
#include <stdexcept>

#include "ffi/endpoint.h"
#include "ffi/pipelined/layout.h"
#include "ffi/runtime.h"
#include "ffi/side_channel.h"
#include "kernels/fused.h"
#include "kernels/limits.h"
#include "kernels/protocol.h"

namespace jax_overlap {
namespace {

// If an abort word cannot be written in this time, the kernels' own deadlines end their waits.
constexpr double kAbortSeconds = 2;

[[noreturn]] void refuse(const EndpointOptions& options, const std::string& reason) {
  throw std::invalid_argument("jax_overlap: the peer group " + options.name +
                              " cannot take this call: " + reason);
}

void require_fit(const Problem& problem, u64 needed, const EndpointOptions& options) {
  if (problem.ranks != options.ranks) {
    refuse(options, "it is for " + std::to_string(problem.ranks) + " ranks and the group has " +
                        std::to_string(options.ranks) + "; compile it again");
  }
  if (needed > options.workspace_bytes) {
    refuse(options, "it needs a workspace of " + std::to_string(needed) +
                        " bytes and the group has " + std::to_string(options.workspace_bytes) +
                        "; pass a larger workspace_bytes");
  }
}

bool is_capturing(cudaStream_t stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check_cuda(cudaStreamIsCapturing(stream, &status), "asking whether a stream is being captured");
  return status != cudaStreamCaptureStatusNone;
}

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
           << ": its collective, shape, dtype or program differs, or the former closed the group "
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
    default:
      text << "the kernel of " << who(fault.rank) << " stalled in call " << fault.call
           << " for timeout_s=" << options_.timeout_s
           << ". Raise timeout_s if the GPU is shared or being debugged; otherwise report a bug.";
  }
  text << " Results from that call on are invalid. To go on, close() the group on every process "
          "and initialize it again.";
  return text.str();
}

void Endpoint::check() {
  if (const auto found = fault()) {
    meeting_->cancel(*found);  // Other ranks here may have started this execution already.
    throw std::runtime_error(fault_message(*found));
  }
}

void Endpoint::launch(const Problem& problem, const Operands& operands, const Tuning& tuning,
                      const Instruments& instruments, u64 execution, cudaStream_t stream) {
  if (options_.clusters == 0)
    refuse(options_, "the fused kernel needs an sm_90 card; use engine=\"xla\"");
  if (const std::string reason = check_limits(problem); !reason.empty()) refuse(options_, reason);
  require_fit(problem, workspace_needed(problem), options_);
  launch_together(
      execution, stream, [] {},
      [&] {
        check_cuda(launch_fused(problem, operands, tuning, instruments, slot_.group,
                                options_.clusters, stream),
                   "launching the fused kernel");
      });
}

void Endpoint::launch(const PipelinedCall& call, u64 execution, cudaStream_t stream) {
  if (const std::string reason = check_pipelined_limits(call.problem); !reason.empty())
    refuse(options_, reason);
  require_fit(call.problem, ShardLayout(call.problem, call.tuning).workspace_bytes, options_);
  launch_together(
      execution, stream, [&] { pipeline().prepare(seat(), call); },
      [&] { pipeline().enqueue(seat(), call, stream); });
}

Pipeline& Endpoint::pipeline() {
  if (!pipeline_) pipeline_ = std::make_unique<Pipeline>();
  return *pipeline_;
}

Seat Endpoint::seat() const {
  const std::lock_guard lock(mutex_);
  Seat seat{slot_.group, options_.rank};
  for (int rank = 0; rank < options_.ranks; ++rank) seat.workspaces[rank] = peers_[rank].workspace;
  return seat;
}

void Endpoint::redirect(int rank, std::byte* workspace) {
  const std::lock_guard lock(mutex_);
  peers_.at(rank).workspace = workspace;
}

// A kernel's fault does not stop this: the kernel then returns NaN at once, and the rest of the
// program runs on, so that no peer is left alone in one of XLA's own collectives.
void Endpoint::launch_together(u64 execution, cudaStream_t stream,
                               const std::function<void()>& prepare,
                               const std::function<void()>& enqueue) {
  const std::lock_guard lock(launch_mutex_);
  if (state_ != State::kActive) {
    throw std::runtime_error("jax_overlap: the peer group " + options_.name +
                             " is closed; call jax_overlap.initialize again");
  }
  try {
    prepare();
    meet(execution);
    follow_last_call(stream);
    enqueue();
  } catch (const std::runtime_error&) {
    fail({FaultKind::kAbsent, options_.rank, options_.rank, options_.first_sequence + launches_});
    throw;
  }
  meet(execution);
  ++launches_;
}

void Endpoint::meet(u64 execution) {
  if (std::has_single_bit(local_ranks_)) return;
  const Meeting::Visit visit{options_.rank, local_ranks_, execution,
                             options_.first_sequence + launches_};
  if (const auto ended = meeting_->attend(visit, deadline_after(options_.timeout_s))) {
    fail(*ended);
    throw std::runtime_error(fault_message(fault().value_or(*ended)));
  }
}

// Two calls of one group must never run at once: they would share its counters.
void Endpoint::follow_last_call(cudaStream_t stream) {
  if (is_capturing(stream)) return;
  if (last_stream_ && *last_stream_ != stream && !is_capturing(*last_stream_)) {
    cudaEvent_t event = nullptr;
    check_cuda(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "creating an event");
    const std::unique_ptr<CUevent_st, cudaError_t (*)(cudaEvent_t)> owner(event, cudaEventDestroy);
    check_cuda(cudaEventRecord(event, *last_stream_), "marking the end of the last call");
    check_cuda(cudaStreamWaitEvent(stream, event, 0), "ordering a call after the last one");
  }
  last_stream_ = stream;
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
