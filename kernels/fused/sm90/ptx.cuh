// Hopper instructions, by name. Shared memory is addressed by 32-bit offsets, which the main loop
// can step without converting pointers.
#pragma once

#include "kernels/common/dtype.h"
#include "kernels/common/ptx.cuh"

namespace jax_overlap::ptx {

JO_DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// ---- Warps and clusters ----

// The same lane every time, in a form that lets ptxas keep TMA operands in uniform registers.
JO_DEVICE bool elected() {
  u32 result;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(result));
  return result != 0;
}

JO_DEVICE int cta_in_cluster() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

JO_DEVICE u32 in_cta(u32 address, int block) {
  u32 mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(block));
  return mapped;
}

JO_DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
JO_DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

template <int kRegisters>
JO_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
JO_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// ---- Barriers in shared memory ----

JO_DEVICE void barrier_init(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

JO_DEVICE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// These take their condition, since a branch around them would cost the caller's loops their
// uniform registers.
JO_DEVICE void arrive_if(bool condition, u32 barrier) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(
          barrier),
      "r"(u32(condition))
      : "memory");
}

JO_DEVICE void arrive_in_cluster_if(bool condition, u32 mapped_barrier) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%0]; }" ::
          "r"(mapped_barrier),
      "r"(u32(condition))
      : "memory");
}

JO_DEVICE void arrive_expecting(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// Writes a word to a CTA of the cluster and completes one arrival on its barrier with it.
JO_DEVICE void send_in_cluster(u32 mapped_address, int value, u32 mapped_barrier) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%1], 4;\n"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %2, [%1];" ::"r"(
          mapped_address),
      "r"(mapped_barrier), "r"(value)
      : "memory");
}

// Whether that phase has, without a wait.
JO_DEVICE bool has_ended(u32 barrier, u32 parity) {
  u32 ended;
  asm volatile(
      "{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, "
      "p; }"
      : "=r"(ended)
      : "r"(barrier), "r"(parity)
      : "memory");
  return ended != 0;
}

// The unit of wait_for_phase's patience: one tick of the clock's upper word, 4.3 s.
inline constexpr int kPatienceShift = 32;

// Waits for as many ticks as the word at `patience` holds. If they run out, it zeroes that word and
// returns false. The calling lanes go through it together.
JO_DEVICE bool wait_for_phase(u32 barrier, u32 parity, u32 patience) {
  u32 completed = 1;
  asm volatile(
      "{ .reg .pred p; .reg .u32 start, waited, limit;\n"
      "  mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;\n"
      "  @p bra.uni DONE;\n"
      "  mov.u32 start, %%globaltimer_hi;\n"
      "AGAIN:\n"
      "  mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;\n"
      "  @p bra.uni DONE;\n"
      "  ld.volatile.shared.u32 limit, [%3];\n"
      "  mov.u32 waited, %%globaltimer_hi;\n"
      "  sub.u32 waited, waited, start;\n"
      "  setp.lt.u32 p, waited, limit;\n"
      "  @p bra.uni AGAIN;\n"
      "  st.volatile.shared.u32 [%3], 0;\n"
      "  mov.u32 %0, 0;\n"
      "DONE: }"
      : "+r"(completed)
      : "r"(barrier), "r"(parity), "r"(patience)
      : "memory");
  return completed != 0;
}

// ---- TMA ----

JO_DEVICE void prefetch_map(const void* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

JO_DEVICE void prefetch_bytes(const void* from, u32 bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
}

JO_DEVICE void prefetch_box(const void* map, int inner, int outer) {
  asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(map), "r"(inner),
               "r"(outer)
               : "memory");
}

// With kToBoth, to the same offset, and the same barrier, in both CTAs of the cluster.
template <bool kToBoth>
JO_DEVICE void load_box(u32 to, const void* map, int inner, int outer, u32 barrier, u64 policy) {
  if constexpr (kToBoth) {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3}], [%4], %5, %6;" ::"r"(to),
        "l"(map), "r"(inner), "r"(outer), "r"(barrier), "h"(std::uint16_t{3}), "l"(policy)
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_"
        "hint "
        "[%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to),
        "l"(map), "r"(inner), "r"(outer), "r"(barrier), "l"(policy)
        : "memory");
  }
}

// The same, from one matrix of a stack.
template <bool kToBoth>
JO_DEVICE void load_box_of(u32 to, const void* map, int inner, int outer, int matrix, u32 barrier) {
  if constexpr (kToBoth) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
        "l"(map), "r"(inner), "r"(outer), "r"(matrix), "r"(barrier), "h"(std::uint16_t{3})
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes "
        "[%0], [%1, {%2, %3, %4}], [%5];" ::"r"(to),
        "l"(map), "r"(inner), "r"(outer), "r"(matrix), "r"(barrier)
        : "memory");
  }
}

JO_DEVICE void store_box(const void* map, int inner, int outer, u32 from) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%1, %2}], [%3], "
      "%4;" ::"l"(map),
      "r"(inner), "r"(outer), "r"(from), "l"(cache_policy(true))
      : "memory");
}

JO_DEVICE void store_box_of(const void* map, int inner, int outer, int matrix, u32 from,
                            u64 policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%1, %2, %3}], "
      "[%4], %5;" ::"l"(map),
      "r"(inner), "r"(outer), "r"(matrix), "r"(from), "l"(policy)
      : "memory");
}

JO_DEVICE void store_bytes(void* to, u32 from, u32 bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to), "r"(from),
               "r"(bytes)
               : "memory");
}

JO_DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
JO_DEVICE void wait_stores_read() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }
JO_DEVICE void wait_stores_done() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

// Order ordinary accesses against TMA's.
JO_DEVICE void fence_tma_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
JO_DEVICE void fence_tma_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

// ---- Loads and stores ----

// Four 8x8 matrices of 16-bit elements; each lane names one row.
JO_DEVICE void store_matrices(u32 row_address, uint4 pairs) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address),
      "r"(pairs.x), "r"(pairs.y), "r"(pairs.z), "r"(pairs.w)
      : "memory");
}

// It takes no register while it is in flight.
JO_DEVICE void copy_word_if(bool condition, u32 to, const void* from) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.ca.shared.global [%0], [%1], 4; }\n"
      "cp.async.commit_group;" ::"r"(to),
      "l"(from), "r"(u32(condition))
      : "memory");
}

JO_DEVICE void wait_words_copied() { asm volatile("cp.async.wait_group 0;" ::: "memory"); }

// Nor does this. Where the vector does not exist, it reads nothing and writes zeros.
JO_DEVICE void copy_vector(u32 to, const std::byte* from, bool exists) {
  asm volatile(
      "{ .reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p; }" ::"r"(
          to),
      "l"(from), "r"(u32(exists))
      : "memory");
}

// `count` times `size` bytes on from `address`, in a pair of registers that a copy can use as it
// is.
JO_DEVICE const std::byte* address_now(const std::byte* address, u32 count, u32 size) {
  asm volatile("mad.wide.u32 %0, %1, %2, %0;" : "+l"(address) : "r"(count), "r"(size));
  return address;
}

// One of the barrier's arrivals, once this thread's copies so far have landed.
JO_DEVICE void arrive_after_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

JO_DEVICE float2 load_pair(u32 address) {
  float2 pair;
  asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];"
               : "=f"(pair.x), "=f"(pair.y)
               : "r"(address)
               : "memory");
  return pair;
}

JO_DEVICE uint4 load_shared_vector(u32 address) {
  uint4 vector;
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(vector.x), "=r"(vector.y), "=r"(vector.z), "=r"(vector.w)
               : "r"(address)
               : "memory");
  return vector;
}

JO_DEVICE void store_words(u32 address, u32 first, u32 second) {
  asm volatile("st.shared.v2.u32 [%0], {%1, %2};" ::"r"(address), "r"(first), "r"(second)
               : "memory");
}

// ---- Tensor cores (wgmma) ----

JO_DEVICE void mma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
JO_DEVICE void mma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
JO_DEVICE void mma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from reading accumulators before the wait that precedes this.
template <int kCount>
JO_DEVICE void settle(float (&sums)[kCount]) {
#pragma unroll
  for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
}

// With a plain cast, the compiler would keep the sums as integers and convert them around each
// wgmma, which serialises those.
JO_DEVICE u32 bits_of(float sum) {
  u32 bits;
  asm("mov.b32 %0, %1;" : "=r"(bits) : "f"(sum));
  return bits;
}

// Describes an operand stored as 128-byte swizzled rows, 64 to a strip, strips back to back.
// `position` is its address over 16.
JO_DEVICE u64 matrix_descriptor(u32 position) {
  constexpr u32 kSwizzle128 = 1 << 30, kEightRows = 1024 / 16, kNextStrip = 8192 / 16;
  return u64{kSwizzle128 | kEightRows} << 32 | ((kNextStrip << 16) + position);
}

JO_DEVICE u32 matrix_position(const void* pointer) {
  return (shared_address(pointer) & 0x3ffff) / 16;
}

// clang-format off
#define JO_SUMS_8(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                     "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define JO_SUMS_32(i) JO_SUMS_8(i), JO_SUMS_8(i + 8), JO_SUMS_8(i + 16), JO_SUMS_8(i + 24)
#define JO_SUMS_64_COLUMNS JO_SUMS_32(0)
#define JO_SUMS_128_COLUMNS JO_SUMS_64_COLUMNS, JO_SUMS_32(32)
#define JO_SUMS_192_COLUMNS JO_SUMS_128_COLUMNS, JO_SUMS_32(64)
#define JO_SUMS_256_COLUMNS JO_SUMS_192_COLUMNS, JO_SUMS_32(96)
#define JO_TEN(t) "%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9,"
#define JO_NAMES_64 JO_TEN() JO_TEN(1) JO_TEN(2) "%30,%31"
#define JO_NAMES_128 JO_TEN() JO_TEN(1) JO_TEN(2) JO_TEN(3) JO_TEN(4) JO_TEN(5) "%60,%61,%62,%63"
#define JO_NAMES_192 JO_NAMES_128 ",%64,%65,%66,%67,%68,%69," JO_TEN(7) JO_TEN(8) "%90,%91,%92,%93,%94,%95"
#define JO_NAMES_256 JO_NAMES_192 ",%96,%97,%98,%99," JO_TEN(10) JO_TEN(11) "%120,%121,%122,%123,%124,%125,%126,%127"
#define JO_MMA_OF(kind, layouts, columns, a_, b_, add_)                                           \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #add_ ", 0;\n"                                  \
               "wgmma.mma_async.sync.aligned.m64n" #columns kind " {"                             \
               JO_NAMES_##columns "}, %" #a_ ", %" #b_ ", p, 1, 1" layouts "; }"                  \
               : JO_SUMS_##columns##_COLUMNS                                                      \
               : "l"(a), "l"(b), "r"(int(add)), "n"(int{kRowsContiguous}), "n"(int{kColumnsContiguous}))
#define JO_MMA(columns, a_, b_, add_, majors)                                                                  \
  if constexpr (kA == DType::kBFloat16) JO_MMA_OF("k16.f32.bf16.bf16", majors, columns, a_, b_, add_);          \
  else if constexpr (kA == DType::kFloat16) JO_MMA_OF("k16.f32.f16.f16", majors, columns, a_, b_, add_);        \
  else if constexpr (kA == DType::kE4M3 && kB == kA) JO_MMA_OF("k32.f32.e4m3.e4m3", "", columns, a_, b_, add_);  \
  else if constexpr (kA == DType::kE4M3) JO_MMA_OF("k32.f32.e4m3.e5m2", "", columns, a_, b_, add_);              \
  else if constexpr (kB == kA) JO_MMA_OF("k32.f32.e5m2.e5m2", "", columns, a_, b_, add_);                        \
  else JO_MMA_OF("k32.f32.e5m2.e4m3", "", columns, a_, b_, add_)

// d (+)= a [64, 32 bytes] times b [32 bytes, 2 * kSums], by one warpgroup. An operand is contiguous
// along K, unless its flag says that it is along the rows or the columns of d.
template <DType kA, DType kB, bool kRowsContiguous, bool kColumnsContiguous, int kSums>
JO_DEVICE void mma(float (&d)[kSums], u64 a, u64 b, bool add) {
  static_assert(!(is_fp8(kB) && (kRowsContiguous || kColumnsContiguous)), "FP8 operands are contiguous along K");
  static_assert(kSums % 32 == 0 && kSums <= 128, "a tile is one to four strips wide");
  if constexpr (kSums == 32) { JO_MMA(64, 32, 33, 34, ", %35, %36"); }
  if constexpr (kSums == 64) { JO_MMA(128, 64, 65, 66, ", %67, %68"); }
  if constexpr (kSums == 96) { JO_MMA(192, 96, 97, 98, ", %99, %100"); }
  if constexpr (kSums == 128) { JO_MMA(256, 128, 129, 130, ", %131, %132"); }
}
// clang-format on

}  // namespace jax_overlap::ptx
