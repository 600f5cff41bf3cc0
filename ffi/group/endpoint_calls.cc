// An endpoint's launches.
#include <bit>
#include <stdexcept>

#include "ffi/cuda/runtime.h"
#include "ffi/group/endpoint.h"
#include "kernels/common/portions.h"

namespace jax_overlap {
namespace {

[[noreturn]] void refuse(const EndpointOptions& options, const std::string& reason) {
  throw std::invalid_argument("jax_overlap: the peer group " + options.name +
                              " cannot take this call: " + reason);
}

bool is_capturing(cudaStream_t stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check_cuda(cudaStreamIsCapturing(stream, &status), "asking whether a stream is being captured");
  return status != cudaStreamCaptureStatusNone;
}

}  // namespace

void Endpoint::admit(std::int64_t execution) {
  const bool shared = options_.household->has_several() && execution != kNoExecution;
  if (shared && admitted_ == execution) return;
  const std::string verdict = shared ? options_.household->verdict(execution) : trouble();
  if (!verdict.empty()) throw std::runtime_error(verdict);
  admitted_ = execution;
}

void Endpoint::enter(std::int64_t execution) {
  const std::lock_guard lock(launch_mutex_);
  require_active();
  meet(execution);
}

Needs Endpoint::needs(const Engine& engine, const Launch& launch) const {
  const Problem& problem = launch.problem;
  if (const std::string reason = engine.refusal(problem); !reason.empty()) refuse(options_, reason);
  const Needs needs = engine.needs(problem, launch.tuning);
  if (problem.ranks != options_.ranks) {
    refuse(options_, "it is for " + std::to_string(problem.ranks) + " ranks and the group has " +
                         std::to_string(options_.ranks) + "; compile it again");
  }
  if (needs.workspace_bytes > options_.workspace_bytes) {
    refuse(options_, "it needs a workspace of " + std::to_string(needs.workspace_bytes) +
                         " bytes and the group has " + std::to_string(options_.workspace_bytes) +
                         "; pass a larger workspace_bytes");
  }
  return needs;
}

// A fault does not stop this: the kernel then fails at once. An error here would leave the
// process's other devices alone in one of XLA's own collectives.
void Endpoint::launch(const Engine& engine, Launch launch, std::int64_t execution,
                      cudaStream_t stream) {
  needs(engine, launch);
  const std::lock_guard lock(launch_mutex_);
  require_active();
  try {
    Launcher& ours = launcher(engine);
    realign(launch);
    const Member place = member();
    ours.prepare(place, launch);
    for (std::int64_t i = 0; i < count_portions(launch.problem); ++i) {
      if (is_capturing(stream)) {
        ++captures_;
        ours.enqueue(place, portion_at(launch, i), stream);
        continue;
      }
      meet(execution);
      keep_in_step();
      follow_last_call(stream);
      ours.enqueue(place, portion_at(launch, i), stream);
      keep_in_step();
      launches_ += !is_local(launch.problem.kind);
    }
  } catch (const std::runtime_error&) {
    // After a trap every launch fails, and CUDA's error does not say why.
    if (const auto earlier = fault()) throw std::runtime_error(fault_message(*earlier));
    fail({FaultKind::kAbsent, options_.rank, options_.rank, options_.first_sequence + launches_});
    throw;
  }
}

Launcher& Endpoint::launcher(const Engine& engine) {
  const std::lock_guard lock(launch_mutex_);
  std::unique_ptr<Launcher>& launcher = launchers_[&engine];
  const CardShare share{options_.device, options_.clusters, options_.reserved_sms};
  if (!launcher) launcher = engine.make_launcher(share);
  return *launcher;
}

Member Endpoint::member() const {
  const std::lock_guard lock(mutex_);
  Member member{slot_.group, options_.rank};
  for (int rank = 0; rank < options_.ranks; ++rank) {
    member.workspaces[rank] = peers_[rank].workspace;
  }
  return member;
}

void Endpoint::realign(Launch& launch) {
  const std::lock_guard lock(launch_mutex_);
  slot_.aligned_copies.realign(launch, options_.device, patience());
}

void Endpoint::redirect(int rank, std::byte* workspace) {
  const std::lock_guard lock(mutex_);
  peers_.at(rank).workspace = workspace;
}

void Endpoint::require_active() const {
  if (state_ != State::kActive) throw std::runtime_error(trouble());
}

void Endpoint::meet(std::int64_t execution) {
  if (std::has_single_bit(local_ranks_) || execution_ == execution) return;
  conclude(meeting_->attend(visit(), execution));
  execution_ = execution;
}

void Endpoint::keep_in_step() {
  if (!std::has_single_bit(local_ranks_)) conclude(meeting_->step(visit()));
}

Meeting::Visit Endpoint::visit() {
  ++meetings_;
  return {options_.rank, local_ranks_, options_.first_sequence + launches_,
          deadline_after(options_.timeout_s)};
}

// Only a group that is closing launches nothing more.
void Endpoint::conclude(const std::optional<Fault>& ended) {
  if (!ended) return;
  fail(*ended);
  if (ended->kind == FaultKind::kClosed) {
    throw std::runtime_error(fault_message(fault().value_or(*ended)));
  }
}

// Two calls of one group must never run at once: they would share its counters.
void Endpoint::follow_last_call(cudaStream_t stream) {
  if (last_stream_ && *last_stream_ != stream && !is_capturing(*last_stream_)) {
    const OwnedEvent event = make_event(cudaEventDisableTiming);
    check_cuda(cudaEventRecord(event.get(), *last_stream_), "marking the end of the last call");
    check_cuda(cudaStreamWaitEvent(stream, event.get(), 0), "ordering a call after the last one");
  }
  last_stream_ = stream;
}

}  // namespace jax_overlap
