#include "ffi/meeting.h"

#include <bit>

namespace jax_overlap {

std::optional<Fault> Meeting::attend(const Visit& visit, Clock::time_point deadline) {
  std::unique_lock lock(mutex_);
  if (fault_) return fault_;
  if (present_ != 0 && execution_ != visit.execution) {
    return end_with({FaultKind::kMismatch, visit.rank, std::countr_zero(present_), visit.call});
  }
  execution_ = visit.execution;
  present_ |= u32{1} << visit.rank;
  if (present_ == visit.members) {
    present_ = 0;
    ++round_;
    changed_.notify_all();
    return std::nullopt;
  }
  const u64 round = round_;
  changed_.wait_until(lock, deadline, [&] { return round_ != round || fault_; });
  if (round_ != round) return std::nullopt;
  const int absent = std::countr_zero(visit.members & ~present_);
  return end_with({FaultKind::kAbsent, visit.rank, absent, visit.call});
}

void Meeting::cancel(const Fault& fault) {
  const std::lock_guard lock(mutex_);
  end_with(fault);
}

Fault Meeting::end_with(const Fault& fault) {
  if (!fault_) fault_ = fault;
  changed_.notify_all();
  return *fault_;
}

}  // namespace jax_overlap
