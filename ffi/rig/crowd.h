// Another library's kernel, as NCCL's would be: it fills whole SMs until it is released.
#pragma once

#include "ffi/rig/owned.h"

namespace jax_overlap::rig {

class Crowd {
 public:
  // Loads the kernel, which waits for the device to be idle.
  explicit Crowd(int device);
  ~Crowd();

  // Launches on a stream of its own. `sms` is even.
  void hold(int sms);
  // Whether all its CTAs have started within `seconds`.
  bool arrives(double seconds) const;
  // Waits for the kernel to end. Returns false if it had given up before, after 20 s.
  bool release();

 private:
  void tell(u32 released);

  const int device_;
  int sms_ = 0;
  Memory board_{nullptr, cudaFreeHost};
  Memory released_{nullptr, cudaFree};  // On the device: polling host memory slows every kernel.
  cudaStream_t stream_ = nullptr;
};

}  // namespace jax_overlap::rig
