// Times what is enqueued on a stream between hold(), start() and stop(). The stream stands still
// from hold() until the host calls stop(), so the host's own time stays out of the reading.
#pragma once

#include "ffi/rig/owned.h"

namespace jax_overlap::rig {

class Stopwatch {
 public:
  // The first call for a device allocates, so it must not come from a handler.
  static Stopwatch& on(int device);

  // Also evicts everything from L2 once the stream moves again.
  void hold(cudaStream_t stream);
  void start(cudaStream_t stream);
  void stop(cudaStream_t stream);

  struct Reading {
    double microseconds;
    bool host_was_ahead;  // False when hold() ran out before stop(): the time may hold gaps.
  };
  // The stream must have passed stop().
  Reading read() const;

 private:
  explicit Stopwatch(int device);

  const int device_;
  const u64 ballast_bytes_;
  const Memory ballast_;
  const Memory gate_;
  const OwnedEvent started_ = make_event();
  const OwnedEvent stopped_ = make_event();
  u64 lap_ = 0;
};

}  // namespace jax_overlap::rig
