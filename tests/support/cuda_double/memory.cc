// The double's allocations, and their sharing between processes.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>

#include "tests/support/cuda_double/machine.h"

namespace jax_overlap::cuda_double {
namespace {

// A page before each region counts the processes that have it mapped.
constexpr u64 kHeaderBytes = 4096;
constexpr u64 kDirtyBytes = 64 << 10;

struct Handle {
  int host, process, file, card;
  u64 bytes;
};

std::atomic_ref<int> importers(void* region) {
  return std::atomic_ref(*reinterpret_cast<int*>(static_cast<std::byte*>(region) - kHeaderBytes));
}

void* map(const Region& region) {
  void* base = mmap(nullptr, kHeaderBytes + region.bytes, PROT_READ | PROT_WRITE, MAP_SHARED,
                    region.file, 0);
  std::byte* start = static_cast<std::byte*>(base) + kHeaderBytes;
  machine().regions.emplace(start, region);
  return start;
}

void* allocate(Region::Kind kind, u64 bytes) {
  const int file = memfd_create("cuda_double", MFD_CLOEXEC);
  if (file < 0 || ftruncate(file, kHeaderBytes + bytes) != 0) return nullptr;
  const int card = kind == Region::Kind::kDevice ? machine().settings.cards[current_device()] : -1;
  void* start = map({kind, current_device(), bytes, file, card});
  return std::memset(start, 0xcd, std::min(bytes, kDirtyBytes));  // CUDA does not clear it either.
}

void unmap(void* start) {
  const Region region = machine().regions.extract(static_cast<std::byte*>(start)).mapped();
  munmap(static_cast<std::byte*>(start) - kHeaderBytes, kHeaderBytes + region.bytes);
  close(region.file);
}

const Region* region_of(const void* pointer) {
  const auto* byte = static_cast<const std::byte*>(pointer);
  auto found = machine().regions.upper_bound(byte);
  if (found == machine().regions.begin()) return nullptr;
  --found;
  return byte < found->first + found->second.bytes ? &found->second : nullptr;
}

cudaError_t require_own(const char* call, void* start, Region::Kind kind) {
  const auto found = machine().regions.find(static_cast<std::byte*>(start));
  if (found == machine().regions.end() || found->second.kind != kind) {
    return violation(std::string(call) + " of an unknown pointer");
  }
  return require_current(call, found->second.device);
}

u64 free_on_device() {
  u64 used = 0;
  for (const auto& [start, region] : machine().regions) {
    if (region.kind == Region::Kind::kDevice && region.device == current_device()) {
      used += region.bytes;
    }
  }
  return machine().settings.memory_bytes - std::min(used, machine().settings.memory_bytes);
}

}  // namespace

std::vector<std::span<const std::byte>>& lent_buffers() {
  thread_local std::vector<std::span<const std::byte>> buffers;
  return buffers;
}

cudaError_t require_reachable(const char* call, const void* pointer, u64 bytes) {
  if (bytes == 0) return cudaSuccess;
  const auto* first = static_cast<const std::byte*>(pointer);
  for (const auto buffer : lent_buffers()) {
    if (first >= buffer.data() && first + bytes <= buffer.data() + buffer.size()) {
      return require_current(call);
    }
  }
  const std::lock_guard lock(machine().mutex);
  const Region* region = region_of(first);
  if (region == nullptr || region != region_of(first + bytes - 1)) {
    return violation(std::string(call) + " of unmapped memory");
  }
  const bool shared = region->kind >= Region::Kind::kPinned ||
                      (region->kind == Region::Kind::kDevice &&
                       machine().peer_access.contains({current_device(), region->device}));
  return shared ? cudaSuccess : require_current(call, region->device);
}

cudaError_t require_own_group(const Group* group, int ranks) {
  RETURN_IF_FAILED(require_reachable("a launch", group));
  if (is_remote(group)) return violation("a launch with another device's group");
  for (int rank = 0; rank < ranks; ++rank) {
    RETURN_IF_FAILED(require_reachable("a launch", group->mailbox[rank]));
    RETURN_IF_FAILED(require_reachable("a launch", group->workspace[rank]));
  }
  return cudaSuccess;
}

cudaError_t require_aligned(const char* call, u64 bits) {
  return bits % 16 == 0 ? cudaSuccess : violation(std::string(call) + " of misaligned memory");
}

void copy_runs(void* to, u64 to_pitch, const void* from, u64 from_pitch, u64 width, u64 runs) {
  for (u64 run = 0; run < runs; ++run) {
    std::memcpy(static_cast<std::byte*>(to) + run * to_pitch,
                static_cast<const std::byte*>(from) + run * from_pitch, width);
  }
}

bool is_remote(const void* pointer) {
  const std::lock_guard lock(machine().mutex);
  const Region& region = *region_of(pointer);
  return region.kind == Region::Kind::kMapping ||
         (region.kind == Region::Kind::kDevice && region.device != current_device());
}

int card_of(const void* pointer) {
  const std::lock_guard lock(machine().mutex);
  return region_of(pointer)->card;
}

}  // namespace jax_overlap::cuda_double

using namespace jax_overlap::cuda_double;

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  const std::lock_guard lock(machine().mutex);
  *free = free_on_device();
  *total = machine().settings.memory_bytes;
  return require_current("cudaMemGetInfo");
}

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  RETURN_IF_FAILED(require_current("cudaMalloc"));
  const std::lock_guard lock(machine().mutex);
  *pointer = bytes <= free_on_device() ? allocate(Region::Kind::kDevice, bytes) : nullptr;
  if (*pointer == nullptr) return cudaErrorMemoryAllocation;
  machine().records.allocated_bytes += bytes;
  return cudaSuccess;
}

cudaError_t cudaMallocAsync(void** pointer, size_t bytes, cudaStream_t) {
  return cudaMalloc(pointer, bytes);
}

cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned) {
  RETURN_IF_FAILED(require_current("cudaHostAlloc"));
  const std::lock_guard lock(machine().mutex);
  *pointer = allocate(Region::Kind::kPinned, bytes);
  return *pointer != nullptr ? cudaSuccess : cudaErrorMemoryAllocation;
}

cudaError_t cudaHostRegister(void* start, size_t bytes, unsigned flags) {
  RETURN_IF_FAILED(require_current("cudaHostRegister"));
  if (~flags & cudaHostRegisterPortable) return violation("memory pinned for one device alone");
  const std::lock_guard lock(machine().mutex);
  if (machine().settings.fault == "no_pinning") return cudaErrorMemoryAllocation;
  machine().regions.emplace(static_cast<std::byte*>(start),
                            Region{Region::Kind::kRegistered, current_device(), bytes});
  ++machine().records.mappings;
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* start) {
  const std::lock_guard lock(machine().mutex);
  RETURN_IF_FAILED(require_own("cudaHostUnregister", start, Region::Kind::kRegistered));
  machine().regions.erase(static_cast<std::byte*>(start));
  --machine().records.mappings;
  return cudaSuccess;
}

cudaError_t cudaHostGetDevicePointer(void** address, void* start, unsigned) {
  return require_reachable("cudaHostGetDevicePointer", *address = start);
}

cudaError_t cudaFree(void* pointer) {
  const std::lock_guard lock(machine().mutex);
  RETURN_IF_FAILED(require_own("cudaFree", pointer, Region::Kind::kDevice));
  if (importers(pointer) != 0) return violation("cudaFree of memory that a peer has mapped");
  machine().records.allocated_bytes -= region_of(pointer)->bytes;
  unmap(pointer);
  return cudaSuccess;
}

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* out, void* pointer) {
  const std::lock_guard lock(machine().mutex);
  RETURN_IF_FAILED(require_own("cudaIpcGetMemHandle", pointer, Region::Kind::kDevice));
  const Region& region = *region_of(pointer);
  const Handle handle{machine().settings.host, getpid(), region.file, region.card, region.bytes};
  std::memcpy(out, &handle, sizeof(handle));
  return cudaSuccess;
}

cudaError_t cudaIpcOpenMemHandle(void** pointer, cudaIpcMemHandle_t bytes, unsigned) {
  RETURN_IF_FAILED(require_current("cudaIpcOpenMemHandle"));
  Handle handle;
  std::memcpy(&handle, &bytes, sizeof(handle));
  if (handle.process == getpid()) return violation("a process opened its own IPC handle");
  const std::lock_guard lock(machine().mutex);
  if (handle.host != machine().settings.host || machine().settings.fault == "open" ||
      machine().settings.link == "none") {
    return cudaErrorInvalidValue;
  }
  const std::string path =
      "/proc/" + std::to_string(handle.process) + "/fd/" + std::to_string(handle.file);
  const int file = open(path.c_str(), O_RDWR | O_CLOEXEC);
  if (file < 0) return cudaErrorInvalidValue;
  *pointer = map({Region::Kind::kMapping, current_device(), handle.bytes, file, handle.card});
  ++importers(*pointer);
  ++machine().records.mappings;
  return cudaSuccess;
}

cudaError_t cudaIpcCloseMemHandle(void* pointer) {
  const std::lock_guard lock(machine().mutex);
  RETURN_IF_FAILED(require_own("cudaIpcCloseMemHandle", pointer, Region::Kind::kMapping));
  --importers(pointer);
  --machine().records.mappings;
  unmap(pointer);
  return cudaSuccess;
}

cudaError_t cudaMemcpy2DAsync(void* to, size_t to_pitch, const void* from, size_t from_pitch,
                              size_t width, size_t runs, cudaMemcpyKind, cudaStream_t stream) {
  if (width > std::min(to_pitch, from_pitch)) return violation("a copy wider than its pitch");
  RETURN_IF_FAILED(require_reachable("a copy", to, (runs - 1) * to_pitch + width));
  RETURN_IF_FAILED(require_reachable("a copy", from, (runs - 1) * from_pitch + width));
  return enqueue("a copy", stream, [=] { copy_runs(to, to_pitch, from, from_pitch, width, runs); });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return cudaMemcpy2DAsync(to, bytes, from, bytes, bytes, 1, kind, stream);
}

cudaError_t cudaMemsetAsync(void* to, int byte, size_t bytes, cudaStream_t stream) {
  RETURN_IF_FAILED(require_reachable("a fill", to, bytes));
  return enqueue("cudaMemsetAsync", stream, [=] { std::memset(to, byte, bytes); });
}
