// The fused kernel: one persistent launch multiplies tiles and exchanges them with the peers.

#include "kernels/fused.h"
#include "kernels/loader_sm90.cuh"
#include "kernels/math_sm90.cuh"
#include "kernels/mover_sm90.cuh"
#include "kernels/steward_sm90.cuh"

namespace jax_overlap {
namespace {

// Per thread. The three warpgroups start with equal shares of the SM's, and then trade.
constexpr int kLightRegisters = 120, kMathRegisters = 192;
constexpr int kLaunchRegisters = (kLightRegisters + 2 * kMathRegisters) / 3;
static_assert(sizeof(Shared) <= 227 << 10, "a Hopper block has 227 KB of shared memory");

JO_DEVICE void read_group(const Arguments& arguments) {
  Shared& block = shared();
  const Plan& plan = arguments.plan;
  if (ptx::lane() == 0) {
    const float link_ns_per_byte = arguments.group->link_ns_per_byte;
    const u32 link_latency_ns = arguments.group->link_latency_ns;
    begin_call(block.call, arguments.group, plan.ranks, plan.signature,
               *arguments.operands.position);
    block.link_ns_per_byte = link_ns_per_byte;
    block.link_latency_ns = link_latency_ns;
    block.peers_entered = 0;
    block.slow_pieces = 0;
    block.patience = u32(local_timeout_ns(block.call) >> (ptx::kPatienceShift - 1)) + 2;
  }
  __syncwarp();
  if (const int source = ptx::lane(); source < plan.ranks * plan.splits) {
    const int rank = plan.by_ranks.remainder(source);
    block.partials[source] = plan.one_hop ? inbox_from(block.call, rank) +
                                                split_offset(plan, plan.by_ranks.quotient(source))
                                          : block.call.workspace[rank];
  }
}

JO_DEVICE void prefetch_maps(const Arguments& arguments) {
  const Plan& plan = arguments.plan;
  const bool gather = plan.collective == Collective::kAllGather;
  if (ptx::elected()) {
    ptx::prefetch_map(&arguments.x[0]);
    ptx::prefetch_map(&arguments.w[0]);
    if (gather) ptx::prefetch_map(&arguments.x[1]);
  }
}

// While the tickets are drawn, each cluster calls the start of one of the first tiles into L2.
template <bool kTransposed>
JO_DEVICE void prefetch_weight(const Arguments& arguments) {
  const Plan& plan = arguments.plan;
  constexpr int kSteps = 12;
  if (plan.total_rows > kClusterBlocks * kBlockRows) return;
  const Tile tile = tile_at(plan, 0, blockIdx.x / kClusterBlocks, ptx::block_in_cluster());
  const int steps = min(plan.part_steps[0], kSteps);
  const int start = first_depth(plan, tile);
  if (!ptx::elected()) return;
#pragma unroll 1
  for (int depth = start; depth < start + steps * kStepDepth; depth += kStepDepth) {
#pragma unroll 1
    for (int i = 0; i < min(tile.strips, plan.strips - tile.strip); ++i) {
      const StripPlace strip = locate_strip(plan, tile.strip + i);
      ptx::prefetch_box(&arguments.w[strip.output], kTransposed ? depth : strip.column,
                        kTransposed ? strip.column : depth);
    }
  }
}

JO_DEVICE void fill_with_nan(void* array, u64 elements) {
#pragma unroll 1
  for (u64 i = threadIdx.x; i < elements / kVectorElements; i += kBlockThreads) {
    static_cast<uint4*>(array)[i] = {kNanPair, kNanPair, kNanPair, kNanPair};
  }
}

// The last block's duties: zero the arrival counters, and leave no plausible number after a fault.
JO_DEVICE void tidy_up(const Arguments& arguments, bool failed) {
  const Plan& plan = arguments.plan;
  const bool gather = plan.collective == Collective::kAllGather;
  if (Mailbox* own = shared().call.own; gather && own != nullptr) {
#pragma unroll 1
    for (int i = threadIdx.x; i < plan.blocks * plan.slices; i += kBlockThreads) {
      own->rows_done[i] = 0;
    }
  }
  if (!failed) return;
  const u64 rows =
      plan.collective == Collective::kReduceScatter ? plan.owned_rows : plan.total_rows;
#pragma unroll 1
  for (int i = 0; i < plan.outputs; ++i) {
    fill_with_nan(arguments.operands.out[i], rows * plan.columns[i]);
  }
  if (gather) fill_with_nan(arguments.operands.gathered, rows * plan.depth);
}

template <DType kDType, bool kTransposed>
__global__ void __cluster_dims__(kClusterBlocks) __launch_bounds__(kBlockThreads, 1)
    fused_collective_matmul(const __grid_constant__ Arguments arguments) {
  Shared& block = shared();
  const int warp = ptx::from_lane_0(threadIdx.x / 32);

  // The start-up's round trips to memory run side by side, each on its own warp.
  int first_ticket = 0;
  if (warp == kStewardWarp) {
    if (ptx::lane() == 0 && ptx::block_in_cluster() == 0) {
      first_ticket = ptx::take_ticket(&arguments.group->next_tile);
    }
  } else if (warp == kLoaderWarp) {
    prefetch_maps(arguments);
  } else if (warp == kFirstMoverWarp) {
    if (ptx::lane() == 0) block.entry_order = entry_order(arguments.group);
  } else if (warp == kFirstMoverWarp + 1) {
    read_group(arguments);
  } else if (warp == kFirstMathWarp) {
    init_barriers();
  } else if (warp == kFirstMathWarp + 1) {
    prefetch_weight<kTransposed>(arguments);
  }
  __syncwarp();
  ptx::cluster_arrive();
  __syncthreads();
  ptx::cluster_wait();

  bool moves = true;
  if (warp >= kFirstMathWarp) {
    ptx::grow_registers<kMathRegisters>();
    MathWarp<kDType, kTransposed>(arguments, warp - kFirstMathWarp).run();
  } else {
    ptx::shrink_registers<kLightRegisters>();
    if (warp == kStewardWarp) run_steward(arguments, first_ticket);
    if (warp == kLoaderWarp && ptx::elected()) {
      arguments.plan.side_by_side ? run_loader<kTransposed, true>(arguments)
                                  : run_loader<kTransposed, false>(arguments);
    }
    __syncwarp();
    const int place = (warp - kFirstMoverWarp) * gridDim.x + ptx::from_lane_0(block.entry_order);
    moves = warp >= kFirstMoverWarp && place < arguments.plan.movers;
  }
  __syncwarp();
  if (moves) Mover<kDType>(arguments).run();
  // A block stays until the other has stopped signalling its barriers and loading into its ring.
  // Arriving before the transfers would do, but under compute-sanitizer it holds the movers up.
  __syncwarp();
  ptx::cluster_arrive();
  ptx::cluster_wait();
  __syncthreads();

  if (threadIdx.x == 0) {
    if (stalled()) fail(block.call, FaultKind::kStalled, block.call.rank);
    block.departure = leave_call(block.call, gridDim.x);
  }
  __syncthreads();
  if (block.departure.last) tidy_up(arguments, block.departure.failed);
}

using Kernel = void (*)(Arguments);

Kernel kernel_for(DType dtype, bool transposed) {
  constexpr Kernel kKernels[2][2] = {{fused_collective_matmul<DType::kBFloat16, false>,
                                      fused_collective_matmul<DType::kBFloat16, true>},
                                     {fused_collective_matmul<DType::kFloat16, false>,
                                      fused_collective_matmul<DType::kFloat16, true>}};
  return kKernels[int(dtype)][transposed];
}

cudaLaunchConfig_t launch_config(int clusters, cudaStream_t stream) {
  cudaLaunchConfig_t config{};
  config.gridDim = clusters * kClusterBlocks;
  config.blockDim = kBlockThreads;
  config.dynamicSmemBytes = sizeof(Shared);
  config.stream = stream;
  return config;
}

}  // namespace

cudaError_t load_fused(int* clusters) {
  cudaError_t error = load_map_encoder();
  for (DType dtype : {DType::kBFloat16, DType::kFloat16}) {
    for (bool transposed : {false, true}) {
      const Kernel kernel = kernel_for(dtype, transposed);
      const cudaLaunchConfig_t config = launch_config(1, nullptr);
      if (error != cudaSuccess) return error;
      error =
          cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Shared));
      if (error != cudaSuccess) return error;
      cudaFuncAttributes attributes;
      error = cudaFuncGetAttributes(&attributes, kernel);
      if (error != cudaSuccess) return error;
      // With fewer, the math warps would wait for theirs for ever.
      if (attributes.numRegs != kLaunchRegisters) return cudaErrorInvalidKernelImage;
      error = cudaOccupancyMaxActiveClusters(clusters, kernel, &config);
    }
  }
  return error;
}

cudaError_t launch_fused(const Problem& problem, const Operands& operands, const Tuning& tuning,
                         const Instruments& instruments, Group* group, int clusters,
                         cudaStream_t stream) {
  Arguments arguments{};
  const cudaError_t error =
      make_arguments(problem, operands, tuning, instruments, group, clusters, arguments);
  if (error != cudaSuccess) return error;
  const cudaLaunchConfig_t config = launch_config(clusters, stream);
  return cudaLaunchKernelEx(&config, kernel_for(problem.dtype, problem.transposed), arguments);
}

}  // namespace jax_overlap
