#include <cuda/atomic>
#include <map>
#include <mutex>

#include "ffi/rig/stopwatch.h"
#include "kernels/protocol/protocol.h"

namespace jax_overlap::rig {
namespace {

constexpr u64 kLongestHoldNs = 30'000'000;
// L2 does not always evict its oldest line, so one pass over its size would leave some.
constexpr u64 kBallastPerL2 = 4;
constexpr int kEvictBlocks = 1024;
constexpr int kEvictThreads = 256;

// In pinned host memory. Each word holds the number of a lap.
struct Gate {
  alignas(128) u64 opened;  // The host has enqueued all of this lap.
  alignas(128) u64 passed;  // The device saw that before its deadline.
};

__global__ void wait_at(Gate* gate, u64 lap) {
  const u64 deadline = clock_ns() + kLongestHoldNs;
  while (across_ranks(gate->opened).load(kRelaxed) < lap) {
    if (clock_ns() > deadline) return;
    nap(1000);
  }
  across_ranks(gate->passed).store(lap, kRelaxed);
}

// Reads, so that it leaves no dirty lines for the timed work to write back. The ballast is zero:
// the store is only there to keep the loads.
__global__ void evict(uint4* ballast, u64 vectors) {
  u32 seen = 0;
  for (u64 i = blockIdx.x * blockDim.x + threadIdx.x; i < vectors; i += gridDim.x * blockDim.x) {
    const uint4 vector = ballast[i];
    seen |= vector.x | vector.y | vector.z | vector.w;
  }
  if (seen != 0) ballast->x = 0;
}

u64 l2_bytes(int device) {
  int bytes = 0;
  check_cuda(cudaDeviceGetAttribute(&bytes, cudaDevAttrL2CacheSize, device),
             "asking for the size of L2");
  return bytes;
}

Gate& gate_in(const Memory& memory) { return *static_cast<Gate*>(memory.get()); }

}  // namespace

Stopwatch& Stopwatch::on(int device) {
  // Never destroyed: at exit the CUDA runtime may be gone.
  static auto& all = *new std::map<int, std::unique_ptr<Stopwatch>>;
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  auto& stopwatch = all[device];
  if (!stopwatch) {
    const DeviceScope scope(device);
    stopwatch.reset(new Stopwatch(device));
  }
  return *stopwatch;
}

Stopwatch::Stopwatch(int device)
    : device_(device),
      ballast_bytes_(kBallastPerL2 * l2_bytes(device)),
      ballast_(allocate(ballast_bytes_, /*on_host=*/false)),
      gate_(allocate(sizeof(Gate), /*on_host=*/true)) {
  gate_in(gate_) = {};
  check_cuda(cudaMemset(ballast_.get(), 0, ballast_bytes_), "clearing the stopwatch's ballast");
  // Loading a kernel lazily would wait behind the one that holds the stream.
  cudaFuncAttributes attributes;
  check_cuda(cudaFuncGetAttributes(&attributes, evict), "loading the stopwatch's kernels");
}

void Stopwatch::hold(cudaStream_t stream) {
  wait_at<<<1, 1, 0, stream>>>(&gate_in(gate_), ++lap_);
  evict<<<kEvictBlocks, kEvictThreads, 0, stream>>>(static_cast<uint4*>(ballast_.get()),
                                                    ballast_bytes_ / sizeof(uint4));
  check_cuda(cudaGetLastError(), "holding the stream");
}

void Stopwatch::start(cudaStream_t stream) {
  check_cuda(cudaEventRecord(started_.get(), stream), "starting the stopwatch");
}

void Stopwatch::stop(cudaStream_t stream) {
  const cudaError_t status = cudaEventRecord(stopped_.get(), stream);
  across_ranks(gate_in(gate_).opened).store(lap_, kRelease);
  check_cuda(status, "stopping the stopwatch");
}

Stopwatch::Reading Stopwatch::read() const {
  const DeviceScope scope(device_);
  float milliseconds = 0;
  check_cuda(cudaEventElapsedTime(&milliseconds, started_.get(), stopped_.get()),
             "reading the stopwatch");
  return {1e3 * milliseconds, across_ranks(gate_in(gate_).passed).load(kAcquire) == lap_};
}

}  // namespace jax_overlap::rig
