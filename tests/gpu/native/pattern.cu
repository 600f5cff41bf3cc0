#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "kernels/protocol/protocol.h"
#include "tests/gpu/native/pattern.h"

namespace jax_overlap::streams {

constexpr u32 kNanBits = 0xffffffff;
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
  Scaling x_scaling, w_scaling;

  __device__ Pattern(const Problem& problem, u32 call, int rank, int part)
      : seed(mix(call, rank * kMaxParts + part)),
        depth(problem.k_of(part)),
        period(ceil_div(depth, kNonzeros)),
        x_scaling(problem.x_scaling),
        w_scaling(problem.w_scaling) {}

  // 1 or 2. Scaled calls have one part, so their sums stay exact too.
  __device__ int scale(Scaling scaling, u32 salt, int line, int k) const {
    if (scaling == Scaling::kNone) return 1;
    return 1 + mix(seed + salt + (scaling != Scaling::kTensor) * line,
                   scaling == Scaling::kBlock ? k / kScaleBlock : 0) %
                   2;
  }
  __device__ int x_scale(int row, int k) const { return scale(x_scaling, 1 << 28, row, k); }
  __device__ int w_scale(int k, int column) const {
    return scale(w_scaling, 2 << 28, w_scaling == Scaling::kBlock ? column / kScaleBlock : column,
                 k);
  }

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
      sum += x(k) * sign(k, column) * w_scale(k, column);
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
  if (dtype == DType::kE4M3) static_cast<__nv_fp8_e4m3*>(to)[i] = __nv_fp8_e4m3(value);
  if (dtype == DType::kE5M2) static_cast<__nv_fp8_e5m2*>(to)[i] = __nv_fp8_e5m2(value);
}

// Leaves kNanByte behind.
__device__ float take(DType dtype, void* array, u32 i) {
  if (dtype == DType::kFloat32)
    return __uint_as_float(atomicExch(static_cast<u32*>(array) + i, kNanBits));
  if (is_fp8(dtype)) {
    const __nv_fp8_storage_t byte = static_cast<std::uint8_t*>(array)[i];
    static_cast<std::uint8_t*>(array)[i] = kNanByte;
    return __half2float(
        __nv_cvt_fp8_to_halfraw(byte, dtype == DType::kE4M3 ? __NV_E4M3 : __NV_E5M2));
  }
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
  const auto fill = [&](DType dtype, const void* array, u64 elements, int columns, auto value) {
    for_each(elements, columns,
             [&](u32 i, int row, int column) { write(dtype, array, i, value(row, column)); });
  };
  for (int part = 0; part < problem.parts; ++part) {
    const int k = problem.k[part < sizes.inputs ? part : 0];
    const int n = problem.n[part < sizes.outputs ? part : 0];
    const Pattern pattern(problem, call, rank, part);
    const int unit = problem.w_scaling == Scaling::kBlock ? kScaleBlock : 1;
    fill(DType::kFloat32, job.operands.x_scale, part == 0 ? problem.x_scales() : 0,
         problem.input_rows(),
         [&](int depth, int row) { return pattern.x_scale(row, depth * kScaleBlock); });
    fill(DType::kFloat32, job.operands.w_scale[part], problem.w_scales(part), ceil_div(n, unit),
         [&](int depth, int line) { return pattern.w_scale(depth * kScaleBlock, line * unit); });
    fill(problem.x.dtype, job.operands.x[part], sizes.x[part], problem.input_columns(part),
         [&](int i, int j) { return pattern.x(i, j); });
    fill(problem.w.dtype, job.operands.w[part], sizes.w[part], problem.transposed() ? k : n,
         [&](int i, int j) { return problem.transposed() ? pattern.w(j, i) : pattern.w(i, j); });
    if (const void* bias = job.operands.epilogue[part].bias) {
      const int columns = problem.output_columns(part);
      fill(problem.out.dtype, bias, columns, columns,
           [&](int, int column) { return bias_at(call, part, column); });
    }
  }
}

__device__ int expected_at(const Drawn& job, u32 call, int rank, int array, int row, int column) {
  const Problem& problem = job.problem;
  const int rows = problem.rows;
  const bool biased = array < kMaxParts && job.operands.epilogue[array].bias != nullptr;
  int sum = biased ? bias_at(call, array, column) : 0;
  if (problem.kind == Kind::kAllGather) {
    const int share = problem.input_columns(0);
    const int local = problem.hidden ? row : row / rows / problem.ranks * rows + row % rows;
    const auto of = [&](int k) {
      return Pattern(problem, call, problem.hidden ? k / share : row / rows % problem.ranks, 0);
    };
    if (array == kGathered) return of(column).x(local, column % share);
    if (array == kGatheredScales) return of(0).x_scale(local, column * kScaleBlock);
    const auto x = [&](int k) { return of(k).x(local, k % share) * of(k).x_scale(local, k); };
    return sum + Pattern(problem, call, rank, array).times(x, column);
  }
  if (problem.scatters() && problem.hidden) {
    column += rank * problem.output_columns(0);
  } else if (problem.scatters()) {
    row = (row / rows * problem.ranks + rank) * rows + row % rows;
  }
  for (int from = 0; from < problem.ranks; ++from) {
    for (int part = 0; part < problem.parts; ++part) {
      const Pattern pattern(problem, call, from, part);
      sum +=
          pattern.times([&](int k) { return pattern.x(row, k) * pattern.x_scale(row, k); }, column);
    }
  }
  return sum;
}

__device__ void check(const Drawn& job, u32 call, int rank, int array, Verdict* verdict) {
  const Sizes sizes = sizes_of(job.problem);
  const Problem& problem = job.problem;
  const bool gathered = array == kGathered, scales = array == kGatheredScales;
  const u64 elements = scales     ? sizes.gathered_scales
                       : gathered ? sizes.gathered
                                  : sizes.out[array];
  if (elements == 0) return;
  void* values = scales     ? job.operands.gathered_scale
                 : gathered ? job.operands.gathered
                            : job.operands.out[array];
  const int columns = scales     ? problem.gemm_rows()
                      : gathered ? problem.k[0]
                                 : problem.output_columns(array);
  const DType dtype = scales ? DType::kFloat32 : gathered ? problem.x.dtype : problem.out.dtype;
  for_each(elements, columns, [&](u32 i, int row, int column) {
    const float got = take(dtype, values, i);
    if (array >= kGathered && problem.drops_gathered) return;
    const float expected =
        expected_at(job, call, rank, array, scales ? column : row, scales ? row : column);
    if (got == expected) return;
    if (got != got && !scales) atomicAdd(&verdict->nans, 1);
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

// Mostly on time, and now and then far behind.
__device__ void idle(u32 call, int rank, u32 pause_ns, u32 skew_ns) {
  const u32 luck = mix(call, ~rank);
  const u64 end = clock_ns() + pause_ns + (luck % 16 == 0 ? luck / 16 % (skew_ns + 1) : 0);
  while (clock_ns() < end) nap(100);
}

extern "C" __global__ void step(const __grid_constant__ Step parameters) {
  const auto& [ended, next, rank, pause_ns, skew_ns, verdict] = parameters;
  const u32 epoch = verdict->epoch;
  const bool leads = blockIdx.x == 0 && threadIdx.x == 0;
  if (ended.problem.parts > 0) {
    for (int array = 0; array <= kGatheredScales; ++array) {
      check(ended, epoch + ended.index, rank, array, verdict);
    }
    if (leads) ++verdict->checked;
  }
  if (next.problem.parts > 0) draw(next, epoch + next.index, rank);
  if (leads) idle(epoch + next.index, rank, pause_ns, skew_ns);
}

extern "C" __global__ void repeated(const __grid_constant__ Repeat repeat) {
  for (const auto& [found, first, words] : repeat.results) {
    for (u64 i = threadIdx.x; i < words; i += blockDim.x) {
      if (found[i] != first[i]) atomicAdd(&repeat.verdict->wrong, 1);
      found[i] = ~0u;
    }
  }
  if (threadIdx.x == 0) idle(++repeat.verdict->checked, repeat.rank, 0, repeat.skew_ns);
}

extern "C" __global__ void advance(const Advance by) { by.verdict->epoch += by.calls; }

}  // namespace jax_overlap::streams
