#include "ffi/group/aligned_copies.h"

#include <algorithm>
#include <stdexcept>
#include <string>

#include "ffi/cuda/side_channel.h"

namespace jax_overlap {
namespace {

constexpr u64 kAlignment = 256;

u64 room_for(const void* array, u64 bytes) {
  const bool aligned = reinterpret_cast<std::uintptr_t>(array) % kVectorBytes == 0;
  return aligned ? 0 : ceil_div(bytes, kAlignment) * kAlignment;
}

// Lets this thread use another stream while one is being captured.
class BesideCapture {
 public:
  BesideCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  ~BesideCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

// cudaMalloc could wait for a peer's kernel, which waits for this launch.
std::byte* allocate(u64 bytes, int device, double seconds) {
  const BesideCapture relaxed;
  SideChannel channel(device, seconds);
  void* memory = nullptr;
  if (cudaMallocAsync(&memory, bytes, channel.stream()) != cudaSuccess) {
    cudaGetLastError();
    throw std::runtime_error(
        "jax_overlap: a call's arrays are slices at offsets that are no multiples of 16 bytes, and "
        "the GPU has no " +
        std::to_string(bytes) +
        " bytes free for their copies; pad the offsets, or lower XLA_PYTHON_CLIENT_MEM_FRACTION");
  }
  channel.wait();
  return bytes_at(memory);
}

}  // namespace

void AlignedCopies::realign(Launch& launch, int device, double seconds) {
  u64 needed = 0;
  const auto count = [&](const void* array, u64 bytes) { needed += room_for(array, bytes); };
  for_each_input(launch.problem, launch.operands, count);
  for_each_result(launch.problem, launch.operands, count);
  if (needed == 0) return;
  if (needed > bytes_) {
    const u64 bytes = std::max(needed, 2 * bytes_);
    memory_ = allocate(bytes, device, seconds);
    bytes_ = bytes;
  }

  std::byte* next = memory_;
  Realignment& copies = launch.realignment;
  for_each_input(launch.problem, launch.operands, [&](const void*& array, u64 bytes) {
    if (const u64 room = room_for(array, bytes)) {
      copies.input[copies.inputs++] = {next, bytes_at(array), bytes};
      array = next;
      next += room;
    }
  });
  for_each_result(launch.problem, launch.operands, [&](void*& array, u64 bytes) {
    if (const u64 room = room_for(array, bytes)) {
      copies.result[copies.results++] = {bytes_at(array), next, bytes};
      array = next;
      next += room;
    }
  });
}

}  // namespace jax_overlap
