#include "ffi/rig/crowd.h"

#include <atomic>
#include <stdexcept>

#include "ffi/cuda/side_channel.h"
#include "ffi/rig/props.h"
#include "kernels/launch/device_code.h"

namespace jax_overlap::rig {
namespace {

constexpr int kSharedBytes = 192 << 10;
constexpr double kCopySeconds = 5;

constinit Kernel<Hold> hold_multiprocessors{device_code::props, "hold_multiprocessors",
                                            kSharedBytes};

}  // namespace

Crowd::Crowd(int device) : device_(device) {
  const DeviceScope scope(device);
  board_ = allocate(sizeof(Board), /*on_host=*/true);
  *static_cast<Board*>(board_.get()) = {};
  released_ = allocate(sizeof(u32), /*on_host=*/false);
  tell(0);
  check_cuda(hold_multiprocessors.load(), "loading the crowd's kernel");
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
  check_cuda(
      hold_multiprocessors({dim3(sms), 1}, {board, static_cast<u32*>(released_.get())}, stream_),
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
