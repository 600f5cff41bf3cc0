// Stands in for the header of this name.
#pragma once

#include "kernels/common/portable.h"
#include "tests/support/hopper/builtins.h"

namespace jax_overlap::ptx {

inline constexpr u32 kAllLanes = 0xffffffff;

inline std::byte* shared_memory() { return hopper::self().block->shared; }
inline int lane() { return threadIdx.x % 32; }
inline int lane_now() { return lane(); }
inline float power_of_2(float x) { return std::exp2(x); }
inline float reciprocal(float x) { return 1 / x; }

template <typename T>
T from_lane_0(T value, const Place& place = Place::current()) {
  return __shfl_sync(kAllLanes, value, 0, place);
}

template <typename T>
T worked_out_now(T value, const Place& place = Place::current()) {
  return __shfl_sync(kAllLanes, value, lane(), place);
}

inline u64 cache_policy(bool) { return 0; }

template <typename T>
T& aligned(const void* address) {
  if (reinterpret_cast<u64>(address) % sizeof(T) != 0) hopper::fail("a misaligned address");
  return *static_cast<T*>(const_cast<void*>(address));
}

inline uint4 load_fresh(const std::byte* address) { return aligned<uint4>(address); }

inline float load_if(bool condition, const float* address) { return condition ? *address : 1; }
inline float load_fresh_if(bool condition, const float* address) {
  return load_if(condition, address);
}

inline void store_vector(std::byte* address, uint4 value) { aligned<uint4>(address) = value; }
inline void store_result(std::byte* address, uint4 value) { store_vector(address, value); }

inline void store_result_if(bool condition, std::byte* address, uint4 value) {
  if (condition) store_vector(address, value);
}

inline void store_vector_if(bool condition, std::byte* address, uint4 value) {
  store_result_if(condition, address, value);
}

inline uint4 load_vector_if(bool condition, const std::byte* address) {
  return condition ? load_fresh(address) : uint4{};
}

inline uint4 load_once_if(bool condition, const std::byte* address) {
  return condition ? load_fresh(address) : uint4{};
}

inline void prefetch_if(bool condition, const std::byte* address) {
  if (condition) static_cast<void>(*static_cast<const volatile std::byte*>(address));
}

inline void store_word_if(bool condition, std::byte* address, u32 value) {
  if (condition) aligned<u32>(address) = value;
}

inline int take_ticket(u32* counter) { return (*counter)++; }

}  // namespace jax_overlap::ptx
