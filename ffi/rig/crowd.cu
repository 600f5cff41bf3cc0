#include <atomic>
#include <stdexcept>

#include "ffi/cuda/side_channel.h"
#include "ffi/rig/crowd.h"
#include "kernels/protocol/protocol.h"

namespace jax_overlap::rig {

// In pinned host memory.
struct Crowd::Board {
  static constexpr int kMostBlocks = 1024;

  u32 gave_up;
  u32 arrived[kMostBlocks];
};

namespace {

constexpr int kSharedBytes = 192 << 10;
constexpr double kCopySeconds = 5;
constexpr u64 kLongestHoldNs = 20'000'000'000;

__global__ void hold_multiprocessors(Crowd::Board* board, u32* released) {
  across_ranks(board->arrived[blockIdx.x]).store(1, kRelaxed);
  const u64 deadline = clock_ns() + kLongestHoldNs;
  while (across_ranks(*released).load(kRelaxed) == 0) {
    if (clock_ns() > deadline) return across_ranks(board->gave_up).store(1, kRelaxed);
    nap(10000);
  }
}

}  // namespace

Crowd::Crowd(int device) : device_(device) {
  const DeviceScope scope(device);
  board_ = allocate(sizeof(Board), /*on_host=*/true);
  *static_cast<Board*>(board_.get()) = {};
  released_ = allocate(sizeof(u32), /*on_host=*/false);
  tell(0);
  check_cuda(cudaFuncSetAttribute(hold_multiprocessors, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                  kSharedBytes),
             "loading the crowd's kernel");
  check_cuda(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "creating a stream");
}

Crowd::~Crowd() {
  try {
    release();
  } catch (const std::exception&) {
    // The context is gone, and the kernel with it.
  }
  cudaStreamDestroy(stream_);
}

void Crowd::tell(u32 released) {
  SideChannel(device_, kCopySeconds).write(released_.get(), &released, sizeof(released));
}

void Crowd::hold(int sms) {
  if (sms < 2 || sms % 2 != 0 || sms > Board::kMostBlocks || sms_ != 0) {
    throw std::invalid_argument("a crowd holds an even number of SMs, and is released in between");
  }
  const DeviceScope scope(device_);
  Board* board = new (board_.get()) Board{};
  tell(0);
  // In pairs, so that what is left can hold clusters.
  cudaLaunchAttribute pairs{cudaLaunchAttributeClusterDimension};
  pairs.val.clusterDim = {2, 1, 1};
  const cudaLaunchConfig_t config{dim3(sms), dim3(1), kSharedBytes, stream_, &pairs, 1};
  check_cuda(
      cudaLaunchKernelEx(&config, hold_multiprocessors, board, static_cast<u32*>(released_.get())),
      "holding SMs");
  sms_ = sms;
}

bool Crowd::arrives(double seconds) const {
  const auto deadline = deadline_after(seconds);
  for (int block = 0; block < sms_; ++block) {
    while (std::atomic_ref(static_cast<Board*>(board_.get())->arrived[block]).load() == 0) {
      if (Clock::now() > deadline) return false;
    }
  }
  return true;
}

bool Crowd::release() {
  Board& board = *static_cast<Board*>(board_.get());
  tell(1);
  const DeviceScope scope(device_);
  check_cuda(cudaStreamSynchronize(stream_), "ending the crowd's kernel");
  sms_ = 0;
  return board.gave_up == 0;
}

}  // namespace jax_overlap::rig
