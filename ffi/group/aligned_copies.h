// Aligned memory for those arrays of a call that XLA passes at an odd offset.
#pragma once

#include "kernels/common/launch.h"

namespace jax_overlap {

// One call of a group runs at a time, so all share it. It only grows, and is never freed: a CUDA
// graph keeps its address.
class AlignedCopies {
 public:
  // Points `launch` at aligned memory, and lists the copies. It may be called during a capture.
  // `seconds` bounds the wait for new memory.
  void realign(Launch& launch, int device, double seconds);

 private:
  std::byte* memory_ = nullptr;
  u64 bytes_ = 0;
};

}  // namespace jax_overlap
