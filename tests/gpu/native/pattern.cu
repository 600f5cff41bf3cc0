#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>

#include "ffi/cuda/runtime.h"
#include "kernels/protocol/protocol.h"
#include "tests/gpu/native/pattern.h"

namespace jax_overlap::streams {
namespace {

constexpr u32 kNanBits = 0xffffffff;
constexpr int kThreads = 256, kMostBlocks = 64;
// Nonzeros in a weight's column. Over 4 parts and 8 ranks, sums stay exact in bfloat16.
constexpr int kNonzeros = 7;

__device__ u32 mix(u32 a, u32 b) {
  u32 hash = (a ^ a >> 15) * 0x2c1b3c6d + b * 0x9e3779b1;
  hash = (hash ^ hash >> 16) * 0x297a2d39;
  return hash ^ hash >> 15;
}

// One part of one rank's operands in one call.
struct Pattern {
  u32 seed;
  int depth, period;

  __device__ Pattern(u32 call, int rank, int part, int k)
      : seed(mix(call, rank * kMaxParts + part)), depth(k), period(ceil_div(k, kNonzeros)) {}

  __device__ int x(int row, int k) const { return int(mix(seed + row, k) % 3) - 1; }
  __device__ int first_nonzero(int column) const { return mix(~seed, column) % period; }
  __device__ int sign(int k, int column) const { return mix(seed - column, ~k) & 1 ? 1 : -1; }
  __device__ int w(int k, int column) const {
    return k % period == first_nonzero(column) ? sign(k, column) : 0;
  }
  // `x` gives one row's element at each k.
  template <typename Row>
  __device__ int times(Row x, int column) const {
    int sum = 0;
    for (int k = first_nonzero(column); k < depth; k += period) {
      sum += x(k) * sign(k, column);
    }
    return sum;
  }
};

// The same on every rank, as an all-reduce needs.
__device__ int bias_at(u32 call, int output, int column) {
  return int(mix(call + output, ~column) % 9) - 4;
}

__device__ void write(DType dtype, const void* array, u32 i, float value) {
  void* to = const_cast<void*>(array);
  if (dtype == DType::kBFloat16) static_cast<__nv_bfloat16*>(to)[i] = value;
  if (dtype == DType::kFloat16) static_cast<__half*>(to)[i] = value;
  if (dtype == DType::kFloat32) static_cast<float*>(to)[i] = value;
}

// Leaves kNanByte behind.
__device__ float take(DType dtype, void* array, u32 i) {
  if (dtype == DType::kFloat32)
    return __uint_as_float(atomicExch(static_cast<u32*>(array) + i, kNanBits));
  const std::uint16_t bits = static_cast<std::uint16_t*>(array)[i];
  static_cast<std::uint16_t*>(array)[i] = std::uint16_t(kNanBits);
  return dtype == DType::kBFloat16 ? __bfloat162float(__ushort_as_bfloat16(bits))
                                   : __half2float(__ushort_as_half(bits));
}

template <typename Visit>
__device__ void for_each(u64 elements, int columns, Visit visit) {
  for (u32 i = blockIdx.x * kThreads + threadIdx.x; i < elements; i += gridDim.x * kThreads) {
    visit(i, int(i / columns), int(i % columns));
  }
}

__device__ void draw(const Drawn& job, u32 call, int rank) {
  const Problem& problem = job.problem;
  const Sizes sizes = sizes_of(problem);
  const auto fill = [&](const void* array, u64 elements, int columns, auto value) {
    for_each(elements, columns, [&](u32 i, int row, int column) {
      write(problem.x.dtype, array, i, value(row, column));
    });
  };
  for (int part = 0; part < problem.parts; ++part) {
    const int k = problem.k[part < sizes.inputs ? part : 0];
    const int n = problem.n[part < sizes.outputs ? part : 0];
    const Pattern pattern(call, rank, part, k);
    fill(job.operands.x[part], sizes.x[part], problem.input_columns(part),
         [&](int i, int j) { return pattern.x(i, j); });
    fill(job.operands.w[part], sizes.w[part], problem.transposed() ? k : n,
         [&](int i, int j) { return problem.transposed() ? pattern.w(j, i) : pattern.w(i, j); });
    if (const void* bias = job.operands.epilogue[part].bias) {
      const int columns = problem.output_columns(part);
      fill(bias, columns, columns, [&](int, int column) { return bias_at(call, part, column); });
    }
  }
}

__device__ int expected_at(const Drawn& job, u32 call, int rank, int array, int row, int column) {
  const Problem& problem = job.problem;
  const int rows = problem.rows;
  const bool biased = array < kMaxParts && job.operands.epilogue[array].bias != nullptr;
  int sum = biased ? bias_at(call, array, column) : 0;
  if (problem.collective == Collective::kAllGather) {
    const int share = problem.input_columns(0);
    const int local = problem.hidden ? row : row / rows / problem.ranks * rows + row % rows;
    const auto x = [&](int k) {
      const int owner = problem.hidden ? k / share : row / rows % problem.ranks;
      return Pattern(call, owner, 0, problem.k[0]).x(local, k % share);
    };
    if (array == kMaxParts) return x(column);
    return sum + Pattern(call, rank, array, problem.k[0]).times(x, column);
  }
  if (problem.scatters() && problem.hidden) {
    column += rank * problem.output_columns(0);
  } else if (problem.scatters()) {
    row = (row / rows * problem.ranks + rank) * rows + row % rows;
  }
  for (int from = 0; from < problem.ranks; ++from) {
    for (int part = 0; part < problem.parts; ++part) {
      const Pattern pattern(call, from, part, problem.k[part]);
      sum += pattern.times([&](int k) { return pattern.x(row, k); }, column);
    }
  }
  return sum;
}

__device__ void check(const Drawn& job, u32 call, int rank, int array, Verdict* verdict) {
  const Sizes sizes = sizes_of(job.problem);
  const bool gathered = array == kMaxParts;
  const u64 elements = gathered ? sizes.gathered : sizes.out[array];
  if (elements == 0) return;
  void* values = gathered ? job.operands.gathered : job.operands.out[array];
  const int columns = gathered ? job.problem.k[0] : job.problem.output_columns(array);
  const DType dtype = gathered ? job.problem.x.dtype : job.problem.out.dtype;
  for_each(elements, columns, [&](u32 i, int row, int column) {
    const float got = take(dtype, values, i);
    if (gathered && job.problem.drops_gathered) return;
    const float expected = expected_at(job, call, rank, array, row, column);
    if (got == expected) return;
    if (got != got) atomicAdd(&verdict->nans, 1);
    if (atomicAdd(&verdict->wrong, 1) != 0) return;
    verdict->index = job.index;
    verdict->array = array;
    verdict->row = row;
    verdict->column = column;
    verdict->got = got;
    verdict->expected = expected;
  });
  const u32* words = static_cast<const u32*>(values);
  const u64 end = elements * element_bytes(dtype) / sizeof(u32);
  for_each(kMoatBytes / sizeof(u32), 1, [&](u32 i, int, int) {
    if (words[end + i] != kNanBits || *(words - 1 - i) != kNanBits) {
      atomicAdd(&verdict->moat_hits, 1);
    }
  });
}

__global__ void step(const __grid_constant__ Drawn ended, const __grid_constant__ Drawn next,
                     int rank, u32 pause_ns, u32 skew_ns, Verdict* verdict) {
  const u32 epoch = verdict->epoch;
  const bool leads = blockIdx.x == 0 && threadIdx.x == 0;
  if (ended.problem.parts > 0) {
    for (int array = 0; array <= kMaxParts; ++array) {
      check(ended, epoch + ended.index, rank, array, verdict);
    }
    if (leads) ++verdict->checked;
  }
  if (next.problem.parts > 0) draw(next, epoch + next.index, rank);
  if (leads) {
    // Mostly on time, and now and then far behind.
    const u32 luck = mix(epoch + next.index, ~rank);
    const u64 end = clock_ns() + pause_ns + (luck % 16 == 0 ? luck / 16 % (skew_ns + 1) : 0);
    while (clock_ns() < end) nap(100);
  }
}

__global__ void advance(int calls, Verdict* verdict) { verdict->epoch += calls; }

}  // namespace

void load_pattern_kernels() {
  cudaFuncAttributes attributes;
  check_cuda(cudaFuncGetAttributes(&attributes, step), "loading the rig's kernels");
  check_cuda(cudaFuncGetAttributes(&attributes, advance), "loading the rig's kernels");
}

void between_calls(const Drawn& ended, const Drawn& next, int rank, u32 pause_ns, u32 skew_ns,
                   Verdict* verdict, cudaStream_t stream) {
  const Sizes results = sizes_of(ended.problem), operands = sizes_of(next.problem);
  const u64 most = std::max({results.out[0], results.gathered, operands.x[0], operands.w[0]});
  const int blocks = int(std::clamp<u64>(ceil_div<u64>(most, kThreads), 1, kMostBlocks));
  step<<<blocks, kThreads, 0, stream>>>(ended, next, rank, pause_ns, skew_ns, verdict);
  check_cuda(cudaGetLastError(), "launching a check");
}

void end_program(int calls, Verdict* verdict, cudaStream_t stream) {
  advance<<<1, 1, 0, stream>>>(calls, verdict);
  check_cuda(cudaGetLastError(), "ending a program");
}

}  // namespace jax_overlap::streams
