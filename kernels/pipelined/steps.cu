#include "kernels/common/epilogue.cuh"
#include "kernels/pipelined/steps.h"
#include "kernels/protocol/protocol.h"

namespace jax_overlap {

extern "C" __global__ void signal_peers(const __grid_constant__ Named<Signal> named) {
  const auto& [name, signal] = named;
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
  const u64 stride = u64(gridDim.x) * kStepThreads * kVectorBytes;
  for (u64 at = (u64(blockIdx.x) * kStepThreads + threadIdx.x) * kVectorBytes; at < runs * width;
       at += stride) {
    const u64 run = runs == 1 ? 0 : at / width;
    visit(run, at - run * width);
  }
}

// Past any cache of this card, since the address may be a peer's.
__device__ uint4 fetch(const Runs& runs, u64 run, u64 offset) {
  return __ldcv(reinterpret_cast<const uint4*>(runs.start + run * runs.pitch + offset));
}

extern "C" __global__ void copy_runs(const __grid_constant__ Copies copies) {
  const Runs from = copies.from[blockIdx.y], to = copies.to[blockIdx.y];
  for_each_vector(copies.runs, copies.width[blockIdx.y], [&](u64 run, u64 offset) {
    *reinterpret_cast<uint4*>(to.start + run * to.pitch + offset) = fetch(from, run, offset);
  });
}

extern "C" __global__ void copy_scales(const __grid_constant__ ScaleCopies copies) {
  const ScaleCopy& copy = copies.each[blockIdx.y];
  for (std::int64_t i = blockIdx.x * kStepThreads + threadIdx.x; i < copy.count();
       i += gridDim.x * kStepThreads) {
    copy.to[copy.offset(copy.to_steps, i)] =
        copy.from != nullptr ? __ldcv(copy.from + copy.offset(copy.from_steps, i)) : 1;
  }
}

template <DType kDType>
__device__ void sum_runs(const Sum& sum) {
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

extern "C" __global__ void sum_bf16(const __grid_constant__ Sum sum) {
  sum_runs<DType::kBFloat16>(sum);
}

extern "C" __global__ void sum_f16(const __grid_constant__ Sum sum) {
  sum_runs<DType::kFloat16>(sum);
}

extern "C" __global__ void sum_f32(const __grid_constant__ Sum sum) {
  sum_runs<DType::kFloat32>(sum);
}

extern "C" __global__ void leave(const __grid_constant__ Named<Results> named) {
  const CallName& name = named.name;
  const Results& results = named.step;
  __shared__ bool failed;
  __shared__ Call call;
  if (threadIdx.x == 0) {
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

}  // namespace jax_overlap
