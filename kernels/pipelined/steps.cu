#include <algorithm>
#include <array>

#include "kernels/common/epilogue.cuh"
#include "kernels/pipelined/steps.h"
#include "kernels/protocol/protocol.h"

namespace jax_overlap {
namespace {

constexpr int kThreads = 256, kMostBlocks = 2048;

__global__ void signal_peers(const CallName name, const Signal signal) {
  __shared__ Call call;
  const int peer = threadIdx.x;
  if (peer == 0) {
    for (const u64 end = clock_ns() + signal.pause_ns; signal.pause_ns != 0 && clock_ns() < end;) {
      nap(100);
    }
    begin_call(call, name.group, name.ranks, name.hash, *name.position);
  }
  __syncthreads();
  if (signal.enters && peer < name.ranks && peer != call.rank && !call.has_failed()) {
    post_signature(call, peer);
    await_signature(call, peer);
  }
  __syncthreads();
  if (signal.readers >> peer & 1 && !call.has_failed()) {
    release_data();  // Of the kernels before this one, for the reader's await_flag.
    post_flag(call, peer, signal.flag);
  }
  __syncthreads();
  if (signal.writers >> peer & 1 && !call.has_failed()) {
    await_flag(call, peer, signal.flag);
  }
  __syncthreads();
  // The call's later kernels write the workspace regardless, so a peer that still reads it must
  // learn of the fault first. Pairs with the load of `abort` in that peer's leave_call.
  if (peer == 0 && call.has_failed()) {
    announce_fault(call);
    release_data();
  }
}

// Calls visit(run, offset) for each vector.
template <typename Visit>
__device__ void for_each_vector(u64 runs, u64 width, Visit visit) {
  const u64 stride = u64(gridDim.x) * kThreads * kVectorBytes;
  for (u64 at = (u64(blockIdx.x) * kThreads + threadIdx.x) * kVectorBytes; at < runs * width;
       at += stride) {
    const u64 run = runs == 1 ? 0 : at / width;
    visit(run, at - run * width);
  }
}

// Past any cache of this card, since the address may be a peer's.
__device__ uint4 fetch(const Runs& runs, u64 run, u64 offset) {
  return __ldcv(reinterpret_cast<const uint4*>(runs.start + run * runs.pitch + offset));
}

__global__ void copy_runs(const __grid_constant__ Copies copies) {
  const Runs from = copies.from[blockIdx.y], to = copies.to[blockIdx.y];
  for_each_vector(copies.runs, copies.width[blockIdx.y], [&](u64 run, u64 offset) {
    *reinterpret_cast<uint4*>(to.start + run * to.pitch + offset) = fetch(from, run, offset);
  });
}

__global__ void copy_scales(const __grid_constant__ ScaleCopies copies) {
  const ScaleCopy& copy = copies.each[blockIdx.y];
  for (std::int64_t i = blockIdx.x * kThreads + threadIdx.x; i < copy.count();
       i += gridDim.x * kThreads) {
    copy.to[copy.offset(copy.to_steps, i)] =
        copy.from != nullptr ? __ldcv(copy.from + copy.offset(copy.from_steps, i)) : 1;
  }
}

template <DType kDType>
__global__ void sum_runs(const __grid_constant__ Sum sum) {
  for_each_vector(sum.runs, sum.width, [&](u64 run, u64 offset) {
    uint4 terms[kMaxRanks] = {};
#pragma unroll
    for (int i = 0; i < kMaxRanks; ++i) {
      if (i < sum.count) terms[i] = fetch(sum.from[i], run, offset);
    }
    const int column = has_work(sum.epilogue) ? offset % sum.row_bytes / element_bytes(kDType) : 0;
    const uint4 result = VectorSum<kDType, kDType>(sum.epilogue, column).of(terms);
    const u64 at = run * sum.width + offset;
    *reinterpret_cast<uint4*>(sum.to + at) = result;
    if (sum.also_to != nullptr) *reinterpret_cast<uint4*>(sum.also_to + at) = result;
  });
}

__global__ void leave(const CallName name, const __grid_constant__ Results results) {
  __shared__ bool failed;
  if (threadIdx.x == 0) {
    Call call;
    begin_call(call, name.group, name.ranks, name.hash, *name.position);
    failed = leave_call(call, 1).failed;
  }
  __syncthreads();
  for (int i = 0; failed && i < results.count; ++i) {
    for_each_vector(1, results.bytes[i], [&](u64, u64 offset) {
      static_cast<uint4*>(results.start[i])[offset / kVectorBytes] = {kNanWord, kNanWord, kNanWord,
                                                                      kNanWord};
    });
  }
}

using SumKernel = void (*)(Sum);

SumKernel sum_kernel(DType dtype) {
  switch (dtype) {
    case DType::kBFloat16:
      return sum_runs<DType::kBFloat16>;
    case DType::kFloat16:
      return sum_runs<DType::kFloat16>;
    case DType::kFloat32:
      return sum_runs<DType::kFloat32>;
    case DType::kE4M3:
    case DType::kE5M2:
      break;
  }
  return nullptr;
}

u32 blocks_for(u64 bytes) {
  return u32(std::clamp<u64>(ceil_div<u64>(bytes, kThreads * kVectorBytes), 1, kMostBlocks));
}

template <typename... Parameters>
cudaError_t launch(void (*kernel)(Parameters...), dim3 blocks, int threads, cudaStream_t stream,
                   const Parameters&... arguments) {
  const cudaLaunchConfig_t config{blocks, dim3(threads), 0, stream};
  return cudaLaunchKernelEx(&config, kernel, arguments...);
}

}  // namespace

cudaError_t load_steps() {
  cudaError_t error = cudaSuccess;
  const auto load = [&](auto... kernels) {
    cudaFuncAttributes attributes;
    ((error = error != cudaSuccess ? error : cudaFuncGetAttributes(&attributes, kernels)), ...);
  };
  load(signal_peers, copy_runs, copy_scales, leave);
  for (std::size_t i = 0; i < names_of(DType{}).size(); ++i) {
    if (const SumKernel kernel = sum_kernel(DType(i))) load(kernel);
  }
  return error;
}

cudaError_t launch_signal(const CallName& name, const Signal& signal, cudaStream_t stream) {
  return launch(signal_peers, 1, kMaxRanks, stream, name, signal);
}

cudaError_t launch_copies(const Copies& copies, cudaStream_t stream) {
  const u64 widest = *std::max_element(copies.width, copies.width + copies.count);
  return launch(copy_runs, dim3(blocks_for(copies.runs * widest), copies.count), kThreads, stream,
                copies);
}

cudaError_t launch_scale_copies(const ScaleCopies& copies, cudaStream_t stream) {
  const u64 most = std::max_element(copies.each, copies.each + copies.count, [](auto& a, auto& b) {
                     return a.count() < b.count();
                   })->count();
  return launch(copy_scales, dim3(blocks_for(most * kVectorBytes), copies.count), kThreads, stream,
                copies);
}

cudaError_t launch_sum(const Sum& sum, cudaStream_t stream) {
  return launch(sum_kernel(sum.dtype), blocks_for(sum.runs * sum.width), kThreads, stream, sum);
}

cudaError_t launch_leave(const CallName& name, const Results& results, cudaStream_t stream) {
  return launch(leave, 1, kThreads, stream, name, results);
}

}  // namespace jax_overlap
