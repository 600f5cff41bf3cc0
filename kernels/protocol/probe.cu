#include <cuda/atomic>

#include "kernels/protocol/probe.h"

namespace jax_overlap {
namespace {

using SystemWord = cuda::atomic_ref<u64, cuda::thread_scope_system>;

constexpr int kPullBlocks = 1024;
constexpr int kPullThreads = 256;

// The same kind of access as the protocol's flags: acquire and release at system scope.
__global__ void move_words(const WordMoves moves) {
  const u64 word =
      SystemWord(*const_cast<u64*>(moves.from[threadIdx.x])).load(cuda::memory_order_acquire);
  SystemWord(*moves.to[threadIdx.x]).store(word, cuda::memory_order_release);
}

__global__ void pull(uint4* __restrict__ to, const uint4* __restrict__ from, u64 vectors) {
  const u64 stride = u64(gridDim.x) * blockDim.x;
  for (u64 i = u64(blockIdx.x) * blockDim.x + threadIdx.x; i < vectors; i += stride) {
    to[i] = __ldcg(from + i);
  }
}

}  // namespace

cudaError_t launch_word_moves(const WordMoves& moves, cudaStream_t stream) {
  void* arguments[] = {const_cast<WordMoves*>(&moves)};
  return cudaLaunchKernel(move_words, dim3(1), dim3(moves.count), arguments, 0, stream);
}

cudaError_t launch_pull(void* to, const void* from, u64 bytes, cudaStream_t stream) {
  u64 vectors = bytes / sizeof(uint4);
  void* arguments[] = {&to, &from, &vectors};
  return cudaLaunchKernel(pull, dim3(kPullBlocks), dim3(kPullThreads), arguments, 0, stream);
}

}  // namespace jax_overlap
