#include "ffi/rig/stopwatch.h"

#include <map>
#include <mutex>

#include "ffi/rig/props.h"
#include "kernels/launch/device_code.h"
#include "kernels/protocol/protocol.h"

namespace jax_overlap::rig {
namespace {

// L2 does not always evict its oldest line, so one pass over its size would leave some.
constexpr u64 kBallastPerL2 = 4;
constexpr int kEvictBlocks = 1024;
constexpr int kEvictThreads = 256;

constinit Kernel<Lap> wait_at_gate{device_code::props, "wait_at_gate"};
constinit Kernel<Ballast> evict{device_code::props, "evict"};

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
  check_cuda(evict.load(), "loading the stopwatch's kernels");
}

void Stopwatch::hold(cudaStream_t stream) {
  check_cuda(wait_at_gate({1, 1}, {&gate_in(gate_), ++lap_}, stream), "holding the stream");
  check_cuda(evict({kEvictBlocks, kEvictThreads}, {ballast_.get(), ballast_bytes_}, stream),
             "emptying L2");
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
