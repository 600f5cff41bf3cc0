// Where the host threads of a group's ranks in one process wait for each other.
//
// An allocation, a module load or a device sync on one thread can block behind another device's
// kernel. If that kernel spins for the blocked thread's launch, neither ends. So the threads meet
// before a launch, and again after it.
#pragma once

#include <condition_variable>
#include <mutex>
#include <optional>

#include "ffi/runtime.h"
#include "kernels/group.h"

namespace jax_overlap {

class Meeting {
 public:
  struct Visit {
    int rank;
    u32 members;    // One bit per rank that takes part.
    u64 execution;  // Names the run of the program. All members must bring the same.
    u64 call;
  };

  // Returns nothing once every member has come. Otherwise it returns the fault that ended the
  // meeting, and so does every later visit.
  std::optional<Fault> attend(const Visit& visit, Clock::time_point deadline);

  // Sends away whoever waits, and whoever comes later.
  void cancel(const Fault& fault);

 private:
  Fault end_with(const Fault& fault);

  std::mutex mutex_;
  std::condition_variable changed_;
  u64 round_ = 0;
  u32 present_ = 0;
  u64 execution_ = 0;
  std::optional<Fault> fault_;
};

}  // namespace jax_overlap
