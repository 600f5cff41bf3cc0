#include "ffi/cuda/devices.h"

#include "ffi/cuda/runtime.h"

namespace jax_overlap {
namespace {

// As nvidia-smi prints it.
std::string format_uuid(const cudaUUID_t& uuid) {
  constexpr char kDigits[] = "0123456789abcdef";
  std::string text = "GPU";
  for (int i = 0; i < 16; ++i) {
    if (i == 0 || i == 4 || i == 6 || i == 8 || i == 10) text += '-';
    text += kDigits[uuid.bytes[i] >> 4 & 15];
    text += kDigits[uuid.bytes[i] & 15];
  }
  return text;
}

}  // namespace

int device_count() {
  int count = 0;
  check_cuda(cudaGetDeviceCount(&count), "counting CUDA devices");
  return count;
}

DeviceFacts device_facts(int device) {
  cudaDeviceProp card{};
  check_cuda(cudaGetDeviceProperties(&card, device),
             "reading the properties of CUDA device " + std::to_string(device));
  return {format_uuid(card.uuid),   card.name,          card.major, card.minor,
          card.multiProcessorCount, card.totalGlobalMem};
}

int architecture_of(int device) {
  int major = 0, minor = 0;
  check_cuda(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device),
             "asking for the card's architecture");
  check_cuda(cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device),
             "asking for the card's architecture");
  return 10 * major + minor;
}

PeerLink peer_link(int device, int peer) {
  int access = 0;
  check_cuda(cudaDeviceCanAccessPeer(&access, device, peer), "asking for peer access");
  if (!access) return PeerLink::kNone;
  // Of the two links, only NVLink carries atomics.
  int atomics = 0;
  check_cuda(cudaDeviceGetP2PAttribute(&atomics, cudaDevP2PAttrNativeAtomicSupported, device, peer),
             "asking for the kind of peer link");
  return atomics ? PeerLink::kNvlink : PeerLink::kPcie;
}

u64 free_bytes(int device) {
  const DeviceScope scope(device);
  std::size_t free = 0, total = 0;
  check_cuda(cudaMemGetInfo(&free, &total), "asking for free device memory");
  return free;
}

}  // namespace jax_overlap
