// Instructions that sm_80 and every later architecture have, by name.
#pragma once

#include "kernels/common/portable.h"

namespace jax_overlap::ptx {

inline constexpr u32 kAllLanes = 0xffffffff;

JO_DEVICE std::byte* shared_memory() {
  extern __shared__ __align__(1024) std::byte memory[];
  return memory;
}

JO_DEVICE int lane() { return threadIdx.x % 32; }

// The same, but what follows from it is not worked out ahead of a loop and held in registers.
JO_DEVICE int lane_now() {
  int lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane;
}

// Tells the compiler that a value is the same on every lane, or makes it so.
template <typename T>
JO_DEVICE T from_lane_0(T value) {
  return __shfl_sync(kAllLanes, value, 0);
}

// Keeps the compiler from putting off the work on a value until it is needed.
template <typename T>
JO_DEVICE T worked_out_now(T value) {
  u64 bits = (u64)value;
  return (T)__shfl_sync(kAllLanes, bits, lane());
}

// These two are off by about 2^-22, and flush subnormal numbers to zero.
JO_DEVICE float power_of_2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

JO_DEVICE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// How L2 treats what an access touches: data that is read `once` makes way first.
JO_DEVICE u64 cache_policy(bool once) {
  u64 first, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
  return once ? first : normal;
}

// Reads, once, from wherever the memory lives, past any cache of this card that could be stale.
JO_DEVICE uint4 load_fresh(const std::byte* address) {
  uint4 value;
  asm volatile("ld.relaxed.sys.global.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "l"(address), "l"(cache_policy(true)));
  return value;
}

// These give 1 where the condition fails.
JO_DEVICE float load_fresh_if(bool condition, const float* address) {
  float value = 1;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.relaxed.sys.global.f32 %0, [%1]; }"
               : "+f"(value)
               : "l"(address), "r"(u32(condition)));
  return value;
}

JO_DEVICE float load_if(bool condition, const float* address) {
  float value = 1;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.f32 %0, [%1]; }"
               : "+f"(value)
               : "l"(address), "r"(u32(condition))
               : "memory");
  return value;
}

JO_DEVICE void store_vector(std::byte* address, uint4 value) {
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(value.x),
               "r"(value.y), "r"(value.z), "r"(value.w));
}

JO_DEVICE void store_vector_if(bool condition, std::byte* address, uint4 value) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %5, 0; @p st.global.v4.u32 [%0], {%1, %2, %3, %4}; }" ::"l"(
          address),
      "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w), "r"(u32(condition)));
}

// It gives zeros where the condition fails.
JO_DEVICE uint4 load_vector_if(bool condition, const std::byte* address) {
  uint4 value{};
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.v4.u32 {%0, %1, %2, %3}, [%4]; }"
               : "+r"(value.x), "+r"(value.y), "+r"(value.z), "+r"(value.w)
               : "l"(address), "r"(u32(condition)));
  return value;
}

// For what this call does not read again.
JO_DEVICE void store_result(std::byte* address, uint4 value) {
  asm volatile("st.global.L2::cache_hint.v4.u32 [%0], {%1, %2, %3, %4}, %5;" ::"l"(address),
               "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w), "l"(cache_policy(true)));
}

JO_DEVICE void store_result_if(bool condition, std::byte* address, uint4 value) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %6, 0;\n"
      "  @p st.global.L2::cache_hint.v4.u32 [%0], {%1, %2, %3, %4}, %5; }" ::"l"(address),
      "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w), "l"(cache_policy(true)),
      "r"(u32(condition)));
}

// For what this call does not read again. It gives zeros where the condition fails.
JO_DEVICE uint4 load_once_if(bool condition, const std::byte* address) {
  uint4 value{};
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %6, 0;\n"
      "  @p ld.global.L1::no_allocate.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5; }"
      : "+r"(value.x), "+r"(value.y), "+r"(value.z), "+r"(value.w)
      : "l"(address), "l"(cache_policy(true)), "r"(u32(condition)));
  return value;
}

// Into L2. Unlike a load, it leaves nothing to wait for.
JO_DEVICE void prefetch_if(bool condition, const std::byte* address) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p prefetch.global.L2 [%0]; }" ::"l"(address),
               "r"(u32(condition)));
}

JO_DEVICE void store_word_if(bool condition, std::byte* address, u32 value) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p st.global.u32 [%0], %1; }" ::"l"(address),
               "r"(value), "r"(u32(condition)));
}

// Unlike atomicAdd, this leaves the result in flight until it is used.
JO_DEVICE int take_ticket(u32* counter) {
  int ticket;
  asm volatile("atom.relaxed.gpu.global.inc.u32 %0, [%1], 0x7fffffff;"
               : "=r"(ticket)
               : "l"(counter));
  return ticket;
}

}  // namespace jax_overlap::ptx
