// The pipelined engine's kernels: the protocol's steps, each a launch of its own, and the copies
// and sums between them. They run on sm_80 and newer. Only a signal waits, and it is one warp.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/common/operands.h"
#include "kernels/protocol/group.h"

namespace jax_overlap {

// What every step of one call knows.
struct CallName {
  Group* group;
  const int* position;
  int ranks;
  u64 hash;  // Of the problem, its schedule and the call's identity.
};

// In this order: pauses, enters the call, posts `flag` and awaits it. Sets of ranks are bit masks.
struct Signal {
  u32 pause_ns;
  bool enters;
  int flag;
  u32 readers;
  u32 writers;
};

// Runs of bytes, `pitch` apart. Every address, pitch and width is a multiple of 16.
struct Runs {
  std::byte* start;
  u64 pitch;
};

struct Copies {
  int count;
  u64 runs;
  Runs from[kMaxRanks], to[kMaxRanks];
  u64 width[kMaxRanks];
};

// Adds `from` in order, then applies the epilogue. `to` is dense, and so is `also_to` if not null.
struct Sum {
  DType dtype;  // Of the terms and of their sum.
  int count;
  u64 runs, width, row_bytes;
  Runs from[kMaxRanks];
  EpilogueOperands epilogue;
  std::byte *to, *also_to;
};

// Element [i, j, k] of `from` goes to the same of `to`. A null `from` stands for ones.
struct ScaleCopy {
  using Steps = std::array<std::int64_t, 3>;

  Steps sizes;
  const float* from;
  Steps from_steps;
  float* to;
  Steps to_steps;

  JO_HOST_DEVICE std::int64_t count() const { return sizes[0] * sizes[1] * sizes[2]; }
  JO_HOST_DEVICE std::int64_t offset(const Steps& steps, std::int64_t element) const {
    const std::int64_t line = element / sizes[2];
    return line / sizes[1] * steps[0] + line % sizes[1] * steps[1] + element % sizes[2] * steps[2];
  }
};

struct ScaleCopies {
  int count;
  ScaleCopy each[kMaxRanks];
};

// What a failed call fills with NaN.
struct Results {
  int count;
  void* start[kMaxParts + 1];
  u64 bytes[kMaxParts + 1];
};

// A kernel's parameter, for the steps that take part in the protocol.
template <typename Step>
struct Named {
  CallName name;
  Step step;
};

inline constexpr int kStepThreads = 256;

// Loads them on the current device, so that no launch has to.
cudaError_t load_steps();

cudaError_t launch_signal(const CallName& name, const Signal& signal, cudaStream_t stream);
cudaError_t launch_copies(const Copies& copies, cudaStream_t stream);
cudaError_t launch_scale_copies(const ScaleCopies& copies, cudaStream_t stream);
cudaError_t launch_sum(const Sum& sum, cudaStream_t stream);
cudaError_t launch_leave(const CallName& name, const Results& results, cudaStream_t stream);

}  // namespace jax_overlap
